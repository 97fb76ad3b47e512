"""What `calibrate` wrote, in MLflow and behind the service."""

import json

import pytest
import torch
from mlflow import MlflowClient

from swag_dist import SWAG, Predictor, calibrate
from swag_dist.service.serving.replica import PredictRequest, ServedRun, ServeOptions
from tests.support import lab
from tests.support.runs import command

pytestmark = pytest.mark.long


def test_a_folder_is_synced_registered_and_served(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model, x = lab.linear(), torch.randn(200, 4)
    swag = SWAG(model, 2)
    for _ in range(3):
        model.weight.data += 0.1 * torch.randn(2, 4)
        swag.collect()
    validation = [(x, (x[:, 0] > 0).long())]
    results = calibrate(model, swag.posterior(), validation=validation, out="mine")
    assert not (tmp_path / "runs").exists()
    command("sync", "mine")
    (tracked,) = (client := MlflowClient("sqlite:///runs/mlflow.db")).search_runs(["1"])
    assert tracked.data.metrics["validation.swag.nll"] == results["validation"]["swag"]["nll"]

    calibrate(
        model, swag.posterior(), validation=validation, out="mine", register="ours", num_samples=4
    )
    assert len(client.search_runs(["1"])) == 2
    expected = Predictor("mine", model=model).predict(x[:1]).confidence[0]
    body = json.dumps({"rows": [{"x": x[0].tolist()}]}).encode()
    for name in ("mine", "models:/ours/1"):
        served = ServedRun(ServeOptions(run=name, model="tests.support.lab:linear"))
        (answer,) = served.version.answer([PredictRequest("application/json", body, {})])
        assert json.loads(answer.body)["predictions"][0]["confidence"] == pytest.approx(expected)
