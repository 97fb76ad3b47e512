"""Rehearses a job in miniature on its own workers, and estimates its time, memory and storage from that.

The miniature is the job itself, with short epochs, short splits and few draws. So a mistake in its evaluation or its
report shows now, and not after the training.
"""

import dataclasses
import gc
import math
import resource
import sys
import time
from dataclasses import dataclass
from functools import partial

import torch

from swag_dist.core.distributed.mesh import Axis, Mesh
from swag_dist.core.store.documents import read_json, write_json
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder, read_if_present
from swag_dist.inference.evaluation.progress import start_evaluation
from swag_dist.inference.methods.context import TrainedJob
from swag_dist.inference.methods.registry import trainings_for
from swag_dist.service.doctor.evaluation_time import Costs, evaluation_seconds
from swag_dist.service.doctor.sampled_data import SampledData
from swag_dist.service.doctor.scratch_job import run_scratch_job
from swag_dist.service.doctor.training_time import Pace, shortened, timed_training
from swag_dist.service.findings import Finding, size_in_words
from swag_dist.service.jobs.plan import Plan
from swag_dist.service.jobs.stored_run import publish_evaluation
from swag_dist.service.workers.job import own_device
from swag_dist.service.workers.trainings import branch_epoch, train_baselines
from swag_dist.training.config.load import change, config_text
from swag_dist.training.config.schema import Config
from swag_dist.training.config.stored import read_config
from swag_dist.training.data.module import DataModule
from swag_dist.training.reporter import Reporter
from swag_dist.training.tasks.base import Task
from swag_dist.training.tasks.registry import build_task

_FIRST_STEPS = 4  # of each of the two epochs that show how long a step takes
_EPOCH_SECONDS, _SPLIT_SECONDS = 0.8, 0.3  # to train a short epoch, and to predict a short split
_PAST_PREFETCHING = 32  # steps, after which loader processes have lost their head start
_LEAST_EXAMPLES = 256
_MEASURED = "measured.json"


@dataclass(frozen=True)
class Measured:
    """What the workers found. The times are in seconds, and all but `rehearsing` are those of the whole job."""

    loading: float
    training: float
    baselines: float
    evaluation: float
    rehearsing: float
    step: float
    waiting_share: float
    host_bytes: int
    gpu_bytes: int


def _first_steps(data: DataModule, task: Task, run: RunFolder, world: Axis) -> tuple[float, float]:
    """Return the seconds until the first step has ended, and those of a warm one. Call on every rank."""
    started, real = time.perf_counter(), data.config
    steps = min(_FIRST_STEPS, data.epoch_examples // real.train.batch_size)
    data.config = change(shortened(real, 2, steps, steps), {"swag.start_epoch": 0, "swag.every": 1})
    clock = timed_training(SampledData(data, steps, math.inf), task, RunFolder(run.root / "first"))
    data.config = real
    marks = [moment for moment, _ in clock.marks] if clock else [started] * 4
    step = (marks[3] - marks[2]) / (steps - 1) if steps > 1 else marks[3] - marks[1]
    loading, step = world.all_gather_object((marks[0] - started, step))[0]
    return loading, step


def _miniature(data: DataModule, step: float, workers: int) -> SampledData:
    """Size the rehearsal by a step's seconds."""
    config = data.config
    real_steps, is_slow = data.epoch_examples // config.train.batch_size, step > _EPOCH_SECONDS
    steps = min(
        real_steps,
        _FIRST_STEPS if is_slow else max(_PAST_PREFETCHING, math.ceil(_EPOCH_SECONDS / step)),
    )
    draws = min(config.evaluate.num_samples, max(2, workers, config.swag.chains))
    epochs = 8 if steps * step < 2 * _EPOCH_SECONDS else 4
    data.config = change(
        shortened(config, epochs, steps, real_steps), {"evaluate.num_samples": draws}
    )
    examples = max(_LEAST_EXAMPLES, 3 * config.train.batch_size * _SPLIT_SECONDS / step / workers)
    # Folds and trees know their examples by position.
    return SampledData(
        data, steps, math.inf if config.folds or config.baselines.boosting else examples
    )


def _training_seconds(
    config: Config, data: DataModule, paces: tuple[Pace, Pace], costs: Costs, workers: int
) -> tuple[float, float]:
    """Scale the paces of the burn-in and of collecting up to the job's own training, and to its baselines'."""
    steps, epochs, chains = (
        data.epoch_examples // config.train.batch_size,
        config.train.epochs,
        config.swag.chains,
    )
    sharing = 1 if config.scaling.sharding == "fsdp" else workers
    examples = data.sizes.get("validation", 0) * (1 if config.folds else chains) / sharing
    validations = epochs // config.train.validate_every if config.train.validate_every else 0
    validating = (
        validations * examples * (costs.read + costs.forward) * (1 + config.swag.validate_mean)
    )
    burn_in, collecting = (pace.epoch(steps) for pace in paces)
    own = config.start_epoch * burn_in + (epochs - config.start_epoch) * collecting + validating
    baseline_epochs = sum(
        training.config(config).train.epochs - branch_epoch(config, steps, training)
        for training in trainings_for(config)
    )
    return own, baseline_epochs * own / (epochs if config.folds else config.epochs_in_all)


def rehearse(data: DataModule, run: RunFolder, cuda: bool) -> None:
    """Train and evaluate the miniature, and leave what was measured in the run's folder. Call on every rank."""
    started, real, world = time.perf_counter(), data.config, Mesh.create().world
    data = data.on(own_device(cuda))
    task = build_task(real.task, data.spec)
    loading, step = _first_steps(data, task, run, world)
    gc.collect()  # FSDP2's hooks keep a model alive in cycles
    sampled = _miniature(data, step, world.size)
    clock, config = timed_training(sampled, task, run), sampled.config
    gc.collect()
    world.first(partial(start_evaluation, run, sampled))
    train_baselines(sampled, task, run, world, Reporter())
    context = TrainedJob(sampled, task, run, world).context(Reporter())
    evaluation, costs = evaluation_seconds(context, sampled, real.evaluate.num_samples)

    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    gpu_bytes = max(
        clock.gpu_bytes if clock else 0, torch.cuda.max_memory_reserved() if cuda else 0
    )
    collecting = (
        clock.pace(range(config.start_epoch, config.train.epochs)) if clock else Pace(1, 0, 0)
    )
    peaks = zip(
        *world.all_gather_object(
            (collecting.waiting / (collecting.step or 1), host_bytes, gpu_bytes)
        ),
        strict=True,
    )
    if world.rank == 0 and clock:
        burn_in = clock.pace(range(config.start_epoch)) if config.start_epoch else collecting
        if (
            real.epochs_in_all == real.swag.chains * real.train.epochs
        ):  # its steps are then like the later ones
            burn_in = collecting = clock.pace(range(config.train.epochs))
        training, baselines = _training_seconds(
            real, data, (burn_in, collecting), costs, world.size
        )
        times = loading, training, baselines, evaluation, time.perf_counter() - started
        write_json(
            run.root / _MEASURED,
            dataclasses.asdict(Measured(*times, collecting.step, *map(max, peaks))),
        )
        run.config.write_bytes(config_text(config).encode())


def time_in_words(seconds: float) -> str:
    """Write a duration with the digits that an estimate deserves."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return (
        f"{seconds / 60:.{int(seconds < 600)}f} min"
        if seconds < 6000
        else f"{seconds / 3600:,.1f} h"
    )


def _time(config: Config, measured: Measured, around: float) -> Finding:
    parts = {
        "to train": measured.training,
        "for the baselines": measured.baselines,
        "to evaluate": measured.evaluation,
        "to start and to report": around + measured.loading,
    }
    details = ", ".join(
        f"{time_in_words(seconds)} {name}" for name, seconds in parts.items() if seconds
    )
    about = (
        f"if it doesn't stop before epoch {config.train.epochs}, about"
        if config.train.stop_early
        else "about"
    )
    return Finding("time", f"{about} {time_in_words(sum(parts.values()))}: {details}")


def _memory(measured: Measured, run: RunFolder) -> Finding:
    gpu = f"{size_in_words(measured.gpu_bytes)} on its GPU and " if measured.gpu_bytes else ""
    text = f"a worker's peak is {gpu}{size_in_words(measured.host_bytes)} on its host"
    if split := read_if_present(run.accumulation):
        text += f", with passes of up to {split['examples']} examples"
    return Finding("memory", text)


def _steps(measured: Measured) -> Finding:
    text = f"a step takes {1000 * measured.step:,.1f} ms, of which {measured.waiting_share:.0%} is waiting for data"
    if measured.waiting_share < 0.5:
        return Finding("steps", text)
    return Finding(
        "steps",
        text,
        "warning",
        "Raise scaling.cpus_per_worker and data.loader_threads, or data.memory_mb.",
    )


def _storage(config: Config, run: RunFolder) -> Finding:
    """The miniature's files are as large as the job's, since it has filled its columns."""

    def size(folder: Location) -> int:
        return sum((folder / name).size() or 0 for name in folder.files())

    needed = size(run.root) - size(run.root / "first")
    text = f"the run will take about {size_in_words(needed)}"
    if config.tracking.enabled and config.tracking.log_model:
        text += f", and its model in MLflow {size_in_words(size(run.posterior) + size(run.predictor))} more"
    return Finding("space", text)


def estimate_job(plan: Plan, run: RunFolder, cuda: bool, starting: float) -> list[Finding]:
    """Rehearse the job in the folder `run`. `starting` is how many seconds its driver takes to get ready."""
    started, config = time.perf_counter(), plan.config
    run_scratch_job(plan.data, run, cuda, partial(rehearse, plan.data, run))
    measured = Measured(**read_json(run.root / _MEASURED))
    publish_evaluation(run, run, read_config(run.config))
    around = starting + time.perf_counter() - started - measured.rehearsing
    return [
        _steps(measured),
        _memory(measured, run),
        _time(config, measured, around),
        _storage(config, run),
    ]
