"""A run of each kind that release 69f984b stored, with its predictions. Never regenerate these.

Their paths were made relative, and their reports and logs removed. Only `classes` keeps its checkpoints.
The logged model is that run's, without its copy of the package.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from swag_dist import Predictor, SwagError
from swag_dist.training.config.load import change
from swag_dist.training.data.prepare import prepare_data
from tests.formats.test_v1 import assert_same_metrics, with_absolute_paths
from tests.support.runs import command, results_of, small

KINDS = Path(__file__).parent / "v2/kinds"
PREDICTIONS = json.loads((KINDS / "predictions.json").read_text())
RUNS = ["classes", "logarithm", "several", "labels", "photos", "scenes"]


def assert_as_released(frame, run):
    for name, expected in PREDICTIONS[run]["columns"].items():
        if isinstance(expected[0], str | bool):
            assert frame[name].tolist() == expected, name
        else:
            np.testing.assert_allclose(
                np.stack(frame[name]), expected, rtol=1e-5, atol=1e-6, err_msg=name
            )


def predicted(run):
    inputs = KINDS / PREDICTIONS[run]["input"]
    return Predictor(KINDS / run).predict(inputs, max_error=0.7 if run == "classes" else None)


@pytest.mark.parametrize("run", [*RUNS, "classes/evaluations/1"])
def test_a_run_predicts_the_same(run):
    assert_as_released(predicted(run), run)


@pytest.mark.parametrize("run", RUNS)
def test_packed_data_opens_whole(run):
    examples = results_of(KINDS / run)["data"]["examples"]
    assert len(Predictor(KINDS / run).predict(KINDS / f"{run}-packed")) == examples["test"]


def test_a_folder_from_calibrate_predicts_the_same_and_is_inspected(capsys):
    predictor = Predictor(KINDS / "calibrated", model=torch.nn.Linear(2, 3))
    frame = predictor.predict(torch.tensor(PREDICTIONS["calibrated"]["input"]))
    assert_as_released(frame, "calibrated")
    command("inspect", KINDS / "calibrated")
    assert "Predictor  whole" in capsys.readouterr().out


def test_a_logged_model_predicts_the_same():
    import mlflow

    model = mlflow.pyfunc.load_model(str(KINDS / "mlflow-model"))
    frame = model.predict(pd.read_csv(KINDS / "new.csv"), params={"max_error": 0.7})
    assert_as_released(frame, "classes")


def test_a_classifier_stays_finished_and_is_evaluated_again(tmp_path, monkeypatch, capsys):
    for name in ("classes", "classes-packed"):
        shutil.copytree(KINDS / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    with_absolute_paths("classes", "classes-packed")
    command("train", "classes/config.yaml", "--no-ray")
    assert "already finished" in capsys.readouterr().out
    command("evaluate", "classes", "--no-ray")
    assert_same_metrics(results_of("classes/evaluations/2"), results_of("classes"), ["swa", "swag"])


def test_a_run_starts_from_a_released_one_and_is_scored_on_none_of_its_rows(tmp_path, monkeypatch):
    for name in ("classes", "classes-packed"):
        shutil.copytree(KINDS / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    with_absolute_paths("classes", "classes-packed")
    config = small("classes-packed", tmp_path, {"model.weights": str(tmp_path / "classes")})
    assert (
        0
        < prepare_data(config).splits["test"].examples
        <= results_of("classes")["data"]["examples"]["test"]
    )
    shutil.rmtree("classes-packed")
    new_head = {"model.reinitialize": ["head"]}
    with pytest.raises(
        SwagError, match=r"can't be told which examples trained .*data.keep_apart=false"
    ):
        prepare_data(change(config, {"data.source": str(KINDS / "labels-packed")} | new_head))
