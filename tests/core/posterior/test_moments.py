import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from swag_dist import SWAG, SwagError
from tests.support import dense
from tests.support.dense import Bag, close, fit, walk


@given(st.integers(2, 30), st.sampled_from([0, 2, 3, 7, 20]), st.integers(0, 99))
def test_moments_and_columns_match_dense_float64(count, max_rank, seed):
    iterates = walk(count, 17, seed)
    posterior = fit(Bag((3, 4), (), (0,), (4,)), iterates, max_rank).posterior()
    mean, variance, _ = dense.gaussian([iterates], max_rank)
    assert (posterior.count, posterior.rank) == (count, min(count, max_rank))
    close(posterior.mean, mean)
    close(posterior.variance, variance)
    close(posterior.deviations, dense.deviations(iterates, max_rank))


def test_moments_hold_across_chunk_and_parameter_boundaries():
    iterates = walk(5, 300_001)
    posterior = fit(Bag((100_000,), (200_001,)), iterates, 3).posterior()
    close(posterior.variance, iterates.double().var(0, correction=0))
    close(posterior.deviations, dense.deviations(iterates, 3))


@pytest.mark.parametrize("count", [20, 500])
def test_a_spread_of_1e_4_near_1_keeps_its_variance_within_1_percent(count):
    iterates = 1 + 1e-4 * torch.randn(count, 5000, generator=torch.Generator().manual_seed(0))
    variance = fit(Bag((5000,)), iterates).posterior().variance
    assert (variance / iterates.double().var(0, correction=0) - 1).abs().max() < 0.01


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_moments_of_any_dtype_match_float64(dtype):
    iterates = walk(400, 9).to(dtype)
    posterior = fit(Bag((9,), dtype=dtype), iterates).posterior()
    tolerance = 1e-12 if dtype == torch.float64 else 1e-5
    close(posterior.mean, iterates.double().mean(0), tolerance)
    close(posterior.variance, iterates.double().var(0, correction=0), tolerance)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e30])
@pytest.mark.parametrize(("deferred", "offload"), [(False, False), (True, False), (True, True)])
def test_non_finite_weights_are_named_and_leave_the_state_alone(value, deferred, offload):
    model, iterates = Bag((4,), (3,)), walk(6, 7)
    swag = SWAG(model, 3, offload=offload)
    swag.aggregator.defers_check = deferred  # the GPU's path
    for index, iterate in enumerate(iterates):
        dense.assign(model, iterate)
        swag.collect()
        if index == 4:
            model.items[1].data[2] = value
            with pytest.raises(SwagError, match=r"Non-finite.* in items\.1 "):
                swag.collect()
                swag.collect()
            close(swag.posterior().deviations, dense.deviations(iterates[:5], 3))
    posterior = swag.posterior()
    assert posterior.count == 6
    close(dense.covariance_of(posterior), dense.gaussian([iterates], 3)[2])


def test_a_posterior_is_not_changed_by_later_collections_or_by_its_user():
    model, iterates = Bag((5,)), walk(9, 5)
    swag = fit(model, iterates[:4], 3)
    early = swag.posterior()
    early.mean.zero_()
    for iterate in iterates[4:]:
        dense.assign(model, iterate)
        swag.collect()
    close(early.mean, iterates[:4].mean(0))
    close(early.deviations, dense.deviations(iterates[:4], 3))
    close(swag.posterior().mean, iterates.mean(0))


def test_rank_1_and_fewer_than_two_iterates_are_refused():
    with pytest.raises(ValueError, match="at least 2"):
        SWAG(Bag((2,)), max_rank=1)
    with pytest.raises(ValueError, match="at least 2 collected iterates, but there are 1"):
        fit(Bag((2,)), walk(1, 2)).posterior()


def test_drift_matches_the_iterates_and_tells_a_line_from_a_steady_state():
    iterates = walk(12, 300).double()
    moved, straightness = fit(Bag((300,)), iterates, 5).aggregator.summary().drift(0)
    shift = iterates.mean(0) - iterates[:8].mean(0)
    close(torch.tensor(moved), shift.norm() / iterates.var(0, correction=0).sum().sqrt(), 1e-4)
    path = iterates[7:].diff(dim=0)
    close(torch.tensor(straightness), path.sum(0).square().sum() / path.square().sum(), 1e-4)
    line = torch.arange(11.0)[:, None] * iterates[0]
    assert fit(Bag((300,)), line).aggregator.summary().drift(0)[1] == pytest.approx(10, 1e-4)
    assert fit(Bag((300,)), iterates.diff(dim=0)).aggregator.summary().drift(0)[1] < 0.2
