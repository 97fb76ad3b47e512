import numpy as np
import pytest

from swag_dist.inference.evaluation.intervals import paired_interval
from swag_dist.inference.evaluation.verdict import verdict

GENERATOR = np.random.default_rng(0)
BASE, NOISE = GENERATOR.exponential(1, 2500), GENERATOR.normal(0, 0.5, 2500)
NOISE -= NOISE.mean()


def judge(gain, examples=2500, **others):
    losses = {"swa": BASE, "sgd": BASE - 0.5, "swag": BASE + NOISE - gain} | others
    validation = {"swa": 1.0, "sgd": 1.1, "swag": 0.9} | dict.fromkeys(others, 0.5)
    losses = {name: values[:examples] for name, values in losses.items()}
    return verdict(
        losses, validation, default="swag", cheap=["sgd", "swa"], split="test", annealed=True
    ).model_dump()


@pytest.mark.parametrize(("copies", "margin"), [(1, 0.0196), (16, 0.0049)])
def test_the_interval_has_the_width_of_theory(copies, margin):
    assert paired_interval(np.tile(NOISE, copies)) == pytest.approx((-margin, margin), rel=0.1)


@pytest.mark.parametrize(
    ("gain", "outcome", "words"),
    [
        (0.1, "helped", "0.100 below swa"),
        (0.005, "unclear", "no clear"),
        (-0.1, "did_not_help", "0.100 above swa"),
    ],
)
def test_it_judges_the_default_against_the_baseline_that_validation_chose(gain, outcome, words):
    result = judge(gain)  # on test data, sgd would have won
    assert (result["outcome"], result["cheap_baseline"]) == (outcome, "swa")
    assert words in result["sentence"] and "sgd" not in result["sentence"]


def test_a_better_method_is_named_after_the_one_that_predict_uses():
    sentence = judge(0.1, deep_ensemble=BASE - 0.2)["sentence"]
    assert sentence.startswith("SWAG helped: swag, which predict") and "deep_ensemble" in sentence


def test_one_example_gives_no_interval():
    result = judge(0.1, examples=1)
    assert result["default"]["interval"] is None and "too few examples" in result["sentence"]


@pytest.mark.parametrize(("epochs", "said"), [(20, True), (40, False), (None, False)])
def test_it_says_if_the_baseline_had_less_training(epochs, said):
    losses, costs = {"swa": BASE, "swag": BASE - 0.1}, {"swa": epochs, "swag": 40}
    result = verdict(
        losses, {}, default="swag", cheap=["swa"], split="test", epochs=costs
    ).model_dump()
    assert ("had 20 epochs of training, and SWAG 40" in result["sentence"]) == said


def test_allowances_count_against_a_method_unless_it_predicts_as_the_baseline_does():
    def gain(losses):
        allowances = {"swa": 0.01, "swag": 0.03}
        result = verdict(
            {"swa": BASE, "swag": losses},
            {},
            default="swag",
            cheap=["swa"],
            split="out-of-fold",
            allowances=allowances,
        )
        return result.default.gain

    assert (gain(BASE - 0.1), gain(BASE)) == pytest.approx((0.08, 0))


@pytest.mark.parametrize(("gain", "outcome"), [(0.002, "unclear"), (0.008, "helped")])
def test_a_certain_gain_must_also_matter(gain, outcome):
    result = judge(0, swag=BASE - gain + NOISE / 1000)
    assert result["default"]["interval"][0] > 0 and result["outcome"] == outcome
