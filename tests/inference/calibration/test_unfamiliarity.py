"""The scores and their ranks, against dense float64 and scikit-learn."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.covariance import OAS, ShrunkCovariance

from swag_dist.core.distributed.mesh import Axis, Mesh
from swag_dist.inference.calibration.unfamiliarity import (
    EQUAL_WEIGHTS,
    Ranking,
    Reference,
    choose_weights,
)
from tests.support.ranks import on_ranks

GENERATOR = np.random.default_rng(0)
Y = GENERATOR.integers(3, size=200)
X = (GENERATOR.normal(size=(200, 6)) @ GENERATOR.normal(size=(6, 6)) + 2 * Y[:, None]).astype(
    np.float32
)
NEW = GENERATOR.normal(0, 4, (20, 6)).astype(np.float32)


def reference(world, *, is_learned):
    x, y = (torch.from_numpy(array).tensor_split(world.size)[world.rank] for array in (X, Y))
    return Reference.fit(
        zip(x.split(30), y.split(30), strict=True), 4, 1, world, is_learned=is_learned
    )


def dense(fitted, hidden=None):
    """A table's bank is taken as it is stored."""
    x, new = X.astype(float), NEW.astype(float)
    if fitted.is_learned:
        lengths = [np.linalg.norm(rows, axis=1, keepdims=True) for rows in (x, new)]
        x, new = (
            np.hstack([rows / size, np.log(size)])
            for rows, size in zip((x, new), lengths, strict=True)
        )
        bank = x[hidden != Y]
    else:
        x, new, bank = (rows / x.std(0) for rows in (x, new, fitted.bank.numpy()))
    means = np.array([x[label == Y].mean(0) for label in range(3)])
    shrunk = (ShrunkCovariance(shrinkage=0.5) if fitted.is_learned else OAS()).fit(x - means[Y])
    to_means = cdist(new, means[np.arange(3) != hidden], "mahalanobis", VI=shrunk.precision_)
    return np.stack([to_means.min(1), np.sort(cdist(new, bank))[:, :3].mean(1)], 1)


@pytest.mark.parametrize("is_learned", [False, True])
@pytest.mark.parametrize("hidden", [None, 1])
def test_the_distances_are_the_dense_ones(is_learned, hidden):
    fitted = reference(Axis(), is_learned=is_learned)
    found = fitted.distances(torch.from_numpy(NEW), hidden and torch.full((20,), hidden))
    np.testing.assert_allclose(found, dense(fitted, hidden), rtol=1e-4)


def test_no_row_of_a_table_is_kept():
    bank = reference(Axis(), is_learned=False).bank
    assert 200 / 7 <= len(bank) <= 200 / 4 and cdist(bank, X).min() > 0.1


def reduced():
    return reference(Mesh.create().world, is_learned=True).distances(torch.from_numpy(NEW))


def test_ranks_reduce_to_the_same_reference():
    for found in on_ranks(3, reduced):
        np.testing.assert_allclose(found, dense(reference(Axis(), is_learned=True)), rtol=1e-4)


def scores(count, seed):
    return torch.from_numpy(np.random.default_rng(seed).lognormal(size=(count, 3)))


def test_it_is_uniform_on_ordinary_examples_and_1_if_either_distance_is_far():
    ranking = Ranking(scores(4000, 0), EQUAL_WEIGHTS)
    shares = ranking.unfamiliarity(scores(4000, 1))
    assert np.abs(np.sort(shares) - np.linspace(0, 1, 4000)).max() < 0.04
    far = torch.tensor([[1e3, 0, 0], [0, torch.inf, 0], [torch.nan, 0, 0]], dtype=torch.float64)
    assert ranking.unfamiliarity(far).tolist() == [1, 1, 1]


@given(st.integers(1, 50), st.integers(0, 2), st.integers(0, 99), st.booleans())
def test_it_never_falls_as_a_score_rises(count, column, seed, are_tied):
    held_out, new = scores(count, seed), scores(30, seed + 1)
    ranking = Ranking(held_out.round() if are_tied else held_out, EQUAL_WEIGHTS)
    before, after = (ranking.unfamiliarity(new + step * torch.eye(3)[column]) for step in (0, 0.7))
    assert (before >= 0).all() and (before <= after).all() and (after <= 1).all()


def test_rows_that_all_tie_are_familiar_and_any_other_is_not():
    ranking = Ranking(torch.zeros(50, 3, dtype=torch.float64), EQUAL_WEIGHTS)
    assert ranking.unfamiliarity(torch.tensor([[1e-8, 0, 0], [0, 0.1, 0]]).double()).tolist() == [
        0,
        1,
    ]


@pytest.mark.parametrize("telling", [0, 1, 2])
def test_the_score_that_tells_a_hidden_class_gets_the_most_weight(telling):
    weights = choose_weights(scores(500, 0), scores(500, 1) * (1 + 4 * torch.eye(3)[telling]))
    assert weights[telling] >= 0.5 and sum(weights) == pytest.approx(1)
