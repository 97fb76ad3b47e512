import json
import os

import numpy as np
import pandas as pd
import pytest

from swag_dist import Predictor
from tests.support.runs import cli, results_of

pytestmark = pytest.mark.cluster


def sweep(job, storage, *settings):
    common = [
        f"run.storage={storage}",
        "tracking.enabled=false",
        "scaling.workers=1",
        "swag.start_epoch=0",
    ]
    cli(
        "sweep",
        job,
        *common,
        *settings,
        env={k: v for k, v in os.environ.items() if k != "RAY_AUTH_TOKEN"},
    )
    return json.loads((storage / "job/sweep.json").read_text())


@pytest.mark.slow
def test_three_stopped_trials_finish_with_room_for_one_beside_another_ray(cluster, job, tmp_path):
    space = "sweep.space={train.lr: [0.05, 1e-4, 1e-5, 1e-6]}"
    summary = sweep(
        job,
        tmp_path,
        space,
        "sweep.asha=true",
        "scaling.cpus_per_worker=2",
        "sweep.max_concurrent=1",
        "train.epochs=20",
    )
    assert [trial["status"] for trial in summary["trials"]] == [
        "finished",
        "stopped",
        "stopped",
        "stopped",
    ]
    assert summary["best"]["train.lr"] == 0.05


def test_optuna_searches_ranges_and_choices(job, tmp_path):
    space = "sweep.space={train.lr: {loguniform: [0.01, 0.1]}, train.momentum: [0, 0.5], swag.max_rank: [0, 2]}"
    summary = sweep(job, tmp_path, space, "sweep.search=optuna", "sweep.trials=2", "train.epochs=3")
    assert (summary["trainings"], len(summary["rows"])) == (2, 4)
    assert all(0.01 <= row["train.lr"] <= 0.1 and row["nll"] > 0 for row in summary["rows"])


@pytest.mark.slow
def test_a_sharded_sweep_is_scored_by_all_workers_and_its_winner_predicts_on_two(
    job, images, tmp_path
):
    settings = [
        "scaling.sharding=fsdp",
        "scaling.workers=2",
        "train.epochs=2",
        "model.args.pause=0",
    ]
    best = tmp_path / "job/best"
    summary = sweep(job, tmp_path, "sweep.space={evaluate.scale: [0.1, 0.5]}", *settings)
    assert summary["best"]["nll"] == pytest.approx(results_of(best)["validation"]["swag"]["nll"])
    flags = ["--workers", 2, "--memory-mb", 0.001, "--trust-code"]
    assert "2 share it" in cli("predict", best, images, "--out", tmp_path / "out.csv", *flags)
    expected = Predictor(best, trust_code=True).predict(images)["confidence"]
    assert np.allclose(pd.read_csv(tmp_path / "out.csv")["confidence"], expected, atol=1e-5)
