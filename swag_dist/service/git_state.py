"""Finds the git commit that a job's code comes from."""

import json
import os
import subprocess
from typing import Any

from swag_dist.training.config.schema import Config

SUBMITTED = (
    "SWAG_DIST_GIT"  # `submit` passes on what it has found, as the uploaded copy has no repository
)


def git_state(config: Config) -> dict[str, Any] | None:
    """Return the `commit`, the `branch` and whether tracked files have changed (`dirty`), or None outside git.

    The repository is that of the user's code, or else that of the working directory.
    """
    if SUBMITTED in os.environ:
        submitted: dict[str, Any] | None = json.loads(os.environ[SUBMITTED])
        return submitted
    status = ["status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(
            ["git", "--no-optional-locks", *status],
            cwd=config.run.code,
            capture_output=True,
            check=True,
            text=True,
            errors="replace",
            timeout=30,
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    headers = dict(line[2:].split(" ", 1) for line in lines if line.startswith("# "))
    if headers["branch.oid"] == "(initial)":
        return None
    dirty = len(lines) > len(headers)
    return {"commit": headers["branch.oid"], "branch": headers["branch.head"], "dirty": dirty}
