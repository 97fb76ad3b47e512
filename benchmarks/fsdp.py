"""A job of 84 million weights under FSDP2 on 4 ranks: its memory, and its speed.

    python -m benchmarks.fsdp [--only memory]

The job builds the model, loads pretrained safetensors, trains with AdamW, writes checkpoints, is
stopped and resumed, and evaluates. Memory is each rank's private memory, sampled every 5 ms.
"""

import argparse
import gc
import tempfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from benchmarks.measure import medians, on_ranks, peak_memory, private_bytes, report
from swag_dist.core.distributed.mesh import Mesh
from swag_dist.core.store.lease import lease
from swag_dist.core.store.location import Location
from swag_dist.service.workers.build_trainer import build_trainer
from swag_dist.service.workers.job import Job, work
from swag_dist.training.allocator import return_freed_buffers
from swag_dist.training.config.load import change, validate
from swag_dist.training.config.schema import Config
from swag_dist.training.config.stored import folder_of
from swag_dist.training.data.array_files import StoredArray
from swag_dist.training.data.kinds.arrays import Arrays, array_source
from swag_dist.training.data.options import SourceOptions
from swag_dist.training.data.packing import pack
from swag_dist.training.reporter import Reporter
from swag_dist.training.sources import open_data
from swag_dist.training.tasks.registry import build_task

RANKS, WIDTH, BLOCKS, BATCH, K, STEPS = 4, 1024, 10, 64, 4, 4


class Residual(nn.Module):
    """Blocks as large as those of a transformer of this width, less its attention."""

    def __init__(self, width: int = WIDTH) -> None:
        super().__init__()
        self.entry, self.head = nn.Linear(32, width), nn.Linear(width, 10)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 4 * width),
                nn.GELU(),
                nn.Linear(4 * width, width),
            )
            for _ in range(BLOCKS)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.entry(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def prepared(folder: Path) -> Config:
    def write() -> None:
        generator, count = np.random.default_rng(0), (STEPS + 2) * BATCH
        arrays = {"x": generator.normal(size=(count, 32)), "y": generator.integers(10, size=count)}
        source = array_source(
            Arrays, {"train": {n: StoredArray.of(n, v) for n, v in arrays.items()}}, SourceOptions()
        )
        pack(source, Location(str(folder / "data")), validation=BATCH, test=BATCH)

    Mesh.create().world.first(write)
    return validate(
        {
            "run": {"storage": str(folder)},
            "data": {"source": str(folder / "data"), "validation_unseen": True},
            "model": {"name": "benchmarks.fsdp:Residual"},
            "train": {
                "epochs": 3,
                "batch_size": BATCH,
                "optimizer": "adamw",
                "lr": 1e-4,
                "clip_norm": 1,
            },
            "swag": {"start_epoch": 1, "every": 0.5, "max_rank": K},
            "evaluate": {"num_samples": 2, "scales": [], "batch_size": BATCH},
            "scaling": {"sharding": "fsdp", "device": "cpu"},
        }
    )


def run_job(config: Config) -> None:
    """Stop after the first epoch, and then resume."""
    run, world = folder_of(config), Mesh.create().world
    with lease(run.root) if world.rank == 0 else nullcontext() as token:
        job = Job(
            config,
            open_data(config),
            run,
            world.all_gather_object(token)[0],
            False,
            evaluates=True,
        )
        for switch in (lambda: run.stop.write_bytes(b""), run.stop.delete):
            world.first(switch)
            work(job)
            gc.collect()
        world.all_gather_object(None)


def memory(folder: Path, weights: str) -> None:
    config = prepared(folder)
    # The same job with a tiny model loads all the code, which then counts as idle memory.
    run_job(change(config, {"model.args.width": 8, "run.name": "tiny"}))
    idle = private_bytes()
    with peak_memory(seconds=0.005) as peak:
        run_job(change(config, {"model.weights": weights}))
    with torch.device("meta"):
        model = Residual()
    size, block = (
        4 * sum(p.numel() for p in module.parameters()) for module in (model, model.blocks[0])
    )
    activations = 4 * BATCH // RANKS * BLOCKS * 11 * WIDTH
    needed = (1 + 1 + 2 + K + 2) * size // RANKS + block + activations
    worst = max(Mesh.create().world.all_gather_object(peak[0] - idle))
    if dist.get_rank() == 0:
        detail = f"{worst / 1e6:,.0f} MB against {needed / 1e6:,.0f} MB, of {size // 4:,} weights"
        report("The worst rank's peak, against what it must hold", f"{worst / needed:.2f}×", detail)


def speed(folder: Path) -> None:
    config, mesh = prepared(folder), Mesh.create()
    data = open_data(config).on(torch.device("cpu"))
    task = build_task(None, data.shards.spec)
    trainer = build_trainer(config, data, task, mesh, folder_of(config), Reporter())
    trainer.parallel.regroup(mesh.replicas)
    aggregator = next(hook.aggregator for hook in trainer.hooks if hasattr(hook, "aggregator"))

    def ours() -> None:
        return_freed_buffers()
        for batch in trainer.batches(0, BATCH, mesh.world.rank, RANKS, 0):
            trainer.train_step(batch)
        aggregator.collect()
        dist.barrier()

    model, batches = Residual(), list(trainer.batches(0, BATCH, mesh.world.rank, RANKS, 0))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh.device_mesh("cpu"))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def bare() -> None:
        return_freed_buffers(32 << 20)  # where glibc's own threshold ends up
        for batch in batches:
            nn.functional.cross_entropy(model(batch["x"]), batch["y"]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
        dist.barrier()

    seconds = medians({"ours": ours, "bare": bare}, 5)
    if dist.get_rank() == 0:
        detail = f"{seconds['ours'] / STEPS:.2f} s a step against {seconds['bare'] / STEPS:.2f} s"
        what = f"Throughput against a bare loop, collecting every {STEPS} steps"
        report(what, f"{seconds['bare'] / seconds['ours']:.2f}", detail)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["memory", "speed"])
    only = parser.parse_args().only
    if only != "speed":
        with tempfile.NamedTemporaryFile(suffix=".safetensors") as file:
            safetensors.torch.save_file(Residual().state_dict(), file.name)
            on_ranks(RANKS, memory, file.name)
    if only != "memory":
        on_ranks(RANKS, speed)


if __name__ == "__main__":
    main()
