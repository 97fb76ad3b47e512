import numpy as np
import pytest
import torch

from swag_dist import SwagError
from swag_dist.inference.calibration.review import (
    CONFIDENCE,
    Outcomes,
    least_examples,
    review_rule,
    safe_threshold,
)
from swag_dist.training.data.kinds.arrays import Arrays
from swag_dist.training.tasks.metrics import aurc

SPEC = Arrays(inputs={}, classes=["no", "yes"])

# Doubt is uniform on (0, 1). Each case is the chance of a mistake at a doubt, and the true error
# rate among the examples below a threshold.
CASES = {
    "rising": (lambda d: 0.3 * d**2, lambda t: 0.1 * t**2),
    "just too high everywhere": (lambda d: 0.0505 + 0 * d, lambda t: 0.0505),
    "confidently wrong": (lambda d: 0.1 * (1 - d), lambda t: 0.1 - 0.05 * t + 1e-9),
}


def outcomes(generator, count, chance):
    doubt = generator.random(count)
    return Outcomes(doubt, generator.random(count) < chance(doubt))


@pytest.mark.parametrize("held_out", [300, 2000])
@pytest.mark.parametrize("case", CASES)
def test_the_bound_holds_as_often_as_it_says(case, held_out):
    (chance, true_rate), generator, splits = CASES[case], np.random.default_rng(0), 1000
    thresholds = [
        safe_threshold(*(outcomes(generator, n, chance) for n in (2 * held_out, held_out)), 0.05)
        for _ in range(splits)
    ]
    found = [min(1, threshold) for threshold in thresholds if threshold is not None]
    allowed = 1 - CONFIDENCE
    broken = sum(true_rate(threshold) > 0.05 for threshold in found) / splits
    assert broken <= allowed + 2 * np.sqrt(allowed * CONFIDENCE / splits)
    if (case, held_out) == ("rising", 2000):  # and it is of use: the best threshold is 0.707
        assert len(found) == splits and np.median(found) > 0.6


def validation(doubt, error):
    held_out = torch.arange(len(doubt)) % 3 == 0
    return {"doubt": torch.tensor(doubt), "error": torch.tensor(error), "held_out": held_out}


def test_a_rate_that_the_data_can_t_show_is_refused_with_one_that_it_can():
    observed = outcomes(np.random.default_rng(0), 300, CASES["rising"][0])
    examples = validation(observed.doubt, observed.wrong)
    assert least_examples(0.01) == 299
    with pytest.raises(SwagError, match=r"100 held-out.*takes 299.*do support") as refusal:
        review_rule(examples, 0.01, None, SPEC)
    assert (
        review_rule(examples, float(str(refusal.value).split()[-1][:-1]), None, SPEC).threshold > 0
    )


@pytest.mark.parametrize("given", [0, 1, 2, -0.1, float("nan")])
def test_a_share_is_between_0_and_1(given):
    with pytest.raises(SwagError, match="between 0 and 1"):
        review_rule({}, given, None, SPEC)


def test_for_regression_the_limit_is_a_distance():
    generator = np.random.default_rng(0)
    std = generator.uniform(1, 10, 60_000)
    error = np.abs(generator.normal(0, std))
    rule = review_rule(validation(std[:6000], error[:6000]), 6.0, 0.9, SPEC)
    accepted = error[6000:][std[6000:] <= rule.threshold]
    assert 0.9 <= (accepted <= 6).mean() < 0.94
    assert "at least 90% are within ±6" in rule.promise


def test_aurc_is_the_mean_error_over_all_coverages_whatever_the_order_of_ties():
    doubt, error = torch.tensor([0.4, 0.1, 0.3, 0.2]), torch.tensor([1, 0, 0, 1])
    assert aurc(doubt, error) == pytest.approx((0 + 1 / 2 + 1 / 3 + 2 / 4) / 4)
    assert aurc(torch.zeros(4), error) == aurc(torch.zeros(4), error.sort().values) == 0.5


def rare_yes(count, generator, overconfidence):
    """Calibrated but for the factor by which the doubt of a `yes` is too small."""
    predicted = generator.random(count) < 0.06
    chance = np.where(
        predicted, generator.uniform(0.2, 0.5, count), generator.uniform(0, 0.06, count)
    )
    doubt = chance / np.where(predicted, overconfidence, 1)
    outcomes = {
        "doubt": doubt,
        "error": generator.random(count) < chance,
        "predicted": predicted * 1,
    }
    outcomes["held_out"] = np.arange(count) % 3 == 0
    return {name: torch.from_numpy(values) for name, values in outcomes.items()}


@pytest.mark.parametrize(("count", "overconfidence"), [(400, 1), (4000, 1), (4000, 10)])
def test_no_predicted_class_clearly_exceeds_the_limit(count, overconfidence):
    generator = np.random.default_rng(0)
    rule = review_rule(rare_yes(count, generator, overconfidence), 0.1, None, SPEC)
    new = rare_yes(20_000, generator, overconfidence)
    flagged, is_yes = rule.flags(new["doubt"], new["predicted"]), new["predicted"].numpy() == 1
    assert (
        flagged[is_yes].all()
        and flagged[~is_yes].mean() < 0.05
        and "Predictions of yes" in rule.promise
    )
