"""Rehearses a job in miniature on its own workers, and scales what that takes up to the whole job.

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
from swag_dist.core.store.documents import write_json
from swag_dist.core.store.run import RunFolder
from swag_dist.inference.evaluation.progress import start_evaluation
from swag_dist.inference.methods.context import TrainedJob
from swag_dist.inference.methods.registry import trainings_for
from swag_dist.service.doctor.evaluation_time import Costs, evaluation_seconds
from swag_dist.service.doctor.sampled_data import SampledData
from swag_dist.service.doctor.training_time import Pace, StepClock, shortened, timed_training
from swag_dist.service.workers.job import own_device
from swag_dist.service.workers.trainings import branch_epoch, train_baselines
from swag_dist.training.config.load import change, config_text
from swag_dist.training.config.schedule import Schedule
from swag_dist.training.data.module import DataModule
from swag_dist.training.reporter import Reporter
from swag_dist.training.tasks.base import Task
from swag_dist.training.tasks.registry import build_task

_FIRST_STEPS = 4  # of each of the two epochs that show how long a step takes
_EPOCH_SECONDS, _SPLIT_SECONDS = 0.8, 0.3  # to train a short epoch, and to predict a short split
_PAST_PREFETCHING = 32  # steps, after which loader processes have lost their head start
_LEAST_EXAMPLES = 256
MEASURED = "measured.json"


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
    started, real_steps = (
        time.perf_counter(),
        Schedule.of(data.config, data.epoch_examples).epoch_steps,
    )
    steps = min(_FIRST_STEPS, real_steps)
    config = change(
        shortened(data.config, 4, steps, real_steps), {"swag.start_epoch": 0, "train.epochs": 2}
    )
    clock = timed_training(SampledData(data, config, steps), task, RunFolder(run.root / "first"))
    found = (clock.marks[0][0] - started, clock.pace([0, 1]).step) if clock else (0.0, 0.0)
    loading, step = world.all_gather_object(found)[0]  # the first rank always has a chain
    return loading, step


def _miniature(data: DataModule, step: float, workers: int) -> SampledData:
    """Size the rehearsal by the seconds of a step."""
    real = data.config
    real_steps = Schedule.of(real, data.epoch_examples).epoch_steps
    wanted = max(_PAST_PREFETCHING, math.ceil(_EPOCH_SECONDS / step))
    steps = min(real_steps, _FIRST_STEPS if step > _EPOCH_SECONDS else wanted)
    epochs = 8 if steps * step < 2 * _EPOCH_SECONDS else 4
    draws = min(real.evaluate.num_samples, max(2, workers, real.swag.chains))
    config = change(shortened(real, epochs, steps, real_steps), {"evaluate.num_samples": draws})
    if real.folds or real.baselines.boosting:  # these know their examples by position
        return SampledData(data, config, steps)
    predicted_per_second = (
        3 * real.train.batch_size / workers / step
    )  # a third of a step is its forward pass
    return SampledData(
        data, config, steps, max(_LEAST_EXAMPLES, _SPLIT_SECONDS * predicted_per_second)
    )


def _training_seconds(
    data: DataModule, burn_in: Pace, collecting: Pace, costs: Costs, workers: int
) -> tuple[float, float]:
    """Scale the two paces up to the job's own training, and to that of its baselines."""
    config, epochs = data.config, data.config.train.epochs
    steps = Schedule.of(config, data.epoch_examples).epoch_steps
    validated = data.sizes.get("validation", 0) * (1 if config.folds else config.swag.chains)
    validated *= 1 + config.swag.validate_mean
    sharing = (
        1 if config.scaling.sharding == "fsdp" else workers
    )  # its passes were timed on all ranks together
    validations = epochs // config.train.validate_every if config.train.validate_every else 0
    seconds = validations * validated / sharing * (costs.read + costs.forward)
    seconds += config.start_epoch * burn_in.epoch(steps) + (
        epochs - config.start_epoch
    ) * collecting.epoch(steps)
    baseline_epochs = sum(
        training.config(config).train.epochs - branch_epoch(config, steps, training)
        for training in trainings_for(config)
    )
    return seconds, baseline_epochs * seconds / (epochs if config.folds else config.epochs_in_all)


def _peaks(clock: StepClock | None, cuda: bool) -> tuple[float, int, int]:
    """This rank's share of waiting for data, and its most memory on the host and on its GPU."""
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    gpu = torch.cuda.max_memory_reserved() if cuda else 0
    if clock is None:
        return 0.0, host, gpu
    pace = clock.pace(range(len(clock.marks) // 2))
    return pace.waiting / pace.step, host, max(gpu, clock.gpu_bytes)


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

    peaks = zip(*world.all_gather_object(_peaks(clock, cuda)), strict=True)
    if world.rank or clock is None:
        return
    collecting = clock.pace(range(config.start_epoch, config.train.epochs))
    burn_in = clock.pace(range(config.start_epoch)) if config.start_epoch else collecting
    training, baselines = _training_seconds(data, burn_in, collecting, costs, world.size)
    times = loading, training, baselines, evaluation, time.perf_counter() - started
    write_json(
        run.root / MEASURED, dataclasses.asdict(Measured(*times, collecting.step, *map(max, peaks)))
    )
    run.config.write_bytes(config_text(config).encode())
