from types import SimpleNamespace

import numpy as np
import pytest

from swag_dist.inference.evaluation.advice import IN_A_JOB, iterates_advice, training_advice
from swag_dist.service.report.figures import _training

EPOCHS = np.arange(1, 41)


def history(validation, noise=0.01, seed=0):
    noisy = validation + np.random.default_rng(seed).normal(0, noise, len(EPOCHS))
    return [
        {
            "epoch": int(epoch),
            "validation_nll": nll,
            "train_loss": 1 / epoch,
            "lr": 0.1,
            "collections": epoch // 20,
        }
        for epoch, nll in zip(EPOCHS, noisy, strict=True)
    ]


@pytest.mark.parametrize(
    ("validation", "opening"),
    [(0.3 + EPOCHS / 200, "The network overfits"), (2 - EPOCHS / 40, "The network underfits")],
)
def test_a_trend_in_the_validation_nll_is_named(validation, opening):
    (advice,) = training_advice(history(validation))
    assert advice.startswith(opening)


def test_a_curve_that_has_levelled_off_seldom_gets_advice_however_noisy():
    level = 0.5 + np.exp(-EPOCHS)
    assert sum(bool(training_advice(history(level, 0.1, seed))) for seed in range(100)) <= 5


def test_few_iterates_are_named():
    (few,) = iterates_advice([4, 20], IN_A_JOB)
    assert "only 4 iterates" in few


def test_huge_first_losses_don_t_flatten_the_rest_of_the_curve():
    low, high = (
        _training(SimpleNamespace(kept_epochs=None), history(0.5 + 1e3 * np.exp(-3.0 * EPOCHS)))
        .axes[0]
        .get_ylim()
    )
    assert low < 0.025 and 0.5 < high < 1
