"""Has a job rehearsed on its workers, and reports its expected time, memory and storage."""

import time
from functools import partial

from swag_dist.core.store.documents import read_json
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder, read_if_present
from swag_dist.service.doctor.rehearsal import MEASURED, Measured, rehearse
from swag_dist.service.doctor.scratch_job import run_scratch_job
from swag_dist.service.findings import Finding, size_in_words
from swag_dist.service.jobs.plan import Plan
from swag_dist.service.jobs.stored_run import publish_evaluation
from swag_dist.service.ray.capacity import Needs
from swag_dist.training.config.schema import Config
from swag_dist.training.config.stored import read_config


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
        f"{time_in_words(seconds)} {name}" for name, seconds in parts.items() if round(seconds)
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


def estimate_job(plan: Plan, run: RunFolder, needs: Needs, starting: float) -> list[Finding]:
    """Rehearse the job in the folder `run`. `starting` is how many seconds its driver takes to get ready."""
    started, config = time.perf_counter(), plan.config
    run_scratch_job(plan.data, run, needs, partial(rehearse, plan.data, run))
    measured = Measured(**read_json(run.root / MEASURED))
    publish_evaluation(run, run, read_config(run.config))
    around = starting + time.perf_counter() - started - measured.rehearsing
    return [
        _steps(measured),
        _memory(measured, run),
        _time(config, measured, around),
        _storage(config, run),
    ]
