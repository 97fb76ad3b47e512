"""A run's results in the terminal."""

from collections.abc import Mapping

from swag_dist.core.store.results import Results
from swag_dist.core.store.run import RunFolder, read_if_present
from swag_dist.redaction import redact
from swag_dist.service.report.headline import basis, headline, short_table, swag_in_words
from swag_dist.service.report.tables import (
    details,
    metrics_table,
    passes,
    predictions_table,
    without_repeats,
)
from swag_dist.terminal import Terminal


def show_mlflow(terminal: Terminal, run: RunFolder) -> None:
    """Print where a run is in MLflow."""
    note = read_if_present(run.mlflow, {})
    if where := mlflow_link(note):
        terminal.say(f"MLflow     {where}")
    if "model" in note:
        terminal.say(f"Model      {note['model']}")


def mlflow_link(note: Mapping[str, str]) -> str:
    """The page of the run whose `mlflow.json` this is, or the command that opens it."""
    uri = redact(note.get("uri", ""))
    if uri.startswith("sqlite"):
        return f"swag-dist ui --storage {uri.removeprefix('sqlite:///').removesuffix('/mlflow.db')}"
    if uri.startswith("http") and "experiment_id" in note:
        return f"{uri.rstrip('/')}/#/experiments/{note['experiment_id']}/runs/{note['run_id']}"
    return uri


def _show_all_methods(terminal: Terminal, results: Results) -> None:
    distinct, repeats = without_repeats(results)
    scores = {
        name: metrics | {"passes": passes(results.cost[name])} for name, metrics in distinct.items()
    }
    crowded = ("brier", "aurc") if "auroc" in scores[results.default_method] else ()
    terminal.table(
        *metrics_table(scores, skip=("ece_equal_mass", *crowded)), bold=results.default_method
    )
    terminal.say("")
    terminal.explain(" ".join([*repeats, *details(results)]))


def show_results(
    terminal: Terminal, run: RunFolder, out: RunFolder, *, in_full: bool = False
) -> None:
    """Print how good a run's model is, whether SWAG helped, and any warnings.

    With `in_full`, or on a verbose terminal, every method follows.
    """
    results = out.read_results()
    terminal.end_progress()
    terminal.say("")
    terminal.explain(headline(results), "bold")
    terminal.explain(basis(results))
    terminal.say("")
    header, rows = short_table(results)
    terminal.table(header, rows, bold=rows[0][0])
    terminal.say("")
    terminal.explain(swag_in_words(results))
    if in_full or terminal.verbose:
        terminal.say("")
        _show_all_methods(terminal, results)
    if results.predictions:
        terminal.say("")
        terminal.say("The surest and the least sure predictions:")
        terminal.table(*predictions_table(results))
    if results.new_data:
        terminal.say("")
        terminal.explain(results.new_data["sentence"], "bold")
    for warning in results.warnings:
        terminal.warn(warning)
    for advice in results.advice:
        terminal.say("")
        terminal.explain(advice)
    terminal.say("")
    terminal.say(f"Report     {out.report}")
    terminal.say(f"Results    {out.results}")
    terminal.say(f"Posterior  {run.posterior}")
    show_mlflow(terminal, run)
