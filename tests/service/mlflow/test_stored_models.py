"""What is registered is what was scored, and holds nothing of this machine or of a single row."""

import http.server
import os
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest
from mlflow import MlflowClient

from swag_dist import Predictor, SwagError
from swag_dist.core.store.registry import pinned
from swag_dist.service.mlflow.database import prepare_database
from tests.support.runs import command, houses, results_of

FIT = [
    "fit",
    "t.csv",
    "--target",
    "price",
    "swag.mode=folds",
    "swag.chains=2",
    "train.epochs=3",
    "evaluate.num_samples=2",
    "baselines.boosting=false",
]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    table = houses(120, 0)
    table.loc[7, ["city", "area"]] = "jane@example.com", 7654.32
    table.to_csv("t.csv", index=False)


@pytest.mark.long
def test_the_registry_gets_the_replaced_model_without_paths_or_rows(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry := f"sqlite:///{tmp_path}/registry.db")
    command(*FIT)
    opened = Predictor("runs/t")
    command("evaluate", "runs/t", "--replace", "--no-ray", "evaluate.num_samples=4")
    assert "review" in opened.predict("t.csv", max_error=1e4)  # though its files are gone
    for _ in range(2):
        command(*FIT, "tracking.register=m")
    (version,) = MlflowClient(registry, registry).search_model_versions("name = 'm'")
    assert Predictor("models:/m/1").predict("t.csv").equals(Predictor("runs/t").predict("t.csv"))
    assert version.tags["verdict"] == results_of("runs/t")["verdict"]["sentence"]
    for file in Path("runs/mlartifacts/models").glob("*/artifacts/data/**/*.*"):
        assert not any(
            text.encode() in file.read_bytes() for text in (str(tmp_path), "jane", "7654.3")
        ), file


@pytest.mark.automl
def test_a_job_that_cannot_register_fails_and_keeps_its_run():
    with pytest.raises(SwagError, match="isn't registered as m"):
        command(*FIT, "tracking.register=m", "tracking.uri=http://127.0.0.1:1")
    assert len(Predictor("runs/t").predict("t.csv")) == 120


def test_a_store_that_was_left_half_made_is_made_anew_and_one_in_use_is_kept(tmp_path):
    with closing(sqlite3.connect("mlflow.db")) as database:
        database.executescript("CREATE TABLE experiments (x); CREATE TABLE _alembic_tmp_runs (x);")
    prepare_database(uri := f"sqlite:///{tmp_path}/mlflow.db")
    MlflowClient(uri).create_experiment("mine")
    prepare_database(uri)
    assert len(MlflowClient(uri).search_experiments()) == 2 and not list(tmp_path.glob("*.partial"))


def test_the_registry_is_asked_again_and_the_caller_s_environment_stays(monkeypatch):
    statuses, body = [503, 200], b'{"model_version": {"name": "m", "version": "3"}}'

    class Flaky(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(statuses.pop(0))
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Flaky) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.delenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", raising=False)
        assert pinned("models:/m@champion") == "models:/m/3"
        server.shutdown()
    assert "MLFLOW_HTTP_REQUEST_MAX_RETRIES" not in os.environ
