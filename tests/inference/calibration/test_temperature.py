import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from swag_dist.inference.calibration.temperature import (
    SLOPE_COST,
    Temperature,
    TemperatureFit,
    choose_posterior,
    evidence_ratio,
    fit_temperature,
    split_validation,
    steepest_fit,
)
from tests.support.dense import close
from tests.support.tasks import CLASSIFY, REGRESS, labelled


def test_many_examples_undo_a_known_overconfidence():
    logits, y = labelled(20_000)
    fit = fit_temperature(CLASSIFY, CLASSIFY.statistics(2.5 * logits), y)
    assert fit.temperature == pytest.approx(2.5, rel=0.03)
    close(CLASSIFY.temper(CLASSIFY.statistics(logits), 2), CLASSIFY.statistics(logits / 2))


@given(st.integers(2, 300), st.floats(0.3, 4), st.integers(0, 99))
def test_the_fit_is_the_maximum_of_the_dense_posterior(count, factor, seed):
    logits, y = labelled(count, seed)
    logits, grid = factor * logits.double(), torch.linspace(-3, 3, 1201, dtype=torch.float64)
    nll = -(logits / grid.exp()[:, None, None]).log_softmax(2)[:, range(count), y].sum(1)
    expected = grid[(nll + 2 * grid**2).argmin()].item()
    fit = fit_temperature(CLASSIFY, CLASSIFY.statistics(logits), y)
    assert math.log(fit.temperature) == pytest.approx(expected, abs=0.01)


def test_a_few_easy_examples_hardly_move_the_temperature_and_say_so():
    y = torch.arange(40) % 4
    averaged = CLASSIFY.statistics(8 * torch.eye(4)[y])  # alone, they would send it to 0
    fit = fit_temperature(CLASSIFY, averaged, y)
    assert 0.9 < fit.temperature < 1
    assert evidence_ratio(CLASSIFY, averaged, y, fit.temperature) < 1
    logits, y = labelled(200)
    assert evidence_ratio(CLASSIFY, CLASSIFY.statistics(logits), y, 1.0) > 10


@pytest.mark.parametrize(("count", "least", "most"), [(2, 0.75, 0.85), (5000, 0.02, 0.021)])
def test_the_variance_factor_follows_lucky_examples_only_if_they_are_many(count, least, most):
    averaged = torch.tensor([[0.0, 0.0, 1.0]], dtype=torch.float64).expand(count, 3)
    factor = fit_temperature(REGRESS, averaged, torch.full((count,), 101.0)).temperature
    assert least <= factor < most


def fit_of(losses):
    return TemperatureFit(1.0, losses, float(losses.sum()))


@pytest.mark.parametrize(
    ("count", "gain", "noise", "chosen"),
    [
        (60, 0.03, 0.3, "draws"),  # within noise
        (5000, 0.002, 0.001, "draws"),  # sure, but not worth it
        (10, 1.0, 0.001, "draws"),  # too few to trust their spread
        (5000, 0.03, 0.3, "mean"),
    ],
)
def test_the_draws_are_dropped_only_if_the_mean_is_clearly_better(count, gain, noise, chosen):
    spread = noise * torch.randn(count, generator=torch.Generator().manual_seed(0))
    drawn = fit_of(1 + gain + spread - spread.mean())
    assert choose_posterior({"draws": drawn}, {"mean": fit_of(torch.ones(count))}) == chosen


def test_draws_that_are_not_finite_are_never_chosen():
    broken = fit_of(torch.full((5,), math.inf))
    assert choose_posterior({"draws": broken}, {"mean": fit_of(torch.ones(5))}) == "mean"


def test_held_out_rows_fit_nothing():
    rows = split_validation(90, 9, 0)
    fit, held = rows.fitting, rows.held_out
    assert sorted([*fit.tolist(), *held.tolist()]) == list(range(90)) and len(held) == 30
    assert [len(split_validation(n, 9, 0).held_out) for n in (26, 27)] == [0, 9]


@pytest.mark.parametrize(("count", "expected"), [(13, 0), (14, 9), (60, 20)])
def test_held_out_rows_are_one_of_each_group_and_their_groups_fit_nothing(count, expected):
    groups = np.repeat(np.arange(count), 4)
    rows = split_validation(len(groups), 9, 0, groups)
    held = groups[rows.held_out.numpy()]
    assert len(held) == len(set(held)) == expected
    assert sorted(rows.fitting.tolist()) == np.flatnonzero(~np.isin(groups, held)).tolist()
    assert sorted([*held, *groups[rows.spare.numpy()]]) == list(range(count))


def members_around(logits, spread, seed=0):
    """The probabilities (8, n, 4) of members whose logits differ by each example's `spread`, and their statistics."""
    noise = torch.randn(8, *logits.shape, generator=torch.Generator().manual_seed(seed))
    members = (logits + spread * noise).double()
    return members.softmax(2), torch.stack(
        [CLASSIFY.statistics(member) for member in members]
    ).mean(0)


@given(st.floats(0.3, 3), st.floats(0, 4), st.integers(0, 99))
def test_a_temperature_rises_with_the_mutual_information_s_share_of_the_entropy(value, slope, seed):
    members, averaged = members_around(
        labelled(20, seed)[0], torch.linspace(0, 3, 20)[:, None], seed
    )
    mean = members.mean(0)
    share = 1 - torch.special.entr(members).sum(2).mean(0) / torch.special.entr(mean).sum(1)
    expected = mean ** (1 / (value * (1 + slope * share[:, None])))
    tempered = Temperature(value, slope).apply(CLASSIFY, averaged)
    close(tempered[:, :-1], expected / expected.sum(1, keepdim=True))
    data, model = CLASSIFY.uncertainty(tempered)
    close(model / (data + model), share)


def test_a_slope_that_costs_nothing_helps_where_the_members_disagree():
    logits, y = labelled(4000)
    _, averaged = members_around(logits, 0.3)
    flat, steep = fit_temperature(CLASSIFY, averaged, y), steepest_fit(CLASSIFY, averaged, y)
    assert steep.slope == 4 and steep.losses.mean() <= (1 + SLOPE_COST) * flat.losses.mean()
    close(CLASSIFY.nll(steep.applied.apply(CLASSIFY, averaged), y), steep.losses)
    _, far = members_around(labelled(4000, seed=1)[0], 1.5)  # whose logits say nothing of y
    flat_nll, steep_nll = (
        CLASSIFY.nll(fit.applied.apply(CLASSIFY, far), y).mean() for fit in (flat, steep)
    )
    assert steep_nll < 0.95 * flat_nll


def test_there_is_no_slope_if_it_would_cost_and_none_for_a_number():
    logits, y = labelled(4000)
    _, averaged = members_around(
        logits, 3 * (torch.arange(4000)[:, None] % 2)
    )  # disagreeing, yet too unsure
    assert steepest_fit(CLASSIFY, averaged, y).slope == 0
    assert (
        steepest_fit(REGRESS, REGRESS.statistics(logits[:, :2]), 100 + 10 * logits[:, 2]).slope == 0
    )
