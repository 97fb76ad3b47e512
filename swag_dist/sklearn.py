"""scikit-learn estimators for tables, which train as `swag-dist fit` does."""

import json
import logging
import tempfile
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    validate_data,
)

from swag_dist.core.store.lease import lease
from swag_dist.core.store.location import Location
from swag_dist.core.store.snapshot import Snapshot
from swag_dist.errors import UsageError
from swag_dist.inference.prediction.predictor import Predictor
from swag_dist.inference.prediction.stored_model import StoredModel
from swag_dist.service.jobs.plan import make_plan
from swag_dist.service.workers.job import Job, work
from swag_dist.training.config.load import examples, load_config
from swag_dist.training.config.stored import folder_of
from swag_dist.training.data.options import SourceOptions
from swag_dist.training.data.packing import open_source, pack
from swag_dist.training.data.prepare import settings_for_data
from swag_dist.training.data.splitting import IfPlenty
from swag_dist.training.sources import open_data

_TARGET, _WEIGHT = "swag_dist target", "swag_dist weight"


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    for path, content in files.items():
        (Location.of(folder) / path).write_bytes(content, durable=False)


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """A fitted one holds its run's files in memory, so it leaves none behind, and can be pickled.

    `columns_` says what became of each column, and `remarks_` how the rows were held out. A column that
    is no input is also logged as a warning.

    Args:
        settings: config keys, as in `{"train.lr": 0.002}`.
        level: the share of targets that `predict_interval` and conformal sets must cover.
        random_state: seeds the folds and the training.
    """

    def __init__(
        self, settings: Mapping[str, Any] | None = None, level: float = 0.9, random_state: Any = 0
    ) -> None:
        self.settings, self.level, self.random_state = settings, level, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _table(self, X: Any, *, reset: bool) -> pd.DataFrame:
        """A DataFrame keeps its types, so that it may hold words and dates."""
        if isinstance(X, pd.DataFrame):
            validate_data(self, X, reset=reset, skip_check_array=True)
        else:
            X = pd.DataFrame(
                validate_data(self, X, reset=reset, dtype=np.float64, ensure_all_finite="allow-nan")
            )
        names = getattr(self, "feature_names_in_", [f"x{index}" for index in range(X.shape[1])])
        return X.set_axis(names, axis=1).reset_index(drop=True)

    def _fit(self, X: Any, y: NDArray[Any], task: str, sample_weight: Any) -> Self:
        table = self._table(X, reset=True)
        check_consistent_length(table, y)
        if len(table) < 3:
            raise ValueError(
                f"Folds need at least 3 examples, but there are {len(table)} sample(s) (n_samples = {len(table)})."
            )
        words = table.select_dtypes("object")
        table = table.assign(**words.astype(str).mask(words.isna()), **{_TARGET: y})
        if sample_weight is not None:
            table[_WEIGHT] = _weights(sample_weight, y)
            table = table[table[_WEIGHT] > 0]
        try:
            with (
                tempfile.TemporaryDirectory(prefix="swag-dist-") as folder,
                torch.random.fork_rng(devices=[]),
            ):
                table.to_parquet(file := Path(folder, "table.parquet"))
                self.files_, self.results_ = self._train(file, task, table)
        except UsageError as error:
            raise ValueError(str(error)) from None
        return self

    def _train(
        self, file: Path, task: str, table: pd.DataFrame
    ) -> tuple[dict[str, bytes], dict[str, Any]]:
        seed, packed = (
            int(check_random_state(self.random_state).randint(2**31)),
            Location.of(file.parent / "packed"),
        )
        options = SourceOptions(
            target=[_TARGET],
            task=task,
            weight=_WEIGHT if _WEIGHT in table else None,
            seed=seed,
            categorical=[_TARGET] * (task == "classification"),
            validation_size=IfPlenty(0.1),
            test_size=0,
        )
        source = open_source(str(file), options)
        dataset = pack(source, packed)
        self.columns_ = {
            name: use for name, use in source.column_uses if name not in (_TARGET, _WEIGHT)
        }
        self.remarks_ = list(dataset.remarks)
        unused = self.columns_.keys() - dataset.spec.row_schema().keys()
        left_out = [
            f"The column {n!r} is {use}." for n, use in self.columns_.items() if n in unused
        ]
        for warning in (*left_out, *dataset.warnings):
            logging.getLogger(__name__).warning(warning)
        given = {"run.seed": seed, "data.seed": seed, "evaluate.conformal_level": self.level}
        if len(table) < 10:
            given |= {"swag.chains": 2, "train.batch_size": 1}
        overrides = [
            f"{key}={json.dumps(value)}"
            for key, value in (given | dict(self.settings or {})).items()
        ]
        overrides += [f"data.source={packed}", f"run.storage={file.parent}"]
        config = settings_for_data(load_config(str(examples()[f"tabular-{task}"]), overrides))
        run, plan = folder_of(config), make_plan(config, open_data(config))
        with lease(run.root) as token:
            work(
                Job(
                    config,
                    plan.data,
                    run,
                    token,
                    plan.check_this_machine(1, 1, may_shrink=False),
                    evaluates=True,
                )
            )
        Snapshot.open(run.posterior).copy_to(run.pending.posterior)
        kept = [
            path
            for path in run.pending.root.files()
            if path.startswith(("posterior/", "predictor/"))
        ]
        return {
            path: (run.pending.root / path).read_bytes() for path in kept
        }, run.pending.read_results().as_stored()

    def predict_frame(self, X: Any) -> pd.DataFrame:
        """All the columns of `swag-dist predict`, with the uncertainties."""
        check_is_fitted(self)
        table = self._table(X, reset=False)
        try:
            return _opened(tuple(self.files_.items())).predict(table)
        except UsageError as error:
            raise ValueError(str(error)) from None


@lru_cache(maxsize=4)
def _opened(files: tuple[tuple[str, bytes], ...]) -> Predictor:
    """In float64, so that a row's answer doesn't depend on its batch. It keeps its draws, and no file."""
    with tempfile.TemporaryDirectory(prefix="swag-dist-") as folder:
        _write(Path(folder), dict(files))
        model = StoredModel(folder, trust_code=True, device="cpu").model.double()
        return Predictor(folder, model=model, trust_code=True)


def _targets(y: Any, dtype: Any) -> NDArray[Any]:
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    targets: NDArray[Any] = column_or_1d(
        check_array(y, ensure_2d=False, dtype=dtype, input_name="y"), warn=True
    )
    return targets


def _weights(sample_weight: Any, y: NDArray[Any]) -> NDArray[Any]:
    weights: NDArray[Any] = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != y.shape:
        raise ValueError(f"sample_weight has the shape {weights.shape}, but y has {y.shape}.")
    if weights.min() < 0 or not weights.any():
        raise ValueError("No sample_weight may be negative, and the weights can't all be zero.")
    return weights


class SWAGClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """Calibrated class probabilities. `results_` has the out-of-fold results of `fit`.

    There and in `predict_frame`, a class is named by its position in `classes_`.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train and calibrate. `sample_weight` counts in both, and in `results_`, as `fit --weight` does."""
        check_classification_targets(y := _targets(y, None))
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("It needs at least 2 classes, but y has only 1 class.")
        return self._fit(X, codes, "classification", sample_weight)

    def predict_proba(self, X: Any) -> NDArray[Any]:
        frame = self.predict_frame(X)
        names = [f"probability_{label}" for label in range(len(self.classes_))]
        # A class whose examples all had the weight 0 has no column.
        probabilities: NDArray[Any] = frame.reindex(columns=names, fill_value=0.0).to_numpy()
        return probabilities

    def predict(self, X: Any) -> NDArray[Any]:
        likeliest = self.predict_proba(X).argmax(1)
        labels: NDArray[Any] = self.classes_[likeliest]
        return labels


class SWAGRegressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A predicted distribution of one number. `results_` has the out-of-fold results of `fit`."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train and calibrate. `sample_weight` counts in both, and in `results_`, as `fit --weight` does."""
        return self._fit(X, _targets(y, np.float64), "regression", sample_weight)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        frame = self.predict_frame(X)
        return (
            (frame["mean"].to_numpy(), frame["std"].to_numpy())
            if return_std
            else frame["mean"].to_numpy()
        )

    def predict_interval(self, X: Any) -> NDArray[Any]:
        """Conformal intervals at `level`: (n, 2), the lower and the upper bound."""
        frame = self.predict_frame(X)
        if "conformal_lower" not in frame:
            raise ValueError(
                f"It was fitted on too few examples for intervals at the level {self.level}."
            )
        bounds: NDArray[Any] = frame[["conformal_lower", "conformal_upper"]].to_numpy()
        return bounds
