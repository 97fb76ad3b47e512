"""A frozen base is stored once for a run."""

import pytest
import torch

from swag_dist import Posterior
from swag_dist.core.distributed import saving
from tests.support.runs import complete, on_datasets
from tests.training.test_optimizers import train

FROZEN = {"model.name": "tests.support.lab:on_frozen_base", "train.lr": 0.01, "swag.start_epoch": 3}


def copies(storage):
    return sum(file.stat().st_size > 300 * 300 * 4 for file in storage.rglob("*.arrow"))


def test_it_is_written_once_through_the_burn_in_and_every_resume(tmp_path, monkeypatch):
    written, write = [], saving.write_tensors
    monkeypatch.setattr(
        saving, "write_tensors", lambda *a, **k: (written.append(a[1]), write(*a, **k))[1]
    )
    for until in (3, 12, 18, None):
        train(on_datasets(tmp_path / "a", FROZEN), until)
        assert copies(tmp_path / "a") == 1
    assert sum("frozen" in path for path in written) == 1
    train(on_datasets(tmp_path / "b", FROZEN))
    assert torch.equal(
        *(Posterior.load(tmp_path / name / "run/posterior").sample(0) for name in "ab")
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"swag.chains": 3, "swag.mode": "independent"}, 1),
        ({"baselines.methods": ["sgd"], "train.schedule": "constant"}, 2),
    ],
)
def test_chains_share_it_and_a_baseline_has_its_own(tmp_path, changes, expected):
    assert not complete(on_datasets(tmp_path, FROZEN | changes))["failures"]
    assert copies(tmp_path) - copies(tmp_path / "run/predictor") == expected
