"""Lets one config suit data of any kind and size, through its section `by_data`."""

from collections.abc import Iterable, Mapping
from typing import Any

from swag_dist.config.schema import Config
from swag_dist.errors import SwagError


def without_overridden(config: Config, overridden: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The entries, less all that the user has set on the command line."""
    taken, epochs = set(overridden), overridden.get("train.epochs")
    if "swag.start_epoch" in taken:  # an entry's epochs may not reach it
        taken.add("train.epochs")
    if taken & {"model", "model.name"}:
        taken |= {"model"}

    def left_of(settings: dict[str, Any]) -> dict[str, Any]:
        free = {key: value for key, value in settings.items() if not _is_within(key, taken)}
        if epochs and (free.get("swag.start_epoch") or 0) > config.train.epochs // 2:
            free["swag.start_epoch"] = None  # half of the user's epochs
        # An entry that replaces a whole mapping mustn't take the user's keys in it along.
        return free | {key: value for key, value in overridden.items() if _is_within(key, free)}

    return [entry.model_dump() | {"set": left_of(entry.set)} for entry in config.by_data]


def _is_within(key: str, others: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{other}.") for other in others)


def settings_for_data(config: Config) -> dict[str, Any]:
    """What the entries set for this config's data, the later over the earlier."""
    index, changes = _index_of(config.data.source), dict[str, Any]()
    spec = index.get("spec", {})
    kind = "text" if spec.get("text") else "table" if spec.get("table") else None
    if spec.get("kind") == "image" and spec.get("classes"):
        kind = "images"
    for entry in config.by_data:
        if entry.kind == kind and index["splits"]["train"]["examples"] >= entry.examples:
            changes |= entry.set
    return changes


def _index_of(source: str) -> Mapping[str, Any]:
    """Empty unless the source is packed data. What is wrong with it is reported when it is opened."""
    from swag_dist.store.data import FORMAT, INDEX
    from swag_dist.store.location import Location

    try:
        folder = Location.of(source)
        return FORMAT.read(folder if folder.name == INDEX else folder / INDEX)
    except SwagError:
        return {}
