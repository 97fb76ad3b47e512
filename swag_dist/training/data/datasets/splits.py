"""Divides a user's Datasets into the splits of a job, and into folds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from swag_dist.errors import UsageError
from swag_dist.keys import derive_seed
from swag_dist.training.config.schema import Config
from swag_dist.training.data.datasets.source import UNAUGMENTED, SurveyedDataset
from swag_dist.training.data.folds import assign_folds
from swag_dist.training.data.splitting import held_out_sizes

_VALIDATION_SHARE = 0.1
Datasets = Mapping[str, SurveyedDataset]


class Rows(NamedTuple):
    """Some examples of one of the source's Datasets."""

    dataset: str
    rows: NDArray[Any]


@dataclass(frozen=True)
class Splits:
    """Which examples make each split. With folds, `validation` is all training examples, each with its fold."""

    rows: dict[str, Rows]
    folds: NDArray[np.int8] | None = None
    remarks: list[str] = field(default_factory=list)

    def of_chain(self, chain: int) -> "Splits":
        """What a chain trains on, and the fold that it is scored on."""
        train, validation = self.rows["train"], self.rows["validation"]
        return Splits(
            {
                "train": Rows(train.dataset, train.rows[self.folds != chain]),
                "validation": Rows(validation.dataset, validation.rows[self.folds == chain]),
            }
        )


def unaugmented(datasets: Datasets) -> str | None:
    """Name the Dataset that gives the training examples without random changes, if one does."""
    names = (name for name in ("train", UNAUGMENTED) if name in datasets)
    return next((name for name in names if not datasets[name].survey.is_random), None)


def _to_hold_out_from(config: Config, datasets: Datasets) -> str:
    settings = config.data
    remedy = f'Have {settings.source} return other examples under "validation"'
    if config.folds:
        remedy += ", and set swag.mode=independent"
    is_vouched = settings.validation_unseen or not settings.keep_apart
    if config.model.weights and not config.model.reinitialize and not is_vouched:
        raise UsageError(
            f"{config.model.weights} may have trained on the examples that would be held out, which would make every "
            f"calibration too confident. {remedy}. If it has seen none of this data, set data.validation_unseen=true."
        )
    if (name := unaugmented(datasets)) is None:
        raise UsageError(
            f"{datasets['train'].name} changes its examples at random, so any that are held out would be augmented "
            f"too, and would spoil the calibration. {remedy}, such as a Subset without the augmentation."
        )
    return name


def _with_folds(config: Config, datasets: Datasets, splits: Splits) -> Splits:
    rows, train = dict(splits.rows), splits.rows["train"].rows
    remarks = list(splits.remarks)
    if "validation" in rows:
        remarks.append(
            "The folds make their own validation data, so yours is "
            + ("not used." if "test" in rows else "the test set.")
        )
        rows.setdefault("test", rows["validation"])
    rows["validation"] = Rows(_to_hold_out_from(config, datasets), train)
    groups = np.arange(len(train), dtype=np.uint64)
    return Splits(
        rows,
        assign_folds(np.zeros(len(train)), groups, config.swag.chains, config.data.seed),
        remarks,
    )


def make_splits(config: Config, datasets: Datasets) -> Splits:
    """Take the splits that the source returned, and hold out a validation set if it returned none."""
    settings = config.data
    rows = {
        name: Rows(name, np.arange(len(dataset)))
        for name, dataset in datasets.items()
        if name != UNAUGMENTED
    }
    wanted: dict[str, Any] = {"validation": settings.validation, "test": settings.test}
    for name in wanted.keys() & rows.keys():
        if wanted[name] is not None:
            raise UsageError(
                f"{settings.source} returns a {name} set, so data.{name} can't be set."
            )
    if "validation" not in rows and settings.validation is None and not config.folds:
        wanted["validation"] = _VALIDATION_SHARE
    total, remarks = len(datasets["train"]), []
    order = np.random.default_rng(derive_seed(settings.seed, "held out")).permutation(total)
    for name, size in held_out_sizes(
        total, {name: size for name, size in wanted.items() if size}
    ).items():
        rows[name], order = (
            Rows(_to_hold_out_from(config, datasets), np.sort(order[:size])),
            order[size:],
        )
        remarks.append(
            f"{size:,} of the training examples were chosen at random as the {name} set. If some belong together, "
            f"as those of one patient do, return a {name} set of your own."
        )
    rows["train"] = Rows("train", np.sort(order))
    splits = Splits(rows, remarks=remarks)
    return _with_folds(config, datasets, splits) if config.folds else splits
