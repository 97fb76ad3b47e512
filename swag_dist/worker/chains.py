"""Trains a run's chains: each on its own workers or, with a single worker, all on that one."""

from collections.abc import Mapping
from contextlib import nullcontext

import torch

from swag_dist.data.run_data import RunData
from swag_dist.distributed.in_turn import in_turn
from swag_dist.distributed.mesh import Axis, Mesh
from swag_dist.store.location import Location
from swag_dist.store.run import RunFolder
from swag_dist.tasks.base import Task
from swag_dist.training.build import build_trainer
from swag_dist.training.reporter import Reporter
from swag_dist.training.trainer import Hook, Trainer


class _TakeTurns(Hook):
    """Keeps the chains in step, so that the first one's progress is that of all."""

    def after_step(self, trainer: Trainer) -> None:
        trainer.mesh.world.sum(torch.zeros(()))


def train_chains(
    data: RunData,
    task: Task,
    run: RunFolder,
    reporter: Reporter,
    *,
    burn_in: Location | None = None,
    branches: Mapping[int, Location] | None = None,
) -> bool:
    """Call on every rank. Return whether the training has finished. See `build_trainer`."""
    config = data.config

    def build(mesh: Mesh, reporter: Reporter) -> Trainer:
        return build_trainer(
            config, data, task, mesh, run, reporter, burn_in=burn_in, branches=branches
        )

    def train_one(chains: Axis) -> bool:
        # Each thread has a current GPU of its own.
        with torch.cuda.device(data.device) if data.device.type == "cuda" else nullcontext():
            trainer = build(Mesh(chains, Axis(), chains), Reporter() if chains.rank else reporter)
            trainer.hooks = [*trainer.hooks, _TakeTurns()]
            return trainer.run()

    if config.independent and Mesh.create().world.size == 1:
        return in_turn(config.swag.chains, train_one)
    return build(Mesh.create(config.swag.chains), reporter).run()
