"""Checks that every node reads what the driver writes, and the driver what they write. It loads no torch."""

import os
import time
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from swag_dist.core.store.location import Location
from swag_dist.errors import SwagError, listing
from swag_dist.service.findings import Finding, size_in_words
from swag_dist.service.ray.nodes import SHARED_STORAGE, on_each_node, unreachable

_QUICK_BYTES, _TIMED_BYTES = 16, 32 << 20
_OBJECT_STORE = (
    "Give it a route to the store, and the same endpoint and credentials as the other nodes."
)


@dataclass(frozen=True)
class _Copy:
    """A node's copy of the driver's file, and the seconds that it took to read that and to write this."""

    file: Location
    reading: float
    writing: float


def _copy(original: Location) -> _Copy | str:
    """Return the copy, or else what went wrong."""
    copy, started = original.parent / uuid.uuid4().hex, time.perf_counter()
    try:
        content, read = original.read_bytes(), time.perf_counter()
        copy.write_bytes(content)
    except FileNotFoundError:
        return f"What the job's driver writes to {original.parent.parent} isn't there"
    except SwagError as error:
        return (
            str(error)
            .replace(str(copy), str(original))
            .replace(str(original), str(original.parent.parent))
        )
    return _Copy(copy, read - started, time.perf_counter() - read)


def _failures(check: str, problems: Mapping[str, str], is_local: bool) -> Iterator[Finding]:
    """One for each kind of problem, with the nodes that have it."""
    nodes, remedy = defaultdict(list), SHARED_STORAGE if is_local else _OBJECT_STORE
    for node, problem in problems.items():
        nodes[problem.rstrip(".")].append(node)
    for problem, names in nodes.items():
        yield Finding(check, f"On {listing(names)}: {problem}.", "FAILED", remedy)


def check_storage(
    scratch: Location, cuda: bool, broken: Collection[str], *, timed: bool
) -> list[Finding]:
    """Have all nodes at once copy a file in `scratch`, which is a new folder in the job's storage.

    The `broken` nodes can't run this package at all, which has been said already.
    """
    content, original = os.urandom(_TIMED_BYTES if timed else _QUICK_BYTES), scratch / "original"
    try:
        original.write_bytes(content)
    except SwagError as error:
        text = str(error).replace(str(original), str(scratch.parent))
        remedy = (
            "Set run.storage to a place that exists, and that the nodes have the right to write."
        )
        return [Finding("storage", f"On the node that leads the job: {text}.", "FAILED", remedy)]
    outcomes, errors = on_each_node(partial(_copy, original), cuda)
    problems = {node: outcome for node, outcome in outcomes.items() if isinstance(outcome, str)}
    problems |= {node: error for node, error in errors.items() if node not in broken}
    copies = {node: outcome for node, outcome in outcomes.items() if isinstance(outcome, _Copy)}
    for node, copy in copies.items():
        if not copy.file.exists() or copy.file.read_bytes() != content:
            problems[node] = f"What it writes to {scratch.parent} doesn't arrive whole"
    if problems:
        return list(_failures("storage", problems, scratch.is_local))
    text = f"{scratch.parent} can be written and read from {'every node' if copies else 'the head'}"
    if timed and copies:
        writing, reading = map(
            max, zip(*((copy.writing, copy.reading) for copy in copies.values()), strict=True)
        )
        text += f", at {size_in_words(len(content) / writing)}/s and {size_in_words(len(content) / reading)}/s or more"
    return [Finding("storage", text)]


def check_data(files: Sequence[Location], cuda: bool) -> list[Finding]:
    """Check that every node sees the job's data and starting weights. Return only failures."""
    problems, errors = on_each_node(partial(unreachable, files), cuda)
    unseen = {node: problem for node, problem in problems.items() if problem} | errors
    return list(_failures("data", unseen, any(file.is_local for file in files)))
