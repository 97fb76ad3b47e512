import numpy as np
import pytest
from scipy.special import ndtri

from swag_dist.inference.calibration.quantiles import fit_knots, for_a_mixture


def central_share(scores, knots, level):
    low, high = np.interp(ndtri([0.5 - level / 2, 0.5 + level / 2]), *np.array(knots).T)
    return np.mean((low <= scores) & (scores <= high))


def spiked(generator, count, width):
    """Scores of a prediction that is too wide for most targets, and right in its tails."""
    return generator.normal(size=count) * np.where(generator.random(count) < 0.85, width, 2)


@pytest.mark.parametrize("level", [0.2, 0.4, 0.6, 0.8, 0.9])
def test_central_intervals_hold_at_every_level_also_for_a_mixture(level):
    generator = np.random.default_rng(0)
    knots = fit_knots(spiked(generator, 5000, 0.3), 5000)
    assert central_share(spiked(generator, 20_000, 0.3), knots, level) == pytest.approx(
        level, abs=0.03
    )
    knots = for_a_mixture(knots, spiked(generator, 5000, 0.24), spiked(generator, 5000, 0.16))
    assert central_share(spiked(generator, 20_000, 0.2), knots, level) == pytest.approx(
        level, abs=0.03
    )


def test_few_examples_hardly_move_the_knots_and_ties_keep_them_rising():
    asked, given = np.array(fit_knots(np.zeros(20), 20)).T
    assert np.abs(asked - given).max() < 0.2
    assert (np.diff(np.array(fit_knots(np.zeros(10**5), 10**9))[:, 1]) > 0).all()
