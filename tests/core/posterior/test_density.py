import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal

from tests.support import dense
from tests.support.dense import Bag, close, fit, walk


@given(st.integers(3, 15), st.sampled_from([0, 2, 6]), st.floats(0.05, 4), st.integers(0, 99))
def test_log_prob_matches_a_dense_gaussian(count, rank, scale, seed):
    iterates = walk(count, 11, seed).double()
    posterior = fit(Bag((2, 4), (3,), dtype=torch.float64), iterates, rank).posterior()
    mean, _, covariance = dense.gaussian([iterates], rank)
    points = posterior.sample_many([0, 1, 2])
    expected = MultivariateNormal(mean, scale * covariance).log_prob(points)
    close(posterior.log_prob(points, scale), expected, 1e-9)
    close(posterior.log_prob(points[1], scale), expected[1], 1e-9)


def test_a_weight_that_never_moved_counts_with_the_stated_floor():
    iterates = walk(6, 4)
    moving = fit(Bag((4,)), iterates).posterior()
    stuck = fit(Bag((5,)), torch.cat([iterates, torch.ones(6, 1)], 1)).posterior()
    draw = stuck.sample(0)
    assert draw[4] == 1
    close(stuck.log_prob(draw), moving.log_prob(draw[:4]) - math.log(2 * math.pi * 0.5e-30) / 2)


def test_a_wrong_shape_or_scale_is_refused():
    posterior = fit(Bag((4,)), walk(3, 4)).posterior()
    with pytest.raises(ValueError, match="Expected 4"):
        posterior.log_prob(torch.zeros(5))
    with pytest.raises(ValueError, match="above 0"):
        posterior.log_prob(torch.zeros(4), scale=0)
