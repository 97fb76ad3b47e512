import json
import os
import signal
import subprocess
import sys

import pytest
from mlflow import MlflowClient

from swag_dist import Posterior, Predictor
from swag_dist.core.store.location import Location
from swag_dist.service.sweeps.trials import Trial
from swag_dist.training.config.load import config_text, load_config
from tests.support.ranks import on_ranks
from tests.support.runs import cli, complete, results_of, small
from tests.support.servers import kill_tree, wait_for

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("sweep")]


@pytest.fixture(scope="module")
def swept(images, tmp_path_factory):
    """A sweep on 2 workers that was interrupted after its first training, and then resumed."""
    storage = tmp_path_factory.mktemp("sweep")
    space = {"swag.lr": [0.02, 1e9, 0.05], "swag.max_rank": [2, 4], "evaluate.num_samples": [2, 5]}
    changes = {"sweep.space": space, "train.schedule": "constant", "scaling.workers": 2}
    config = small(
        images, storage, changes | {"tracking.enabled": True, "tracking.log_model": False}
    )
    (storage / "s.yaml").write_text(config_text(config))
    first = Trial(Location.of(storage / "run"), {"swag.lr": 0.02})
    process = subprocess.Popen(
        [sys.executable, "-m", "swag_dist", "sweep", storage / "s.yaml"], start_new_session=True
    )
    try:
        wait_for(lambda: first.outcome()["status"] == "finished")
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(400) == 130
    finally:
        kill_tree(process.pid)
    files = set(storage.glob(f"run/trials/{first.name}/checkpoints/*"))
    output = cli("sweep", storage / "s.yaml")
    assert files == set(storage.glob(f"run/trials/{first.name}/checkpoints/*"))
    return storage / "run", json.loads((storage / "run/sweep.json").read_text()), output


def test_one_training_a_setting_a_shared_burn_in_and_a_diverged_trial_is_recorded(swept):
    folder, summary, output = swept
    assert [trial["status"] for trial in summary["trials"]] == ["finished", "diverged", "finished"]
    assert (
        summary["trainings"],
        len(summary["rows"]),
        sum(row["nll"] is None for row in summary["rows"]),
    ) == (3, 12, 4)
    assert "swag.lr=0.02:" not in output and "cheapest within 0.005" in output
    (burn_in,) = folder.glob("burn-in/*/state-*")
    assert (
        folder / "trials" / summary["trials"][1]["name"] / "checkpoints" / burn_in.name
    ).exists()
    assert [file.parent.name for file in folder.rglob("results.json")] == ["best"]


def test_a_row_equals_a_separate_training_with_its_settings(swept, images, tmp_path):
    settings = {"swag.lr": 0.05, "swag.max_rank": 2, "evaluate.num_samples": 2}
    (row,) = [row for row in swept[1]["rows"] if settings.items() <= row.items()]
    alone = on_ranks(
        2, complete, small(images, tmp_path, settings | {"train.schedule": "constant"})
    )[0]
    assert {name: row[name] for name in alone["validation"]["swag"]} == pytest.approx(
        alone["validation"]["swag"], abs=1e-6
    )
    predicting = alone["validation"][alone["default_method"]]
    assert row["calibrated_nll"] == pytest.approx(predicting["nll"], abs=1e-5)


def test_the_winner_is_a_run_and_a_config(swept, images):
    folder, summary, _ = swept
    best = summary["best"]
    assert best["calibrated_nll"] == min(row["calibrated_nll"] or 9 for row in summary["rows"])
    assert results_of(folder / "best")["validation"]["swag"]["nll"] == pytest.approx(
        best["nll"], abs=1e-6
    )
    assert Posterior.load(folder / "best/posterior").rank == best["swag.max_rank"]
    assert len(Predictor(folder / "best").predict(images)) == 301
    config = load_config(str(folder / "best.yaml"))
    assert config.sweep is None and config.swag.lr == best["swag.lr"]


def test_mlflow_children_can_be_filtered_by_k_schedule_scale_and_sample_count(swept):
    folder, summary, _ = swept
    client, parent = (
        MlflowClient(f"sqlite:///{folder.parent}/mlflow.db"),
        json.loads((folder / "mlflow.json").read_text())["run_id"],
    )
    wanted = {
        "swag.max_rank": 2,
        "train.schedule": "constant",
        "evaluate.scale": 0.5,
        "evaluate.num_samples": 5,
    }
    conditions = [f"params.`{key}` = '{value}'" for key, value in wanted.items()]
    conditions += [f"tags.mlflow.parentRunId = '{parent}'", "tags.`swag_dist.kind` = 'combination'"]
    found = {
        run.data.metrics["validation.nll"]
        for run in client.search_runs(["1"], " and ".join(conditions))
    }
    assert found == {row["nll"] for row in summary["rows"] if wanted.items() <= row.items()} - {
        None
    }
    assert client.get_run(parent).info.status == "FINISHED"
