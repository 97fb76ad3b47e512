"""Starts a job's workers: on Ray, or in this process, which may be one of torchrun's."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from swag_dist.config.machine import check_cores, check_workers, cpu_count
from swag_dist.config.schema import Config
from swag_dist.errors import UsageError
from swag_dist.runtime.cluster import cluster_address, connected
from swag_dist.terminal import Terminal

if TYPE_CHECKING:
    from swag_dist.jobs.plan import Plan
    from swag_dist.store.location import Location
    from swag_dist.worker.job import Job


@dataclass(frozen=True)
class Launcher:
    """The checks that need no torch are made on creation, so that they answer at once."""

    config: Config
    terminal: Terminal
    use_ray: bool = True
    verbose: bool = False
    trains: bool = True  # an evaluation takes any number of workers

    def __post_init__(self) -> None:
        if self.trains:
            check_workers(self.config, self.workers)
        if self.use_ray and not self.address:
            check_cores(self.config)

    @property
    def address(self) -> str | None:
        return cluster_address(self.config.scaling.address) if self.use_ray else None

    @property
    def leads(self) -> bool:
        return self.use_ray or os.environ.get("RANK", "0") == "0"

    @property
    def workers(self) -> int:
        return self.config.scaling.workers if self.use_ray else int(os.environ.get("WORLD_SIZE", 1))

    def check(self, plan: "Plan") -> bool | None:
        """Check what can be known without a cluster. Return whether GPUs are used, if known."""
        if self.address:
            return None
        local = self.workers if self.use_ray else int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return plan.check_this_machine(self.workers, local)

    @contextmanager
    def cluster(self, plan: "Plan", shared: Sequence["Location"]) -> Iterator[bool]:
        """Have Ray ready, if it is used, and give whether the workers use GPUs."""
        cuda = self.check(plan)
        if not self.use_ray:
            yield bool(cuda)
            return
        self.terminal.progress("joining the cluster" if self.address else "starting Ray")
        with connected(self.address, cpu_count(), self.verbose):
            if cuda is None:
                cuda = self._check_cluster(plan, shared)
            yield cuda

    def _check_cluster(self, plan: "Plan", shared: Sequence["Location"]) -> bool:
        from swag_dist.runtime import nodes
        from swag_dist.tracking.settings import tracking_uri

        config = self.config
        cuda = config.scaling.device == "cuda" or (
            config.scaling.device == "auto" and nodes.has_gpus()
        )
        if nodes.capacity(config, cuda) < (config.scaling.min_workers or self.workers):
            self.terminal.say(
                f"The cluster is too small. Waiting {config.scaling.wait_seconds:g} s for nodes."
            )
        workers = nodes.choose_workers(config, cuda, self.trains)
        if cuda:
            plan.check_memory(workers, nodes.gpu_memory(), "on its GPU", gpu=True)
        else:
            plan.check_memory(workers, nodes.memory_per_worker(config, cuda), "on its node")
        if not cuda and config.scaling.device == "auto":
            self.terminal.say(
                "The cluster has no GPU now, so CPUs are used. scaling.device=cuda waits for GPUs."
            )
        if "/working_dir_files/" in config.run.storage:
            raise UsageError(
                f"run.storage is {config.run.storage}, inside the job's temporary folder, which Ray "
                "deletes. Name s3:// or an absolute path on a filesystem that all nodes mount."
            )
        nodes.check_reach([*shared, *plan.needed_files()])
        if (
            config.tracking.enabled
            and nodes.node_count() > 1
            and tracking_uri(config).startswith("sqlite")
        ):
            self.terminal.warn(
                "MLflow's store is a SQLite file, which only this node can open safely and which "
                "may vanish with it. On a cluster, set tracking.uri to an MLflow server."
            )
        return cuda

    def run(self, job: "Job", warn: Callable[[str], None]) -> None:
        if self.use_ray:
            from swag_dist.runtime.train import run_on_ray

            self.terminal.progress("starting the workers")
            run_on_ray(job, warn)
        else:
            from swag_dist.jobs.torchrun import lead

            lead(job)
