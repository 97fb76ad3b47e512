"""What a run leads with: how good the model is, against the base rate, and what SWAG added."""

import json
import re

import numpy as np
import pytest
import torch
from mlflow import MlflowClient

from swag_dist import SWAG, Classification, Predictor, Regression, calibrate
from swag_dist.core.store.results import Results
from swag_dist.inference.evaluation.verdict import verdict
from swag_dist.service.report.headline import contributions, headline, short_table
from swag_dist.training.data.kinds.arrays import Arrays
from tests.support.runs import command, results_of


def calibrated(folder, weight, examples=400):
    """A linear model with this weight on the one input that decides the class. 70% are of class 0."""
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 2)
    swag = SWAG(model, max_rank=2)
    for step in (0.99, 1.0, 1.01):
        with torch.no_grad():
            model.weight.copy_(torch.tensor([[0.0], [weight * step]]))
            model.bias.copy_(torch.tensor([0.7, 0.3]).log())
        swag.collect()
    y = (torch.arange(2 * examples) % 10 >= 7).long()
    x = (2.0 * y - 1 + torch.randn(len(y)))[:, None]
    validation, test = ([part] for part in zip(x.chunk(2), y.chunk(2), strict=True))
    stored = calibrate(
        model, swag.posterior(), validation=validation, test=test, out=folder, num_samples=3
    )
    return Results.model_validate(stored), model, test[0]


@pytest.mark.usefixtures("with_figures")
def test_it_leads_with_the_accuracy_against_guessing_and_the_figures_agree(tmp_path, capsys):
    results, model, (x, y) = calibrated(tmp_path, 2.0)
    frame = Predictor(tmp_path, model=model).predict(x)
    right = (frame["label"].astype(int) == y.numpy()).mean()
    printed, page = capsys.readouterr().out, (tmp_path / "report.html").read_text()
    lead = (
        rf"Right for {right:.0%} of new examples \(\d\d to \d\d\), against 70% by always guessing"
    )
    assert re.search(lead, printed) and re.search(lead, page)
    assert list(frame)[:2] == ["label", "conformal_set"]

    header, rows = short_table(results)
    assert len(rows) <= 3 and rows[0][header.index("accuracy")] == f"{right:.0%}"
    assert f"NLL of {rows[0][header.index('nll')]}," in results.verdict.sentence
    assert "swag_diag" not in printed and page.index("<details>") < page.index("swag_diag")

    counts = np.array(results.predicted[results.default_method]["counts"])
    assert counts.sum(1).tolist() == [280, 120] and counts.trace() == round(400 * right)
    assert page.index("Predictions against the truth") < page.index("<details>")


def test_with_nothing_learned_it_says_so(tmp_path):
    results, *_ = calibrated(tmp_path, 0.0, examples=3000)
    assert "nothing to learn" in headline(results)
    assert contributions(results).startswith("Averaging the iterates changed nothing")


@pytest.mark.parametrize(
    ("gain", "spread", "expected"),
    [(0.2, 0.5, "something"), (0.0, 0.01, "nothing"), (0.01, 1.0, "unclear"), (-0.2, 0.5, "worse")],
)
def test_the_base_rate_is_beaten_only_beyond_chance(gain, spread, expected):
    ours = 1 - gain + spread * np.tile([-1.0, 1.0], 200)
    losses = {"swag": ours, "swa": ours, "base_rate": np.ones(400)}
    assert verdict(losses, {}, default="swag", cheap=["swa"], split="test").learned == expected


@pytest.mark.parametrize(("ratio", "expected"), [(0.996, "nothing"), (0.95, "unclear")])
def test_a_number_with_the_base_rate_s_error_has_learned_nothing(ratio, expected):
    ours = 0.99 + np.tile([-1.0, 1.0], 200)
    losses = {"swag": ours, "swa": ours, "base_rate": np.ones(400)}
    rmse = {"swag": 3 * ratio, "base_rate": 3.0}
    found = verdict(losses, {}, default="swag", cheap=["swa"], split="test", rmse=rmse)
    assert found.learned == expected


def test_the_base_rate_is_the_weighted_best_constant():
    weights = torch.tensor([0.5, 0.5, 2.0] * 1000, dtype=torch.float64)
    task = Classification(Arrays(inputs={}, classes=["a", "b"]))
    shares = task.constant_statistics(torch.tensor([0, 0, 1] * 1000), weights)[0, :2]
    assert shares.tolist() == pytest.approx([1 / 3, 2 / 3], abs=1e-3)

    task = Regression(Arrays(inputs={}, task="regression", target_mean=3.0, target_std=2.0))
    constant = task.constant_statistics(torch.tensor([1.0, 1.0, 7.0] * 1000), weights)
    assert (task.mean(constant).item(), task.doubt(constant).item() ** 2) == pytest.approx(
        (5, 8), abs=1e-4
    )


@pytest.mark.long
def test_verbose_adds_each_distinct_method_and_mlflow_has_the_summary(tmp_path, capsys):
    arguments = ["train", "digits", "train.epochs=4", "swag.start_epoch=2", "scaling.workers=1"]
    arguments += ["evaluate.num_samples=2", f"run.storage={tmp_path}", "tracking.log_model=false"]
    command(*arguments, "--no-ray", "--verbose")
    assert "swag_diag  " in capsys.readouterr().out
    command(*arguments, "--no-ray")
    assert "swag_diag" not in capsys.readouterr().out

    run, client = tmp_path / "digits", MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    logged = client.get_run(json.loads((run / "mlflow.json").read_text())["run_id"]).data
    results = results_of(run)
    assert logged.metrics["Summary/nll"] == results["test"][results["default_method"]]["nll"]
    assert logged.tags["mlflow.note.content"].startswith("**Right for ")
