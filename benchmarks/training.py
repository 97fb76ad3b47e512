"""A job's training against a bare loop with the same model, optimizer and batches.

    python -m benchmarks.training [mlp] [cnn] [tiny] [--epochs N] [--device cuda]

`mlp` and `cnn` are the Fashion-MNIST recipes on two DDP ranks. `tiny` has 643 weights and one rank, so nearly all
of its step is the host's time. The job collects, validates, writes checkpoints and logs, as it does by default. The
bare loop does none of that, and has its normalised examples on the device. It takes several turns inside each of
the job's epochs, so that both meet the same conditions. Each epoch gives a ratio, and the first is left out.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from benchmarks.job import in_memory, own_device
from benchmarks.measure import on_ranks, report
from benchmarks.uci import run
from swag_dist.core.distributed.mesh import Mesh
from swag_dist.core.store.lease import lease
from swag_dist.service.workers.job import Job, work
from swag_dist.service.workers.reporter import FolderReporter
from swag_dist.training.config.load import change, load_config, validate
from swag_dist.training.config.schema import Config
from swag_dist.training.config.stored import folder_of
from swag_dist.training.data.shard_module import ShardDataModule
from swag_dist.training.models.build import build_model
from swag_dist.training.sources import open_data
from swag_dist.training.tasks.registry import build_task

TURNS = 6  # of the bare loop in an epoch
CASES = {"mlp": (2, 60), "cnn": (2, 20), "tiny": (1, 60)}  # ranks and epochs


def config_of(case: str, folder: Path) -> Config:
    if case != "tiny":
        return load_config(f"fashion-{case}")
    x = np.random.default_rng(0).normal(size=(64_000, 16)).astype(np.float32)
    np.savez(folder / "tiny.npz", x=x, y=x[:, :3].argmax(1))
    run("pack", folder / "tiny.npz", "--out", folder / "packed")
    tree = {"data": {"source": str(folder / "packed")}, "model": {"args": {"hidden": [32]}}}
    return validate(tree | {"train": {"batch_size": 32}})


def bare_loop(data: ShardDataModule) -> Callable[[int], None]:
    """Return a function that takes so many steps."""
    (x, y), ranks = in_memory(data, "train"), dist.get_world_size()
    model = build_model(data.config.model, build_task(None, data.spec), 0).to(data.device)
    if ranks > 1:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(
        model.parameters(), data.config.train.lr, 0.9, weight_decay=1e-4, fused=True
    )
    size = data.config.train.batch_size // ranks

    def train(steps: int) -> None:
        for rows in torch.randint(len(x), (steps, size), device=data.device):
            loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()

    return train


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def training(folder: Path, case: str, epochs: int, kind: str) -> None:
    settings = {"run.storage": str(folder), "train.epochs": epochs + 2, "swag.start_epoch": 0}
    config, world = change(config_of(case, folder), settings), Mesh.create().world
    world.first(lambda: open_data(config) and None)
    data = open_data(config).on(own_device(kind))
    steps, bare = data.epoch_examples // config.train.batch_size, bare_loop(data)
    turn = steps // TURNS
    turns: list[tuple[float, float]] = []  # when each of the bare loop's began and ended
    progress = FolderReporter.progress

    def takes_turns(reporter: FolderReporter, stage: str, done: int, total: int) -> None:
        progress(reporter, stage, done, total)
        if done % steps in range(turn // 2, TURNS * turn, turn):
            began = clock(data.device)
            bare(turn)
            turns.append((began, clock(data.device)))

    with (
        mock.patch.object(FolderReporter, "progress", takes_turns),
        lease(folder_of(config).root) if world.rank == 0 else nullcontext() as token,
    ):
        work(Job(config, data, folder_of(config), world.first(lambda: token), kind == "cuda"))
    ours, theirs = [], []  # seconds a step, in each epoch
    for first in range(TURNS, len(turns) - TURNS, TURNS):
        paused = sum(ended - began for began, ended in turns[first : first + TURNS])
        ours.append((turns[first + TURNS][0] - turns[first][0] - paused) / steps)
        theirs.append(paused / (TURNS * turn))
    if world.rank == 0:
        ratios = [plain / own for own, plain in zip(ours, theirs, strict=True)]
        speed, error = sum(theirs) / sum(ours), statistics.stdev(ratios) / math.sqrt(len(ratios))
        detail = f"± {error:.3f}; {1e6 * statistics.fmean(ours):,.0f} against {1e6 * statistics.fmean(theirs):,.0f} µs"
        report(f"{case}: speed against a bare loop", f"{speed:.3f}×", f"{detail} a step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    for case in options.cases:
        ranks, epochs = CASES[case]
        on_ranks(ranks, training, case, options.epochs or epochs, options.device)


if __name__ == "__main__":
    main()
