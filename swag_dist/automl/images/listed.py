"""Reads a table that lists image files with their labels, as `select` writes one."""

import unicodedata
from pathlib import Path

from swag_dist.automl.tables.cells import texts
from swag_dist.automl.tables.files import open_table
from swag_dist.errors import UsageError


def listed_files(table: Path) -> dict[str, list[str]]:
    """Each class's files, from the columns `file` and `label`. Rows without a label are left out."""
    classes: dict[str, list[str]] = {}
    for block in open_table(table, ["file", "label"]).blocks():
        for file, label in zip(texts(block["file"]), texts(block["label"]), strict=True):
            if label:
                classes.setdefault(unicodedata.normalize("NFC", label), []).append(
                    str(table.parent / file)
                )
    if not classes:
        raise UsageError(f"No row of {table} has a label yet.")
    return classes
