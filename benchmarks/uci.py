"""Test log-likelihood on UCI tables, of SWAG on a plain MLP with SGD.

    python -m benchmarks.uci FOLDER

FOLDER has a folder for each table, with `data.txt` (no header, the target last) and
`index_test_N.txt` for N = 0 to 4. For each split, the candidate with the lowest validation NLL is
the one whose test result counts.
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from swag_dist.cli.main import app

CANDIDATES = [["train.lr=0.005"], ["train.lr=0.002", "train.weight_decay=1e-4"]]
STEPS = 25_000  # 200 epochs are cut to about this many steps
CONFIG = """
task: regression
model: {name: mlp, args: {hidden: [50]}}  # as in the published figures
train: {batch_size: 32, weight_decay: 1e-3, schedule: constant, clip_norm: 5, validate_every: 10}
swag: {every: 2}
"""


def run(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        app([str(argument) for argument in arguments], standalone_mode=False)


def one_split(table: Path, split: int, work: Path) -> dict[str, float]:
    rows = pd.DataFrame(np.loadtxt(table / "data.txt")).add_prefix("column")
    test = np.loadtxt(table / f"index_test_{split}.txt", dtype=int)
    rows.drop(index=test).to_parquet(work / "train.parquet")
    rows.loc[test].to_parquet(work / "test.parquet")
    files = [work / "train.parquet", "--test", work / "test.parquet", "--out", work / "packed"]
    run("pack", *files, "--target", rows.columns[-1], "--task", "regression")
    epochs = min(200, STEPS * 32 // len(rows))
    common = [f"data.source={work / 'packed'}", f"run.storage={work}", "tracking.enabled=false"]
    (work / "mlp.yaml").write_text(CONFIG)
    common += [f"train.epochs={epochs}", f"swag.start_epoch={epochs * 3 // 5}", "--no-ray"]
    results = []
    for index, candidate in enumerate(CANDIDATES):
        run("train", work / "mlp.yaml", f"run.name={index}", *candidate, *common)
        results.append(json.loads((work / f"{index}/results.json").read_text()))
    chosen = min(results, key=lambda result: result["validation"]["swag_calibrated"]["nll"])
    metrics = chosen["test"]["swag_calibrated"]
    return {
        "log-likelihood": -metrics["nll"],
        "rmse": metrics["rmse"],
        "coverage_95": metrics["coverage_95"],
        "swag, uncalibrated": -chosen["test"]["swag"]["nll"],
        "swa_temperature": -chosen["test"]["swa_temperature"]["nll"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    torch.set_num_threads(1)
    for table in sorted(file.parent for file in parser.parse_args().folder.glob("*/data.txt")):
        splits = []
        for split in range(5):
            with tempfile.TemporaryDirectory() as work:
                splits.append(one_split(table, split, Path(work)))
        print(table.name, pd.DataFrame(splits).agg(["mean", "std"]).round(3), sep="\n", flush=True)


if __name__ == "__main__":
    main()
