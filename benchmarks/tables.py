"""Raw tables: the recipes beside gradient boosting, and the speed of `pack`.

    python -m benchmarks.tables quality FOLDER [--seeds 3] [--only ames]
    python -m benchmarks.tables speed [--release DIR]

FOLDER has penguins_raw.csv, housing.csv (Ames), and adult-train.csv and adult-test.csv. The recipes
run as they are. scikit-learn's HistGradientBoosting gets the same rows and columns, and its settings
and number of trees are chosen on the validation rows. `speed` also times the code in DIR, a checkout
of an earlier release.
"""

import argparse
import contextlib
import itertools
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import torch
from scipy import stats
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss

from benchmarks.measure import command, report
from benchmarks.uci import run
from swag_dist.data.options import SourceOptions
from swag_dist.data.packing import open_source

TABLES: dict[str, dict[str, Any]] = {
    "penguins": {"file": "penguins_raw.csv", "target": "Species"},
    "ames": {"file": "housing.csv", "target": "SalePrice", "log_target": True},
    "adult": {"file": "adult-train.csv", "target": "15", "test": "adult-test.csv"},
}
LEAVES, RATES, TREES = (6, 31), (0.05, 0.15), 300

Part = tuple[pd.DataFrame, Any]  # features and targets


def ours(folder: Path, table: dict[str, Any], seed: int) -> dict[str, float]:
    flags = ["--target", table["target"], "--seed", seed]
    flags += ["--log-target"] if "log_target" in table else []
    flags += ["--no-header", "--test", folder / table["test"]] if "test" in table else []
    recipe = "tabular-regression" if "log_target" in table else "tabular-classification"
    with tempfile.TemporaryDirectory() as work:
        run("pack", folder / table["file"], *flags, "--out", f"{work}/packed")
        settings = [f"data.source={work}/packed", f"run.storage={work}", f"run.seed={seed}"]
        run("train", recipe, *settings, "tracking.enabled=false", "--no-ray")
        results = json.loads(Path(work, recipe, "results.json").read_text())
    own = results["test"]["swag_calibrated"]
    kept = ("nll", "rmse", "coverage_95") if "rmse" in own else ("nll", "accuracy")
    return {name: own[name] for name in kept} | {
        "conformal": results["conformal"]["swag_calibrated"]["coverage"]
    }


def same_splits(folder: Path, table: dict[str, Any], seed: int) -> list[Part]:
    """The training, validation and test rows that `pack` makes, with the columns that it keeps."""
    test = folder / table["test"] if "test" in table else None
    options = SourceOptions(
        target=[table["target"]], no_header=bool(test), log_target="log_target" in table, seed=seed
    )
    source = open_source(str(folder / table["file"]), replace(options, test=test and str(test)))
    if test:
        names, files = [str(number) for number in range(1, 16)], (folder / table["file"], test)
        read = [pd.read_csv(f, names=names, na_values="?", skipinitialspace=True) for f in files]
        rows = pd.concat(read, ignore_index=True)
        rows["15"] = rows["15"].str.rstrip(".")
    else:
        rows = pd.read_csv(folder / table["file"])
    owners = np.concatenate(list(source.assignment.owners.values()))
    x = rows[source.spec.input_names]
    if "Date Egg" in x:
        x["Date Egg"] = pd.to_datetime(x["Date Egg"]).astype("int64")
    x = x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))
    y = rows[table["target"]].to_numpy()
    return [(x[owners == split], y[owners == split]) for split in range(3)]


def tuned(kind: Any, train: Part, validation: Part, seed: int) -> Any:
    models = [
        kind(
            learning_rate=rate,
            max_leaf_nodes=leaves,
            max_iter=TREES,
            early_stopping=True,
            random_state=seed,
        ).fit(*train, X_val=validation[0], y_val=validation[1])
        for leaves, rate in itertools.product(LEAVES, RATES)
    ]
    return max(models, key=lambda model: model.validation_score_[-1])


def threshold(scores: Any) -> float:
    """That of split conformal prediction at 90%."""
    return np.sort(scores)[min(len(scores), int(np.ceil(0.9 * (len(scores) + 1)))) - 1]


def boosted_classes(parts: list[Part], seed: int) -> dict[str, float]:
    model, (x, y) = tuned(HistGradientBoostingClassifier, *parts[:2], seed), parts[2]
    scores = [
        1 - model.predict_proba(own)[np.arange(len(own)), model.classes_.searchsorted(labels)]
        for own, labels in parts[1:]
    ]
    return {
        "nll": log_loss(y, model.predict_proba(x), labels=model.classes_),
        "accuracy": model.score(x, y),
        "conformal": np.mean(scores[1] <= threshold(scores[0])),
    }


def boosted_prices(parts: list[Part], seed: int) -> dict[str, float]:
    """A log-normal around the trees' prediction, as wide as their validation errors."""
    logs = [(x, np.log(y.astype(float))) for x, y in parts]
    model = tuned(HistGradientBoostingRegressor, *logs[:2], seed)
    held_out, errors = (np.abs(y - model.predict(x)) for x, y in logs[1:])
    std, (x, y) = np.sqrt(np.mean(held_out**2)), parts[2]
    predicted = stats.lognorm(std, scale=np.exp(model.predict(x)))
    return {
        "nll": -predicted.logpdf(y).mean(),
        "rmse": np.sqrt(np.mean((y - predicted.mean()) ** 2)),
        "coverage_95": np.mean(errors <= 1.96 * std),
        "conformal": np.mean(errors <= threshold(held_out)),
    }


def quality(folder: Path, names: list[str], seeds: int) -> None:
    torch.set_num_threads(1)
    for name in names:
        table, rows = TABLES[name], {}
        boosted = boosted_prices if "log_target" in table else boosted_classes
        for seed in range(seeds):
            rows["swag_calibrated", seed] = ours(folder, table, seed)
            rows["boosting", seed] = boosted(same_splits(folder, table, seed), seed)
        frame = pd.DataFrame(rows).T.sort_index()
        print(name, frame.round(4), frame.groupby(level=0).mean().round(4), sep="\n", flush=True)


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


def _mb(size: int) -> str:
    return f"from {size / 1e6:,.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["quality", "speed"])
    parser.add_argument("folder", type=Path, nargs="?", default=Path())
    parser.add_argument("--only", choices=TABLES, nargs="+", default=list(TABLES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--release", type=Path)
    options = parser.parse_args()
    if options.part == "quality":
        quality(options.folder, options.only, options.seeds)
    else:
        speed(options.release)


if __name__ == "__main__":
    main()
