"""`fit` and `predict` with no setting changed, on 60 small and ordinary tables.

    python -m benchmarks.ordinary FOLDER [--only NAME ...] [--out FILE.csv]

FOLDER is `csv/` of Vincent Arel-Bundock's Rdatasets. `ordinary.tsv` names the tables, their targets, the
columns that give those away, and which third is held out: `random` rows, the `latest` by a column, or
`new` values of one. Each table is used as it is saved, with its `rownames`.

The comparison is a plain script on one-hot columns, without the `rownames`: a random forest and a linear model with a
cross-validated penalty. Each table takes the one that is better on its held-out rows, which favours the script.
The error is the RMSE or, for classes, the root of the Brier score.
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
from scipy import stats
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.preprocessing import StandardScaler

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


def _minus_brier(model: Any, x: Any, y: Any) -> float:
    """Unlike scikit-learn's own scorers, it takes a fold that lacks some classes."""
    truth = np.asarray(y)[:, None] == model.classes_
    return -float(((model.predict_proba(x) - truth) ** 2).sum(1).mean())


def plain_script(old: Path, new: Path, target: str, *, classes: bool) -> list[Any]:
    """The predictions of the forest, the linear model and the base rate. For classes they are tables of chances."""
    known, fresh = (pd.read_csv(file, dtype={target: str}) for file in (old, new))
    known = known.dropna(subset=target)
    x = pd.get_dummies(pd.concat([known, fresh]).drop(columns=[target, "rownames"]))
    x = x.fillna(x[: len(known)].median()).fillna(0).to_numpy(float)
    y = known[target].astype(str if classes else float)
    x, new_x = np.split(StandardScaler().fit(x[: len(y)]).transform(x), [len(y)])
    trees = {"n_estimators": 200, "min_samples_leaf": 2, "random_state": 0}
    if not classes:
        models = RandomForestRegressor(**trees), RidgeCV(np.logspace(-3, 4, 22))
        return [*(model.fit(x, y).predict(new_x) for model in models), y.mean()]
    penalties = {"C": np.logspace(-3, 2, 11)}
    linear = GridSearchCV(
        LogisticRegression(max_iter=1000),
        penalties,
        scoring=_minus_brier,
        cv=KFold(shuffle=True, random_state=0),
    )
    chances = [
        pd.DataFrame(model.fit(x, y).predict_proba(new_x), columns=np.unique(y))
        for model in (RandomForestClassifier(**trees), linear)
    ]
    return [*chances, pd.DataFrame([y.value_counts(normalize=True)] * len(new_x))]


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
        forest, linear, base = plain_script(old_file, new_file, case.target, classes=classes)
    truth = new[case.target].astype(str if classes else float).to_numpy()

    def error(guess: Any) -> float:
        if not classes:
            return float(np.mean((np.asarray(guess) - truth) ** 2) ** 0.5)
        misses = guess.reset_index(drop=True).sub(pd.get_dummies(truth, dtype=float), fill_value=0)
        return float((misses**2).sum(axis=1).mean() ** 0.5)

    chances = frame.filter(like="probability_").rename(columns=lambda name: name.partition("_")[2])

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
        "error": error(chances if classes else frame["mean"]),
        "classes": classes,
        "forest": error(forest),
        "linear": error(linear),
        "plain": min(error(forest), error(linear)),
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
    report("inside the 90% regions, mean", f"{found['inside'].mean():.1%}", "")
    report(
        "error over the script's, geometric mean",
        f"{stats.gmean(ratio):.3f}",
        f"lower on {(ratio < 1).sum()}",
    )
    is_far_behind = (ratio > 1.25) & (found["held_out"] == "random")
    report(
        "over 25% above it, of those held out at random",
        str(is_far_behind.sum()),
        " ".join(found["table"][is_far_behind]),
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
