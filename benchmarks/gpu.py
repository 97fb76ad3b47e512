"""All that checks and measures the GPU path, in one command that needs neither Ray nor a network.

    python -m benchmarks.gpu [--device cpu] [--out gpu-report.md]

It runs the tests, trains whole runs with BatchNorm, and times SWAG beside a plain PyTorch version.
`--device cpu` rehearses the same steps at a small size.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks.measure import command, medians, network, nudge
from swag_dist import SWAG, Predictor

RANK, DRAWS = 20, 30
Row = tuple[str, str, str]  # what, our figure, and what it is compared with


class PlainSwag:
    """The paper's Algorithm 1, as one would write it in PyTorch."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.count, self.columns = model, 0, []
        self.mean = torch.zeros_like(parameters_to_vector(model.parameters()))
        self.square = self.mean.clone()

    def collect(self) -> None:
        weights, self.count = parameters_to_vector(self.model.parameters()), self.count + 1
        self.mean += (weights - self.mean) / self.count
        self.square += (weights.square() - self.square) / self.count
        self.columns = [*self.columns, weights - self.mean][-RANK:]

    def sample(self) -> torch.Tensor:
        deviation = (self.square - self.mean.square()).clamp_min(0).sqrt()
        z = torch.randn(len(self.columns), device=self.mean.device)
        low_rank = z @ torch.stack(self.columns) / (len(self.columns) - 1) ** 0.5
        return self.mean + 0.5**0.5 * (deviation * torch.randn_like(self.mean) + low_rank)


@torch.no_grad()
def library(device: str, weights: int) -> Iterator[Row]:
    model = network(weights).to(device)
    ours, offloaded, plain = SWAG(model, RANK), SWAG(model, RANK, offload=True), PlainSwag(model)
    for step in range(RANK + 1):
        nudge(model, step)
        for variant in (ours, offloaded, plain):
            variant.collect()
    torch.testing.assert_close(ours.posterior().mean, plain.mean)

    def row(what: str, ours, theirs, per: int = 1) -> Row:
        seconds = medians({"ours": ours, "plain": theirs}, 5)
        each, ratio = seconds["ours"] / per, seconds["plain"] * per / seconds["ours"]
        what = f"{what}, {weights / 1e6:g}M weights"
        return what, f"{1e3 * each:.2f} ms", f"{ratio:.1f}× as fast as plain PyTorch"

    yield row("Collect", ours.collect, plain.collect)
    yield row("Collect with `offload`", offloaded.collect, plain.collect)
    posterior = ours.posterior()
    out = posterior.sample_many(range(DRAWS))
    yield row(
        f"One of {DRAWS} draws",
        lambda: posterior.sample_many(range(DRAWS), out=out),
        plain.sample,
        DRAWS,
    )
    yield row(
        "One draw into the model",
        lambda: posterior.sample_into(model, 0),
        lambda: vector_to_parameters(plain.sample(), model.parameters()),
    )


def jobs(device: str, examples: int, folder: Path) -> Iterator[Row]:
    """Each image is noise with one brighter row, which says its class."""
    generator, side = np.random.default_rng(0), 32 if device == "cuda" else 12
    y = generator.integers(10, size=examples)
    x = generator.integers(160, size=(examples, 3, side, side), dtype=np.uint8)
    x[np.arange(examples), :, y] += 60
    np.savez(folder / "raw.npz", x=x, y=y)
    command("pack", folder / "raw.npz", "--out", folder / "packed")
    config = {
        "run": {"storage": str(folder)},
        "data": {"source": str(folder / "packed")},
        "model": "cnn",
        "train": {"epochs": 4, "batch_size": 256 if device == "cuda" else 32, "lr": 0.02},
        "swag": {"every": 0.25, "max_rank": 5},
        "evaluate": {"num_samples": 10, "scales": [], "batchnorm_examples": 256},
        "scaling": {"device": device},
        "tracking": {"enabled": False},
    }
    (folder / "job.yaml").write_text(json.dumps(config))
    fast = ["train.channels_last=true", "train.compile=true"]
    variants = {"plain": [], "fast": fast + ["train.precision=bf16"] * (device == "cuda")}
    for name, settings in variants.items():
        seconds, _ = command(
            "train", folder / "job.yaml", f"run.name={name}", *settings, "--no-ray"
        )
        speed = json.loads((folder / name / "speed.json").read_text())[-1]
        scores = json.loads((folder / name / "results.json").read_text())["test"]["swag_calibrated"]
        if scores["accuracy"] < 0.9:
            raise SystemExit(f"The {name} run learned too little: {scores}")
        yield (
            f"`train --no-ray {' '.join(settings)}`".replace(" `", "`"),
            f"{speed['examples_per_second']:,.0f} examples/s",
            f"{speed['data_wait_share']:.0%} waiting for data; NLL {scores['nll']:.3f}; {seconds:.0f} s in all",
        )
    predictors = {m: Predictor(folder / "plain", method=m, device=device) for m in ("swag", "swa")}
    seconds = medians(
        {
            m: lambda predictor=opened: predictor.predict(x[:256])
            for m, opened in predictors.items()
        },
        5,
    )
    ratio = f"{seconds['swag'] / seconds['swa']:.1f}× the time of one network"
    yield "Predict 256 images with 10 draws", f"{1e3 * seconds['swag']:.1f} ms", ratio


def tests(device: str) -> Iterator[Row]:
    words = [sys.executable, "-m", "pytest", "-q", "tests/cuda", "tests/core/distributed"]
    env = os.environ | {"SWAG_DIST_TEST_DEVICE": device}
    done = subprocess.run(words, env=env, text=True, stdout=subprocess.PIPE)
    if done.returncode:
        print(done.stdout)
    outcome = "FAILED" if done.returncode else "passed"
    yield "The CUDA and distributed tests", outcome, done.stdout.strip().rpartition("\n")[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    options, started = parser.parse_args(), time.perf_counter()
    device, on_gpu = options.device, options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU. To rehearse on the CPU: make test-gpu DEVICE=cpu")
    machine = "A rehearsal on the CPU"
    if on_gpu:
        machine = f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}"
    lines = [f"{machine}, torch {torch.__version__}", "", "| | Result | |", "|---|---|---|"]
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "ray.py").write_text("raise ImportError('This must work without Ray.')")
        os.environ["PYTHONPATH"] = os.pathsep.join([name, str(Path(__file__).parents[1])])
        parts = (
            tests(device),
            library(device, 25_000_000 if on_gpu else 1_000_000),
            jobs(device, 30_000 if on_gpu else 1500, Path(name)),
        )
        for row in (row for part in parts for row in part):
            lines.append(f"| {' | '.join(row)} |")
            print(lines[-1], flush=True)
            options.out.write_text("\n".join(lines) + "\n")
    print(f"Wrote {options.out} after {time.perf_counter() - started:.0f} s.")
    sys.exit(any("| FAILED |" in line for line in lines))


if __name__ == "__main__":
    main()
