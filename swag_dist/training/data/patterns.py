"""Finds the shards that a pattern names."""

import os
import posixpath
import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import cache
from itertools import islice

from braceexpand import braceexpand
from webdataset.shardlists import expand_urls

from swag_dist.core.store.location import Location
from swag_dist.errors import UsageError

MAX_SHARDS = 200_000
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")

Listed = tuple[Location, list[str]]  # a folder, and the paths of shards in it

_GLOB = re.compile(r"[*?\[]")


def is_pattern(source: str) -> bool:
    """Whether it names shards, and not a folder. A folder may have brackets in its name."""
    location = Location.of(source)
    if "{" in source or "::" in location.base or location.name.endswith(TAR_SUFFIXES):
        return True
    return bool(_GLOB.search(location.base)) and not location.exists()


def expand(pattern: str) -> Listed:
    """List the shards that a pattern names: braces, globs, one tar or a folder of them, or several such joined by
    `::`.
    """
    if "::" not in Location.of(pattern).base:
        return _expand_one(Location.of(pattern))
    query = Location.of(pattern).query
    parts = [Location.of(part) for part in pattern.removesuffix(f"?{query}").split("::")]
    if len({part.base.split("/")[2] if not part.is_local else "" for part in parts}) > 1:
        raise UsageError("The patterns that `::` joins must be in one bucket, or all on disk.")
    listed = [_expand_one(Location(part.base, query)) for part in parts]
    files = [f"{root.base}/{path}" for root, paths in listed for path in paths]
    root = posixpath.dirname(files[0])
    while not all(file.startswith(f"{root}/") for file in files):
        root = root.rpartition("/")[0]
    return Location(root or "/", query), [file[len(root) + 1 :] for file in files]


def _expand_one(location: Location) -> Listed:
    if not is_pattern(location.uri):
        names = [n for n in location.children() if n.endswith(TAR_SUFFIXES) and n[0] != "."]
        if not names:
            raise UsageError(f"{location} holds no .tar shards.")
        return location, names
    root = Location(posixpath.dirname(location.base.split("{")[0]), location.query)
    while _GLOB.search(root.base) and not root.exists():
        root = root.parent
    rest = location.base[len(root.base) :].lstrip("/")
    try:
        if sum(1 for _ in islice(braceexpand(rest), MAX_SHARDS + 1)) > MAX_SHARDS:
            raise UsageError(f"{location} names more than {MAX_SHARDS:,} shards.")
        paths = expand_urls(rest)
    except UsageError:
        raise
    except ValueError:
        raise UsageError(f"The braces in {location} don't pair up.") from None
    except AssertionError as error:  # webdataset fills in ${NAME} from the variable WDS_NAME
        raise UsageError(f"{location} can't be expanded: {error}.") from None
    children = cache(Location.children)
    return root, [found for path in paths for found in _matches(root, path, children)]


def _matches(root: Location, path: str, children: Callable[[Location], list[str]]) -> list[str]:
    if not _GLOB.search(path) or (root / path).exists():
        return [path]
    if "**" in path:
        raise UsageError(f"{root / path} has **, which isn't supported. Write a * for each level.")
    found = [""]
    for part in path.split("/"):
        folders = [f for f in found if not f or (root / f.rstrip("/")).size() is None]
        found = [
            f"{folder}{name}/"
            for folder in folders
            for name in children(root / folder.rstrip("/") if folder else root)
            if fnmatchcase(name, part) and name[0] != "."
        ]
    shards = [name[:-1] for name in found if name[:-1].endswith(TAR_SUFFIXES)]
    if not shards:
        raise UsageError(f"{root / path} matches no .tar shards.")
    return shards


def without_overlap(splits: Mapping[str, Listed]) -> dict[str, Listed]:
    """Take the shards of the held-out splits out of `train`, and list no shard twice."""
    owners: dict[str, str] = {}
    kept: dict[str, list[str]] = {name: [] for name in splits}
    for name in sorted(splits, key=lambda name: name == "train"):
        root, paths = splits[name]
        for path in paths:
            file = root / path
            identity = os.path.realpath(file.base) if file.is_local else file.base
            if identity not in owners:
                owners[identity] = name
                kept[name].append(path)
            elif name not in ("train", owners[identity]):
                raise UsageError(f"{file} is in both data.{owners[identity]} and data.{name}.")
    if not kept["train"]:
        raise UsageError("data.validation and data.test take every shard of data.source.")
    return {name: (root, kept[name]) for name, (root, _) in splits.items()}
