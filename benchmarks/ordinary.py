"""`fit` and `predict` with no setting changed, on 60 small and ordinary tables.

    python -m benchmarks.ordinary FOLDER [--only NAME ...] [--out FILE.csv]

FOLDER is `csv/` of Vincent Arel-Bundock's Rdatasets. `ordinary.tsv` names the tables, their targets, the
columns that give those away, and which third is held out: `random` rows, the `latest` by a column, or
`new` values of one. Each table is used as it is saved, with its `rownames`.

The comparison is a plain script: a random forest on one-hot columns, without the `rownames`.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from benchmarks.measure import report
from benchmarks.promises import train
from swag_dist import Predictor

LEVELS = (0.2, 0.4, 0.6, 0.8)  # of central intervals


def held_out(table: pd.DataFrame, how: str) -> Any:
    kind, _, column = how.partition(":")
    generator = np.random.default_rng(0)
    if kind == "random":
        return generator.permutation(len(table)) < len(table) // 3
    if kind == "latest":
        times = table[column].astype(float)
        return (times > times.quantile(2 / 3)).to_numpy()
    values = generator.permutation(table[column].unique())
    return table[column].isin(values[: len(values) // 3]).to_numpy()


def split(folder: Path, case: Any) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The training and the held-out rows, as text."""
    table = pd.read_csv(folder / f"{case.table}.csv", dtype=str, keep_default_na=False)
    table = table.drop(columns=case.drop.split(",") if case.drop else [])
    is_held = held_out(table, case.held_out)
    return table[~is_held], table[is_held & ~table[case.target].isin(["", "NA"])]


def plain_script(old: Path, new: Path, target: str, *, classes: bool) -> tuple[Any, Any]:
    """Its predictions, and the base rate's."""
    known, fresh = (pd.read_csv(file, dtype={target: str}) for file in (old, new))
    known = known.dropna(subset=target)
    x = pd.get_dummies(pd.concat([known, fresh]).drop(columns=[target, "rownames"]))
    x, y = x.fillna(x.median()).to_numpy(float), known[target].astype(str if classes else float)
    forest = (RandomForestClassifier if classes else RandomForestRegressor)(
        200, min_samples_leaf=2, random_state=0
    )
    predicted = forest.fit(x[: len(y)], y).predict(x[len(y) :])
    return predicted, y.mode()[0] if classes else y.mean()


def outcome(folder: Path, case: Any) -> dict[str, Any]:
    old, new = split(folder, case)
    with tempfile.TemporaryDirectory() as work:
        old.to_csv(old_file := Path(work, "old.csv"), index=False)
        new.to_csv(new_file := Path(work, "new.csv"), index=False)
        started = time.process_time()
        classes = bool(train(old_file, case.target, Path(work)).spec.classes)
        seconds = time.process_time() - started
        ends = (
            [] if classes else [round(0.5 + s * level / 2, 2) for level in LEVELS for s in (-1, 1)]
        )
        frame = Predictor(Path(work, "run"), quantiles=ends).predict(new_file)
        plain, base = plain_script(old_file, new_file, case.target, classes=classes)
    truth = new[case.target].astype(str if classes else float).to_numpy()

    def error(guess: Any) -> float:
        return float(np.mean(guess != truth) if classes else np.mean((guess - truth) ** 2) ** 0.5)

    central = {}
    if classes:
        sets = frame["conformal_set"].map(json.loads)
        inside = np.array([label in found for label, found in zip(truth, sets, strict=True)])
    else:
        inside = (frame["conformal_lower"] <= truth) & (truth <= frame["conformal_upper"])
        for level, low, high in zip(LEVELS, ends[::2], ends[1::2], strict=True):
            holds = (frame[f"quantile_{low}"] <= truth) & (truth <= frame[f"quantile_{high}"])
            central[f"central_{level}"] = holds[~frame["unfamiliar"]].mean()
    spread = frame["confidence"].std() if classes else frame["mean"].std() / truth.std()
    return {
        "table": case.table,
        "held_out": case.held_out,
        "error": error(frame["label" if classes else "mean"].to_numpy()),
        "plain": error(plain),
        "base_rate": error(base),
        "is_constant": bool(spread < 1e-3),
        "inside": inside.mean(),
        "flagged": frame["unfamiliar"].mean(),
        "inside_or_flagged": (inside | frame["unfamiliar"]).mean(),
        "seconds": seconds,
    } | central


def summarise(found: pd.DataFrame) -> None:
    is_latest = found["held_out"].str.startswith("latest")
    safe, ratio = found["inside_or_flagged"], (found["error"] + 1e-9) / (found["plain"] + 1e-9)
    lost = found["is_constant"] & (found["plain"] < found["base_rate"])
    report(
        "constant, where the script beats the base rate",
        str(lost.sum()),
        " ".join(found["table"][lost]),
    )
    report(
        "inside or flagged, mean", f"{safe[~is_latest].mean():.1%}", f"{(~is_latest).sum()} tables"
    )
    report(
        "inside or flagged, least",
        f"{safe[~is_latest].min():.1%}",
        found["table"][safe[~is_latest].idxmin()],
    )
    for row in found[is_latest].itertuples():
        report(
            f"the latest rows of {row.table}",
            f"{row.inside_or_flagged:.1%}",
            f"{row.flagged:.0%} flagged",
        )
    report(
        "error over the script's, median", f"{ratio.median():.2f}", f"lower on {(ratio < 1).sum()}"
    )
    report(
        "over 25% above the script's",
        str((ratio > 1.25).sum()),
        " ".join(found["table"][ratio > 1.25]),
    )
    for level in LEVELS:
        held = found[f"central_{level}"][found["held_out"] == "random"].dropna()
        report(
            f"central {level:.0%} intervals hold",
            f"{held.mean():.1%}",
            f"{held.min():.0%} to {held.max():.0%}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", help="tables such as MASS/quine")
    parser.add_argument("--out", type=Path, help="a CSV file for each table's figures")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cases = pd.read_csv(Path(__file__).with_suffix(".tsv"), sep="\t", keep_default_na=False)
    rows = []
    for case in cases.itertuples():
        if case.table in (arguments.only or [case.table]):
            rows.append(outcome(arguments.folder, case))
            if arguments.out:
                pd.DataFrame(rows).to_csv(arguments.out, index=False)
    summarise(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
