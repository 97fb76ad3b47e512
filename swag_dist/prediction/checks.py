"""Refuses an example whose prediction would mean nothing, and says which one it is."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from swag_dist.data.batch import Batch
from swag_dist.data.index import Examples, Spec
from swag_dist.errors import UsageError
from swag_dist.prediction.options import COPIED, ROW


def _first_bad_row(values: Tensor) -> int | None:
    if not values.is_floating_point() or math.isfinite(values.sum()) or values.isfinite().all():
        return None  # the sum is far quicker, but can overflow by itself
    return int(values.isfinite().reshape(len(values), -1).all(1).byte().argmin())


def _name(block: Examples, row: int) -> str:
    if f"{COPIED}file" in block:
        return str(block[f"{COPIED}file"][row])
    return f"Row {block[ROW][row] if ROW in block else row + 1} of the input, counted from 1,"


def refuse_overflowing_inputs(block: Examples, batches: Sequence[Batch], spec: Spec) -> None:
    """`batches` are the block as the model gets it: normalised, and in float32."""
    for field in spec.inputs:
        if all(_first_bad_row(batch[field]) is None for batch in batches):
            continue
        row = _first_bad_row(torch.cat([batch[field] for batch in batches]))
        assert row is not None
        what = f"a value in {field}"
        if spec.columns:
            stored = block[field][row]
            distances = np.abs(stored - spec.mean) / [std or np.inf for std in spec.std]
            column = int(distances.argmax())
            what = f"{stored[column]:g} in column {spec.columns[column].name!r}"
        raise UsageError(f"{_name(block, row)} has {what}, which is too large for float32.")


def refuse_non_finite_predictions(block: Examples, averaged: Tensor) -> None:
    if (row := _first_bad_row(averaged)) is not None:
        raise UsageError(
            f"{_name(block, row)} makes the model's output infinite or NaN. "
            "Look there for a value far outside the training data."
        )
