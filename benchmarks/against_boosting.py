"""`swag-dist fit` with nothing set, against bagged CatBoost, on public tables.

    pip install catboost
    python -m benchmarks.against_boosting FOLDER [--splits 3] [--only german ...] [--sides ours]

FOLDER has the files that `TABLES` names: those without a header from jbrownlee/Datasets, california.csv
from ageron/data, and the others from pycaret/datasets. Copies of rows are dropped, and a random quarter
is tested. CatBoost has its defaults, as five models that each stop early on a fold. Its temperature or
variance, and its conformal thresholds, are fitted out of fold. Each result is kept in FOLDER/scores.
"""

import argparse
import json
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import optimize, special, stats
from sklearn.model_selection import KFold, StratifiedKFold, train_test_split

from benchmarks.uci import run
from swag_dist import Classification, Predictor
from swag_dist.inference.calibration.conformal import Conformal, conformal_threshold
from swag_dist.training.data.kinds.arrays import Arrays


class Table(NamedTuple):
    """A file's target, or None for the last column of one without a header."""

    task: str
    target: str | None = None
    drop: tuple[str, ...] = ()  # ids, free text, and what gives the target away


TABLES = {
    "german": Table("classification"),
    "pima-indians-diabetes": Table("classification"),
    "phoneme": Table("classification"),
    "mammography": Table("classification"),
    "winequality-white": Table("classification"),
    "adult-train": Table("classification"),
    "satellite": Table("classification", "Class"),
    "telescope": Table("classification", "Class"),
    "juice": Table("classification", "Purchase", ("Id",)),
    "titanic": Table("classification", "Survived", ("PassengerId", "Name", "Ticket", "Cabin")),
    "abalone": Table("regression"),
    "housing": Table("regression"),
    "insurance": Table("regression", "charges"),
    "diamond": Table("regression", "Price"),
    "energy": Table("regression", "Heating Load", ("Cooling Load",)),
    "concrete": Table("regression", "strength"),
    "california": Table("regression", "median_house_value"),
}
LEVEL, FOLDS = 0.9, 5
# The CRPS of both sides is the mean pinball loss at these levels, doubled.
QUANTILES = (np.arange(200) + 0.5) / 200
Scores = dict[str, float]


def read(folder: Path, name: str, table: Table) -> pd.DataFrame:
    """With the target as `y`."""
    header = None if table.target is None else 0
    rows = pd.read_csv(folder / f"{name}.csv", header=header, na_values="?", skipinitialspace=True)
    rows = rows.drop(columns=list(table.drop)).rename(
        columns={table.target or rows.columns[-1]: "y"}
    )
    rows = rows.rename(columns=lambda name: name if isinstance(name, str) else f"x{name}")
    rows = rows.dropna(subset="y").drop_duplicates().reset_index(drop=True)
    if table.task == "classification":
        rows["y"] = "c" + rows["y"].astype(str).str.strip("'")
    return rows


def class_scores(probabilities: Any, sets: Any, y: Any) -> Scores:
    rows = np.arange(len(y))
    return {
        "loss": -np.log(probabilities[rows, y].clip(1e-12)).mean(),
        "error": (probabilities.argmax(1) != y).mean(),
        "coverage": sets[rows, y].mean(),
        "size": sets.sum(1).mean(),
    }


def number_scores(mean: Any, quantiles: Any, lower: Any, upper: Any, y: Any) -> Scores:
    above = y[:, None] - quantiles
    return {
        "loss": 2 * np.maximum(QUANTILES * above, (QUANTILES - 1) * above).mean(),
        "error": np.sqrt(np.mean((y - mean) ** 2)),
        "coverage": np.mean((lower <= y) & (y <= upper)),
        "size": np.mean(upper - lower),
    }


def _bagged(
    make: Any, folds: Any, train: pd.DataFrame, y: Any, test: pd.DataFrame
) -> tuple[Any, Any, Scores]:
    """The predictions out of fold, those of each model for the test rows, and the CPU time."""
    words = list(train.drop(columns="y").select_dtypes(exclude="number"))
    x, new = (part.drop(columns="y").fillna(dict.fromkeys(words, "none")) for part in (train, test))
    rows, held_out, tested, started = [], [], [], time.process_time()
    for fit, stop in folds.split(x, y):
        model, stopping = make(), (x.iloc[stop], y[stop])
        model.fit(
            x.iloc[fit], y[fit], cat_features=words, eval_set=stopping, early_stopping_rounds=100
        )
        predict = getattr(model, "predict_proba", model.predict)
        rows.append(stop)
        held_out.append(predict(x.iloc[stop]))
        tested.append(predict(new))
    cost = {"seconds": time.process_time() - started}
    return np.concatenate(held_out)[np.concatenate(rows).argsort()], np.array(tested), cost


def _catboost_numbers(make: Any, train: pd.DataFrame, test: pd.DataFrame, seed: int) -> Scores:
    """With one variance for all rows, or a predicted one: whichever has the lower CRPS out of fold."""
    y, truth, found = train["y"].to_numpy(float), test["y"].to_numpy(float), {}
    for loss in ("RMSE", "RMSEWithUncertainty"):
        folds = KFold(FOLDS, shuffle=True, random_state=seed)
        held_out, tested, cost = _bagged(partial(make, loss_function=loss), folds, train, y, test)
        if loss == "RMSE":
            held_out, tested = (
                np.stack([values, np.ones_like(values)], -1) for values in (held_out, tested)
            )
        errors = np.abs(y - held_out[:, 0]) / held_out[:, 1] ** 0.5
        reach = conformal_threshold(torch.from_numpy(errors), LEVEL)

        def scores(predicted: Any, truth: Any, factor: float, reach: float = reach) -> Scores:
            mean, std = predicted[:, 0], predicted[:, 1] ** 0.5
            quantiles = mean[:, None] + np.outer(factor * std, stats.norm.ppf(QUANTILES))
            return number_scores(mean, quantiles, mean - reach * std, mean + reach * std, truth)

        factors = np.sqrt(np.mean(errors**2)) * np.geomspace(0.25, 1.2, 12)
        crps, factor = min((scores(held_out, y, factor)["loss"], factor) for factor in factors)
        found[crps] = cost | scores(tested.mean(0), truth, factor)
    return found[min(found)]


def catboost(train: pd.DataFrame, test: pd.DataFrame, task: str, seed: int) -> Scores:
    from catboost import CatBoostClassifier, CatBoostRegressor

    settings = {
        "thread_count": 1,
        "verbose": False,
        "allow_writing_files": False,
        "random_seed": seed,
    }
    if task == "regression":
        return _catboost_numbers(partial(CatBoostRegressor, **settings), train, test, seed)
    classes, folds = np.unique(train["y"]), StratifiedKFold(FOLDS, shuffle=True, random_state=seed)
    y, truth = (classes.searchsorted(part["y"]) for part in (train, test))
    held_out, tested, cost = _bagged(partial(CatBoostClassifier, **settings), folds, train, y, test)

    def tempered(probabilities: Any, temperature: float) -> Any:
        return special.softmax(np.log(probabilities) / temperature, 1)

    def scores_of(temperature: float) -> Any:
        return tempered(held_out, temperature)[np.arange(len(y)), y]

    best = optimize.minimize_scalar(
        lambda temperature: -np.log(scores_of(temperature)).mean(), bounds=(0.2, 5)
    ).x
    rules = Classification(Arrays(inputs={}, classes=classes.tolist()))
    conformal = Conformal.fit("classes", LEVEL, rules, *map(torch.tensor, (1 - scores_of(best), y)))
    probabilities = tempered(tested.mean(0), best)
    sets = conformal.class_sets(torch.from_numpy(np.pad(probabilities, ((0, 0), (0, 1)))))
    return cost | class_scores(probabilities, sets.numpy(), truth)


def _scores_of(predictor: Predictor, test: pd.DataFrame, task: str) -> Scores:
    if task == "classification":
        frame, classes = predictor.predict(test), np.array(sorted(predictor.spec.classes or ()))
        sets = np.array([np.isin(classes, json.loads(listed)) for listed in frame["conformal_set"]])
        probabilities = frame[[f"probability_{name}" for name in classes]].to_numpy()
        return class_scores(probabilities, sets, classes.searchsorted(test["y"]))
    frame = predictor.predict(test)
    bounds = frame[["conformal_lower", "conformal_upper"]].to_numpy().T
    quantiles = frame.filter(like="quantile_").to_numpy()
    return number_scores(frame["mean"].to_numpy(), quantiles, *bounds, test["y"].to_numpy(float))


def _far_auroc(predictor: Predictor, test: pd.DataFrame) -> float:
    """How well `model_uncertainty` tells the test rows from the same with numbers three times as far out."""
    numbers = test.drop(columns="y").select_dtypes("number")
    far = test.assign(**(numbers.mean() + 3 * (numbers - numbers.mean())))
    near, far = (predictor.predict(rows)["model_uncertainty"] for rows in (test, far))
    return float(stats.mannwhitneyu(far, near).statistic / len(test) ** 2)


def ours(train: pd.DataFrame, test: pd.DataFrame, task: str, seed: int) -> Scores:
    """`means_` are the figures of the chains' means, without any draws."""
    with tempfile.TemporaryDirectory() as work:
        train.to_csv(f"{work}/t.csv", index=False)
        started = time.process_time()
        run(
            "fit", f"{work}/t.csv", "--target", "y", f"run.storage={work}", "tracking.enabled=false"
        )
        cost = {"seconds": time.process_time() - started}
        levels = QUANTILES.tolist() if task == "regression" else []
        drawn, means = (
            Predictor(f"{work}/t", method=method, quantiles=levels)
            for method in (None, "multiswa_temperature")
        )
        return (
            cost
            | _scores_of(drawn, test, task)
            | {
                "far": _far_auroc(drawn, test),
                "means_loss": _scores_of(means, test, task)["loss"],
                "means_far": _far_auroc(means, test),
            }
        )


def summarise(scores: pd.DataFrame) -> None:
    """`scores` has a row for each side, table and split."""
    means = scores.groupby(level=["side", "table"]).mean()
    ours, rival = means.loc["ours"], means.loc["catboost"].loc[means.loc["ours"].index]
    ratios = (ours / rival)[["loss", "error", "size", "seconds"]]
    print(ratios.join(ours[["coverage", "seconds"]].add_suffix(", ours")).round(3).to_string())
    for task in ("classification", "regression", None):
        names = [name for name in ratios.index if task in (TABLES[name].task, None)]
        part, mine = ratios.loc[names], ours.loc[names]
        print(
            f"\n{task or 'all'}: a lower NLL or CRPS on {(part['loss'] < 1).sum()} of {len(part)}"
        )
        print("  geometric mean of ours / CatBoost:", part.apply(stats.gmean).round(3).to_dict())
        print(
            f"  coverage {mine['coverage'].mean():.3f} against {rival.loc[names, 'coverage'].mean():.3f}"
        )
        print(
            f"  loss of the draws / the means: {stats.gmean(mine['loss'] / mine['means_loss']):.4f}"
        )
        print(
            f"  AUROC far out: draws {mine['far'].mean():.3f}, means {mine['means_far'].mean():.3f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=TABLES, nargs="+", default=list(TABLES))
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--sides", nargs="+", default=["catboost", "ours"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    (kept := options.folder / "scores").mkdir(exist_ok=True)
    scores = {}
    for seed in range(options.splits):
        for name in options.only:
            rows, task = read(options.folder, name, TABLES[name]), TABLES[name].task
            strata = rows["y"] if task == "classification" else None
            parts = train_test_split(rows, test_size=0.25, random_state=seed, stratify=strata)
            for side in options.sides:
                if not (file := kept / f"{side}-{name}-{seed}.json").exists():
                    file.write_text(
                        json.dumps((ours if side == "ours" else catboost)(*parts, task, seed))
                    )
                scores[side, name, seed] = json.loads(file.read_text())
    if len(options.sides) == 2:
        summarise(pd.DataFrame(scores).T.rename_axis(["side", "table", "split"]))


if __name__ == "__main__":
    main()
