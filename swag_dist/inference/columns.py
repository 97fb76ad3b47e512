"""What `predict` gives for each example, as flat columns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from swag_dist.errors import UsageError
from swag_dist.inference.conformal import Conformal
from swag_dist.tasks.base import Task
from swag_dist.tasks.classification import set_column


def output_columns(
    task: Task, averaged: Tensor, conformal: Conformal | None, *, splits_uncertainty: bool = True
) -> dict[str, NDArray[Any]]:
    """`averaged` is (n, m), and each column (n,)."""
    if conformal is None or conformal.kind == "marginal":
        columns = task.columns(averaged, conformal.threshold if conformal else None)
    else:
        sets = set_column(
            task.spec.classes or task.spec.labels or [], conformal.class_sets(averaged).numpy()
        )
        columns = task.columns(averaged, None) | {"conformal_set": sets}
    if uncertainty := task.uncertainty(averaged):
        data, model = (part.numpy() for part in uncertainty)
        columns = columns | {"total_uncertainty": data + model}
        if splits_uncertainty:
            columns |= {"data_uncertainty": data, "model_uncertainty": model}
    return _flattened(columns, len(averaged))


def _flattened(columns: dict[str, Any], examples: int) -> dict[str, NDArray[Any]]:
    """A task's column `name` of shape (n, k) becomes `name_0` to `name_{k−1}`."""
    flat = {}
    for name, given in columns.items():
        try:
            values = np.asarray(given)
        except ValueError:  # a list of lists of several lengths
            values = np.fromiter(given, object)
        if values.ndim == 0:
            values = np.full(examples, values)
        if len(values) != examples:
            raise UsageError(
                f"The task's column {name!r} has {len(values)} rows for {examples} examples."
            )
        if values.ndim == 1:
            flat[name] = values
        else:
            for index, column in enumerate(values.reshape(examples, -1).T):
                flat[f"{name}_{index}"] = column
    return flat
