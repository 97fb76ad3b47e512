"""Imports a user's code, and keeps a copy of its source with the run."""

import ast
import copy
import importlib
import inspect
import re
import sys
import sysconfig
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from swag_dist.core.store.location import Location
from swag_dist.errors import (
    SwagError,
    UsageError,
    hardware_fault,
    is_out_of_memory,
    listing,
    suggest,
)
from swag_dist.gc_pause import gc_paused
from swag_dist.redaction import HIDDEN, redact, watch_for

_LIBRARIES = (
    str(Path(__file__).parent),
    sysconfig.get_path("purelib"),
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("scripts"),
)
_FINDS_FILES = (b"__file__", b"resources", b"pkgutil")  # by which a module reads from beside itself
_MOST_FILE_BYTES = 100 << 20
_downloads: list[tempfile.TemporaryDirectory[str]] = []  # kept until the process ends


def own_place(places: Sequence[tuple[str, int | None]]) -> str | None:
    """Of a stack's files and lines, from the outside in, the last that is in the user's own code."""
    user_frames = [(file, line) for file, line in places if not file.startswith((*_LIBRARIES, "<"))]
    return f"{Path(user_frames[-1][0]).name}, line {user_frames[-1][1]}" if user_frames else None


def describe(error: BaseException) -> str:
    """One line for an exception, with the last place in the user's own files that it passed."""
    place = own_place([(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)])
    return redact(f"{type(error).__name__}: {error}") + (f" ({place})" if place else "")


@contextmanager
def wrap_user_errors(what: str, to_save_memory: str = "") -> Iterator[None]:
    """Turn an error in the user's code into a message that says where it was raised.

    `to_save_memory` is added if it has run out of that.
    """
    try:
        yield
    except SwagError:
        raise
    except Exception as error:
        advice = f"\n{to_save_memory}" if to_save_memory and is_out_of_memory(error) else ""
        raise hardware_fault(error) or UsageError(
            f"{what} failed with {describe(error)}{advice}"
        ) from error


class UntrustedError(UsageError):
    """A run names code of its own. `consent` is how the user can allow it."""

    def __init__(
        self,
        modules: Sequence[str],
        consent: str = "pass --trust-code (in Python, trust_code=True)",
    ):
        super().__init__(modules, consent)
        self.modules, self._consent = modules, consent

    def __str__(self) -> str:
        return (
            f"This run's model, task or data isn't built in, and using it would run the code of "
            f"{' and '.join(sorted(set(self.modules)))}. If you trust where the run came from, {self._consent}."
        )


def require_trust(modules: Sequence[str], trusted: bool) -> None:
    """Opening someone's run must not run their code, nor anything installed that it names."""
    if modules and not trusted:
        raise UntrustedError(modules)


def import_object(path: str) -> Any:
    """Resolve `package.module:name`."""
    module, _, attribute = path.partition(":")
    with wrap_user_errors(f"Importing {module}"):
        found: Any = importlib.import_module(module)
    for name in attribute.split("."):
        if not hasattr(found, name):
            raise UsageError(f"{module} has no {attribute!r}.{suggest(name, dir(found))}")
        found = getattr(found, name)
    return found


def call_with_settings(
    function: Callable[..., Any],
    key: str,
    settings: Mapping[str, Any],
    *positional: Any,
    **offered: Any,
) -> Any:
    """Call a user's function with the `settings` of the config's `key`, and those `offered` values that it takes.

    A secret isn't stored with a run, so the function must then find it in the environment.
    """
    watch_for(dict(settings))
    parameters = inspect.signature(function).parameters
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        free = list(parameters)[len(positional) :]
        if unknown := sorted(settings.keys() - set(free)):
            raise UsageError(
                f"{key}.{unknown[0]} isn't an argument of {getattr(function, '__name__', function)}, which takes "
                f"{listing(free, 12) or 'none'}.{suggest(unknown[0], free)}"
            )
    taken = {name: value for name, value in offered.items() if name in parameters}
    given = {name: value for name, value in settings.items() if value != HIDDEN}
    return function(*positional, **taken | copy.deepcopy(given))


def _nodes(file: Path) -> Iterator[ast.AST]:
    with wrap_user_errors(f"Reading {file}"), gc_paused():
        return ast.walk(ast.parse(file.read_bytes(), str(file)))


def imported_modules(file: Path) -> Iterator[str]:
    """The top-level modules that a source file imports by name."""
    for node in _nodes(file):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.split(".")[0]


def source_files(folder: Path, modules: Iterable[str]) -> list[Path]:
    """The modules in `folder`, and whatever they import from there. Packages count whole.

    This package is never among them, though `submit` ships it in the same folder.
    """
    pending, seen, files = list(modules), {__package__}, list[Path]()
    while pending:
        module = pending.pop()
        if module in seen or not module.isidentifier():
            continue
        seen.add(module)
        for file in sorted([*folder.glob(f"{module}.py"), *(folder / module).rglob("*.py")]):
            files.append(file)
            pending += imported_modules(file)
    return files


def data_files(folder: Path, sources: Sequence[Path]) -> list[Path]:
    """The other files in `folder` that the `sources` read from beside themselves.

    A run's code goes into its logged model, so only what a source names is taken. Within a package a
    folder or a suffix will do for that, and elsewhere it takes the file's whole name.
    """
    texts = set[str]()
    for source in sources:
        if any(sign in source.read_bytes() for sign in _FINDS_FILES):
            constants = (node.value for node in _nodes(source) if isinstance(node, ast.Constant))
            texts.update(text for text in constants if isinstance(text, str) and len(text) < 200)
    named = {part for text in texts for part in text.split("/") if part.strip(".*")}
    patterns = [text.replace("{}", "*") for text in named if "*" in text or "{}" in text]
    patterns += [f"*{text}" for text in named if text.startswith(".")]
    packages = {
        source.relative_to(folder).parts[0] for source in sources if source.parent != folder
    }
    found = {
        file
        for package in packages
        for file in (folder / package).rglob("*")
        if named.intersection(file.relative_to(folder / package).parts)
        or any(fnmatch(file.name, pattern) for pattern in patterns)
    }
    for place in [folder, *filter(Path.is_dir, map(folder.joinpath, _plain(named)))]:
        found.update(map(place.joinpath, _plain(named)))
    return sorted(
        file
        for file in found
        if file.is_file()
        and file.suffix not in (".py", ".pyc")
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    )


def _plain(texts: Iterable[str]) -> list[str]:
    """Those that could be a file's name."""
    return [text for text in texts if re.fullmatch(r"\w[\w. -]{0,60}", text)]


def _module_name(file: Path, root: Path) -> str:
    return ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def code_files(folder: Path, modules: Iterable[str], data_module: str | None = None) -> list[Path]:
    """All that a run keeps of the user's code. It keeps none of the files that only `data_module` names."""
    sources = source_files(folder, modules)
    naming = [file for file in sources if _module_name(file, folder) != data_module]
    for file in (others := data_files(folder, naming)):
        if file.stat().st_size > _MOST_FILE_BYTES:
            raise UsageError(
                f"Your code names {file}, which is over the {_MOST_FILE_BYTES >> 20} MiB that a run keeps of such a "
                "file. Move it out of the code's folder, and pass its path in data.args, model.args or model.weights."
            )
    return sources + others


def store_code(
    folder: str | None, modules: Iterable[str], target: Location, data_module: str | None = None
) -> None:
    """Copy the user's modules, and the files that they read, to `target`."""
    for file in code_files(Path(folder), modules, data_module) if folder else ():
        (target / file.relative_to(str(folder)).as_posix()).write_bytes(file.read_bytes())


def use_code(folder: Location, modules: Sequence[str]) -> None:
    """Import these modules from the folder from now on.

    Without any, the folder stays off the path, where its files could stand in for a library.
    """
    if not modules or not folder.exists():
        return
    if not folder.is_local:
        _downloads.append(tempfile.TemporaryDirectory(prefix="swag-dist-code-"))
        folder.copy_tree(folder := Location(_downloads[-1].name))
    root = Path(folder.base)
    for file in source_files(root, modules):  # another run may have had modules of the same names
        name = _module_name(file, root)
        if getattr(sys.modules.get(name), "__file__", None) != str(file):
            sys.modules.pop(name, None)
    sys.path[:] = [folder.base, *(entry for entry in sys.path if entry != folder.base)]
    importlib.invalidate_caches()


def _has_same_sources(folder: Path, stored: Location, modules: Sequence[str]) -> bool:
    sources = source_files(folder, modules)
    copies = [stored / file.relative_to(folder).as_posix() for file in sources]
    return bool(sources) and all(
        kept.exists() and kept.read_bytes() == file.read_bytes()
        for file, kept in zip(sources, copies, strict=True)
    )


def use_stored_code(stored: Location, originals: Sequence[str], modules: Sequence[str]) -> None:
    """Import these modules as a run has `stored` them.

    If one of the folders `originals` has them unchanged, they come from that, and so find the data beside them.
    """
    same = (folder for folder in originals if _has_same_sources(Path(folder), stored, modules))
    use_code(next(map(Location.of, same), stored), modules)
