"""What version 1 of each format holds must open in every later release. Never regenerate these."""

import json
import shutil
from pathlib import Path

import pytest

from swag_dist import Posterior, Predictor
from swag_dist.config.load import change
from swag_dist.config.stored import open_run
from tests.support.runs import command, results_of, trainer

V1 = Path(__file__).parent / "v1"
EXPECTED = json.loads((V1 / "expected.json").read_text())


def test_a_snapshot_gives_the_same_draws():
    posterior = Posterior.load(V1 / "run/posterior")
    assert (posterior.count, posterior.rank) == (4, 6)
    assert posterior.sample(3, seed=7).tolist() == pytest.approx(EXPECTED["draw"], abs=1e-6)


def test_a_predictor_and_packed_data_give_the_same_predictions():
    frame = Predictor(V1 / "run", method="swag").predict(V1 / "data")
    assert list(frame["confidence"]) == pytest.approx(EXPECTED["confidence"], abs=1e-5)


def test_a_run_is_inspected_and_evaluated_from_its_checkpoint(tmp_path, capsys):
    run = shutil.copytree(V1 / "run", tmp_path / "run")
    command("evaluate", run, f"data.source={V1 / 'data'}", "--no-ray")
    for method in ("last_iterate", "swag"):
        assert results_of(run / "evaluations/1")["test"][method] == pytest.approx(
            results_of(run)["test"][method], abs=1e-5
        )
    command("inspect", run)
    assert "4 iterates in 2 forked chains" in capsys.readouterr().out


def resume(folder):
    resumed = trainer(change(open_run(str(folder))[1], {"data.source": str(V1 / "data")}))
    resumed.run()


def test_training_goes_on_from_a_checkpoint(tmp_path):
    from tests.support.ranks import on_ranks

    run = shutil.copytree(V1 / "run", tmp_path / "run")
    max(run.glob("checkpoints/step-*")).unlink()
    on_ranks(2, resume, run)
    assert Posterior.load(run / "posterior").sample(3, seed=7).tolist() == pytest.approx(
        EXPECTED["draw"], abs=1e-4
    )
