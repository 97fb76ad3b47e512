"""Runs a job's workers with Ray Train, and starts them again after a failure."""

import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray.train
from ray.train.torch import TorchConfig, TorchTrainer

from swag_dist import errors
from swag_dist.distributed.mesh import COLLECTIVE_TIMEOUT, GPU_BACKENDS
from swag_dist.errors import SwagError
from swag_dist.redaction import redact
from swag_dist.runtime import nodes
from swag_dist.runtime.cluster import restore_home
from swag_dist.store.run import read_if_present
from swag_dist.worker.job import Job, work


def _worker(arguments: dict[str, Any]) -> None:
    restore_home()
    work(arguments["job"])


def _fit(job: Job, workers: int) -> None:
    # Ray's own retries would repeat a user's error, and its elastic sizes needn't be whole chains.
    # Its checkpoints aren't used either: ours share columns, and it deletes whole folders.
    scratch = job.run.root / "ray"
    filesystem, path = scratch.filesystem()
    os.environ.setdefault(
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", str(max(60, job.config.scaling.wait_seconds))
    )
    trainer = TorchTrainer(
        _worker,
        train_loop_config={"job": job},
        torch_config=TorchConfig(
            backend=GPU_BACKENDS if job.cuda else "gloo",
            timeout_s=int(COLLECTIVE_TIMEOUT.total_seconds()),
        ),
        scaling_config=ray.train.ScalingConfig(
            num_workers=workers,
            use_gpu=job.cuda,
            resources_per_worker=nodes.worker_resources(job.config, job.cuda),
        ),
        run_config=ray.train.RunConfig(
            name=f"{job.run.root.name}-{uuid.uuid4().hex[:8]}",
            storage_path=path,
            storage_filesystem=filesystem,
            failure_config=ray.train.FailureConfig(
                max_failures=0, controller_failure_limit=0, max_preemption_failures=0
            ),
        ),
    )
    try:
        trainer.fit()
    finally:
        with suppress(SwagError):
            scratch.delete()


def run_on_ray(job: Job, warn: Callable[[str], None]) -> None:
    """Workers that die are replaced, and resume from the last checkpoint. An error isn't retried."""
    scaling = job.config.scaling
    for failures in range(scaling.max_failures + 1):
        job.run.error.delete()
        workers = nodes.choose_workers(job.config, job.cuda, job.trains)
        if workers < scaling.workers:
            warn(
                f"Going on with {workers} of {scaling.workers} workers, and the same global batch."
            )
        try:
            _fit(job, workers)
            return
        except (ray.train.TrainingFailedError, ray.exceptions.RayError) as error:
            if failure := read_if_present(job.run.error):
                raise getattr(errors, failure["kind"], SwagError)(failure["message"]) from None
            lines = [line.strip() for line in redact(str(error)).splitlines() if line.strip()]
            if failures == scaling.max_failures:
                raise SwagError(
                    f"The workers failed {failures + 1} times, which is more than "
                    f"scaling.max_failures. The same command resumes. Ray reported: {lines[-1]}"
                ) from None
        warn("A worker or its node was lost. Resuming from the last checkpoint.")
        nodes.wait_for_node_status()
