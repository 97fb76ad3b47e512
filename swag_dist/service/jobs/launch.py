"""Starts a job's workers: on Ray, or in this process, which may be one of torchrun's."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from swag_dist.errors import UsageError
from swag_dist.service.ray.cluster import cluster_address, connected
from swag_dist.terminal import Terminal
from swag_dist.training.config.machine import check_cores, check_workers, cpu_count
from swag_dist.training.config.schema import Config

if TYPE_CHECKING:
    from swag_dist.core.store.location import Location
    from swag_dist.service.jobs.plan import Plan
    from swag_dist.service.ray.capacity import Request
    from swag_dist.service.workers.job import Job
    from swag_dist.training.data.shards import Spread

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Launcher:
    """Checks a job, and starts its workers.

    The checks that need no torch are made on creation, so that they answer at once.
    """

    config: Config
    terminal: Terminal
    use_ray: bool = True
    verbose: bool = False
    trains: bool = True  # an evaluation takes any number of workers

    def __post_init__(self) -> None:
        if self.trains:
            check_workers(self.config, self.workers)
        if self.trains and self.config.tracking.register and not self.config.tracking.enabled:
            raise UsageError("tracking.register needs tracking.enabled=true.")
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
        return plan.check_this_machine(self.workers, local, may_shrink=self.use_ray)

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
            self.check_callbacks()
            yield cuda

    def spread(self, function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
        """Map over the shards of a data set: on the workers' nodes, if a cluster is named."""
        if not self.address:
            from swag_dist.training.data.shards import in_threads

            yield from in_threads(function, items)
            return
        with connected(self.address, cpu_count(), self.verbose):
            from swag_dist.service.ray.mapping import on_ray

            with self.room() as (_, room):
                cpus = max(1, int(room.granted * self.config.scaling.cpus_per_worker))
            yield from on_ray(function, items, cpus)

    @property
    def backbone_spread(self) -> "Spread | None":
        """Map a backbone over the shards. On a cluster, it runs with each worker's own CPUs or GPU."""
        return self._on_workers if self.address else None

    def _on_workers(self, function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
        with connected(self.address, cpu_count(), self.verbose):
            from swag_dist.service.ray.mapping import on_ray

            with self.room() as (cuda, room):
                workers = room.granted
            yield from on_ray(
                function, items, workers, self.config.scaling.cpus_per_worker, int(cuda)
            )

    @contextmanager
    def room(self) -> Iterator[tuple[bool, "Request"]]:
        """Wait for room for the workers. Give whether they use GPUs, and the room."""
        from swag_dist.service.ray.capacity import Needs, finds_gpus, gpu_count, room_for

        config, say, device = self.config, self.terminal.say, self.config.scaling.device
        deadline = time.monotonic() + config.scaling.wait_seconds

        def request(cuda: bool) -> AbstractContextManager["Request"]:
            seconds = max(0, deadline - time.monotonic())
            return room_for(Needs.of(config, cuda, self.trains), seconds, say)

        cuda = device == "cuda"
        if device == "auto":
            cuda = finds_gpus(config, config.scaling.wait_seconds, say)
        if not cuda:
            with request(cuda=False) as granted:
                if device == "cpu" or not gpu_count():  # the nodes that came may have some
                    yield False, granted
                    return
        with request(cuda=True) as granted:
            yield True, granted

    def check_memory(self, plan: "Plan", cuda: bool, room: "Request") -> None:
        """Raise unless the job fits the memory of the cluster's nodes, and of the GPUs in this room."""
        from swag_dist.service.ray import nodes
        from swag_dist.service.ray.capacity import Needs

        workers, memory = room.granted, nodes.memory_per_worker(Needs.of(self.config, cuda))
        if cuda:
            plan.check_memory(workers, nodes.gpu_memory(room), "on its GPU", gpu=True)
            plan.check_host_memory(workers, memory, "on its node")
        else:
            plan.check_memory(workers, memory, "on its node")

    def check_callbacks(self) -> None:
        """Raise unless the user's Ray Train callbacks can be made."""
        from swag_dist.service.ray.reporting import make_callback

        for name in self.config.tracking.callbacks:
            make_callback(name)

    def _check_cluster(self, plan: "Plan", shared: Sequence["Location"]) -> bool:
        from swag_dist.service.machines import check_machines, this_machine
        from swag_dist.service.mlflow.settings import tracking_uri
        from swag_dist.service.ray import nodes
        from swag_dist.service.ray.capacity import Needs

        config = self.config
        with self.room() as (cuda, room):
            self.check_memory(plan, cuda, room)
        if not cuda and config.scaling.device == "auto":
            self.terminal.say("The cluster has no GPU, so CPUs are used.")
        if "/working_dir_files/" in config.run.storage:
            raise UsageError(
                f"run.storage is {config.run.storage}, inside the job's temporary folder, which Ray "
                "deletes. Name s3:// or an absolute path on a filesystem that all nodes mount."
            )
        nodes.check_reach([*shared, *plan.needed_files()])
        # `submit` didn't see the nodes that have started since.
        machines, _ = nodes.on_each_node(this_machine, cuda)
        for finding in check_machines(machines, nodes.nccl_reach(Needs.of(config, cuda))):
            if finding.has_failed:
                self.terminal.warn(f"{finding.text} {finding.remedy}")
        if (
            config.tracking.enabled
            and len(nodes.node_ids()) > 1
            and tracking_uri(config).startswith("sqlite")
        ):
            self.terminal.warn(
                "MLflow's store is a SQLite file, which only this node can open safely and which "
                "may vanish with it. On a cluster, set tracking.uri to an MLflow server."
            )
        return cuda

    def run(self, job: "Job", warn: Callable[[str], None]) -> None:
        if self.use_ray:
            from swag_dist.service.ray.train import run_on_ray

            self.terminal.progress("starting the workers")
            run_on_ray(job, warn, self.terminal.say)
        else:
            from swag_dist.service.jobs.torchrun import lead

            lead(job, self.terminal)
