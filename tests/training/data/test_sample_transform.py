"""`data.transform`, on packed images."""

import numpy as np
import pytest
import torch

from swag_dist import Predictor, SwagError
from tests.support.runs import complete, data_of, small

INVERT = {"data.transform": "tests.support.lab:invert"}


def epoch_of(config, seed=0, first_step=0):
    return torch.stack([batch["x"] for batch in data_of(config).epoch(seed, 8, 0, 1, first_step)])


@pytest.mark.parametrize("memory_mb", [512, 0.005], ids=["held", "streamed"])
def test_it_runs_once_on_each_example_and_draws_alike_when_resumed(images, tmp_path, memory_mb):
    plain = small(images, tmp_path, {"data.memory_mb": memory_mb})
    config, spec = (
        small(images, tmp_path, INVERT | {"data.memory_mb": memory_mb}),
        data_of(plain).spec,
    )
    inverted = (255 - 2 * spec.mean[0]) / spec.std[0] - epoch_of(plain)
    found = epoch_of(config)
    kept, mirrored = (
        (found - x).abs().amax((2, 3, 4)) < 1e-4 for x in (inverted, inverted.flip(-1))
    )
    assert (kept ^ mirrored).all() and 0.3 < mirrored.float().mean() < 0.7
    assert torch.equal(epoch_of(config, first_step=5), found[5:])


def test_predictions_get_it_as_evaluation_did(images, tmp_path):
    results = complete(small(images, tmp_path, INVERT))
    with pytest.raises(SwagError, match="lab:invert"):
        Predictor(tmp_path / "run")
    frame = Predictor(tmp_path / "run", method="swag", trust_code=True).predict(images)
    assert np.mean(frame.label == frame.target) == pytest.approx(
        results["test"]["swag"]["accuracy"]
    )


def test_one_that_changes_the_type_is_refused(images, tmp_path):
    with pytest.raises(SwagError, match=r"turns x from uint8 .* into float64"):
        epoch_of(small(images, tmp_path, {"data.transform": "tests.support.lab:to_float"}))
