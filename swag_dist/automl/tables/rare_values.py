"""Finds what a column still says where its plain reading would lose it.

Rare categories may be subjects with effects of their own, whole numbers may be labels, and text that
never repeats may hold words or numbers. Each is kept if it explains what the other columns leave.
"""

import re
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.automl.tables import cells, features
from swag_dist.automl.tables.cells import TableRows
from swag_dist.automl.tables.encoding import Column, numbers_in_text, words_of
from swag_dist.automl.tables.features import RARE_ROWS, Feature
from swag_dist.automl.tables.holding_out import id_keys
from swag_dist.automl.tables.names import is_named_as_id
from swag_dist.errors import listing
from swag_dist.training.data import evidence
from swag_dist.training.data.evidence import Probe
from swag_dist.training.data.labels import normalize_label
from swag_dist.training.data.splitting import NO_GROUP

_MOST_WORDS, _MOST_CANDIDATES, _PROSE_SPACES, _NUMBERS_IN_A_CELL = 500, 2000, 2, 3
_CURVE_VALUES = 5  # the probe's curve can pass through so many


def _common(texts: list[set[str]]) -> list[str]:
    """The tokens that tell some of the texts from the others, the commonest first."""
    counts = Counter(token for tokens in texts for token in tokens)
    common = [
        token for token, rows in counts.items() if RARE_ROWS <= rows <= len(texts) - RARE_ROWS
    ]
    return sorted(common, key=lambda token: (-counts[token], token))


def worded(block: TableRows, name: str) -> Feature:
    """Free text, as an indicator of each of its commonest words."""
    if not (kept := _common(words_of(block, name))[:_MOST_WORDS]):
        return Feature([], "left out: text in which no word is common")
    columns = [Column(name=name, part="word", word=word) for word in kept]
    return Feature(columns, f"text, as {len(kept)} common words ({listing(kept, 3)})")


def _rare_rows(block: TableRows, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each row's key, and how many rows have it if it is rare, or else 0."""
    keys = id_keys(block, name)
    _, value, counts = np.unique(keys, return_inverse=True, return_counts=True)
    is_rare = (counts[value] < features.common_from(len(keys))) & (keys != NO_GROUP)
    return keys, counts[value] * is_rare


def is_mostly_rare(block: TableRows, name: str) -> bool:
    """Whether most rows have a value that is rare."""
    keys, repeats = _rare_rows(block, name)
    return bool(2 * (repeats > 0).sum() > (keys != NO_GROUP).sum())


def is_prose(block: TableRows, name: str) -> bool:
    """Whether a column is free text: its cells have several words, and most are rare."""
    spaces = np.median([cell.count(" ") for cell in cells.distinct(block[name])[0]])
    return bool(spaces >= _PROSE_SPACES and is_mostly_rare(block, name))


def rare_values_matter(rows: TableRows, name: str, training: TableRows, probe: Probe) -> bool:
    """Whether the `rows` that share a value that is rare in `training` also share their residual."""
    rare_keys, repeats = _rare_rows(training, name)
    keys = id_keys(rows, name)
    chosen = np.isin(keys, rare_keys[repeats > 1])
    return bool(chosen.any() and evidence.share_an_effect(keys[chosen], probe.residuals[:, chosen]))


def _substrings(text: str) -> set[str]:
    """Its runs of letters, and all their pairs and triples, which serve text without spaces too."""
    runs = re.findall(r"[^\W\d_]+", text[:1000])
    pieces = {
        run[at : at + size] for run in runs for size in (2, 3) for at in range(len(run) - size + 1)
    }
    return {*runs, *pieces}


def from_text(rows: TableRows, name: str, probe: Probe) -> Feature:
    """The numbers and the letters within a column's text that the target depends on."""
    first = np.zeros(len(rows), bool)  # rows that share their text are no further evidence
    first[np.unique(cells.distinct(rows[name])[1], return_index=True)[1]] = True
    rows, residuals = rows.select(first), probe.residuals[:, first]
    columns, described = [], []
    for position, values in enumerate(numbers_in_text(rows, name, _NUMBERS_IN_A_CELL).T):
        known = ~np.isnan(values)
        if known.sum() < RARE_ROWS or evidence.counts_rows(values):
            continue
        if evidence.moves_with(values[known], residuals[:, known]):
            column = Column(name=name, part="number", position=position)
            columns.append(features.filled(column, values))
    if columns:
        described.append(f"{len(columns)} of the numbers in it")
    texts = list(map(normalize_label, cells.texts(rows[name])))
    if common := _common(list(map(_substrings, texts)))[:_MOST_CANDIDATES]:
        found = np.array([[piece in text for text in texts] for piece in common])
        if (telling := evidence.correlated(found, residuals)).any():
            most = min(_MOST_WORDS, max(telling.sum(), len(texts) // RARE_ROWS))
            kept = [common[index] for index in (~telling).argsort(kind="stable")[:most]]
            columns += [Column(name=name, part="substring", word=piece) for piece in kept]
            described.append(f"{len(kept)} runs of letters ({listing(kept, 3)})")
    return Feature(columns, f"text, as {' and '.join(described)}")


def are_labels(values: NDArray[Any], name: str, probe: Probe) -> bool:
    """Whether whole numbers name subjects: each value has an effect that its neighbours don't share."""
    if not evidence.are_whole(values):
        return False
    known = ~np.isnan(values)
    _, label, counts = np.unique(values[known], return_inverse=True, return_counts=True)
    if (counts == 1).sum() > features.OPEN_SHARE * known.sum():
        return False
    if len(counts) <= _CURVE_VALUES:
        return is_named_as_id(name) and len(counts) > 2
    residuals = probe.residuals[:, known]
    if not evidence.share_an_effect(label, residuals):
        return False
    effects = np.array([np.bincount(label, column) / counts for column in residuals])
    effects -= effects.mean(1, keepdims=True)
    is_smooth = (effects[:, 1:] * effects[:, :-1]).sum() > 0.5 * np.square(effects).sum()
    return is_named_as_id(name) or not is_smooth


def as_labels(training: TableRows, name: str, values: NDArray[Any]) -> list[Column]:
    """Make categories of a column's numbers too. The list is empty if they are too rare."""
    known = training.with_only(name, values).select(~np.isnan(values))
    found = features.categorical(known, name, keeps_rare=True).columns
    return [column.model_copy(update={"part": "label", "is_open": False}) for column in found]
