"""A run's results in the terminal."""

from swag_dist.redaction import redact
from swag_dist.report.tables import error_in_words, metrics_table, passes, predictions_table
from swag_dist.store.run import RunFolder, read_if_present
from swag_dist.terminal import Terminal


def show_mlflow(terminal: Terminal, run: RunFolder) -> None:
    if uri := read_if_present(run.root / "mlflow.json", {}).get("uri"):
        folder = uri.removeprefix("sqlite:///").removesuffix("/mlflow.db")
        where = f"swag-dist ui --storage {folder}" if uri.startswith("sqlite") else redact(uri)
        terminal.say(f"MLflow     {where}")


def show_results(terminal: Terminal, run: RunFolder, out: RunFolder) -> None:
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
