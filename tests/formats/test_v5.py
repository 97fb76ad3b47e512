"""Version 3 of the checkpoint and of the sweep, from runs on a user's Dataset. Never regenerate these.

The runs have a frozen layer, an optimizer and a schedule given by import path, and a task with arguments.
`unfinished` stopped in its second epoch. Paths were made relative, and reports and logs removed.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.utils.data import Subset

import swag_dist
from swag_dist import Posterior, Predictor
from tests.formats.v5.finished.code import tiny

V5 = Path(__file__).parent / "v5"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V5, tmp_path / "v5"))
    code = shutil.copytree(V5 / "finished/code", tmp_path / "code")
    for config in Path().rglob("*.yaml"):
        config.write_text(config.read_text().replace(": code\n", f": {code}\n"))


def test_a_run_predicts_the_same():
    examples = Subset(tiny.load()["validation"], range(5))
    frame = Predictor(V5 / "finished", trust_code=True).predict(examples)
    expected = pd.DataFrame(json.loads((V5 / "predictions.json").read_text()))
    pd.testing.assert_frame_equal(
        frame[list(expected)], expected, rtol=1e-5, atol=1e-6, check_dtype=False
    )


def test_an_unfinished_run_resumes_and_ends_as_the_finished_one(stored, capsys):
    swag_dist.train("unfinished/config.yaml")
    assert "Resuming after epoch 1." in capsys.readouterr().out
    resumed, finished = (Posterior.load(f"{run}/posterior") for run in ("unfinished", "finished"))
    torch.testing.assert_close(resumed.mean, finished.mean)
    torch.testing.assert_close(resumed.deviations, finished.deviations)


def test_a_finished_sweep_keeps_its_winner(stored):
    before = json.loads(Path("sweep/sweep.json").read_text())
    after = swag_dist.sweep("sweep/config.yaml")
    assert after["best"] == before["best"] and len(after["rows"]) == 2
