"""A user's own codebase, from `submit` through a sweep and the registry to `serve`."""

import os
import shutil
import sys

import pytest
import torch

from swag_dist import Predictor
from swag_dist.core.store.documents import read_json
from swag_dist.core.store.location import Location
from tests.cluster.jobs import started
from tests.cluster.test_service import is_ready
from tests.support.runs import ROOT, cli
from tests.support.servers import call, free_port, wait_for

pytestmark = pytest.mark.extras


def test_the_images_workload_is_submitted_swept_registered_and_served(
    cluster, s3, mlflow_server, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server[0])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    code = shutil.copytree(ROOT / "examples/workloads", tmp_path / "code")
    settings = [
        "sweep={space: {task.args.alpha: [0.1, 2.0]}, metric: accuracy, mode: max}",
        "tracking.register=digits",
    ]
    settings += [
        "train.epochs=3",
        "swag.start_epoch=2",
        "evaluate.num_samples=2",
        "evaluate.scales=[]",
    ]
    said = cli(
        "submit",
        "--address",
        cluster["submit_to"],
        "sweep",
        "images.yaml",
        *settings,
        f"run.storage={s3('runs')}",
        cwd=code,
    )
    assert "validation accuracy" in said
    summary = read_json(Location.of(s3("runs/images/sweep.json")))
    assert len({row["nll"] for row in summary["rows"]}) == 2
    assert (
        summary["best"]["calibrated_accuracy"]
        == max(row["calibrated_accuracy"] for row in summary["rows"])
        > 0.3
    )

    shutil.rmtree(code)
    image, port = torch.rand(3, 32, 32), free_port()
    expected = Predictor("models:/digits/1", trust_code=True).predict(image[None])
    serve = [
        sys.executable,
        "-m",
        "swag_dist",
        "serve",
        "models:/digits/1",
        "--port",
        port,
        "--trust-code",
    ]
    with started(
        serve, tmp_path / "log", os.environ | {"RAY_ADDRESS": cluster["ray_address"]}
    ) as server:
        wait_for(lambda: server.poll() is not None or is_ready(port))
        assert server.poll() is None, (tmp_path / "log").read_text()
        (answer,) = call(port, {"rows": [{"x": image.tolist()}]})[1]["predictions"]
    assert answer["confidence"] == pytest.approx(expected.confidence[0], rel=1e-5)
