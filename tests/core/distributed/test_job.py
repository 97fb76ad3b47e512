"""Whole jobs on the device under test, against the same on the CPU."""

import numpy as np
import pytest
import torch

from swag_dist import Posterior, Predictor
from swag_dist.core.store.run import read_if_present
from swag_dist.training.config.load import change
from swag_dist.training.config.stored import folder_of
from tests.support.dense import close
from tests.support.devices import DEVICE, own_device
from tests.support.ranks import on_ranks
from tests.support.runs import CNN, complete, image_arrays, small, trainer

EVERYTHING = CNN | {
    "data.augment": {"crop": 1, "flip": True, "resized_crop": True},
    "swag.chains": 2,
    "swag.offload": True,
    "swag.validate_mean": True,
    "evaluate.max_passes": 3,
    "evaluate.shift": [0.5, "noise"],
    "evaluate.geometry": 1,
    "distill.epochs": 1,
    "baselines.methods": ["sgd", "sgld", "sgd_iterates"],
}


@pytest.mark.long
def test_a_job_with_more_ranks_than_members_scores_and_predicts_as_the_cpu_does(images, tmp_path):
    results = on_ranks(2, complete, config := small(images, tmp_path, EVERYTHING))[0]
    run, x = folder_of(config), image_arrays(50, 2)[0]
    assert not results["failures"]
    speed = read_if_present(run.speed)
    assert [row["epoch"] for row in speed] == [1, 2, 3, 4]
    assert all(("gpu_memory_gb" in row) == (DEVICE == "cuda") for row in speed)
    for method in ("swa", "swag", "swag_distilled"):
        frames = [
            Predictor(run.root.uri, method=method, device=device)
            .predict(x)
            .filter(like="probability")
            for device in (DEVICE, "cpu")
        ]
        assert np.allclose(*frames, atol=5e-3)  # this process leaves TF32 on, as users do
    on_cpu = complete(change(config, {"evaluate.max_passes": None}), trains=False)
    for method in ("swa", "swag", "multiswag", "sgd_iterates"):
        assert on_cpu["test"][method]["nll"] == pytest.approx(
            results["test"][method]["nll"], abs=1e-3
        )


def train(config):
    compiled, compile_ = [], torch.compile
    torch.compile = lambda model: compiled.append(model) or compile_(model, backend="aot_eager")
    training = trainer(config, device=own_device())
    training.run()
    weight = next(p for p in training.model.parameters() if p.ndim == 4 and p.shape[1] > 1)
    return bool(compiled), weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.long
def test_channels_last_and_compile_change_only_the_rounding(images, tmp_path):
    plain = {"model.name": "tests.support.networks:convolutional", "model.args": {}}
    plain |= {"train.accumulate": 2, "train.epochs": 3}
    posteriors = []
    for name, value in (("off", False), ("on", True)):
        switches = {"train.channels_last": value, "train.compile": value, "run.name": name}
        config = small(images, tmp_path, plain | switches)
        assert on_ranks(2, train, config) == [(value, value)] * 2
        posteriors.append(Posterior.load(folder_of(config).posterior.uri))
    close(posteriors[0].mean, posteriors[1].mean, 1e-3)
    close(posteriors[0].deviations, posteriors[1].deviations, 1e-3)
