"""`report.html`: one file with no scripts, which loads nothing from elsewhere."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files

from swag_dist.config.load import config_text
from swag_dist.config.schema import Calibration, Config
from swag_dist.report.tables import (
    DisplayTable,
    cost_table,
    error_in_words,
    metrics_table,
    number,
    predictions_table,
)
from swag_dist.store.results import Unfamiliar
from swag_dist.store.run import RunFolder, read_if_present


def write_page(
    out: RunFolder,
    config: Config | Calibration,
    *,
    title: str,
    verdict: str,
    notes: Sequence[str],
    warnings: Sequence[str],
    tables: Mapping[str, DisplayTable],
    figures: Iterable[tuple[str, str, bytes]],
    stressed: str,
    advice: Sequence[str] = (),
    unfamiliar: Unfamiliar | None = None,
) -> None:
    """The first table stands above the figures, and the others below."""
    import jinja2

    pictures = []
    out.figures.delete()
    for name, caption, content in figures:
        (out.figures / f"{name}.png").write_bytes(content, durable=False)
        pictures.append((caption, base64.b64encode(content).decode()))
    source = files("swag_dist.report").joinpath("page.html.jinja").read_text("utf-8")
    page = (
        jinja2.Environment(autoescape=True)
        .from_string(source)
        .render(
            title=title,
            verdict=verdict,
            notes=notes,
            advice=advice,
            unfamiliar=unfamiliar,
            warnings=warnings,
            tables=list(tables.items()),
            pictures=pictures,
            stressed=stressed,
            config=config_text(config),
        )
    )
    out.report.write_bytes(page.encode())


def write_report(run: RunFolder, out: RunFolder, config: Config | Calibration) -> None:
    from swag_dist.report.figures import run_figures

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
        unfamiliar=results.unfamiliar,
        tables=tables,
        figures=run_figures(results, read_if_present(run.history, [])),
        stressed=results.default_method,
    )
