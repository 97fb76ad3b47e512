"""What a logged model needs installed. It carries swag_dist itself as code, so no index must have it."""

import sys
from collections.abc import Iterable
from importlib.metadata import packages_distributions, version
from pathlib import Path

from swag_dist.store.predictor import PredictorRecord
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
)


def _modules(record: PredictorRecord, code: Path) -> set[str]:
    """The top-level modules that the run's model and task name, or that their code imports."""
    names = [record.model["name"], record.task or ""]
    modules = {name.split(":")[0].split(".")[0] for name in names if ":" in name}
    if record.spec.get("text"):
        modules |= {"tokenizers"} | (
            {"transformers", "peft"} if record.model["name"] in ("text", "language") else set()
        )
    for file in code.rglob("*.py"):
        modules |= set(imported_modules(file))
    own = {path.stem for path in code.glob("*")}
    return modules - own - set(sys.stdlib_module_names) - {"swag_dist"}


def _pinned(distributions: Iterable[str]) -> list[str]:
    # A build such as 2.13.0+cpu is on no ordinary index.
    return [f"{name}=={version(name).partition('+')[0]}" for name in distributions]


def pip_requirements(record: PredictorRecord, code: Path) -> list[str]:
    """At the versions that are installed here. `code` is the run's own, as a local folder."""
    providers = packages_distributions()
    own = {name.lower() for module in _modules(record, code) for name in providers.get(module, ())}
    return _pinned([*_DISTRIBUTIONS, *sorted(own - set(_DISTRIBUTIONS))])
