"""`select` against random labelling, `audit` against cleanlab, and `monitor`'s alarms and estimates.

    pip install cleanlab
    python -m benchmarks.triage TABLES PRETRAINED [--seeds 3] [--only adult ...] [--parts select ...]

TABLES is the folder of `benchmarks.against_boosting`, and PRETRAINED that of `benchmarks.pretrained`. Every run
is `swag-dist fit` with its defaults. A seed changes the split. Results are kept in PRETRAINED/triage.
"""

import argparse
import json
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
from PIL import Image, ImageFilter
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.preprocessing import StandardScaler

from benchmarks.against_boosting import TABLES, read
from benchmarks.uci import run
from swag_dist import Predictor, audit, monitor, select
from swag_dist.automl.backbones.embedding import Embedder
from swag_dist.training.data import examples as stored

ROUNDS, FLIPPED, SAMPLES = 5, 0.1, 100


class Sizes(NamedTuple):
    """Of a set's parts."""

    test: int
    pool: int
    first: int  # the labels that `select` starts from
    batch: int
    train: int  # for `audit` and `monitor`
    sample: int  # that `monitor` is given


SETS = {
    "adult": Sizes(8000, 10_000, 200, 200, 4000, 500),
    "satellite": Sizes(2400, 4000, 200, 200, 4000, 500),
    "banking": Sizes(3000, 7000, 500, 400, 4000, 500),
    "clothes": Sizes(700, 1300, 100, 80, 1300, 200),
}


def load(name: str, tables: Path, pretrained: Path) -> pd.DataFrame:
    """With the label as `y`, and a text as `text` or a photo's path as `file`."""
    if name == "clothes":
        files = sorted((pretrained / "clothes/train").glob("*/*"))
        return pd.DataFrame({"file": files, "y": [file.parent.name for file in files]}).sample(
            2000, random_state=0
        )
    if name == "banking":
        rows = pd.read_csv(
            pretrained / "banking/banking_data/train.csv", names=["text", "y"], header=0
        )
        return rows.drop_duplicates("text")
    return read(tables, name := {"adult": "adult-train"}.get(name, name), TABLES[name])


@contextmanager
def remembering_features(file: Path) -> Iterator[None]:
    """The backbone runs once for each example, however often that is packed or predicted."""
    known, real = dict(np.load(file)) if file.exists() else {}, Embedder.__call__

    def embed(self: Embedder, examples: stored.Examples, *_: Any) -> Any:
        if "x" in examples and examples["x"].dtype == object:
            examples = {
                "x": np.stack([self._spec.decode(content, None) for content in examples["x"]])
            }
        inputs = (
            examples["x"]
            if "x" in examples
            else map(np.extract, examples["attention_mask"], examples["input_ids"])
        )
        keys = [
            f"{zlib.crc32(contiguous := np.ascontiguousarray(one))}-{zlib.adler32(contiguous)}"
            for one in inputs
        ]
        if new := [index for index, key in enumerate(keys) if key not in known]:
            known.update(
                zip(
                    (keys[row] for row in new),
                    real(self, stored.select(examples, new)),
                    strict=True,
                )
            )
        return np.stack([known[key] for key in keys])

    with mock.patch.object(Embedder, "__call__", embed):
        yield
    np.savez(file, **known)


def written(rows: pd.DataFrame, path: Path) -> Path:
    """A table, or photos in their labels' folders, or in one without labels."""
    if "file" not in rows:
        rows.to_csv(path := path.with_suffix(".csv"), index=False)
        return path
    for file, label in zip(rows["file"], rows.get("y", [""] * len(rows)), strict=True):
        (path / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, path / label)
    return path


def fit(rows: pd.DataFrame, path: Path, *sources: Path) -> Predictor:
    """Without the baselines, figures and tracking, none of which changes the model."""
    options = (
        [] if "file" in rows else ["--target", "y", *(["--text", "text"] if "text" in rows else [])]
    )
    settings = [
        f"run.storage={path.parent}",
        f"run.name={path.name}-run",
        "tracking.enabled=false",
        "baselines.methods=[]",
    ]
    with mock.patch("swag_dist.service.report.figures.run_figures", lambda *_: ()):
        run("fit", *(sources or [written(rows, path)]), *options, *settings)
    return Predictor(f"{path}-run")


def inputs_of(rows: pd.DataFrame) -> Any:
    return list(rows["file"]) if "file" in rows else rows.drop(columns="y")


def accuracy(predictor: Predictor, rows: pd.DataFrame) -> float:
    return float((predictor.predict(inputs_of(rows))["label"] == rows["y"].to_numpy()).mean())


def selecting(pool: pd.DataFrame, test: pd.DataFrame, sizes: Sizes, folder: Path) -> dict[str, Any]:
    labels = [sizes.first + turn * sizes.batch for turn in range(ROUNDS + 1)]
    sources, unlabelled = (
        [written(pool[: sizes.first], folder / "first")],
        written(pool.drop(columns="y"), folder / "pool"),
    )
    ours, by_name = (
        [],
        {Path(file).name: y for file, y in zip(pool.get("file", []), pool["y"], strict=False)},
    )
    for turn in range(ROUNDS + 1):
        ours.append(accuracy(predictor := fit(pool, folder / f"ours-{turn}", *sources), test))
        if turn < ROUNDS:
            chosen = select(predictor, unlabelled, sizes.batch)
            if "file" in pool:
                chosen["label"] = [by_name[Path(file).name] for file in chosen["file"]]
            else:
                chosen["y"] = pool["y"].to_numpy()[chosen["row"]]
            sources.append(folder / f"chosen-{turn}.csv")
            chosen.to_csv(sources[-1], index=False)
    random = {
        turn: accuracy(fit(pool[: labels[turn]], folder / f"random-{turn}"), test)
        for turn in (1, 3, ROUNDS)
    }
    return {f"ours {turn}": result for turn, result in enumerate(ours)} | {
        f"random {turn}": result for turn, result in random.items()
    }


def labels_needed(scores: pd.Series, sizes: Sizes) -> float:
    """The share of random labelling's at which `select` first has its final accuracy. NaN if it never has."""
    ours = np.maximum.accumulate([scores[f"ours {turn}"] for turn in range(ROUNDS + 1)])
    turn = np.interp(scores[f"random {ROUNDS}"], ours, range(ROUNDS + 1), right=np.nan)
    return float((sizes.first + turn * sizes.batch) / (sizes.first + ROUNDS * sizes.batch))


def _rival(rows: pd.DataFrame, predictor: Predictor, y: Any) -> Any:
    """Out-of-fold probabilities, of the setting with the lowest NLL on the flipped labels."""
    if predictor.spec.backbone:
        blocks = predictor.blocks(inputs_of(rows))
        x = StandardScaler().fit_transform(
            np.concatenate([predictor.stored.embedder(block) for block in blocks])
        )
        models = [
            LogisticRegression(C=strength, max_iter=300)
            for strength in (0.001, 0.003, 0.01, 0.03, 0.1)
        ]
    else:
        x = pd.get_dummies(inputs_of(rows))
        settings = [
            {},
            {"early_stopping": True},
            {"early_stopping": True, "max_leaf_nodes": 8, "max_iter": 300},
        ]
        models = [HistGradientBoostingClassifier(random_state=0, **setting) for setting in settings]
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    found = (cross_val_predict(model, x, y, cv=folds, method="predict_proba") for model in models)
    return min(found, key=lambda probabilities: log_loss(y, probabilities))


def auditing(pool: pd.DataFrame, _: pd.DataFrame, sizes: Sizes, folder: Path) -> dict[str, Any]:
    from cleanlab.rank import get_label_quality_scores

    rows, generator = pool[: sizes.train], np.random.default_rng(0)
    classes, y = np.unique(rows["y"], return_inverse=True)
    flipped = generator.random(len(y)) < FLIPPED
    y = (y + flipped * generator.integers(1, len(classes), len(y))) % len(classes)
    predictor = fit(rows := rows.assign(y=classes[y]), folder / "noisy")
    found = audit(folder / "noisy-run")
    if "file" in rows:
        places = {Path(file).name: index for index, file in enumerate(rows["file"])}
        found["row"] = [places[Path(file).name] for file in found["file"]]
    assert len(found) == len(rows)
    is_wrong, theirs = (
        flipped[found["row"]],
        get_label_quality_scores(y, _rival(rows, predictor, y)),
    )
    return {
        "ours": average_precision_score(is_wrong, found["score"]),
        "cleanlab": average_precision_score(flipped, -theirs),
        "precision of suspect": is_wrong[found["suspect"]].mean(),
        "recall of suspect": found["suspect"][is_wrong].mean(),
    }


def _drifts(
    test: pd.DataFrame, sizes: Sizes, folder: Path, seed: int
) -> Iterator[tuple[str, str | None, pd.DataFrame]]:
    """Each kind, the column at fault, and the rows."""
    generator, sample = np.random.default_rng(seed), test[: sizes.sample]
    if "file" in test:
        for file in sample["file"]:
            Image.open(file).filter(ImageFilter.GaussianBlur(6)).save(folder / file.name)
        yield "blurred", None, sample.assign(file=[folder / file.name for file in sample["file"]])
    if {"file", "text"} & set(test):
        classes = generator.permutation(sorted(set(test["y"])))
        yield "subgroup", None, test[test["y"].isin(classes[: len(classes) // 3])][: sizes.sample]
        return
    name = str(generator.choice(test.select_dtypes("number").columns))
    yield "unit", name, sample.assign(**{name: sample[name] * 1000})
    column = test[name := str(generator.choice(test.columns.drop("y")))]
    is_number = pd.api.types.is_numeric_dtype(column)
    chosen = (
        column > column.quantile(2 / 3) if is_number else column == column.value_counts().index[1]
    )
    yield "subgroup", name, test[chosen][: sizes.sample]


def monitoring(
    pool: pd.DataFrame, test: pd.DataFrame, sizes: Sizes, folder: Path
) -> dict[str, Any]:
    predictor, seed = fit(pool[: sizes.train], folder / "clean"), int(test.index[0])
    inputs = inputs_of(test)
    if "file" in test:  # decoded once
        inputs = np.concatenate([block["x"] for block in predictor.blocks(inputs)])
    correct, alarms, errors, held = (
        predictor.predict(inputs)["label"].to_numpy() == test["y"].to_numpy(),
        0,
        [],
        [],
    )
    for index in range(SAMPLES):
        rows = np.random.default_rng(index).permutation(len(test))[: sizes.sample]
        found = monitor(predictor, inputs[rows] if "file" in test else inputs.iloc[rows])
        alarms += found["drift"]
        if not (guess := found["estimated"])["withheld"]:
            errors.append(guess["accuracy"] - correct[rows].mean())
            held.append(guess["interval"][0] <= correct[rows].mean() <= guess["interval"][1])
    scores = {
        "alarms": alarms,
        "withheld": SAMPLES - len(errors),
        "bias": np.mean(errors),
        "interval held": np.mean(held),
    }
    for kind, name, rows in _drifts(test, sizes, folder, seed):
        found = monitor(predictor, inputs_of(rows))
        print(" ", kind, name, len(rows), found["sentence"], flush=True)
        estimate = found["estimated"]["accuracy"]
        scores[f"{kind} found"] = found["drift"] and (
            name is None or found["columns"][0]["name"] == name
        )
        scores[f"{kind} error"] = (
            np.nan if estimate is None else estimate - accuracy(predictor, rows)
        )
    return scores


PARTS: dict[str, Callable[..., dict[str, Any]]] = {
    "audit": auditing,
    "monitor": monitoring,
    "select": selecting,
}


def scored(part: str, name: str, seed: int, tables: Path, pretrained: Path) -> dict[str, float]:
    if not (kept := pretrained / f"triage/{part}-{name}-{seed}.json").exists():
        rows, sizes = load(name, tables, pretrained).sample(frac=1, random_state=seed), SETS[name]
        kept.parent.mkdir(exist_ok=True)
        with (
            tempfile.TemporaryDirectory() as folder,
            remembering_features(kept.with_name(f"{name}.npz")),
        ):
            scores = PARTS[part](
                rows[sizes.test :][: sizes.pool], rows[: sizes.test], sizes, Path(folder)
            )
        kept.write_text(json.dumps({key: float(value) for key, value in scores.items()}))
    return json.loads(kept.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("pretrained", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="*", default=list(SETS))
    parser.add_argument("--parts", nargs="*", default=list(PARTS))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for part in options.parts:
        cases = [(name, seed) for name in options.only for seed in range(options.seeds)]
        table = pd.DataFrame(
            {case: scored(part, *case, options.tables, options.pretrained) for case in cases}
        ).T
        means = table.groupby(level=0, sort=False).mean()
        if part == "select":
            means["labels needed"] = [
                labels_needed(curve, SETS[name]) for name, curve in means.iterrows()
            ]
        print(
            f"{part}\n{table.round(3).to_string()}\n\nMeans\n{means.round(3).to_string()}\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
