"""`report.html`: one file with no scripts, which loads nothing from elsewhere."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

from swag_dist.core.store.results import Unfamiliar
from swag_dist.core.store.run import RunFolder, read_if_present
from swag_dist.service.report.tables import (
    DisplayTable,
    cost_table,
    error_in_words,
    metrics_table,
    number,
    predictions_table,
)
from swag_dist.training.config.load import config_text
from swag_dist.training.config.schema import Calibration, Config


class Gallery(NamedTuple):
    """A table of examples, each of which has a `text` or an `image`, and these `columns`."""

    title: str
    note: str
    columns: Sequence[str]
    examples: Sequence[Mapping[str, Any]]


def render_page(
    tables: Mapping[str, DisplayTable], pictures: Iterable[tuple[str, bytes]], **fields: Any
) -> bytes:
    """Render a page as HTML. The first table stands above the pictures, which have captions, and the others below.

    `fields` are a `title` and a `verdict`, and any `notes`, `warnings`, `advice` and `gallery`.
    """
    import jinja2

    source = files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    encoded = [(caption, base64.b64encode(content).decode()) for caption, content in pictures]
    template = jinja2.Environment(autoescape=True).from_string(source)
    return template.render(tables=list(tables.items()), pictures=encoded, **fields).encode(
        errors="replace"
    )


def write_page(
    out: RunFolder,
    config: Config | Calibration,
    *,
    tables: Mapping[str, DisplayTable],
    figures: Iterable[tuple[str, str, bytes]],
    **fields: Any,
) -> None:
    """A run's or a sweep's report. Each figure has a name and a caption, and is also stored by itself."""
    pictures = []
    out.figures.delete()
    for name, caption, content in figures:
        (out.figures / f"{name}.png").write_bytes(content, durable=False)
        pictures.append((caption, content))
    out.report.write_bytes(render_page(tables, pictures, config=config_text(config), **fields))


def _least_familiar(unfamiliar: Unfamiliar) -> Gallery:
    note = f"{unfamiliar.share:.1%} of the scored examples are marked unfamiliar. Look here for mistakes in the data."
    return Gallery(
        "The least familiar examples", note, ["target", "row", "unfamiliarity"], unfamiliar.examples
    )


def write_report(run: RunFolder, out: RunFolder, config: Config | Calibration) -> None:
    """Write a run's `report.html`."""
    from swag_dist.service.report.figures import run_figures

    results = out.read_results()
    split, data, posterior = results.split, results.data, results.posterior
    tables = {
        "Out of fold"
        if results.split_name != split
        else f"{split.capitalize()} set": metrics_table(results.scores),
        "Cost": cost_table(results),
    }
    if split == "test" and results.validation:
        held_out = "Out of fold" if results.out_of_fold else "Validation set"
        tables[f"{held_out}, on which scales and temperatures were fitted"] = metrics_table(
            results.validation
        )
    if results.predictions:
        tables["The surest and the least sure predictions"] = predictions_table(results)
    if results.conformal:
        tables["Conformal sets or intervals"] = metrics_table(
            results.conformal, skip=("threshold", "kind")
        )
    if by_class := results.conformal_by_class.get(results.default_method):
        worst = dict(sorted(by_class.items(), key=lambda item: item[1]["coverage"])[:30])
        header, rows = metrics_table(worst)
        caption = f"Conformal sets of {results.default_method} by class, the least covered first"
        tables[caption] = ["class", *header[1:]], rows
    if by_category := results.by_category.get(results.default_method):
        header, rows = metrics_table(by_category)
        tables[f"{results.default_method} by category"] = ["category", *header[1:]], rows
    if results.ood:
        tables["Out of domain"] = metrics_table(results.ood, skip=("histogram",))
    if results.unfamiliar and results.unfamiliar.ood:
        tables["Unfamiliar, out of domain"] = metrics_table({"all": results.unfamiliar.ood})
    figures = results.health
    tables["Diagnostics"] = (
        ["figure", "value"],
        [[key, number(value)] for key, value in figures.items()],
    )
    notes = [
        *error_in_words(results),
        f"predict uses {results.default_method}. The posterior covers {posterior.weights:,} weights, "
        f"from {sum(posterior.collections)} iterates. Examples: "
        + ", ".join(f"{count:,} {name}" for name, count in data.examples.items())
        + ".",
        "Intervals count related examples as one group. They don't show how much another seed would change.",
    ]
    if results.new_data:
        notes.insert(0, f"Scored on {results.new_data['source']}.")
    if data.classes:
        notes.append(f"Classes: {', '.join(data.classes[:30])}{' …' * (len(data.classes) > 30)}")
    sentence = results.verdict.sentence
    write_page(
        out,
        config,
        title=run.root.name,
        verdict=f"{results.new_data['sentence']} {sentence}" if results.new_data else sentence,
        notes=notes,
        warnings=results.warnings,
        advice=results.advice,
        gallery=results.unfamiliar and _least_familiar(results.unfamiliar),
        tables=tables,
        figures=run_figures(results, read_if_present(run.history, [])),
        stressed=results.default_method,
    )
