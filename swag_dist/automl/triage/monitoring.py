"""`monitor`: whether new data is like the training data, and how well the model is likely to be doing."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from swag_dist.automl.triage.common import (
    SHOWN,
    Page,
    Progress,
    open_predictor,
    predicted,
    shown_row,
)
from swag_dist.automl.triage.drift import Change
from swag_dist.automl.triage.drift_page import write_drift_page
from swag_dist.automl.triage.periods import Periods
from swag_dist.automl.triage.watch import LEAST_EXAMPLES, Tally, Watch
from swag_dist.core.store.documents import Format
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import read_if_present
from swag_dist.errors import UsageError, listing
from swag_dist.inference.prediction.predictor import Predictor
from swag_dist.redaction import redact
from swag_dist.service.mlflow.monitoring import log_findings
from swag_dist.training.data.examples import select
from swag_dist.training.data.options import InputOptions

FORMAT = Format("monitor", 1, sealed=False)
# It is stated as 5%. The whole input and its periods get 2% each, as the tests are approximate.
FALSE_ALARMS, _LEVEL = 0.05, 0.02
CAVEAT = "It has no labels, so it can't see a change in how the inputs relate to them."
_CLEARLY_VANISHED, _CLEARLY_MORE = 0.2, 0.1


def _ranked(changes: Sequence[Change], importance: dict[str, float], level: float) -> list[Change]:
    """Those that drifted, by their change times their importance.

    Columns move together. One that has lost far more of its values than the leader is the likelier cause.
    """

    def effect(change: Change) -> tuple[bool, float]:
        return change.is_drift(level), change.moved * max(
            importance.get(change.histogram.name, 0), 1e-6
        )

    ranked = sorted(changes, key=effect, reverse=True)
    if drifted := [change for change in ranked if change.is_drift(level)]:
        cause = max(drifted, key=lambda change: change.vanished)
        if cause.vanished >= max(_CLEARLY_VANISHED, drifted[0].vanished + _CLEARLY_MORE):
            ranked = [cause, *(change for change in ranked if change is not cause)]
    return ranked


def _judged(watch: Watch, tally: Tally, level: float) -> tuple[dict[str, Any], list[Change]]:
    """The findings, and the changes behind them in the same order."""
    columns, others = watch.changes(tally)
    level /= len(columns) + len(others)
    columns = _ranked(columns, watch.importance, level)

    def described(change: Change) -> dict[str, Any]:
        return {
            "name": change.histogram.name,
            "drift": change.is_drift(level),
            "moved": change.moved,
            "p_value": change.p_value,
            "change": change.in_words(),
        }

    return {
        "examples": tally.examples,
        "drift": any(change.is_drift(level) for change in (*columns, *others)),
        "can_tell": tally.independent >= LEAST_EXAMPLES
        or any(change.is_drift(level) for change in (*columns, *others)),
        "columns": [
            described(change) | {"importance": watch.importance.get(change.histogram.name)}
            for change in columns
        ],
        "signals": list(map(described, others)),
        "unfamiliar": tally.unfamiliar / tally.examples,
        "estimated": watch.estimate(tally) | {"caveat": CAVEAT},
    }, [*columns, *others]


def _sentence(found: dict[str, Any]) -> str:
    moved = [test for test in (*found["columns"], *found["signals"]) if test["drift"]]
    periods = [period["period"] for period in found.get("periods", ()) if period["drift"]]
    words = [f"No drift was found in {found['examples']:,} examples."]
    if not found["can_tell"]:
        words = [
            f"It can't be told whether the data has drifted: {found['examples']:,} examples, or their "
            "groups, are too few."
        ]
    if moved:
        words = [
            f"The data has drifted: {listing(['{name} ({change})'.format(**test) for test in moved], 3)}."
        ]
    elif periods:
        words = ["The data has drifted in some periods, though not as a whole."]
    if periods:
        words.append(f"Periods with drift: {listing(periods)}.")
    if (estimated := found["estimated"])["withheld"]:
        return " ".join([*words, f"There is no estimate of the error. {estimated['withheld']}"])
    measure, style = ("accuracy", ".1%") if "accuracy" in estimated else ("rmse", ",.4g")
    middle, low, high = (
        format(value, style) for value in (estimated[measure], *estimated["interval"])
    )
    words.append(
        f"The {measure.replace('rmse', 'RMSE')} is likely to be {middle} (95% interval {low} to {high})."
    )
    return " ".join([*words, CAVEAT])


def _checked_output(out: str | os.PathLike[str]) -> Location:
    if not (file := Location.of(out)).name.lower().endswith(".json"):
        raise UsageError(f"--out should end in .json, unlike {file.name}.")
    if file.size() and not (
        isinstance(held := read_if_present(file), dict) and {"drift", "estimated"} <= held.keys()
    ):
        raise UsageError(f"{file} exists, and isn't from an earlier monitor. Name another --out.")
    return file


def monitor(
    run: str | os.PathLike[str] | Predictor,
    inputs: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    time: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Compare unlabelled `inputs` with the run's data. The result's `sentence` says it all in words.

    `drift` is true for at most 5% of samples that have none. Without `can_tell`, they were too few to
    show any. `columns` ranks what moved. `estimated` has
    the `accuracy` or `rmse` with an `interval`, unless it is `withheld`.

    Args:
        run: a run as for `Predictor`, or a `Predictor`.
        inputs: as for `Predictor.predict`.
        out: a JSON file to write the result to, with a page beside it. Both also go to the run in MLflow.
        time: a table's column of dates or numbers, by which the result also has `periods`.
        decimal: as for `select`, and so are `encoding` and `progress`.
    """
    if file := None if out is None else _checked_output(out):
        page = Page(file, "monitor")
    predictor = open_predictor(run)
    watch, whole, least = Watch(predictor, time), Tally(), list[dict[str, Any]]()
    if time and not predictor.spec.input_names:
        raise UsageError("--time names a table's column, but this run wasn't trained on a table.")
    periods = Periods(time, predictor.spec.date_order(time)) if time else None
    options = InputOptions(keep=[time] if time else (), decimal=decimal, encoding=encoding)
    for block, frame in predicted(predictor, inputs, options, progress):
        whole.add(watch.tally(block, frame))
        if periods:
            moments = periods.moments(block)
            for moment in np.unique(moments[~np.isnan(moments)]).tolist():
                periods.add(
                    moment, watch.tally(select(block, moments == moment), frame[moments == moment])
                )
        if file and "unfamiliarity" in frame:
            for index, example in frame.nlargest(SHOWN // 2, "unfamiliarity").iterrows():
                least.append(
                    shown_row(predictor, block, index) | example.filter(like="unfamiliar").to_dict()
                )
            least = sorted(least, key=lambda entry: -entry["unfamiliarity"])[: SHOWN // 2]
    found, changes = _judged(watch, whole, _LEVEL)
    if periods:
        tallies = periods.merged()
        found["periods"] = [
            _of_period(name, _judged(watch, period_tally, _LEVEL / len(tallies))[0])
            for name, period_tally in tallies.items()
        ]
        found["drift"] |= any(period["drift"] for period in found["periods"])
    source = redact(os.fspath(inputs)) if isinstance(inputs, str | os.PathLike) else None
    found = {
        "sentence": _sentence(found),
        "input": source,
        "false_alarm_rate": FALSE_ALARMS,
    } | found
    if file:
        FORMAT.write(file, found)
        write_drift_page(page, found, changes, least)
        if problem := log_findings(predictor.stored.folder, found, [file, page.file]):
            warnings.warn(f"MLflow hasn't got this: {problem}.", stacklevel=2)
    return found


def _of_period(name: str, found: dict[str, Any]) -> dict[str, Any]:
    tests = [*found["columns"], *found["signals"]]
    return {
        "period": name,
        **{key: found[key] for key in ("examples", "drift", "unfamiliar", "estimated")},
        "moved": max(test["moved"] for test in tests),
        "drifted": [test["name"] for test in tests if test["drift"]],
    }
