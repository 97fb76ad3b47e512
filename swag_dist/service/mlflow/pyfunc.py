"""Predicts for MLflow's scoring server, from the run inside a logged model."""

import logging
import os
import threading
from functools import cache
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.types.schema import AnyType, Schema

from swag_dist.errors import UsageError
from swag_dist.inference.prediction.predictor import Predictor
from swag_dist.user_code import UntrustedError

TRUST, METHOD, MEMORY = "SWAG_DIST_TRUST_CODE", "SWAG_DIST_METHOD", "SWAG_DIST_MEMORY_MB"
MODEL = "SWAG_DIST_MODEL"  # builds the network of a folder that `calibrate` wrote


@cache
def _let_any_type_read_csv() -> None:
    """Make MLflow's server read the columns of a table's schema as text. It would refuse every CSV request."""
    original = Schema.pandas_types

    def pandas_types(schema: Schema) -> list[Any]:
        if all(isinstance(column.type, AnyType) for column in schema.inputs):
            return [object] * len(schema.inputs)
        return list(original(schema))

    Schema.pandas_types = pandas_types


def _with_lists_as_columns(inputs: Any) -> Any:
    """Undo what MLflow does to a dict whose columns are all lists of text: it makes one row of them."""
    if not isinstance(inputs, pd.DataFrame) or len(inputs) != 1:
        return inputs
    row = inputs.iloc[0].to_dict()
    return row if row and all(isinstance(cell, list) for cell in row.values()) else inputs


class PyfuncModel:
    """The model that MLflow's server calls. It opens a `Predictor` for each method that requests ask for."""

    def __init__(self, path: str) -> None:
        _let_any_type_read_csv()
        self._path, self._lock = path, threading.Lock()
        self._default = self._open(os.environ.get(METHOD))
        self._predictors = {self._default.method: self._default}

    def _open(self, method: str | None) -> Predictor:
        try:
            memory_mb = float(os.environ[MEMORY]) if os.environ.get(MEMORY) else None
        except ValueError:
            raise UsageError(f"{MEMORY} should be a number, not {os.environ[MEMORY]!r}.") from None
        try:
            predictor = Predictor(
                self._path,
                method=method,
                trust_code=os.environ.get(TRUST) == "1",
                memory_mb=memory_mb,
                model=os.environ.get(MODEL),
            )
        except UntrustedError as error:
            raise UntrustedError(error.modules, f"set {TRUST}=1") from None
        for caveat in predictor.caveats:
            logging.getLogger(__name__).warning(caveat)
        return predictor

    def _predictor(self, method: str | None) -> Predictor:
        if not method:
            return self._default
        with self._lock:
            if method not in self._predictors:
                self._predictors[method] = self._open(method)
        return self._predictors[method]

    def predict(self, inputs: Any, params: Any = None) -> pd.DataFrame:
        params = params or {}
        if self._default.spec.column_inputs():
            inputs = _with_lists_as_columns(inputs)
        inputs = self._default.spec.from_request(inputs)
        if isinstance(inputs, str):  # which the predictor would take for a path
            raise MlflowException.invalid_parameter_value("The input should be a table or arrays.")
        try:
            predictor = self._predictor(params.get("method"))
            return predictor.predict(inputs, max_error=params.get("max_error") or None)
        except UsageError as error:  # the client's fault, so HTTP 400
            raise MlflowException.invalid_parameter_value(str(error)) from None
