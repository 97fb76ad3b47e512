"""Copies what predicts out of a run, without its examples and without this machine's paths."""

from pathlib import PurePath
from typing import Any

from swag_dist.core.store.documents import read_json, write_json
from swag_dist.core.store.predictor import PredictorRecord, read_predictor, write_predictor
from swag_dist.core.store.run import RunFolder
from swag_dist.core.store.snapshot import Snapshot
from swag_dist.training.config.load import config_text, validate_as
from swag_dist.training.config.stored import read_any_config
from swag_dist.training.data.lineage import lineage_files


def _without_paths(tree: Any) -> Any:
    """Each absolute path in it becomes its last part."""
    if isinstance(tree, dict):
        return {key: _without_paths(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return list(map(_without_paths, tree))
    is_path = isinstance(tree, str) and tree.startswith(("/", "file:/", "sqlite:/"))
    return PurePath(tree).name or tree if is_path else tree


def _anonymous_spec(spec: dict[str, Any]) -> dict[str, Any]:
    """A pretrained model may have been named by its folder."""
    parts = {
        key: spec[key] | _without_paths({"name": spec[key]["name"]})
        for key in ("backbone", "text")
        if spec.get(key)
    }
    if "text" in parts:
        parts["text"]["config"] = parts["text"]["config"] | {"_name_or_path": ""}
    if "made_from" in spec:
        parts["made_from"] = _anonymous_spec(spec["made_from"])
    return spec | parts


def _anonymous_predictor(record: PredictorRecord) -> PredictorRecord:
    """`model.args` stay, as the factory needs them."""
    model = _without_paths(record.model) | {
        key: record.model[key] for key in record.model.keys() & {"args"}
    }
    return record.model_copy(update={"model": model, "spec": _anonymous_spec(record.spec)})


def copy_for_others(run: RunFolder, copy: RunFolder) -> None:
    """Copy a run's posterior, predictor and results, without its examples and without this machine's paths."""
    Snapshot.open(run.posterior).copy_to(copy.posterior)
    run.predictor.copy_tree(copy.predictor)
    write_predictor(copy.predictor, _anonymous_predictor(read_predictor(copy.predictor)))
    run.code.copy_tree(copy.code)
    for file in (run.losses, *lineage_files(run)):
        if file.exists():
            file.copy_to(copy.root / file.name)
    stored = read_any_config(run.config)
    config = validate_as(type(stored), _without_paths(stored.model_dump()))
    copy.config.write_bytes(config_text(config).encode())
    write_json(copy.mlflow, _without_paths(read_json(run.mlflow)))

    # These show examples, or may quote them.
    results = read_json(run.results) | {"warnings": [], "examples": [], "predictions": []}
    if results.get("unfamiliar"):
        results["unfamiliar"]["examples"] = []
    for key in results.keys() & {"settings", "new_data"}:
        results[key] = _without_paths(results[key])
    write_json(copy.results, results)
