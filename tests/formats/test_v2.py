"""What version 2 of each format holds must open in every later release. Never regenerate these.

The paths in v2 were made relative, and its reports and logs removed. `sharded`, from two FSDP2 ranks,
and the state dict hold three iterates of a linear layer: the numbers 1 to 9, times 1, 2 and 4.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from swag_dist import SWAG, Posterior, Predictor
from tests.formats.test_v1 import assert_predicts, assert_same_metrics, with_absolute_paths
from tests.support.runs import command, results_of

V2 = Path(__file__).parent / "v2"
PREDICTIONS = json.loads((V2 / "predictions.json").read_text())


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V2, tmp_path / "v2"))
    for folder in ("houses", "sweep", "sweep/best"):
        with_absolute_paths(folder)


def assert_has_the_iterates(posterior):
    iterates = torch.outer(torch.tensor([1.0, 2, 4]), torch.arange(1.0, 10))
    torch.testing.assert_close(posterior.mean, iterates.mean(0))
    torch.testing.assert_close(posterior.variance, iterates.var(0, correction=0))
    columns = [iterates[n - 1] - iterates[:n].mean(0) for n in (2, 3)]
    torch.testing.assert_close(posterior.deviations, torch.stack(columns))


def test_a_sharded_snapshot_opens_whole():
    assert_has_the_iterates(Posterior.load(V2 / "sharded"))


def test_a_state_dict_loads():
    swag = SWAG(torch.nn.Linear(2, 3), max_rank=2)
    swag.load_state_dict(load_file(V2 / "state-dict.safetensors"))
    assert_has_the_iterates(swag.posterior())


@pytest.mark.parametrize("method", PREDICTIONS)
def test_a_method_predicts_the_same_from_gaps_dates_and_new_categories(method):
    frame = Predictor(V2 / "houses", method=method).predict(V2 / "new-houses.csv")
    assert_predicts(frame, PREDICTIONS[method])


def test_a_run_is_evaluated_again_from_its_packed_data_and_checkpoints(stored):
    command("evaluate", "houses", "--no-ray")
    methods = ["last_iterate", *PREDICTIONS]
    assert_same_metrics(results_of("houses/evaluations/1"), results_of("houses"), methods)


def test_training_goes_on_from_a_checkpoint(stored, capsys):
    released = Posterior.load("houses/posterior", chain=1).mean.clone()
    max(Path("houses/checkpoints").glob("step-*")).unlink()
    Path("houses/results.json").unlink()
    history = Path("houses/history.json")
    history.write_text(json.dumps(json.loads(history.read_text())[:-1]))
    command("train", "houses/config.yaml", "--no-ray")
    assert "Resuming after epoch 3" in capsys.readouterr().out
    torch.testing.assert_close(Posterior.load("houses/posterior", chain=1).mean, released)


def test_a_sweep_that_lacks_only_its_report_ends_with_the_same_winner(stored, capsys):
    command("sweep", "sweep/config.yaml", "--no-ray")
    assert "swag.lr=0.05 (validation NLL 0.4342" in capsys.readouterr().out
    # The winner's recipe is that of the first chain of `houses`.
    frame = Predictor("sweep/best", method="swag").predict("new-houses.csv")
    assert_predicts(frame, PREDICTIONS["swag"])
