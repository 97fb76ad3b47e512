"""What a table's split may follow: ids and times. Each guess is checked on a `Probe`.

A guess is wrong if it leaves a column's values out of training wholesale, or if the probe is then no better
than the base rate, while in a random split it is.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.automl.tables import cells, features, names
from swag_dist.automl.tables.cells import TableRows
from swag_dist.automl.tables.encoding import Column
from swag_dist.automl.tables.relations import one_of_each, trend
from swag_dist.training.data import evidence
from swag_dist.training.data.evidence import Probe
from swag_dist.training.data.examples import Keys, distinct
from swag_dist.training.data.replicates import (
    LEAST_GROUPS,
    groups_can_stay_together,
    input_keys,
    sampled_probe,
)
from swag_dist.training.data.splitting import NO_GROUP

_LEAST_TIMED_ROWS = 90  # with fewer, the latest rows would be too few for conformal regions
_LATE_BLOCKS = (0.7, 0.85)  # where they begin, as shares of the rows
_CONSTANT, _ALIKE = 0.95, 0.5
_YEARS, _SERIAL_DAYS = (1800, 2100), (25_000, 60_000)  # a spreadsheet's dates from 1968 to 2064
_LEAST_TIMESTAMP = 1.9e5  # as seconds since 1970 are, and dates written as 202401 or 20240131


def may_be_id(sample: TableRows, name: str, *, was_dropped: bool) -> bool:
    """Whether a column that is no feature may hold the ids of groups.

    One that the user dropped may be anything, such as a leak.
    """
    values = cells.distinct(sample[name])[0]
    if names.is_named_as_id(name):
        return True
    if len(values) < LEAST_GROUPS or features.type_of(sample, name) == "date":
        return False
    if features.type_of(sample, name) == "number":
        return features.are_codes(sample, name, typed=False)
    return not was_dropped or 2 * sum(any(map(str.isdigit, cell)) for cell in values) > len(values)


def holds_new_subjects(
    name: str, keys: Keys, x: NDArray[Any], columns: list[Column], y: NDArray[Any]
) -> bool:
    """Whether the split should keep a column's values apart, in place of using it as a feature. `keys` are its
    values.

    That takes two of three signs: it is named as an id, each value has one target, and the other columns
    tell its values apart anyway. With fewer it stays a feature, and its new values are `unseen`.
    """
    rows = np.flatnonzero(keys != NO_GROUP)
    if len(distinct(keys[rows])) < LEAST_GROUPS:
        return False
    first, second = evidence.related_pairs(keys[rows])
    pairs = rows[first], rows[second]
    is_named, is_constant = names.is_named_as_id(name), evidence.agreement(y, pairs) >= _CONSTANT
    if not (is_named or is_constant):
        return False
    alike = [
        (evidence.agreement if column.categories else evidence.likeness)(values, pairs)
        for column, values in zip(columns, x.T, strict=True)
        if column.name != name and column.part == "value"
    ]
    is_given_away = bool(alike) and np.mean(alike) > _ALIKE
    if sum([is_constant, is_given_away, names.is_named_as_person(name)]) >= 2:
        return True  # a random split would only show that the model knows its subjects again
    if not (is_named and (is_constant or is_given_away)):
        return False
    probe, chosen = sampled_probe(x[rows], columns, y[rows])
    return groups_can_stay_together(probe.without(name), keys[rows][chosen])


def _is_a_calendar(values: NDArray[Any]) -> bool:
    """Whether years say when rows were recorded, unlike a year of building.

    Then the file is in their order, at least within each subject, or each has about as many rows.
    """
    counts, steps = np.unique(values, return_counts=True)[1], np.sign(np.diff(values))
    is_ordered = abs(steps.sum()) >= 0.5 * np.abs(steps).sum()
    return bool(
        is_ordered or (np.median(counts) > 1 and 2 * np.median(counts) > 1.2 * counts.max())
    )


def may_be_time(sample: TableRows, name: str, decimal: str) -> bool:
    """Whether it holds dates, timestamps, years, or the periods of a series."""
    if names.is_named_as_birth(name):
        return False
    if (numbers := cells.plain_numbers(sample[name], decimal)) is None:
        return features.type_of(sample, name) == "date"
    if not len(known := numbers[~np.isnan(numbers)]):
        return False
    low, high, count = known.min(), known.max(), len(np.unique(known))
    are_years = _YEARS[0] <= low and high <= _YEARS[1]
    if not names.is_named_as_time(name):
        is_regular = evidence.are_whole(known) and high - low < 5 * count and count > 3
        return bool(are_years and is_regular and _is_a_calendar(known))
    are_days = _SERIAL_DAYS[0] < low and high < _SERIAL_DAYS[1] and "date" in name.casefold()
    if are_days or np.median(known) >= 100 * _LEAST_TIMESTAMP or evidence.counts_rows(known):
        return True
    is_calendar = are_years or low >= _LEAST_TIMESTAMP or names.is_named_as_calendar(name)
    return bool(is_calendar and _is_a_calendar(known))


def time_can_be_followed(
    name: str, times: NDArray[Any], x: NDArray[Any], columns: list[Column], y: NDArray[Any]
) -> bool:
    """Whether holding out the latest rows by these `times` passes the check of a guess."""
    if len(x) < _LEAST_TIMED_ROWS:
        return False
    probe, rows = sampled_probe(x, columns, y)
    times = np.nan_to_num(times[rows], nan=np.nanmin(times))
    start, middle = np.quantile(times, _LATE_BLOCKS, method="lower")
    if not (times > start).any() or probe.loses_categories(np.where(times > start, 0, -1)):
        return False
    errors = np.zeros(2)
    for begins, ends in ((start, middle), (middle, np.inf)):  # as the folds are scored
        used = times <= ends
        held, is_late = probe.x[used], times[used] > begins
        for index, column in enumerate(columns):
            if column.name == name and column.part == "value":  # no trend is carried on
                held[:, index] = held[:, index].clip(max=held[~is_late, index].max())
        errors += Probe(held, columns, probe.y[used]).errors(np.where(is_late, 0, -1))
    return bool(errors[0] < errors[1]) or not probe.beats_base_rate(probe.folds())


def hidden_trend(
    name: str, times: NDArray[Any], x: NDArray[Any], columns: list[Column], y: NDArray[Any]
) -> float:
    """The `trend` of what the other columns leave, which large differences between subjects would hide."""
    if evidence.are_classes(y):
        return 0.0
    rows = one_of_each(input_keys(np.column_stack([x, times])))
    probe, chosen = sampled_probe(x[rows], columns, y[rows])
    return trend(times[rows][chosen], probe.without(name).residuals.T)
