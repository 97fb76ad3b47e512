"""How much harm calibration does on small validation sets, at worst. It needs no Ray.

    python -m benchmarks.calibration

For each size it trains the digits example on 10 splits and seeds, and sets the test NLL of the
method that `predict` uses against that of uncalibrated `swag`.
"""

import contextlib
import io
import json
import statistics
import tempfile
from pathlib import Path

import torch

from benchmarks.measure import report
from swag_dist.cli.main import app


def harm(storage: str, size: int, seed: int) -> float:
    name = f"{size}-{seed}"
    settings = [f"run.storage={storage}", f"run.name={name}", "tracking.enabled=false"]
    settings += [f"data.validation={size}", f"data.seed={seed}", f"run.seed={seed}"]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        app(["train", "digits", *settings, "--no-ray"], standalone_mode=False)
    results = json.loads(Path(storage, name, "results.json").read_text())
    return results["test"][results["default_method"]]["nll"] - results["test"]["swag"]["nll"]


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as storage:
        for size in (20, 50, 100, 180, 300):
            harms = [harm(storage, size, seed) for seed in range(10)]
            what = f"{size} validation examples: NLL above swag's, at worst"
            report(what, f"{max(harms):+.3f}", f"on average {statistics.mean(harms):+.3f}")


if __name__ == "__main__":
    main()
