"""Logs a run as an MLflow model, with this package as its code and a list of the others that it needs."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from swag_dist.core.store.location import Location
from swag_dist.core.store.predictor import read_predictor
from swag_dist.core.store.run import RunFolder
from swag_dist.plugins import MODELS, PACKAGE
from swag_dist.service.mlflow.client import TrackedRun
from swag_dist.service.mlflow.copying import copy_for_others
from swag_dist.training.config.load import top_module
from swag_dist.training.data.spec import Spec

import mlflow  # isort: skip  (after the client has set its defaults)
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec  # isort: skip
from mlflow.types.schema import AnyType  # isort: skip
import sys
from collections.abc import Iterable
from importlib.metadata import packages_distributions, version

from swag_dist.core.store.predictor import PredictorRecord
from swag_dist.training.data.kinds import read_spec
from swag_dist.user_code import imported_modules

# Those that `Predictor` imports. MLflow adds itself.
_DISTRIBUTIONS = (
    "torch",
    "numpy",
    "pandas",
    "pyarrow",
    "scipy",
    "pillow",
    "pydantic",
    "pyyaml",
    "psutil",
    "safetensors",
    "webdataset",
    "chardet",
    "tenacity",
)


@contextmanager
def _tracking_at(uri: str) -> Iterator[None]:
    """MLflow puts the URI in the environment, where later jobs would take it for the user's."""
    before = os.environ.get("MLFLOW_TRACKING_URI")
    mlflow.set_tracking_uri(uri)
    try:
        yield
    finally:
        mlflow.set_tracking_uri(before)


def _column_schema(names: Sequence[str]) -> Any:
    """Name a table's columns, and leave it to `Predictor` to check them.

    MLflow refuses a value of another type, and drops a column that isn't spelled as in its schema. So the columns
    take any type, are optional, and are listed in each common letter case.
    """
    spellings = [spell(name) for spell in (str, str.lower, str.upper, str.title) for name in names]
    return Schema([ColSpec(AnyType(), name, required=False) for name in dict.fromkeys(spellings)])


def _input_schema(spec: Spec) -> Any:
    if spec.column_inputs():
        return _column_schema(spec.input_names)
    inputs = [
        ColSpec("binary", served.name)
        if served.dtype == "binary"
        else TensorSpec(np.dtype(served.dtype), (-1, *served.shape), served.name)
        for served in spec.signature()
    ]
    return Schema(inputs) if inputs else None


def log_model(tracked: TrackedRun, run: RunFolder) -> None:
    """Log the posterior, the predictor, the results, this package and any code of the user's, as `runs:/<id>/model`."""
    with tempfile.TemporaryDirectory() as staging:
        copy = RunFolder(Location(staging) / "run")
        copy_for_others(run, copy)
        package, source = Path(staging, "swag_dist"), PACKAGE
        shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
        record = read_predictor(copy.predictor)
        outputs = [
            ColSpec("string" if is_text else "double", name)
            for name, is_text in record.methods[record.default].outputs
        ]
        if record.familiarity:
            outputs += [ColSpec("double", "unfamiliarity"), ColSpec("boolean", "unfamiliar")]
        spec = read_spec(record.spec).raw
        if record.familiarity and spec.column_inputs():
            outputs.append(ColSpec("string", "unfamiliar_column"))
        signature = mlflow.models.ModelSignature(
            _input_schema(spec),
            Schema(outputs),
            ParamSchema([ParamSpec("method", "string", ""), ParamSpec("max_error", "double", 0.0)]),
        )
        with _tracking_at(tracked.store.uri), mlflow.start_run(tracked.id):
            mlflow.pyfunc.log_model(
                name="model",
                loader_module="swag_dist.tracking.model",
                data_path=copy.root.base,
                signature=signature,
                metadata={"columns": spec.input_names} if spec.input_names else None,
                code_paths=[str(package)],
                pip_requirements=pip_requirements(record, Path(copy.code.base)),
            )


def _modules(record: PredictorRecord, code: Path) -> set[str]:
    """The top-level modules that the run's model and task name, or that their code imports."""
    names = [record.model.get("name", ""), record.task or ""]
    modules = {top_module(name) for name in names if ":" in name}
    modules |= set((spec := read_spec(record.spec).raw).packages)
    modules |= {"transformers", "peft", *["timm"] * spec.encoded} if spec.backbone else set()
    modules |= set(MODELS[name].packages) if (name := names[0]) in MODELS else set()
    if any(method.ensemble.trees for method in record.methods.values()):
        modules.add("lightgbm")
    for file in code.rglob("*.py"):
        modules |= set(imported_modules(file))
    user_modules = {path.stem for path in code.glob("*")}
    return modules - user_modules - set(sys.stdlib_module_names) - {"swag_dist"}


def _pinned(distributions: Iterable[str]) -> list[str]:
    # A build such as 2.13.0+cpu is on no ordinary index.
    return [f"{name}=={version(name).partition('+')[0]}" for name in distributions]


def pip_requirements(record: PredictorRecord, code: Path) -> list[str]:
    """List what a logged model needs, at the versions that are installed here. `code` is the run's own, as a local
    folder.
    """
    providers = packages_distributions()
    needed = {
        name.lower() for module in _modules(record, code) for name in providers.get(module, ())
    }
    return _pinned([*_DISTRIBUTIONS, *sorted(needed - set(_DISTRIBUTIONS))])
