"""Evaluation and start-up on Fashion-MNIST, beside plain torch and an empty Ray run.

    python -m benchmarks.job [evaluation] [start] [--device cuda] [--run CNN_RUN]

Only `start` needs Ray. Without --run, `evaluation` trains configs/fashion-cnn.yaml first.
"""

import argparse
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.measure import on_ranks, report
from swag_dist import Posterior
from swag_dist.core.distributed.mesh import Mesh
from swag_dist.inference.methods.context import TrainedJob
from swag_dist.training.config.load import load_config
from swag_dist.training.config.stored import open_run
from swag_dist.training.data.prepare import prepare_data
from swag_dist.training.data.shard_module import ShardDataModule
from swag_dist.training.reporter import Reporter
from swag_dist.training.sources import open_data
from swag_dist.training.tasks.registry import build_task

EMPTY_RUN = """
import pathlib, sys
from swag_dist.service.ray.cluster import connected
with connected(None, 2, False):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer
    folder = sys.argv[1]
    TorchTrainer(
        lambda: pathlib.Path(folder, "entered").touch(),
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=folder),
    ).fit()
"""


def own_device(kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(index := dist.get_rank() % torch.cuda.device_count())
    return torch.device("cuda", index)


def in_memory(data: ShardDataModule, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    (batch,) = data.loader(split).in_order(10**9)
    return batch["x"], batch["y"]


def evaluation(_: Path, uri: str, device: str) -> None:
    """The same 30 draws on the test set. The authors refresh each on all training examples."""
    run, config = open_run(uri)
    data, world = (
        open_data(config).on(own_device(device)),
        Mesh.create().world,
    )
    (x, _), (test, labels) = in_memory(data, "train"), in_memory(data, "test")
    dist.barrier()
    started = time.perf_counter()
    task = build_task(config.task, data.shards.spec)
    context = TrainedJob(data, task, run, world).context(Reporter())
    ((_, averaged, _),) = context.splits.blocks(context.draws(0.5), "test")
    ours, own_nll = time.perf_counter() - started, task.nll(averaged, labels.cpu()).mean()

    started = time.perf_counter()
    posterior, model, total = Posterior.load(run.posterior.uri), context.model, 0
    with torch.no_grad():
        for draw in range(world.rank, 30, world.size):
            posterior.sample_into(model, draw)
            torch.optim.swa_utils.update_bn(x.split(128), model)
            total += torch.cat([model.eval()(part).softmax(1) for part in test.split(128)])
    full_nll = nn.functional.nll_loss((world.sum(total) / 30).log(), labels)
    full = time.perf_counter() - started
    if world.rank == 0:
        detail = f"{ours:.0f} s against {full:.0f} s; NLL {own_nll:.4f} against {full_nll:.4f}"
        report("30 draws with BatchNorm, against a full refresh", f"{full / ours:.1f}×", detail)


def until(command: list[str], file: Path, *, interrupt: bool) -> tuple[float, float]:
    """Seconds until the file appears, and until the command has ended."""
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while not file.exists():
            if process.poll() is not None:
                raise SystemExit(f"This ended too early: {command}")
            time.sleep(0.02)
        appeared = time.perf_counter() - started
        if interrupt:
            process.send_signal(signal.SIGINT)
    return appeared, time.perf_counter() - started


def start() -> None:
    ours, empty = [], []
    with tempfile.TemporaryDirectory() as storage:
        prepare_data(load_config("fashion-mlp", [f"run.storage={storage}"]))
        for repeat in "abc":
            train = [
                "-m",
                "swag_dist",
                "train",
                "fashion-mlp",
                f"run.storage={storage}",
                f"run.name={repeat}",
            ]
            ours.append(until(train, Path(storage, repeat, "progress.json"), interrupt=True)[0])
            other = Path(storage, f"empty-{repeat}")
            empty.append(until(["-c", EMPTY_RUN, str(other)], other / "entered", interrupt=False))
    our_seconds, (entered, whole) = (
        statistics.median(ours),
        map(statistics.median, zip(*empty, strict=True)),
    )
    detail = f"{our_seconds:.1f} s against {whole:.1f} s, which enters its function after {entered:.1f} s"
    report(
        "To the first step, against an empty TorchTrainer run",
        f"{our_seconds / whole:.2f}× time",
        detail,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["evaluation", "start"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--run")
    options = parser.parse_args()
    if "evaluation" in options.parts:
        with tempfile.TemporaryDirectory() as storage:
            if not options.run:
                train = [
                    "train",
                    "fashion-cnn",
                    f"run.storage={storage}",
                    "tracking.enabled=false",
                    "--no-ray",
                ]
                subprocess.run(
                    [sys.executable, "-m", "swag_dist", *train], check=True, stdout=sys.stderr
                )
            on_ranks(2, evaluation, options.run or f"{storage}/fashion-cnn", options.device)
    if "start" in options.parts and options.device == "cpu":
        start()


if __name__ == "__main__":
    main()
