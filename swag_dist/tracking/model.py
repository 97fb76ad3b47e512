"""A run as an MLflow model. MLflow loads it through this module by name, so it holds no pickle."""

import base64
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from swag_dist.data.index import Spec
from swag_dist.errors import UsageError
from swag_dist.prediction.predictor import Predictor
from swag_dist.store.location import Location
from swag_dist.store.predictor import read_predictor
from swag_dist.store.run import RunFolder
from swag_dist.store.snapshot import Snapshot
from swag_dist.tracking.client import TrackedRun
from swag_dist.tracking.requirements import pip_requirements

import mlflow  # isort: skip  (after the client has set its defaults)
from mlflow.exceptions import MlflowException  # isort: skip
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec  # isort: skip

TRUST, METHOD, MEMORY = "SWAG_DIST_TRUST_CODE", "SWAG_DIST_METHOD", "SWAG_DIST_MEMORY_MB"


@contextmanager
def _tracking_at(uri: str) -> Iterator[None]:
    """MLflow puts the URI in the environment, where later jobs would take it for the user's."""
    before = os.environ.get("MLFLOW_TRACKING_URI")
    mlflow.set_tracking_uri(uri)
    try:
        yield
    finally:
        mlflow.set_tracking_uri(before)


class _Served:
    """Opens a `Predictor` for each method that requests ask for."""

    def __init__(self, path: str) -> None:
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
            )
        except UsageError as error:
            raise UsageError(str(error).replace("pass --trust-code", f"set {TRUST}=1")) from None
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
        if self._default.spec.encoded:  # never as text, which the predictor would take for a path
            inputs = [
                bytes(v) if not isinstance(v, str) else base64.b64decode(v) for v in inputs["image"]
            ]
        elif isinstance(inputs, str):
            raise MlflowException.invalid_parameter_value("The input should be a table or arrays.")
        try:
            predictor = self._predictor(params.get("method"))
            return predictor.predict(inputs, max_error=params.get("max_error") or None)
        except UsageError as error:  # the client's fault, so HTTP 400
            raise MlflowException.invalid_parameter_value(str(error)) from None


def _load_pyfunc(path: str) -> _Served:
    return _Served(path)


def _input_schema(spec: Spec) -> Any:
    if spec.encoded:
        return Schema([ColSpec("binary", "image")])
    if spec.input_names:
        # MLflow would refuse other types, other letter case and any request in CSV. The predictor
        # reads them all, and names a column or value that it can't.
        return None
    if spec.kind != "fields":
        return Schema([TensorSpec(np.dtype(spec.inputs["x"].dtype), (-1, *spec.inputs["x"].shape))])
    return Schema(
        [
            TensorSpec(np.dtype(f.dtype), (-1,) * (1 + len(f.shape)), name)
            for name, f in spec.inputs.items()
        ]
    )


def log_model(tracked: TrackedRun, run: RunFolder) -> None:
    """Log the posterior, the predictor, this package and any code of the user's, as `runs:/<id>/model`."""
    with tempfile.TemporaryDirectory() as staging:
        copy = RunFolder(Location(staging) / "run")
        Snapshot.open(run.posterior).copy_to(copy.posterior)
        run.predictor.copy_tree(copy.predictor)
        run.code.copy_tree(copy.code)
        package, source = Path(staging, "swag_dist"), Path(__file__).parents[1]
        shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
        record = read_predictor(copy.predictor)
        outputs = record.methods[record.default].outputs
        signature = mlflow.models.ModelSignature(
            _input_schema(spec := Spec.model_validate(record.spec)),
            Schema([ColSpec("string" if text else "double", name) for name, text in outputs]),
            ParamSchema([ParamSpec("method", "string", ""), ParamSpec("max_error", "double", 0.0)]),
        )
        with _tracking_at(tracked.store.uri), mlflow.start_run(tracked.id):
            mlflow.pyfunc.log_model(
                name="model",
                loader_module=__name__,
                data_path=copy.root.base,
                signature=signature,
                metadata={"columns": spec.input_names} if spec.input_names else None,
                code_paths=[str(package)],
                pip_requirements=pip_requirements(record, Path(copy.code.base)),
            )
