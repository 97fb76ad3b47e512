"""What a prediction costs, in plain forward passes of the same model, on one thread.

    python -m benchmarks.prediction [large] [student] [head] [table] [--release DIR] [--device cuda]

`head` needs torchvision. `table` also times the code in DIR, a checkout of an earlier release.
The models are barely trained, which changes no timing.
"""

import argparse
import copy
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path
from statistics import median

import numpy as np
import torch
import yaml

from benchmarks.measure import command, medians, report
from swag_dist import Predictor

TIMER = """
import sys, time, pandas, swag_dist, torch
torch.set_num_threads(1)
predictor, frame = swag_dist.Predictor(sys.argv[1]), pandas.read_csv(sys.argv[2])[:1]
rows = {"a DataFrame": frame, "a dict": frame.to_dict("list")}
for line in sys.stdin:
    started = time.perf_counter()
    for _ in range(20):
        predictor.predict(rows[line.strip()])
    print((time.perf_counter() - started) / 20, flush=True)
"""


def trained(folder: Path, x: np.ndarray, **sections: dict) -> Path:
    folder.mkdir()
    np.savez(folder / "raw.npz", x=x, y=np.arange(len(x)) % 10)
    sizes = ["--validation-size", 30, "--test-size", 2]
    command("pack", folder / "raw.npz", "--out", folder / "packed", *sizes)
    config = {
        "run": {"storage": str(folder)},
        "data": {"source": str(folder / "packed")},
        "train": {"epochs": 2, "batch_size": 16, "lr": 0.001},
        "swag": {"start_epoch": 0, "every": 0.25, "max_rank": 5},
        "evaluate": {"scales": [], "batchnorm_examples": 16, "familiar_level": None},
        "tracking": {"enabled": False},
    }
    config = {key: config.get(key, {}) | sections.get(key, {}) for key in config | sections}
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    command("train", folder / "run.yaml", "--no-ray")
    return folder / "run"


@torch.no_grad()
def in_passes(what: str, run: Path, method: str, x: np.ndarray, device: str, copies: int) -> None:
    """The plain passes take turns among `copies` of the model, so that no cache holds its weights."""
    predictor = Predictor(run, method=method, device=device, trust_code=True)
    started = time.perf_counter()
    predictor.predict(x)
    first = time.perf_counter() - started
    opened = predictor.stored
    models = cycle([copy.deepcopy(opened.model) for _ in range(copies)])
    batch = opened.preprocess({"x": x})["x"]
    seconds = medians(
        {
            "ours": lambda: predictor.predict(x),
            "plain": lambda: [next(models)(batch) for _ in range(copies)],
        },
        15,
    )
    plain = seconds["plain"] / copies
    detail = (
        f"{1e3 * seconds['ours']:.1f} ms against {1e3 * plain:.2f} ms; first call {first:.2f} s"
    )
    report(what, f"{seconds['ours'] / plain:.2f} passes", detail)


def table(folder: Path, release: Path | None) -> None:
    """Two processes take turns on one run, which the older code trains."""
    generator, here = np.random.default_rng(0), Path(__file__).parents[1]
    rows = [
        f"{','.join(f'{v:.3f}' for v in generator.normal(size=9))},{generator.choice(list('abc'))}"
        for _ in range(500)
    ]
    header = ",".join([*(f"x{i}" for i in range(8)), "y", "kind"])
    (csv := folder / "table.csv").write_text("\n".join([header, *rows]))

    def python(code: Path) -> dict:
        return {"env": os.environ | {"PYTHONPATH": str(code)}, "cwd": folder, "text": True}

    for words in (
        "pack table.csv --target y --out packed",
        "train tabular-regression data.source=packed run.name=t tracking.enabled=false --no-ray",
    ):
        line = [sys.executable, "-m", "swag_dist", *words.split()]
        subprocess.run(line, check=True, capture_output=True, **python(release or here))
    timer, pipes = [sys.executable, "-c", TIMER, "runs/t", csv], {"stdin": -1, "stdout": -1}
    timers = [subprocess.Popen(timer, **pipes, **python(code)) for code in (here, release or here)]
    for form in ("a DataFrame", "a dict"):
        seconds: list[list[float]] = [[], []]
        for _ in range(31):
            for process, times in zip(timers, seconds, strict=True):
                print(form, file=process.stdin, flush=True)
                times.append(float(process.stdout.readline()))
        ours, theirs = (median(durations[1:]) for durations in seconds)
        ratio = f"{theirs / ours:.1f}× as fast" if release else ""
        detail = f"{1e3 * ours:.2f} ms" + (f" against {1e3 * theirs:.2f} ms" if release else "")
        report(f"One row of a table of 9 columns, as {form}", ratio, detail)
    for process in timers:
        process.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["large", "student", "head", "table"])
    parser.add_argument("--release", type=Path)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    generator, device = np.random.default_rng(0), options.device
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if "large" in options.parts:
            x = generator.normal(size=(96, 1000)).astype(np.float32)
            run = trained(folder / "large", x, model={"args": {"hidden": [3000, 3000]}})
            in_passes("One row, 12M weights, 30 draws", run, "swag", x[:1], device, 30)
        if "student" in options.parts:
            x = generator.integers(256, size=(512, 28, 28), dtype=np.uint8)
            for model in ("mlp", "cnn"):
                run = trained(folder / model, x[:96], model={"name": model}, distill={"epochs": 1})
                in_passes(f"512 images, the {model}'s student", run, "swag_distilled", x, device, 1)
        if "head" in options.parts:
            x = generator.integers(256, size=(96, 3, 96, 96), dtype=np.uint8)
            model = {"name": "torchvision.models:resnet18", "args": {"num_classes": 10}}
            run = trained(folder / "head", x, model=model, swag={"parameters": ["fc"]})
            in_passes("32 images, ResNet-18's head, 30 draws", run, "swag", x[:32], device, 1)
        if "table" in options.parts:
            table(folder, options.release and options.release.absolute())


if __name__ == "__main__":
    main()
