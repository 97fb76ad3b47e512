import json
import socket
import subprocess

import pytest
from mlflow import MlflowClient

from swag_dist.service.git_state import git_state
from swag_dist.training.config.load import config_text
from tests.support.runs import command, small


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("first")
    git("init", "--quiet", "--initial-branch=trunk")
    git("add", "notes.txt")
    git("commit", "--quiet", "--message=first")
    return tmp_path


def test_only_a_change_to_a_tracked_file_makes_the_code_dirty(repository, images):
    config, clean = (
        small(images, repository),
        {"commit": git("rev-parse", "HEAD"), "branch": "trunk", "dirty": False},
    )
    (repository / "untracked.txt").touch()
    assert git_state(config) == clean
    (repository / "notes.txt").write_text("second")
    assert git_state(config) == clean | {"dirty": True}


@pytest.mark.long
def test_mlflow_gets_the_steps_the_node_s_load_the_commit_the_data_and_the_trace(
    repository, images
):
    settings = {"tracking": {"log_every": 5, "profile_steps": 2, "log_model": False}}
    (repository / "job.yaml").write_text(
        config_text(small(images, repository, settings | {"run.name": "job"}))
    )
    command("train", "job.yaml", "--no-ray")
    command("sync", "job")  # which sends nothing twice
    client = MlflowClient(f"sqlite:///{repository}/mlflow.db")
    run = client.get_run(
        run_id := json.loads((repository / "job/mlflow.json").read_text())["run_id"]
    )
    for name in ("loss", "lr", "gradient_norm", "examples_per_second"):
        assert [point.step for point in client.get_metric_history(run_id, f"step/{name}")] == list(
            range(5, 48, 5)
        )
    assert 0 < run.data.metrics[f"system/{socket.gethostname()}/cpu_utilization_percentage"] <= 100
    assert run.data.tags["mlflow.source.git.commit"] == git("rev-parse", "HEAD")
    assert run.data.tags["mlflow.source.git.dirty"] == "false"
    (used,) = run.inputs.dataset_inputs
    assert (
        json.loads(used.dataset.source) == {"uri": str(images)}
        and json.loads(used.dataset.profile)["train"] == 400
    )
    assert [file.path for file in client.list_artifacts(run_id, "traces")] == [
        "traces/rank-0.json.gz"
    ]
