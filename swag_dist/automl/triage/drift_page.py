"""The page of `monitor`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from swag_dist.automl.triage.common import Page
from swag_dist.automl.triage.drift import LEAST_SHARE, Change
from swag_dist.automl.triage.watch import RANK
from swag_dist.service.report.figures import panels, png, short
from swag_dist.service.report.page import Gallery
from swag_dist.service.report.tables import number

_PLOTTED, _CATEGORIES, _TICKS, _LISTED = 3, 8, 6, 30


def _label_ticks(axis: Axes, places: Sequence[int], labels: Sequence[str]) -> None:
    axis.set_xticks(
        places, [short(label) for label in labels], rotation=30, ha="right", parse_math=False
    )


def _plot_change(axis: Axes, change: Change) -> None:
    labels, shares = (
        change.histogram.labels,
        {"reference": change.before.shares, "now": change.now.shares},
    )
    if change.histogram.is_ordered:
        for name, bin_shares in shares.items():
            axis.step(
                range(len(bin_shares) - 1), bin_shares.cumsum()[:-1], where="post", label=name
            )
        places = [*range(1, len(labels) - 2, 2 * max(1, len(labels) // 2 // _TICKS))]
        _label_ticks(axis, places, [labels[place] for place in places])
        axis.set_ylabel("share up to this value")
    else:
        largest = np.abs(shares["now"] - shares["reference"]).argsort()[::-1]
        bins = sorted(largest[: None if change.histogram is RANK else _CATEGORIES].tolist())
        for offset, (name, bin_shares) in zip((-0.2, 0.2), shares.items(), strict=True):
            axis.bar(np.arange(len(bins)) + offset, bin_shares[bins], 0.4, label=name)
        step = -(-len(bins) // _CATEGORIES)
        _label_ticks(axis, range(0, len(bins), step), [labels[index] for index in bins[::step]])
    axis.set_title(short(change.histogram.name), parse_math=False)
    axis.yaxis.set_major_formatter(PercentFormatter(1))
    axis.legend()


def _by_period(periods: Sequence[Mapping[str, Any]]) -> bytes:
    figure, (drift, error) = panels(2)
    figure.set_size_inches(10, 3.5)
    places = range(len(periods))
    drift.bar(
        places,
        [period["moved"] for period in periods],
        color=["C3" if period["drift"] else "0.7" for period in periods],
    )
    drift.set(ylabel="the largest share that moved", title="Red periods have drifted")
    drift.yaxis.set_major_formatter(PercentFormatter(1))
    measure = "accuracy" if "accuracy" in periods[0]["estimated"] else "rmse"
    for place, estimate in enumerate(period["estimated"] for period in periods):
        if estimate["withheld"]:
            error.axvspan(place - 0.5, place + 0.5, color="0.9", linewidth=0)
        else:
            error.plot([place, place], estimate["interval"], "C0", place, estimate[measure], "C0o")
    error.set(ylabel=f"estimated {measure}", title="In grey periods it is withheld")
    for axis in (drift, error):
        ticks = places[:: -(-len(periods) // _TICKS)]
        _label_ticks(axis, ticks, [periods[tick]["period"] for tick in ticks])
    return png(figure)


def write_drift_page(
    page: Page,
    found: Mapping[str, Any],
    changes: Sequence[Change],
    least_familiar: Sequence[Mapping[str, Any]],
) -> None:
    """Write the page of `monitor`'s findings."""
    tests = [*found["columns"], *found["signals"]]
    ordered = sorted(zip(tests, changes, strict=True), key=lambda pair: not pair[0]["drift"])
    figure, axes = panels(min(_PLOTTED, len(changes)))
    for axis, (_, change) in zip(axes, ordered, strict=False):
        _plot_change(axis, change)
    pictures = [("The first of those, against the run's own data.", png(figure))]
    if found.get("periods"):
        pictures.append(
            ("By period. A short one moves more by chance.", _by_period(found["periods"]))
        )
    rows = [
        [
            test["name"],
            "yes" if test["drift"] else "no",
            f"{test['moved']:.0%}",
            number(test.get("importance")),
            test["change"],
        ]
        for test, _ in ordered[:_LISTED]
    ]
    columns = [
        key
        for key in ("row", "unfamiliarity", "unfamiliar_column")
        if least_familiar and key in least_familiar[0]
    ]
    page.write(
        {"What moved": (["", "drift", "moved", "importance", "the largest change"], rows)},
        pictures,
        title=f"Drift in {found['input'] or 'new data'}",
        verdict=found["sentence"],
        notes=[
            f"At most {found['false_alarm_rate']:.0%} of samples without drift raise an alarm. A change "
            f"counts if it moves {LEAST_SHARE:.0%} of the examples. Importance is the rise in "
            "held-out NLL when a column is shuffled."
        ],
        gallery=least_familiar
        and Gallery("The least familiar examples", "", columns, least_familiar),
    )
