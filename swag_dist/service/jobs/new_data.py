"""`swag-dist evaluate --data`. Like `predict`, it needs neither the training data nor Ray."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from swag_dist.core.store.run import RunFolder
from swag_dist.errors import UsageError
from swag_dist.inference.evaluation.labelled_files import labelled_dataset, read_labelled
from swag_dist.inference.evaluation.new_data import Rescoring
from swag_dist.inference.prediction.stored_model import StoredModel
from swag_dist.plugins import SCORE_QUESTIONS, load
from swag_dist.service.jobs.plan import check_classification_settings
from swag_dist.service.jobs.stored_run import holding, publish_evaluation
from swag_dist.service.mlflow.tracker import tracked
from swag_dist.service.report.summary import show_results
from swag_dist.terminal import Terminal
from swag_dist.training.config.schema import Calibration, Config
from swag_dist.training.config.stored import OPERATIONAL, settings_of
from swag_dist.training.data.inputs import names_function
from swag_dist.training.data.lineage import stored_keys
from swag_dist.training.data.module import Split
from swag_dist.training.data.options import InputOptions


def evaluate_on_new_data(
    run: RunFolder,
    stored: Config | Calibration,
    config: Config | Calibration,
    source: str,
    decimal: str | None,
    terminal: Terminal,
    *,
    recalibrate: bool,
    replace: bool,
    model: str | None,
) -> None:
    """Score a run on new labelled data.

    `config` is the `stored` one with the user's changes. The run's code must be trusted.
    """
    free = (*OPERATIONAL, "evaluate.batch_size", *(["evaluate.conformal"] if recalibrate else []))
    before, after = settings_of(stored, free), settings_of(config, free)
    if fixed := [key for key in after if before.get(key) != after[key]]:
        raise UsageError(
            f"--data scores the methods as the run stored them, so {fixed[0]} can't change with it."
        )
    job, settings = config if isinstance(config, Config) else None, config.evaluate
    wanted = job.scaling.device if job else "auto"
    device = "cuda" if wanted != "cpu" and torch.cuda.is_available() else "cpu"
    with holding(run), tempfile.TemporaryDirectory(prefix="swag-dist-data-") as scratch:
        opened = StoredModel(run.root.uri, trust_code=True, device=device, model=model)
        check_classification_settings(settings, opened.task)
        terminal.progress("reading the data")
        options = InputOptions(decimal=decimal, labelled=True, run_data=job.data if job else None)
        reading: dict[str, Any] = {
            "batch_size": settings.batch_size,
            "halving_seed": settings.seed if recalibrate else None,
        }
        data: Mapping[str, Split]
        if names_function(source):
            data, trained_on = labelled_dataset(opened, source, options, **reading), 0
        elif opened.spec.holds_questions(source):
            data, trained_on = {}, 0
        else:
            seen = stored_keys(run, "seen") if job and job.data.keep_apart else None
            data, trained_on = read_labelled(
                opened, source, options, Path(scratch), seen=seen, **reading
            )
        run.pending.root.delete()
        if data:
            Rescoring(opened, settings, run.read_results(), data, terminal.progress).write(
                source, trained_on
            )
        else:
            load(SCORE_QUESTIONS)(
                opened, settings, source, reading["halving_seed"], terminal.progress
            )
        out = run if replace else run.next_evaluation()
        publish_evaluation(run, out, config, replaces=replace)
        if job or run.mlflow.exists():
            with tracked(run, config, terminal, evaluation=out):
                pass  # an evaluation is sent whole, as the context ends
    show_results(terminal, run, out)
    if recalibrate and not replace:
        terminal.say(f"To predict with the new calibration, name {out.root} as the run.")
