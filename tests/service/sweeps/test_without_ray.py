import json
import shutil

import pytest

from swag_dist import Predictor, SwagError
from swag_dist.training.config.load import config_text, load_config
from tests.support.runs import command, complete, results_of, small

pytestmark = pytest.mark.long


def written(images, storage, changes):
    (file := storage / "job.yaml").write_text(config_text(small(images, storage, changes)))
    return file


def test_the_default_sweep_runs_beside_the_config_s_run_and_its_winner_is_reproduced(
    images, tmp_path, capsys
):
    changes = {
        "train.epochs": 8,
        "train.batch_size": 128,
        "swag.max_rank": 2,
        "evaluate.scales": [],
    }
    complete(small(images, tmp_path, changes))
    command("sweep", file := written(images, tmp_path, changes), "--no-ray")
    output, folder = capsys.readouterr().out, tmp_path / "run-sweep"
    assert output.index("times the config's own") < output.index("[1/13]")
    summary, winner = json.loads((folder / "sweep.json").read_text()), results_of(folder / "best")
    best = summary["best"]
    assert {row["swag.chains"] for row in summary["rows"] if row["nll"]} == {1, 2}
    assert best["calibrated_nll"] == min(row["calibrated_nll"] for row in summary["rows"])
    assert (
        best["calibrated_method"] == winner["default_method"] == Predictor(folder / "best").method
    )
    assert winner["validation"][winner["default_method"]]["nll"] == pytest.approx(
        best["calibrated_nll"]
    )
    assert winner["cost"][winner["default_method"]]["epochs"] <= 8
    # The trials went on from a shared burn-in, and this trains from the start.
    alone = complete(load_config(str(folder / "best.yaml")))
    assert alone["test"] == winner["test"]

    shutil.rmtree(folder / "trials")
    with pytest.raises(SwagError, match="other settings"):
        command("sweep", file, "train.momentum=0.1", "--no-ray")
    command("sweep", file, "scaling.workers=3", "--no-ray")
    assert "[1/13]" not in capsys.readouterr().out
    with pytest.raises(SwagError, match="holds a sweep"):
        command("train", file, "run.name=run-sweep", "--no-ray")


def test_short_chains_are_judged_against_a_network_with_all_their_epochs(images, tmp_path):
    recipe = {"swag.chains": 2, "swag.mode": "independent", "train.epochs": 4}
    changes = {"train.epochs": 8, "baselines.methods": ["sgd"], "sweep": {"recipes": [recipe]}}
    command("sweep", written(images, tmp_path, changes), "--no-ray")
    cost = results_of(tmp_path / "run/best")["cost"]
    assert cost["sgd"]["epochs"] == cost["multiswag"]["epochs"] == 8


def test_optuna_resumes_and_a_diverged_trial_is_recorded(images, tmp_path):
    space = {"swag.lr": {"loguniform": [0.01, 0.1]}, "train.lr": [0.05, 1e9]}
    search = {"sweep.space": space, "sweep.search": "optuna", "sweep.trials": 5}
    command("sweep", file := written(images, tmp_path, search), "--no-ray")
    first = json.loads((tmp_path / "run/sweep.json").read_text())
    statuses = {(trial["settings"]["train.lr"], trial["status"]) for trial in first["trials"]}
    assert first["trainings"] == 5 and statuses == {(0.05, "finished"), (1e9, "diverged")}
    for name in ("sweep.json", "report.html"):
        (tmp_path / "run" / name).unlink()
    command("sweep", file, "--no-ray")
    assert json.loads((tmp_path / "run/sweep.json").read_text()) == first
