"""The cost of tables: of `pack`, of `fit` on a million rows beside gradient boosting, and of a small one.

    python -m benchmarks.tables speed [--release DIR]
    python -m benchmarks.tables million
    python -m benchmarks.tables small --table insurance.csv --target charges

`speed` also times the code in DIR, a checkout of an earlier release. `million` makes a table whose
target has thresholds, products and categories, and scores both sides on 50,000 further rows.
`small` measures the whole command's CPU time, and what the trees add to predicting one row.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss

from benchmarks.measure import command, medians, report
from swag_dist import Predictor


def write_table(path: Path, rows: int) -> None:
    """Twenty columns: 16 of numbers, 3 of categories, and the target."""
    generator = np.random.default_rng(0)
    columns = {f"x{index}": generator.normal(size=rows).round(5) for index in range(16)}
    words = np.array(["north", "south", "east", "west", "centre"])
    columns |= {f"c{index}": generator.choice(words, rows) for index in range(3)}
    columns["y"] = generator.normal(size=rows).round(5)
    pyarrow.csv.write_csv(pa.table(columns), path, pyarrow.csv.WriteOptions(quoting_style="none"))


def speed(release: Path | None) -> None:
    with tempfile.TemporaryDirectory() as work:

        def pack(rows: int, code: Path | None = None) -> tuple[float, int]:
            if not (path := Path(work, f"{rows}.csv")).exists():
                write_table(path, rows)
            out = Path(tempfile.mkdtemp(dir=work), "packed")
            with contextlib.chdir(code or "."):  # python -m takes the package from there
                return command("pack", path, "--target", "y", "--out", out)

        (seconds, peak), (_, more) = pack(1_000_000), pack(4_000_000)
        report("Peak memory at 4 million rows, against 1 million", f"{more / peak:.2f}×", _mb(peak))
        before = pack(1_000_000, release)[0] if release else None
        ratio = f"{before / seconds:.1f}× as fast" if before else ""
        detail = f"{seconds:.1f} s" + (f" against {before:.0f} s" if before else "")
        report("Packing a million rows of 20 columns", ratio, detail)


def structured(rows: int, seed: int) -> pd.DataFrame:
    generator = np.random.default_rng(seed)
    x, shop = generator.normal(size=(rows, 16)).round(4), generator.integers(60, size=rows)
    score = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + 1.5 * ((x[:, 3] > 0.5) & (x[:, 4] < 0))
    score += np.abs(x[:, 5]) + np.cos(shop) * (1 + x[:, 6]) - 1
    table = (
        pd.DataFrame(x)
        .add_prefix("x")
        .assign(shop=pd.Categorical(shop).rename_categories("s{}".format))
    )
    return table.assign(y=np.where(score > generator.logistic(size=rows), "yes", "no"))


def million() -> None:
    train, test = structured(1_000_000, 0), structured(50_000, 1)
    with tempfile.TemporaryDirectory() as work:
        train.to_parquet(file := f"{work}/t.parquet")
        seconds, peak = command(
            "fit", file, "--target", "y", f"run.storage={work}", "tracking.enabled=false"
        )
        ours = log_loss(test["y"], Predictor(f"{work}/t").predict(test)["probability_yes"])
    trees = HistGradientBoostingClassifier(max_iter=1000, random_state=0)
    trees.fit(train.drop(columns="y"), train["y"])
    theirs = log_loss(test["y"], trees.predict_proba(test.drop(columns="y")))
    report(
        "NLL against HistGradientBoosting",
        f"{ours / theirs:.3f}×",
        f"{ours:.4f} against {theirs:.4f}",
    )
    report("fit on a million rows", f"{seconds:.0f} s", f"{peak / 1e6:,.0f} MB")


def _cpu_seconds(*arguments: object) -> float:
    before = os.times()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    after = os.times()
    return after.children_user + after.children_system - sum(before[2:4])


def small(table: Path, target: str) -> None:
    imports = min(_cpu_seconds("-c", "import torch, sklearn") for _ in range(3))
    with tempfile.TemporaryDirectory() as work:
        fit = ["-m", "swag_dist", "fit", table, "--target", target, f"run.storage={work}"]
        for name, settings in (("tracked", []), ("untracked", ["tracking.enabled=false"])):
            seconds = _cpu_seconds(*fit, f"run.name={name}", *settings)
            detail = f"{seconds:.1f} s against {imports:.1f} s"
            report(f"CPU time, {name}, against the imports", f"{seconds / imports:.1f}×", detail)
        row = pd.read_csv(table).head(1).to_dict("records")
        predictors = {
            method: Predictor(f"{work}/tracked", method=method)
            for method in ("blend", "multiswag_calibrated")
        }
        blend, network = medians(
            {method: partial(each.predict, row) for method, each in predictors.items()}, 300
        ).values()
    detail = f"{1000 * blend:.1f} ms against {1000 * network:.1f} ms"
    report("One row of the blend, against its network", f"{blend / network:.2f}×", detail)


def _mb(size: int) -> str:
    return f"from {size / 1e6:,.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "million", "small"])
    parser.add_argument("--release", type=Path)
    parser.add_argument("--table", type=Path)
    parser.add_argument("--target")
    options = parser.parse_args()
    if options.part == "million":
        million()
    elif options.part == "small":
        small(options.table, options.target)
    else:
        speed(options.release)


if __name__ == "__main__":
    main()
