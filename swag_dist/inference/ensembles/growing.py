"""Grows the boosted trees of `trees.py` with LightGBM.

All folds stop after the same number of rounds. Choosing it for each would flatter their held-out predictions.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from swag_dist.training.tasks.base import Task
from swag_dist.training.tasks.distribution import Distribution

_MOST_ROUNDS, _PATIENCE = 1000, 30
_MANY_ROWS = 4000  # from which greedy splits are seldom beaten
_EM_STEPS = 60


@dataclass(frozen=True)
class Rows:
    """Some examples, as arrays."""

    x: NDArray[Any]  # (n, features)
    y: NDArray[Any]  # (n,)
    weights: NDArray[Any]  # (n,)


# What a model trains on, and what it is scored on. With a split by time, some have only the first.
Fold = tuple[Rows, Rows | None]


def _boost(folds: Sequence[Fold], settings: dict[str, Any]) -> tuple[float, list[Any]]:
    """Boost a model on each fold until their held-out loss stops falling. Return that loss, and the models."""
    import lightgbm

    rows, models, shares = len(folds[0][0].y), [], []
    settings = settings | {
        "verbose": -1,
        "deterministic": True,
        "force_col_wise": True,
        "min_data_in_bin": 1,
        "feature_pre_filter": False,
        "num_threads": torch.get_num_threads() if rows >= 10 * _MANY_ROWS else 1,
    }
    for index, (train, held_out) in enumerate(folds):
        seeded = settings | {"seed": settings["seed"] + index}
        data = lightgbm.Dataset(train.x, train.y, weight=train.weights, params=seeded)
        models.append(model := lightgbm.Booster(seeded, data))
        if held_out:
            scored = data.create_valid(held_out.x, held_out.y, held_out.weights, params=seeded)
            model.add_valid(scored, "held out")
            shares.append(held_out.weights.sum())
    best, best_round = math.inf, 0
    for done in range(1, _MOST_ROUNDS + 1):
        for model in models:
            model.update()
        losses = [score[2] for model in models for score in model.eval_valid()]
        if (loss := float(np.average(losses, weights=shares))) < best:
            best, best_round = loss, done
            lengths = [model.current_iteration() for model in models]  # a round may add no tree
        if done >= best_round + _PATIENCE:
            break
    texts = [model.model_to_string(length) for model, length in zip(models, lengths, strict=True)]
    return best, [lightgbm.Booster(model_str=text) for text in texts]


def _best_trees(folds: Sequence[Fold], objective: dict[str, Any]) -> list[Any]:
    """Try greedy splits, which find exact thresholds, and on a small table also random ones, which are smoother."""
    rows = len(folds[0][0].y)
    greedy = {
        "learning_rate": 0.06 if rows < _MANY_ROWS else 0.1,
        "num_leaves": 10 if rows < 2000 else 31,
        "min_data_in_leaf": max(1, min(20, rows // 24)),
        "feature_fraction_bynode": 0.5,
        "bagging_fraction": 0.8 if rows > 10 else 1,
        "bagging_freq": 1,
        "lambda_l2": 1,
    }
    random = {
        "extra_trees": True,
        "learning_rate": 0.08,
        "num_leaves": 64,
        "min_data_in_leaf": 2,
        "feature_fraction_bynode": 0.7,
        "lambda_l2": 3,
    }
    kinds = [greedy, random] if rows < _MANY_ROWS else [greedy]
    return min((_boost(folds, kind | objective) for kind in kinds), key=lambda found: found[0])[1]


def _with_targets(folds: Sequence[Fold], targets: Sequence[Sequence[Any]]) -> list[Fold]:
    return [
        (replace(train, y=of_train), held_out and replace(held_out, y=of_held_out))
        for (train, held_out), (of_train, of_held_out) in zip(folds, targets, strict=True)
    ]


def _on_network_scale(task: Task, rows: Rows | None) -> NDArray[Any] | None:
    spec = task.spec
    if rows is None:
        return None
    if isinstance(task, Distribution) and spec.grid:
        return np.asarray(np.interp(rows.y, spec.grid.edges, spec.grid.positions))
    modelled = np.log(rows.y) if spec.log_target else rows.y
    return np.asarray((modelled - spec.target_mean) / spec.target_std)


def _thinned(rows: Rows) -> Rows:
    """Keep enough rows for the spread, which has far less detail than the centre."""
    step = min(8, math.ceil(len(rows.y) / _MANY_ROWS))
    return Rows(rows.x[::step], rows.y[::step], rows.weights[::step])


def _predict(model: Any, rows: Rows) -> NDArray[Any]:
    return np.asarray(model.predict(rows.x, raw_score=True, num_threads=1))


def _spread_trees(residuals: Sequence[Fold], seed: int) -> list[Any]:
    """Boost the logarithm of the residuals' size. Those of training rows are first widened to the held-out ones'."""
    trained, held = (
        np.abs(np.concatenate([fold[part].y for fold in residuals if fold[part]])).mean() + 1e-6  # type: ignore[union-attr]
        for part in (0, 1)
    )
    least = 0.05 * held  # the gamma loss takes no 0
    sizes = [
        (np.abs(train.y) * held / trained + least, held_out and np.abs(held_out.y) + least)
        for train, held_out in residuals
    ]
    settings = {
        "objective": "gamma",
        "learning_rate": 0.1,
        "num_leaves": 8,
        "min_data_in_leaf": max(10, min(50, len(residuals[0][0].y) // 16)),
        "feature_fraction_bynode": 0.5,
        "lambda_l2": 1,
        "seed": seed,
    }
    return _boost(_with_targets(residuals, sizes), settings)[1]


def fit_shape(values: NDArray[Any], weights: NDArray[Any], components: int) -> list[list[float]]:
    """Fit a mixture of Gaussians by EM, and return its weights, means and standard deviations.

    Each component has one made-up example with the variance of all, so that none can collapse.
    """
    weights, variance = weights / weights.mean(), values.var() + 1e-6
    shares, stds = np.full(components, 1 / components), np.full(components, 0.7 * variance**0.5)
    means = np.quantile(values, (np.arange(components) + 0.5) / components)
    for _ in range(_EM_STEPS):
        logits = np.log(shares / stds) - ((values[:, None] - means) / stds) ** 2 / 2
        belongs = np.exp(logits - logits.max(1, keepdims=True))
        belongs *= (weights / belongs.sum(1))[:, None]
        counts = belongs.sum(0) + 1
        shares, means = counts / counts.sum(), values @ belongs / counts
        stds = np.sqrt(((belongs * (values[:, None] - means) ** 2).sum(0) + variance) / counts)
    return [shares.tolist(), means.tolist(), stds.tolist()]


def _stored_text(model: Any) -> str:
    """Return a model as text, without each input's least and greatest value, which are single rows' own."""
    ranges = "feature_infos=" + " ".join(["none"] * model.num_feature())
    return re.sub(r"(?m)^feature_infos=.*$", ranges, model.model_to_string(), count=1)


def grow_trees(task: Task, folds: Sequence[Fold], seed: int) -> dict[str, Any]:
    """Fit the trees of each fold, and return the arguments of `Trees`."""
    if classes := len(task.spec.classes or ()):
        objective = {"objective": "multiclass", "num_class": classes}
        objective = objective if classes > 2 else {"objective": "binary"}
        models = _best_trees(folds, objective | {"seed": seed})
        texts = [[_stored_text(model)] for model in models]
        return {"texts": texts, "floor": 0.1 / len(folds[0][0].y) / classes}
    folds = _with_targets(folds, [[_on_network_scale(task, rows) for rows in f] for f in folds])
    centres = _best_trees(folds, {"objective": "l2", "seed": seed})
    folds = [(_thinned(train), held_out) for train, held_out in folds]
    errors = [
        [rows and rows.y - _predict(model, rows) for rows in fold]
        for model, fold in zip(centres, folds, strict=True)
    ]
    residuals = _with_targets(folds, errors)
    spreads = _spread_trees(residuals, seed)
    scored = [(model, rows) for model, (_, rows) in zip(spreads, residuals, strict=True) if rows]
    shape = fit_shape(
        np.concatenate([rows.y / np.exp(_predict(model, rows)) for model, rows in scored]),
        np.concatenate([rows.weights for _, rows in scored]),
        components=3 if isinstance(task, Distribution) else 1,
    )
    texts = [[_stored_text(model) for model in pair] for pair in zip(centres, spreads, strict=True)]
    return {"texts": texts, "residuals": shape}
