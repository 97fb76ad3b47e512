"""A run's results in the terminal."""

from collections.abc import Mapping

from swag_dist.core.store.run import RunFolder, read_if_present
from swag_dist.redaction import redact
from swag_dist.service.report.tables import error_in_words, metrics_table, passes, predictions_table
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


def show_results(terminal: Terminal, run: RunFolder, out: RunFolder) -> None:
    """Print a run's table of results, its verdict and its warnings."""
    results = out.read_results()
    split = results.split
    scores = {
        name: metrics | {"passes": passes(results.cost[name])}
        for name, metrics in results.scores.items()
    }
    crowded = ("brier", "aurc") if "auroc" in scores[results.default_method] else ()
    header, rows = metrics_table(scores, skip=("ece_equal_mass", *crowded))
    terminal.end_progress()
    terminal.say("")
    terminal.table(
        ["out of fold" if results.split_name != split else f"{split} set", *header[1:]],
        rows,
        bold=results.default_method,
    )
    terminal.say("")
    if results.predictions:
        terminal.say("The surest and the least sure predictions:")
        terminal.table(*predictions_table(results))
        terminal.say("")
    if sentences := error_in_words(results):
        terminal.explain(" ".join(sentences))
        terminal.say("")
    terminal.explain(results.verdict.sentence, "bold")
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
