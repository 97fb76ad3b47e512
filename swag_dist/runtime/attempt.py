"""One start of a job's workers on Ray Train, watched by the driver until they end."""

import logging
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import ray.train
from ray.train.torch import TorchConfig, TorchTrainer
from ray.util.placement_group import PlacementGroup

from swag_dist.distributed.mesh import COLLECTIVE_TIMEOUT, GPU_BACKENDS
from swag_dist.runtime.capacity import Needs, Request
from swag_dist.runtime.cluster import restore_home
from swag_dist.runtime.reporting import UserCallbacks, report_to_ray
from swag_dist.store.checkpoint import is_finished
from swag_dist.worker.job import Job, work
from swag_dist.worker.stalls import StallWatch, interval, repeating

_GATHERING_SECONDS = 30  # after one new node, for the others that were asked for with it


def _worker(arguments: dict[str, Any]) -> None:
    restore_home()
    logging.getLogger("ray.train").setLevel(logging.WARNING)  # it would log every report
    job, group = arguments["job"], ray.util.get_current_placement_group()
    work(job, partial(report_to_ray, job.run), group and group.id.hex())


class Attempt:
    """`stall` says why the driver ended the workers, if it did."""

    def __init__(self, job: Job, needs: Needs, workers: int, say: Callable[[str], None]) -> None:
        self._job = job = replace(job, attempt=uuid.uuid4().hex)
        self._needs, self._workers = needs, workers
        self._watch = StallWatch(
            job.run, job.attempt, workers, job.config.scaling.stall_seconds, say
        )
        self._more = Request(needs)
        self._more_since: float | None = None
        self.stall: str | None = None

    def run(self) -> None:
        """Raises what `TorchTrainer.fit` does."""
        run = self._job.run
        for leftover in (run.error, run.pause, run.ray):  # Ray would resume from its own folder
            leftover.delete()
        trainer = self._trainer()
        with self._more, repeating(self._look, interval(self._job.config.scaling.stall_seconds)):
            trainer.fit()

    def _trainer(self) -> Any:
        # Ray's own retries would repeat a user's error, and its elastic sizes needn't be whole chains.
        job, config, bundle = self._job, self._job.config, self._needs.bundle
        filesystem, path = job.run.ray.filesystem()
        os.environ.setdefault(
            "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", str(max(60, config.scaling.wait_seconds))
        )
        names = config.tracking.callbacks
        return TorchTrainer(
            _worker,
            train_loop_config={"job": job},
            torch_config=TorchConfig(
                backend=GPU_BACKENDS if bundle.get("GPU") == 1 else "gloo",  # NCCL can't share one
                timeout_s=int(COLLECTIVE_TIMEOUT.total_seconds()),
            ),
            scaling_config=ray.train.ScalingConfig(
                num_workers=self._workers, use_gpu=job.cuda, resources_per_worker=bundle
            ),
            run_config=ray.train.RunConfig(
                name=job.run.root.name,
                storage_path=path,
                storage_filesystem=filesystem,
                callbacks=[UserCallbacks(job.run, names)] if names else [],
                checkpoint_config=ray.train.CheckpointConfig(num_to_keep=config.checkpoint.keep),
                failure_config=ray.train.FailureConfig(
                    max_failures=0, controller_failure_limit=0, max_preemption_failures=0
                ),
            ),
        )

    def _look(self) -> None:
        if self.stall:
            return
        self.stall = self._watch.look()
        if self.stall:  # their nodes then kill the workers, even those that are stopped
            for group in {heartbeat.group for heartbeat in self._watch.heartbeats.values()}:
                ray.util.remove_placement_group(
                    PlacementGroup(ray.PlacementGroupID.from_hex(group))
                )
        elif self._watch.heartbeats and self._job.trains and self._workers < self._needs.most:
            self._grow()

    def _grow(self) -> None:
        """Ask for the missing workers and, once there is room, pause at the end of an epoch."""
        run, more = self._job.run, self._more
        if is_finished(run.checkpoints):
            more.release()
            return
        if not more.groups:
            more.ask_for_the_rest(self._workers)
        if granted := more.granted:
            self._more_since = self._more_since or time.monotonic()
            has_waited = time.monotonic() - self._more_since > _GATHERING_SECONDS
            if has_waited or self._workers + granted >= self._needs.most:
                run.pause.write_bytes(b"")
