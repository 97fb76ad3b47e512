"""From a YAML file and `key=value` overrides to a checked Config."""

import copy
import os
import re
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from swag_dist.errors import UsageError, listing, suggest
from swag_dist.plugins import PACKAGE
from swag_dist.redaction import redact, redact_tree
from swag_dist.training.config import yaml_text
from swag_dist.training.config.schedule import LENGTH
from swag_dist.training.config.schema import Calibration, Config
from swag_dist.training.config.sections.base import Section, is_import_path

AnyConfig = TypeVar("AnyConfig", bound=Section)
BUILT_IN_DATA = ("digits", "fashion-mnist", "cifar10", "cifar100")
_SETS_LENGTH = {*LENGTH, "train.schedule"}  # so that training no longer decides when to stop
# The keys that may name a user's code.
_CODE_KEYS = (
    "model.name",
    "task.name",
    "data.source",
    "data.collate",
    "data.transform",
    "train.optimizer",
    "train.schedule",
    "evaluate.shift",
)
_PATHS = (
    "data.source",
    "data.folder",
    "data.validation",
    "data.test",
    "model.weights",
    "evaluate.ood",
    "run.code",
)


def examples() -> dict[str, Path]:
    """The shipped configs: inside the package in a wheel, beside it in a checkout."""
    folder = PACKAGE / "examples" if (PACKAGE / "examples").is_dir() else PACKAGE.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("*.yaml"))}


def find_config(name: str) -> Path:
    """A file, or else a shipped example: `digits`, `digits.yaml` or `configs/digits.yaml`."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        raise UsageError(f"{name} is a folder. Name a YAML file, or one of `swag-dist examples`.")
    shipped = examples()
    if path.stem in shipped and str(path.parent) in (".", "configs"):
        return shipped[path.stem]
    raise UsageError(
        f"{name} is neither a file nor an example.{suggest(path.stem, shipped)} "
        "`swag-dist examples` lists them."
    )


def known_keys(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[str]:
    """Yield every dotted key of the config."""
    for name, field in section.model_fields.items():
        yield prefix + name
        if typing.get_origin(field.annotation) is list:  # whose entries have no dotted keys
            continue
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from known_keys(kind, f"{prefix}{name}.")


def unknown_key(key: str) -> str:
    """The message for a key that doesn't exist, with the nearest one that does."""
    keys = list(known_keys())
    section, _, leaf = key.rpartition(".")
    elsewhere = [known for known in keys if known.endswith(f".{leaf}")]
    siblings = {k.rpartition(".")[2]: k for k in keys if k.rpartition(".")[0] == section}
    if elsewhere:
        hint = f" Did you mean {' or '.join(map(repr, elsewhere))}?"
    elif section and (near := suggest(leaf, siblings)):
        hint = near.replace("'", f"'{section}.", 1)
    elif section and siblings:
        hint = f" The keys of {section} are: {listing(siblings, 20)}."
    else:
        hint = suggest(key, keys)
    return f"{key} is not a setting.{hint}"


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        nested = isinstance(value, dict) and value
        flat |= flatten(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value}
    return flat


def assign(tree: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key in nested settings."""
    if (key == "model" and isinstance(value, str)) or (
        key == "task" and isinstance(value, str | None)
    ):
        key = f"{key}.name"
    for section in ("model", "task"):
        if key.startswith(f"{section}.") and isinstance(tree.get(section), str):
            tree[section] = {"name": tree[section]}
    # The keys of a search space are dotted themselves.
    *sections, last = key.split(".", 2) if key.startswith("sweep.space.") else key.split(".")
    for section in sections:
        if tree.get(section) is None:
            tree[section] = {}
        tree = tree[section]
        if not isinstance(tree, dict):
            raise UsageError(f"{key} can't be set, because {section} has no keys of its own.")
    tree[last] = value


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """Parse `key=value` arguments into settings by dotted key."""
    changes = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise UsageError(f"{redact(override)!r} isn't of the form key=value.")
        # A name or a path is text, whatever YAML would make of it.
        literal = key in ("run.name", "run.storage", "data.source", "tracking.experiment")
        changes[key] = text if literal else yaml_text.parse(text, f"The value of {key}")
    return changes


def validate(tree: Mapping[str, Any]) -> Config:
    """Check nested settings, and return them as a `Config`."""
    return validate_as(Config, tree)


def validate_as(kind: type[AnyConfig], tree: Mapping[str, Any]) -> AnyConfig:
    """Check nested settings against this class, or raise UsageError with each problem in words."""
    try:
        return kind.model_validate(tree)
    except ValidationError as error:
        problems: dict[str, str] = {}
        keys = set(known_keys())
        # A misspelt key also makes the right one missing, and is the more useful to hear first.
        for item in sorted(error.errors(), key=lambda item: item["type"] != "extra_forbidden"):
            path = [str(part) for part in item["loc"]]
            while item["type"] != "extra_forbidden" and path and ".".join(path) not in keys:
                path.pop()  # list positions, and the names of a union's members
            problems.setdefault(".".join(path), _explain(".".join(path), item))
        raise UsageError(redact("\n".join(problems.values()))) from None


def _explain(key: str, item: Mapping[str, Any]) -> str:
    message, given = item["msg"].removeprefix("Value error, "), item["input"]
    if item["type"] == "extra_forbidden":
        inner = f".{next(iter(given))}" if isinstance(given, dict) and given else ""
        return unknown_key(key + inner)
    if item["type"] == "missing":
        return f"{'data.source' if key == 'data' else key} is required."
    if not key or (
        item["type"] == "value_error" and isinstance(given, dict)
    ):  # a whole section's check
        return str(message)
    if item["type"] == "model_type":
        message = "it is a section with keys of its own"
    hint = ""
    if item["type"] == "literal_error":
        hint = suggest(str(given), item["ctx"]["expected"].split("'")[1::2])
    message = message.replace("Input should", "it should")
    ending = "" if message.endswith((".", "?")) else "."
    return f"{key} can't be {given!r:.80}: {message[0].lower()}{message[1:]}{ending}{hint}"


def change(config: AnyConfig, changes: Mapping[str, Any]) -> AnyConfig:
    """Return the config with some dotted keys set."""
    tree = config.model_dump()
    for key, value in changes.items():
        assign(tree, key, copy.deepcopy(value))
    return validate_as(type(config), tree)


def read_tree(content: bytes, origin: str) -> dict[str, Any]:
    """Parse a config's text. Dotted keys at the top stand for nested ones."""
    parsed = yaml_text.parse(content, origin)
    if not isinstance(parsed, dict):
        raise UsageError(f"{origin} should hold sections such as `data:` and `train:`.")
    return nested(parsed)


def nested(parsed: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the dotted keys at the top of some settings into nested ones."""
    tree = {k: v for k, v in parsed.items() if "." not in str(k) and v is not None}
    for key in parsed:
        if "." in str(key):
            assign(tree, str(key), parsed[key])
    return tree


def _validate_recipe(tree: dict[str, Any], overridden: Mapping[str, Any]) -> Config:
    """With `by_data`, the file's own start needn't suit the user's epochs: an entry may replace it."""
    if tree.get("by_data") and overridden.keys() & set(LENGTH) == {"train.epochs"}:
        with suppress(UsageError):
            return validate(tree)
        assign(tree, "swag.start_epoch", None)
    return validate(tree)


def load_config(name: str, overrides: Sequence[str] = ()) -> Config:
    """Read a config file, and apply the `key=value` overrides.

    Its `by_data` is left for `settings_for_data`, on a machine that can reach the data.
    """
    return read_config_file(name, parse_overrides(overrides))


def read_config_file(name: str, changes: Mapping[str, Any]) -> Config:
    """Read a config file, and set these dotted keys."""
    path = find_config(name)
    try:
        with path.open("rb") as file:
            tree = read_tree(file.read(yaml_text.MAX_BYTES + 1), str(path))
    except OSError as error:
        raise UsageError(f"{path} can't be read: {error.strerror}.") from None
    return complete_config(tree, changes, path.stem, path.parent)


def complete_config(
    tree: dict[str, Any], changes: Mapping[str, Any], run_name: str, beside: Path
) -> Config:
    """Set dotted keys in nested settings, check them, and resolve their paths, which may lie `beside` a file."""
    for key, value in changes.items():
        assign(tree, key, copy.deepcopy(value))
    if changes.keys() & _SETS_LENGTH and "train.stop_early" not in changes:
        assign(tree, "train.stop_early", False)
    if isinstance(run := tree.setdefault("run", {}), dict):
        run.setdefault("name", run_name)
    config = resolve_paths(_validate_recipe(tree, changes), beside)
    return change(config, {"by_data": _without_overridden(config, changes)})


def _absolute(path: str, beside: Path) -> str:
    """`path` may be a pattern of shards."""
    path = os.path.expanduser(path)
    start, *patterned = re.split(r"[{*?\[]", path)
    is_literal = not patterned or os.path.exists(path) or (beside / path).exists()
    fixed = path if is_literal else os.path.dirname(start)
    moved = not os.path.exists(fixed or ".") and (beside / fixed).exists()
    return os.path.abspath(beside / path if moved else path)


def as_backbone(name: str) -> str:
    """A folder's absolute path, or else a hub's name as it is."""
    return os.path.abspath(path) if os.path.isdir(path := os.path.expanduser(name)) else name


def resolve_paths(config: Config, beside: Path) -> Config:
    """Make paths absolute, as workers have another working directory.

    An input is looked for in the working directory, and then beside the config.
    """
    flat, changes = flatten(config.model_dump()), {}
    for key in ("run.storage", *_PATHS):
        value = flat[key]
        built_in = key in ("data.source", "evaluate.ood") and value in BUILT_IN_DATA
        if key == "data.source" and config.data.is_function:
            changes["data.folder"] = os.getcwd()  # unless that key, which comes next, names another
            continue
        if not isinstance(value, str) or built_in or re.search("://|(^|::)pipe:", value):
            continue
        elsewhere = Path() if key == "run.storage" else beside
        changes[key] = "::".join(_absolute(part, elsewhere) for part in value.split("::"))
    if config.model.backbone:
        changes["model.backbone"] = as_backbone(config.model.backbone)
    if config.run.code is None:
        for module in user_modules_of(config):
            for folder in (Path(), beside):
                if (folder / f"{module}.py").is_file() or (folder / module).is_dir():
                    changes["run.code"] = os.path.abspath(folder)
    uri = config.tracking.uri or ""
    if uri.startswith("sqlite:///"):
        changes["tracking.uri"] = "sqlite:///" + os.path.abspath(uri.removeprefix("sqlite:///"))
    return change(config, changes)


def user_modules_of(config: Config) -> list[str]:
    """The top-level modules of all code that the config or its sweep names, where it isn't built in."""
    settings = [flatten(config.model_dump(exclude={"sweep"}))]
    if config.sweep:
        settings += map(flatten, [config.sweep.space, *config.sweep.recipes])
    paths: list[Any] = list(config.tracking.callbacks)
    for key, value in (entry for flat in settings for entry in flat.items()):
        key = key.removesuffix(".choice").removesuffix(".grid")
        if key in (*_CODE_KEYS, "model", "task"):
            paths += value if isinstance(value, list) else [value]
    return [top_module(path) for path in paths if is_import_path(path)]


def top_module(path: str) -> str:
    """Return `package` of `package.module:name`."""
    return path.split(":")[0].split(".")[0]


def data_module_of(config: Config) -> str | None:
    """The module of the data's source, if no prediction needs it. The files that it names are training data."""
    if not config.data.is_function:
        return None
    module = config.data.source.partition(":")[0]
    needed = (config.model.name, config.task.name or "")
    return None if any(path.startswith(f"{module}:") for path in needed) else module


def config_text(config: Config | Calibration) -> str:
    """The config as YAML, without secrets."""
    return yaml_text.dump(redact_tree(config.model_dump()))


def _without_overridden(config: Config, overridden: Mapping[str, Any]) -> list[dict[str, Any]]:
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
