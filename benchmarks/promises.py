"""Whether the promises hold on fresh data: the test error's interval, conformal regions and review.

    python -m benchmarks.promises simulate [--tables 42] [--trend]
    python -m benchmarks.promises public FOLDER

`simulate` makes small tables with rare classes and one of the `STRUCTURES`, and fits each with no
setting changed. It then predicts new rows, of new groups. With `--trend` the
target also follows a random walk, and the new rows are the next tenth of the time.

`public` fits those of the tables named below that FOLDER has. It says how each was split,
and how many of its held-out rows are `unseen`.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch
from scipy.stats import binom

from benchmarks.measure import report
from benchmarks.uci import run
from swag_dist import Predictor, SwagError
from swag_dist.training.data.options import SourceOptions
from swag_dist.training.data.packing import open_source

FRESH_ROWS, MAX_ERROR, MAX_DISTANCE = 8000, 0.2, 3.0
STRUCTURES = (
    "plain",
    "copies",
    "groups",
    "both",
    "replicates",  # few settings, each measured many times
    "counter",  # the rows are sorted by their target, and then numbered
    "numbered",  # groups whose id is 1, 2, 3 and so on
)
# A target that is a number names the last column of a file without a header.
PUBLIC = {
    "bank": "deposit", "credit": "default", "telescope": "Class", "satellite": "Class",
    "employee": "left", "juice": "Purchase", "titanic": "Survived", "insurance": "charges",
    "bike": "cnt", "diamond": "Price", "energy": "Heating Load", "house": "SalePrice",
    "parkinsons": "total_UPDRS", "pollution": "pm2.5", "california": "median_house_value",
    "penguins": "Species", "german": "21", "pima-indians-diabetes": "9", "phoneme": "6",
    "mammography": "7", "oil-spill": "50", "winequality-white": "12", "adult-train": "15",
    "abalone": "9", "housing": "14",
}  # fmt: skip


@dataclass(frozen=True)
class World:
    """Makes tables. The seed chooses the task, the structure, the size and how the target arises."""

    seed: int
    trend: bool = False

    @property
    def classes(self) -> int:
        """0 for a regression."""
        return (2, 3, 0)[self.seed % 3]

    @property
    def structure(self) -> str:
        return STRUCTURES[self.seed // 3 % len(STRUCTURES)]

    def tables(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The table that a user has, and fresh rows."""
        generator = np.random.default_rng(self.seed)
        weights, rows = generator.normal(size=(5, 3)), int(generator.integers(500, 3000))
        walk = generator.normal(0, 0.05, 1100).cumsum() * self.trend
        table = self._rows(generator, weights, rows, walk, range(1000))
        if self.structure in ("copies", "both"):
            table = table.loc[table.index.repeat(generator.geometric(0.6, len(table)))]
        fresh = self._rows(generator, weights, FRESH_ROWS, walk, range(1000, 1100))
        if self.structure == "counter":
            numbered = table.sort_values("y").assign(n=range(1, len(table) + 1))
            return numbered, fresh.assign(n=range(1, len(fresh) + 1))
        if self.structure == "numbered":
            return table, fresh.assign(subject=fresh["subject"] + table["subject"].max())
        return table.sample(frac=1, random_state=generator), fresh

    def _rows(
        self, generator: Any, weights: Any, count: int, walk: Any, days: range
    ) -> pd.DataFrame:
        is_grouped = self.structure in ("groups", "both", "numbered")
        sizes = generator.geometric(0.25, count) if is_grouped else np.ones(count, int)
        group = np.repeat(np.arange(count), sizes)[:count]
        spread = 0.2 if is_grouped else 0.0  # how far a row is from its group

        def shared(width: int) -> Any:
            return generator.normal(size=(count, width))[group] + spread * generator.normal(
                size=(count, width)
            )

        x, day = shared(5), generator.choice(days, count)[group]
        if self.structure == "replicates":
            x = np.sign(x)
        scores = 0.7 * x @ weights + shared(3)
        scores[:, 0] += walk[day]
        table = pd.DataFrame(x.round(4), columns=list("abcde"))
        if self.classes:  # the last class is rare
            scores[:, self.classes - 1] -= 1.3 * np.hypot(1, 0.7 * np.linalg.norm(weights))
            table["y"] = np.array(["first", "second", "third"])[scores[:, : self.classes].argmax(1)]
        else:
            table["y"] = (scores[:, 0] + 0.5 * x[:, 0] * shared(1)[:, 0]).round(4)
        if self.structure == "numbered":
            table["subject"] = group + 1
        elif is_grouped:
            table["patient_id"] = [f"P{number}" for number in group]
        if self.trend:
            table["date"] = (np.datetime64("2020-01-01") + day).astype(str)
        return table


def train(table: Path, target: str, folder: Path, *settings: str) -> Predictor:
    """Without drawing the report."""
    flags = ["--target", target, *["--no-header"] * target.isdigit()]
    where = [f"run.storage={folder}", "run.name=run", "tracking.enabled=false"]
    with mock.patch("swag_dist.service.report.figures.run_figures", return_value=[]):
        run("fit", table, *flags, *where, *settings)
    return Predictor(folder / "run")


def outcomes(world: World) -> Iterator[tuple[str, float]]:
    table, fresh = world.tables()
    with tempfile.TemporaryDirectory() as name:
        table.to_csv(file := Path(name, "table.csv"), index=False)
        predictor = train(file, "y", Path(name), "baselines.boosting=false")
        stated = json.loads(Path(name, "run/results.json").read_text())["error"][predictor.method]
        frame, truth = predictor.predict(fresh), fresh["y"].to_numpy()
        with suppress(SwagError):  # the validation rows can't show it
            frame = predictor.predict(fresh, max_error=MAX_ERROR if world.classes else MAX_DISTANCE)
    errors = frame["label"] != truth if world.classes else (frame["mean"] - truth).abs()
    error = errors.mean() if world.classes else np.sqrt(np.square(errors).mean())
    low, high = stated["interval"]
    yield f"the 95% interval holds the {stated['metric']}", low <= error <= high
    yield "rows are unseen", frame["unseen"].mean()
    if "conformal_set" in frame:
        sets = frame["conformal_set"].map(json.loads)
        covered = pd.Series([label in members for label, members in zip(truth, sets, strict=True)])
        yield "90% sets cover", covered.mean()
        yield (
            "90% sets cover the rarest class",
            covered[truth == fresh["y"].value_counts().idxmin()].mean(),
        )
        yield "share of the rarest class", fresh["y"].value_counts(normalize=True).min()
        yield "sets are empty", (sets.map(len) == 0).mean()
    elif "conformal_lower" in frame:
        yield (
            "90% intervals cover",
            fresh["y"].between(frame["conformal_lower"], frame["conformal_upper"]).mean(),
        )
    yield "--max-error is granted", "review" in frame
    wrong, rate = (errors, MAX_ERROR) if world.classes else (errors > MAX_DISTANCE, 0.1)
    passed = ~frame["review"] if "review" in frame else np.zeros(len(frame), bool)
    yield "--max-error is broken (at most 5%)", wrong[passed].mean() > rate
    if world.classes and "review" in frame:
        counts = wrong[passed].groupby(frame["label"]).agg(["sum", "count"])
        chances = binom.sf(counts["sum"] - 1, counts["count"], 1.5 * rate)
        yield "some predicted class has over 1.5 times the limit", (chances < 0.05).any()


def simulate(tables: int, trend: bool) -> None:
    rows = []
    for world in (World(seed, trend) for seed in range(tables)):
        rows += [(what, world.structure, float(value)) for what, value in outcomes(world)]
    for what, values in pd.DataFrame(rows, columns=["what", "structure", "value"]).groupby("what"):
        parts = ", ".join(
            f"{n} {v:.1%}" for n, v in values.groupby("structure")["value"].mean().items()
        )
        report(str(what), f"{values['value'].mean():.1%}", f"{len(values)} tables; {parts}")


def public(folder: Path) -> None:
    for name, target in PUBLIC.items():
        if not (file := folder / f"{name}.csv").exists():
            continue
        source = open_source(
            str(file),
            SourceOptions(
                target=[target], no_header=target.isdigit(), test_size=0.2, validation_size=0
            ),
        )
        rows = pd.read_csv(
            file, dtype=str, keep_default_na=False, header=None if target.isdigit() else 0
        )
        rows.columns = [str(column + 1) if target.isdigit() else column for column in rows]
        rows = rows[~rows[target].isin(["", "NA"])][source.assignment.owners["train"] > 0]
        with tempfile.TemporaryDirectory() as work:
            predictor = train(file, target, Path(work), "--test-size", "0.2", "train.epochs=2")
            unseen = predictor.predict(rows)["unseen"]
        form = source.spec.table
        report(
            name,
            f"{unseen.mean():.2%}",
            f"of {len(rows):,}; groups {form.groups}, time {form.time}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["simulate", "public"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--tables", type=int, default=42)
    parser.add_argument("--trend", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.what == "public":
        public(arguments.folder)
    else:
        simulate(arguments.tables, arguments.trend)


if __name__ == "__main__":
    main()
