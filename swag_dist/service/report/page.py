"""`report.html`: one file with no scripts, which loads nothing from elsewhere."""

import base64
from collections.abc import Collection, Iterable, Mapping, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

from swag_dist.core.store.results import Results, Unfamiliar
from swag_dist.core.store.run import RunFolder, read_if_present
from swag_dist.service.report.headline import (
    FOR_EXPERTS,
    basis,
    headline,
    short_table,
    swag_in_words,
)
from swag_dist.service.report.tables import (
    DisplayTable,
    cost_table,
    details,
    metrics_table,
    number,
    predictions_table,
    without_repeats,
)
from swag_dist.training.config.load import config_text
from swag_dist.training.config.schema import Calibration, Config


class Gallery(NamedTuple):
    """A table of examples, each of which has a `text` or an `image`, and these `columns`."""

    title: str
    note: str
    columns: Sequence[str]
    examples: Sequence[Mapping[str, Any]]


class Folded(NamedTuple):
    """The part of a page that is closed at first."""

    title: str
    notes: Sequence[str]
    tables: Mapping[str, DisplayTable]
    figures: Collection[str]  # by name


def _encoded(pictures: Iterable[tuple[str, bytes]]) -> list[tuple[str, str]]:
    return [(caption, base64.b64encode(content).decode()) for caption, content in pictures]


def render_page(
    tables: Mapping[str, DisplayTable], pictures: Iterable[tuple[str, bytes]], **fields: Any
) -> bytes:
    """Render a page as HTML. The first table stands above the pictures, which have captions, and the others below.

    `fields` are a `title` and a `verdict`, and any `notes`, `warnings`, `advice`, `gallery`, and a `conclusion`
    for below the first table.
    """
    import jinja2

    source = files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    template = jinja2.Environment(autoescape=True).from_string(source)
    page = template.render(tables=list(tables.items()), pictures=_encoded(pictures), **fields)
    return page.encode(errors="replace")


def write_page(
    out: RunFolder,
    config: Config | Calibration,
    *,
    tables: Mapping[str, DisplayTable],
    figures: Iterable[tuple[str, str, bytes]],
    folded: Folded | None = None,
    **fields: Any,
) -> None:
    """Write a run's or a sweep's report. Each figure has a name and a caption, and is also stored by itself."""
    shown, hidden = list[tuple[str, bytes]](), list[tuple[str, bytes]]()
    out.figures.delete()
    for name, caption, content in figures:
        (out.figures / f"{name}.png").write_bytes(content, durable=False)
        (hidden if folded and name in folded.figures else shown).append((caption, content))
    fields |= {"config": config_text(config), "folded": folded, "folded_pictures": _encoded(hidden)}
    out.report.write_bytes(render_page(tables, shown, **fields))


def _least_familiar(unfamiliar: Unfamiliar) -> Gallery:
    note = f"{unfamiliar.share:.1%} of the scored examples are marked unfamiliar. Look here for mistakes in the data."
    return Gallery(
        "The least familiar examples", note, ["target", "row", "unfamiliarity"], unfamiliar.examples
    )


def _model_tables(results: Results) -> dict[str, DisplayTable]:
    """The tables about the method that `predict` uses."""
    default, tables = results.default_method, {"Results": short_table(results)}
    if results.predictions:
        tables["The surest and the least sure predictions"] = predictions_table(results)
    if by_class := results.conformal_by_class.get(default):
        worst = dict(sorted(by_class.items(), key=lambda item: item[1]["coverage"])[:30])
        header, rows = metrics_table(worst)
        tables["Conformal sets by class, the least covered first"] = ["class", *header[1:]], rows
    if by_category := results.by_category.get(default):
        header, rows = metrics_table(by_category)
        tables["By category"] = ["category", *header[1:]], rows
    if corrupted := results.corrupted.get(default):
        header, rows = metrics_table(corrupted["by_corruption"], skip=FOR_EXPERTS)
        title = f"On {results.data.corrupted:,} corrupted inputs, where coverage isn't promised"
        tables[title] = ["corruption", *header[1:]], rows
    if results.unfamiliar and results.unfamiliar.ood:
        tables["Unfamiliar, out of domain"] = metrics_table({"all": results.unfamiliar.ood})
    return tables


def _all_methods(results: Results, figures: Collection[str]) -> Folded:
    data, posterior, (distinct, repeats) = results.data, results.posterior, without_repeats(results)
    is_crossed = results.split_name != results.split
    tables = {
        "Out of fold" if is_crossed else f"{results.split.capitalize()} set": metrics_table(
            distinct
        ),
        "Cost": cost_table(results),
    }
    if results.split == "test" and results.validation:
        held_out = "Out of fold" if results.out_of_fold else "Validation set"
        tables[f"{held_out}, on which scales and temperatures were fitted"] = metrics_table(
            results.validation
        )
    if results.conformal:
        tables["Conformal sets or intervals"] = metrics_table(
            results.conformal, skip=("threshold", "kind")
        )
    if results.corrupted:
        tables["Corrupted inputs"] = metrics_table(
            {name: figures["all"] for name, figures in results.corrupted.items()}
        )
    if results.ood:
        tables["Out of domain"] = metrics_table(results.ood, skip=("histogram",))
    tables["Diagnostics"] = (
        ["figure", "value"],
        [[key, number(value)] for key, value in results.health.items()],
    )
    notes = [
        *details(results),
        "Intervals don't show how much another seed would change.",
        f"The posterior covers {posterior.weights:,} weights, from {sum(posterior.collections)} iterates. Examples: "
        + ", ".join(f"{count:,} {name}" for name, count in data.examples.items())
        + ".",
        *repeats,
    ]
    if data.classes:
        notes.append(f"Classes: {', '.join(data.classes[:30])}{' …' * (len(data.classes) > 30)}")
    return Folded("All methods, the training and the posterior", notes, tables, figures)


def write_report(run: RunFolder, out: RunFolder, config: Config | Calibration) -> None:
    """Write a run's `report.html`."""
    from swag_dist.service.report.figures import ABOUT_THE_MODEL, run_figures

    results = out.read_results()
    figures, notes = list(run_figures(results, read_if_present(run.history, []))), [basis(results)]
    if results.new_data:
        notes.append(f"Scored on {results.new_data['source']}. {results.new_data['sentence']}")
    tables = _model_tables(results)
    write_page(
        out,
        config,
        title=run.root.name,
        verdict=headline(results),
        notes=notes,
        conclusion=swag_in_words(results),
        warnings=results.warnings,
        advice=results.advice,
        gallery=results.unfamiliar and _least_familiar(results.unfamiliar),
        tables=tables,
        figures=figures,
        folded=_all_methods(results, {name for name, *_ in figures} - ABOUT_THE_MODEL),
        stressed=results.default_method,
    )
