"""A job on a user's Dataset, against their own DataLoader and DDP loop: python -m benchmarks.workloads [NAME...]

For each workload in examples/workloads, the job's epochs and the script's take turns, on two ranks. The job's
epochs include collecting and checkpoints. Neither validates, and both have the same number of loader processes.
"""

import argparse
import importlib
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset

from benchmarks.measure import on_ranks, report
from swag_dist.core.distributed.mesh import Mesh
from swag_dist.core.store.location import Location
from swag_dist.service.workers.build_trainer import build_trainer
from swag_dist.training.config.load import load_config, user_modules_of
from swag_dist.training.config.stored import folder_of
from swag_dist.training.reporter import Reporter
from swag_dist.training.sources import open_data
from swag_dist.training.tasks.registry import build_task
from swag_dist.training.trainer import Hook, Trainer
from swag_dist.user_code import import_object, use_code

WORKLOADS = Path(__file__).parents[1] / "examples/workloads"
SETTINGS = {
    "graphs": ["train.epochs=9", "data.args.size=6000"],
    "images": ["train.epochs=9"],
    "lora": ["train.epochs=6", "data.args.size=120"],
}


def compare(folder: Path, name: str, processes: int) -> None:
    multiprocessing.set_start_method("fork", force=True)  # as in a script, or a worker of Ray
    settings = [
        f"run.storage={folder}",
        "train.validate_every=0",
        "swag.start_epoch=1",
        "swag.every=1",
    ]
    config = load_config(
        str(WORKLOADS / f"{name}.yaml"),
        [*settings, *SETTINGS[name], f"data.loader_threads={processes}"],
    )
    use_code(Location.of(WORKLOADS), user_modules_of(config))
    data, script = open_data(config), importlib.import_module(name)
    task = build_task(config.task, data.spec)
    trainer = build_trainer(config, data, task, Mesh.create(), folder_of(config), Reporter())

    examples = Subset(script.datasets(**config.data.args)["train"], range(data.sizes["train"]))
    sampler, steps = DistributedSampler(examples, drop_last=True), trainer.schedule.epoch_steps
    loader = DataLoader(
        examples,
        config.train.batch_size // dist.get_world_size(),
        sampler=sampler,
        num_workers=processes,
        collate_fn=getattr(script, "collate", None),
        drop_last=True,
    )

    def batches() -> Iterator[Any]:
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            yield from loader

    model = DistributedDataParallel(import_object(config.model.name)())
    losses = script.train(model, batches(), steps * config.train.epochs)
    marks: list[tuple[float, float]] = []

    class ScriptsTurn(Hook):
        def after_epoch(self, trainer: Trainer) -> None:
            paused = time.perf_counter()
            for _ in range(steps):
                next(losses)
            marks.append((paused, time.perf_counter()))

    trainer.hooks = [*trainer.hooks, ScriptsTurn()]
    trainer.run()
    ours = statistics.median(later[0] - earlier[1] for earlier, later in itertools.pairwise(marks))
    theirs = statistics.median(resumed - paused for paused, resumed in marks[1:])
    if dist.get_rank() == 0:
        detail = f"{1000 * ours / steps:.2f} against {1000 * theirs / steps:.2f} ms a step"
        report(
            f"{name}, {processes} loader process(es): speed against the script",
            f"{theirs / ours:.2f}×",
            detail,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SETTINGS))
    parser.add_argument("--processes", type=int, nargs="+", default=[0, 1])
    options = parser.parse_args()
    for name, processes in itertools.product(options.names, options.processes):
        on_ranks(2, compare, name, processes)
