"""The report's figures, from `results.json` and the training history."""

import base64
import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator
from PIL import Image

from swag_dist.core.store.results import BASE_RATE, Results

_AXIS_LABELS = {"nll": "NLL", "coverage": "conformal coverage"}


def panels(count: int) -> tuple[Figure, list[Axes]]:
    """Make a figure with so many axes in a row."""
    figure = Figure(figsize=(min(11, 4.4 * count), 3.3), layout="constrained")
    axes = list(figure.subplots(1, count, squeeze=False)[0])
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.grid(alpha=0.25)
    return figure, axes


def png(figure: Figure) -> bytes:
    """Render a figure as a PNG file."""
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=110, metadata={"Software": None})
    return content.getvalue()


def bars(values: Mapping[str, float], label: str) -> Figure:
    """Draw horizontal bars, with the first at the top."""
    figure = Figure(figsize=(7, 0.9 + 0.27 * len(values)), layout="constrained")
    axis = figure.subplots()
    axis.barh(range(len(values)), list(values.values()))
    axis.set_yticks(range(len(values)), [short(name) for name in values], parse_math=False)
    axis.set(xlabel=label, ylim=(len(values) - 0.5, -0.5))
    axis.spines[["top", "right"]].set_visible(False)
    return figure


def short(name: str) -> str:
    """Cut a name to the length of a label."""
    return name if len(name) <= 30 else f"{name[:29]}…"


def _importance(results: Results) -> Figure | None:
    highest = dict(list(results.importance.items())[:20])
    loss = "CRPS" if "crps" in results.scores[results.default_method] else "NLL"
    return (
        bars(highest, f"rise in held-out {loss} when the column is shuffled") if highest else None
    )


def _predicted(results: Results) -> Figure | None:
    if not (found := results.predicted.get(results.default_method)):
        return None
    counts = np.array(found["counts"])
    side = 3.6 + 0.2 * (len(counts) if "classes" in found else 4)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axis = figure.subplots()
    if "edges" in found:
        edges, norm = found["edges"], LogNorm(0.3, max(2, counts.max()))
        mesh = axis.pcolormesh(edges, edges, np.ma.masked_equal(counts, 0), cmap="Blues", norm=norm)
        axis.axline((edges[0], edges[0]), slope=1, color="0.5", linestyle=":")
        axis.set(xlabel="predicted mean", ylabel="true value", aspect="equal")
        bar = figure.colorbar(mesh, label="examples", format="{x:g}")
        bar.ax.set_ylim(bottom=1)
        return figure
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    axis.imshow(shares, "Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts):
        color = "white" if shares[row, column] > 0.6 else "black"
        axis.text(column, row, counts[row, column], color=color, ha="center", va="center")
    names = [short(name) for name in found["classes"]]
    slant: dict[str, Any] = {"rotation": 45, "ha": "right"} if max(map(len, names)) > 3 else {}
    axis.set_xticks(range(len(names)), names, parse_math=False, **slant)
    axis.set_yticks(range(len(names)), names, parse_math=False)
    axis.set(xlabel="predicted class", ylabel="true class")
    return figure


def _values(rows: list[dict[str, Any]], key: str) -> Any:
    return np.array([row.get(key) for row in rows], dtype=float)


def _shown(results: Results, table: dict[str, Any]) -> list[str]:
    """A few methods, so that the lines can be told apart."""
    judged = results.verdict.cheap_baseline or "", results.default_method
    names = ("last_iterate", "swag", "sgd", *judged)
    return [name for name in dict.fromkeys(names) if name in table]


def _training(results: Results, history: list[dict[str, Any]]) -> Figure | None:
    if not history:
        return None
    figure, (loss, rate) = panels(2)
    epochs = _values(history, "epoch")
    keys = ("train_loss", "validation_nll", "swa_validation_nll", "window_nll")
    curves = np.array([_values(history, key) for key in keys])
    for key, values in zip(keys, curves, strict=True):
        if (known := np.isfinite(values)).any():
            loss.plot(epochs[known], values[known], label=key.replace("_", " "))
    # The first epochs' losses can dwarf the rest, so the axis fits those after the first tenth.
    low, high = np.nanmin(curves), np.nanmax(curves[:, len(history) // 10 :])
    if high > low:
        loss.set_ylim(low - 0.05 * (high - low), min(loss.get_ylim()[1], high + 0.5 * (high - low)))
    rate.plot(epochs, _values(history, "lr"))
    collecting = results.kept_epochs or epochs[_values(history, "collections") > 0]
    for axis, label in ((loss, "loss"), (rate, "learning rate at the epoch's end")):
        axis.axvspan(collecting[0] - 1, collecting[-1], color="0.9", zorder=0, label="collected")
        axis.set(xlabel="epoch", ylabel=label)
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    rate.set_ylim(0, 1.1 * _values(history, "lr").max())
    loss.legend()
    return figure


def _reliability(results: Results) -> Figure | None:
    if not results.reliability:
        return None
    figure, (plain, gap) = panels(2)
    stated, observed = results.reliability_axes
    for name in _shown(results, results.reliability):
        x, y = (np.array(results.reliability[name][key]) for key in ("stated", "observed"))
        plain.plot(x, y, ".-", label=name)
        gap.plot(x, x - y, ".-")
    plain.axline((1, 1), slope=1, color="0.5", linestyle=":")
    gap.axhline(0, color="0.5", linestyle=":")
    plain.set(xlabel=stated, ylabel=observed)
    gap.set(xlabel=stated, ylabel="overconfidence")
    plain.legend()
    return figure


def _pit(results: Results) -> Figure | None:
    if not (histogram := results.pit.get(results.default_method)):
        return None
    figure, (axis,) = panels(1)
    axis.stairs(
        histogram["shares"], np.linspace(0, 1, len(histogram["shares"]) + 1), fill=True, alpha=0.6
    )
    axis.axhline(1 / len(histogram["shares"]), color="0.5", linestyle=":")
    axis.set(xlabel="predicted probability below the target", ylabel="share of examples")
    return figure


def _cost(results: Results) -> Figure | None:
    split = results.split
    scored = {
        name: metrics["nll"]
        for name, metrics in results.scores.items()
        if metrics["nll"] is not None and name != BASE_RATE
    }
    if not scored:
        return None
    figure, (axis,) = panels(1)
    figure.set_size_inches(7.5, 3.6)
    # A few poor methods would squeeze the interesting ones together.
    best, middle = min(scored.values()), float(np.median(list(scored.values())))
    for index, name in enumerate(sorted(scored, key=scored.__getitem__)):
        beyond = scored[name] > best + 3 * (middle - best)
        x, y = results.cost[name]["forward_passes"], np.nan if beyond else scored[name]
        label = f"{name} ({scored[name]:.3f}, off the top)" if beyond else name
        axis.plot(x, y, "osD^vPX"[index % 7], color=f"C{index}", label=label, alpha=0.85)
    axis.set(xscale="log", xlabel="forward passes an example", ylabel=f"{split} NLL")
    axis.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    axis.xaxis.set_major_formatter("{x:g}")
    axis.minorticks_off()
    axis.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small", frameon=False)
    return figure


def _risk(results: Results) -> Figure | None:
    curves = results.risk_coverage
    if not curves:
        return None
    figure, (axis,) = panels(1)
    figure.set_size_inches(5.5, 3.3)
    for name in _shown(results, curves):
        axis.plot(curves[name]["coverage"], curves[name]["risk"], label=name)
    error = "error rate" if results.data.classes else "mean absolute error"
    axis.set(xlabel="share of examples kept, surest first", ylabel=f"{error} among them")
    axis.set_ylim(bottom=0)
    axis.legend()
    return figure


def _settings(results: Results) -> Figure | None:
    curves = {
        key: results.curves[key] for key in ("draws", "scale", "rank") if key in results.curves
    }
    if not curves:
        return None
    figure, axes = panels(len(curves))
    colors: dict[str, str] = {}  # a method has the same one in every panel
    for axis, (key, lines) in zip(axes, curves.items(), strict=True):
        for name, rows in lines.items():
            color = colors.setdefault(name, f"C{len(colors)}")
            axis.plot(_values(rows, key), _values(rows, "nll"), ".-", color=color, label=name)
            if key == "scale":
                tempered = _values(rows, "nll_tempered")
                axis.plot(
                    _values(rows, key), tempered, ".--", color=color, label="with temperature"
                )
        axis.set(xlabel=key, ylabel="validation NLL")
        axis.xaxis.set_major_locator(MaxNLocator(6, integer=key != "scale"))
        axis.legend()
    return figure


def _out_of_domain(results: Results) -> Figure | None:
    if not (names := _shown(results, results.ood)):
        return None
    figure, axes = panels(len(names))
    for axis, name in zip(axes, names, strict=True):
        histogram = results.ood[name]["histogram"]
        for side, label in (("inside", "test"), ("outside", "out of domain")):
            axis.stairs(histogram[side], histogram["edges"], fill=True, alpha=0.5, label=label)
        axis.set(title=name, xlabel="total uncertainty", ylim=(0, 1))
    axes[0].set_ylabel("share of examples")
    axes[0].legend()
    return figure


def _shift(results: Results) -> Figure | None:
    if not results.shift:
        return None
    tables = {0.0: results.test} | {float(size): table for size, table in results.shift.items()}
    metrics = list(results.test[results.default_method])[:3]
    figure, axes = panels(len(metrics))
    for axis, metric in zip(axes, metrics, strict=True):
        for name in _shown(results, results.test):
            axis.plot(
                sorted(tables),
                _values([tables[s][name] for s in sorted(tables)], metric),
                ".-",
                label=name,
            )
        axis.set(xlabel="noise, in standard deviations", ylabel=metric)
    axes[0].legend()
    return figure


def _corrupted(results: Results) -> Figure | None:
    default = results.default_method
    if default not in results.corrupted:
        return None
    found = list(results.corrupted[default]["all"])
    metrics = found[:2] + ["coverage"] * ("coverage" in found)
    figure, axes = panels(len(metrics))
    for name in _shown(results, results.corrupted):
        clean = {"strength": 0, **results.test[name], **results.conformal.get(name, {})}
        rows = [clean, *results.corrupted[name]["by_strength"]]
        for axis, metric in zip(axes, metrics, strict=True):
            axis.plot(_values(rows, "strength"), _values(rows, metric), ".-", label=name)
    for axis, metric in zip(axes, metrics, strict=True):
        axis.set(xlabel="strength of the corruptions", ylabel=_AXIS_LABELS.get(metric, metric))
        if metric == "coverage":
            axis.axhline(results.settings["conformal_level"], color="0.5", linestyle=":")
    axes[0].legend()
    return figure


def _geometry(results: Results) -> Figure | None:
    if not results.diagnostics["spectrum"]:
        return None
    directions = results.geometry
    figure, axes = panels(1 + bool(directions))
    spectrum = np.array(results.diagnostics["spectrum"], dtype=float)
    axes[0].bar(np.arange(1, len(spectrum) + 1), spectrum)
    axes[0].set(xlabel="principal direction", ylabel="low-rank variance")
    axes[0].xaxis.set_major_locator(MaxNLocator(integer=True))
    for index, line in enumerate(directions, 1):
        label = f"direction {index}, σ = {line['sigma']:.3g}"
        axes[1].plot(line["steps"], np.array(line["loss"], dtype=float), label=label)
    if directions:
        axes[1].axvspan(-3, 3, color="0.9", zorder=0, label="3σ region")
        axes[1].set(xlabel="distance from the mean, in σ", ylabel="training NLL")
        axes[1].legend(fontsize="small")
    return figure


def _examples(results: Results) -> Figure | None:
    if not (examples := results.examples):
        return None
    pictures = [
        {
            name: np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))))
            for name, encoded in row.items()
        }
        for row in examples
    ]
    height, width = pictures[0]["truth"].shape
    figure = Figure(
        figsize=(10, 0.3 + 2.5 * min(2, height / width) * len(pictures)), layout="constrained"
    )
    colours = np.array(
        [
            (0, 0, 0),
            *(colormaps["tab20"](i % 20)[:3] for i in range(len(results.data.classes or ()))),
        ]
    )
    for axes, row in zip(figure.subplots(len(pictures), 4, squeeze=False), pictures, strict=True):
        for axis, (name, values) in zip(axes, row.items(), strict=True):
            is_mask = name in ("truth", "prediction")
            axis.imshow(
                colours[values] if is_mask else values,
                "magma",
                vmin=0,
                vmax=255,
                interpolation="nearest",
            )
            axis.set(title=name if row is pictures[0] else "", xticks=[], yticks=[])
    return figure


# Those that say how good the model is. The others compare methods and settings.
ABOUT_THE_MODEL = {"predicted", "examples", "importance", "risk", "reliability", "pit", "corrupted"}


def run_figures(
    results: Results, history: list[dict[str, Any]]
) -> Iterator[tuple[str, str, bytes]]:
    """Yield the name, caption and PNG of each figure that these results allow."""
    makers: list[tuple[str, str, Callable[[Results], Figure | None]]] = [
        ("predicted", "Predictions against the truth. Right ones lie on the diagonal.", _predicted),
        (
            "examples",
            "Some held-out images. Black has no label, and bright is uncertain.",
            _examples,
        ),
        (
            "cost",
            "Quality against the cost of a prediction. Lower and further left is better.",
            _cost,
        ),
        (
            "risk",
            "Risk and coverage: the error that is left if the unsure examples are reviewed.",
            _risk,
        ),
        (
            "importance",
            "Which columns the predictions rest on. Columns that say the same share the credit.",
            _importance,
        ),
        ("reliability", "Reliability. A calibrated method follows the dotted line.", _reliability),
        ("pit", "The PIT histogram. It is flat if the predicted distributions are right.", _pit),
        (
            "corrupted",
            "A sample of the test set, corrupted more and more. Conformal coverage is promised only at "
            "strength 0, for data like the validation set.",
            _corrupted,
        ),
        ("settings", "What the settings of prediction change, on validation data.", _settings),
        ("out-of-domain", "Uncertainty on the test set and out of domain.", _out_of_domain),
        ("shift", "The test set with Gaussian noise added to the normalised inputs.", _shift),
        ("geometry", "The posterior's principal directions.", _geometry),
        ("training", "Training.", lambda results: _training(results, history)),
    ]
    for name, caption, make in makers:
        if figure := make(results):
            yield name, caption, png(figure)
