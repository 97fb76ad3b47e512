import warnings
from unittest import mock

import numpy as np
import pytest
import torch

from swag_dist import Predictor
from swag_dist.inference.ensembles.draws import PosteriorDraws
from swag_dist.inference.ensembles.mapped import MappedModel
from swag_dist.training.config.stored import folder_of
from tests.support.runs import CNN, complete, image_arrays, small

X = image_arrays(40, 5)[0]


def own(name):
    return {"model.name": f"tests.support.networks:{name}", "model.args": {}}


def run_of(images, folder, changes):
    complete(config := small(images, folder, changes))
    return folder_of(config).root.uri


def streamed(run):
    with pytest.warns(UserWarning, match="made again for each block"):
        return Predictor(run, method="swag", trust_code=True, memory_mb=0).predict(X)


def assert_same(frame, expected):
    numbers = expected.select_dtypes("number").columns
    assert np.allclose(frame[numbers], expected[numbers], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "maps"),
    [
        ({}, True),
        (CNN, True),
        (own("Twice"), True),
        (own("Awkward") | {"train.find_unused_parameters": True}, True),
        (own("Branching"), False),
        (own("Recurrent"), None),
        (own("transformer"), None),
        (own("Unusual"), None),
    ],
    ids=["mlp", "cnn", "tied", "unused", "branching", "lstm", "transformer", "unusual"],
)
def test_mapped_looped_and_streamed_draws_agree(images, tmp_path, monkeypatch, changes, maps):
    run = run_of(images, tmp_path, changes)
    expected = streamed(run)
    assert expected["model_uncertainty"].min() > 0
    predictor = Predictor(run, method="swag", trust_code=True)
    assert_same(predictor.predict(X[:1]), expected[:1])
    with mock.patch("torch.vmap", wraps=torch.vmap) as vmap:
        predictor.predict(X[:1])
    assert maps is None or vmap.called == maps

    monkeypatch.setattr(PosteriorDraws, "write_weights", None)  # no draw is made again
    for examples_at_once in (len(X), 7, 0):
        monkeypatch.setattr(MappedModel, "examples_at_once", lambda *_, n=examples_at_once: n)
        assert_same(predictor.predict(X), expected)


def test_layers_before_those_that_vary_run_once(images, tmp_path):
    changes = own("Twice") | {"swag.parameters": ["layers.5"]}
    run = run_of(images, tmp_path, changes)
    predictor, outputs = Predictor(run, method="swag", trust_code=True), []
    assert_same(predictor.predict(X), streamed(run))
    predictor.stored.model.layers[4].register_forward_hook(
        lambda module, inputs, output: outputs.append(torch.func.debug_unwrap(output).shape)
    )
    predictor.predict(X)
    assert outputs == [(len(X), 36)]


def test_a_model_that_caches_its_weights_is_streamed_and_says_so(images, tmp_path):
    run = run_of(images, tmp_path, own("Caching"))
    predictor = Predictor(run, method="swag", trust_code=True)
    with pytest.warns(UserWarning, match="state that can't be kept"):
        first = predictor.predict(X)
    assert_same(first, streamed(run))
    assert_same(predictor.predict(X), first)


def test_the_budget_counts_the_draws_bytes(images, tmp_path):
    run, needed = run_of(images, tmp_path, {}), 5 * 4 * (37 * 8 + 9 * 3) / 2**20
    with warnings.catch_warnings(action="error"):
        Predictor(run, method="swag", memory_mb=needed)
        Predictor(run, method="swa", memory_mb=0)
    with pytest.warns(UserWarning, match="over the memory budget"):
        Predictor(run, method="swag", memory_mb=0.99 * needed)
