"""A Python environment that holds only some requirements, made without a network."""

import sys
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement


def only(requirements, folder):
    """Link those distributions, and all that they require, into a new environment. Returns its `bin`."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    pending, seen = list(map(Requirement, requirements)), set()
    while pending:
        wanted = pending.pop()
        if (key := (wanted.name.lower(), frozenset(wanted.extras))) in seen:
            continue
        seen.add(key)
        installed = distribution(wanted.name)
        assert wanted.specifier.contains(installed.version, prereleases=True)
        for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(installed.locate_file(top))
        for requirement in map(Requirement, installed.requires or ()):
            if not requirement.marker or any(
                requirement.marker.evaluate({"extra": e}) for e in ("", *wanted.extras)
            ):
                pending.append(requirement)
    for script in ("mlflow", "uvicorn"):
        body = Path(sys.executable).with_name(script).read_text().partition("\n")[2]
        (folder / "bin" / script).write_text(f"#!{folder}/bin/python\n{body}")
        (folder / "bin" / script).chmod(0o755)
    return folder / "bin"
