"""The predicted distribution, against its definition in float64."""

import numpy as np
import pytest
import torch
from scipy import special, stats

from swag_dist.training.data.kinds.arrays import Arrays
from swag_dist.training.data.target_grid import fit_grid
from swag_dist.training.tasks.distribution import Distribution

GENERATOR = np.random.default_rng(0)
TARGETS = {
    "normal": GENERATOR.normal(-3, 2, 300),
    "prices": GENERATOR.lognormal(10, 1, 300),
    "counts": GENERATOR.poisson(2, 300).astype(float),
    "claims": GENERATOR.lognormal(5, 1, 300) * (GENERATOR.random(300) < 0.4),
}


@pytest.fixture(params=TARGETS)
def case(request):
    """A task, the outputs of 4 draws for 6 examples, their average, and the targets."""
    y = TARGETS[request.param]
    task = Distribution(
        Arrays(inputs={}, grid=fit_grid(y), target_mean=y.mean(), target_std=y.std())
    )
    noise = torch.randn(4, 6, task.outputs, generator=torch.Generator().manual_seed(0))
    outputs = torch.tensor(task.base_rate) + 0.5 * noise
    return task, outputs, sum(map(task.statistics, outputs)) / 4, torch.from_numpy(y[:6])


def dense_cdf(task, outputs):
    """At each edge, of the mixture over draws and components: (examples, edges)."""
    logits, centres, scales = np.split(outputs.double().numpy()[..., None], 3, axis=2)
    positions = np.array([-np.inf, *task.spec.grid.positions[1:-1], np.inf])
    each = stats.logistic.cdf(positions, centres, np.logaddexp(0, scales) + 2e-3)
    return (special.softmax(logits, 2) * each).sum(2).mean(0)


def test_the_average_is_the_mixture_over_the_draws(case):
    task, outputs, averaged, _ = case
    np.testing.assert_allclose(averaged[:, 3:], np.diff(dense_cdf(task, outputs)), atol=1e-6)


def test_the_loss_and_the_nll_are_those_of_the_target_s_bin(case):
    task, outputs, averaged, y = case
    edges = np.array(task.spec.grid.edges)
    bins = (edges.searchsorted(y.numpy()) - 1).clip(0)
    first, mixed = (
        np.diff(dense_cdf(task, members))[range(6), bins] for members in (outputs[:1], outputs)
    )
    assert task.loss(outputs[0], {"y": y}).item() == pytest.approx(-np.log(first).mean(), rel=1e-4)
    widths = np.diff(edges)[bins]
    np.testing.assert_allclose(
        task.nll(averaged, y), -np.log(mixed / np.where(widths, widths, 1)), rtol=1e-4
    )


def test_quantiles_moments_and_crps_follow_from_the_distribution_function(case):
    task, outputs, averaged, y = case
    levels = (np.arange(400_000) + 0.5) / 400_000
    dense = np.array(
        [np.interp(levels, cdf, task.spec.grid.edges) for cdf in dense_cdf(task, outputs)]
    )
    columns, scale = task.columns(averaged, None), task.spec.target_std
    np.testing.assert_allclose(columns["mean"], dense.mean(1), atol=5e-3 * scale)
    np.testing.assert_allclose(columns["std"], dense.std(1), rtol=0.03)
    for name, level in (("lower_95", 0.025), ("upper_95", 0.975)):
        np.testing.assert_allclose(
            columns[name], np.quantile(dense, level, axis=1), atol=1e-3 * scale
        )
    above = y.numpy()[:, None] - dense
    crps = 2 * np.maximum(levels * above, (levels - 1) * above).mean(1)
    np.testing.assert_allclose(task.example_scores(averaged, y)["crps"], crps, rtol=1e-3)


def test_a_temperature_widens_it_and_leaves_the_mean(case):
    task, _, averaged, _ = case
    plain, warm = (
        task.columns(statistics, None) for statistics in (averaged, task.temper(averaged, 1.5))
    )
    np.testing.assert_array_equal(plain["mean"], warm["mean"])
    assert (warm["upper_95"] - warm["lower_95"] > plain["upper_95"] - plain["lower_95"]).all()


@pytest.mark.parametrize("name", ["prices", "counts", "claims"])
def test_a_target_that_is_never_negative_has_no_bin_below_zero(name):
    edges = np.array(fit_grid(TARGETS[name]).edges)
    assert edges[0] == 0 and (np.diff(edges) >= 0).all()
