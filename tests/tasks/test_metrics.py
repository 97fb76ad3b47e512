import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import calibration, metrics
from torchmetrics.functional.classification import multiclass_calibration_error

from swag_dist import Classification, Regression
from swag_dist.data.index import Spec
from swag_dist.evaluation.calibration import conformal_threshold, fit_temperature, split_validation
from swag_dist.evaluation.out_of_domain import separation
from swag_dist.evaluation.verdict import paired_interval, verdict
from tests.support.dense import close

CLASSIFY = Classification(Spec(kind="features", inputs={}, classes=list("abcd")))
REGRESS = Regression(Spec(kind="features", inputs={}, target_mean=100, target_std=10))


def labelled(count):
    generator = torch.Generator().manual_seed(0)
    logits = 1.5 * torch.randn(count, 4, generator=generator)
    return logits, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]


def test_classification_metrics_match_independent_libraries():
    logits, y = labelled(2000)
    averaged = CLASSIFY.statistics(1.4 * logits)
    p = averaged[:, :-1]
    confidence, predicted = p.max(1)
    observed, stated = calibration.calibration_curve(
        predicted == y, confidence, n_bins=20, strategy="quantile"
    )
    assert CLASSIFY.metrics(averaged, y) == pytest.approx(
        {
            "nll": metrics.log_loss(y, p),
            "accuracy": metrics.accuracy_score(y, predicted),
            "brier": metrics.brier_score_loss(y, p),
            "ece": multiclass_calibration_error(p, y, 4, n_bins=15).item(),
            "ece_equal_mass": np.abs(observed - stated).mean(),
        },
        abs=1e-6,
    )


def test_uncertainty_splits_into_data_and_model():
    sure = CLASSIFY.statistics(50 * torch.eye(4)[:2]).mean(
        0, keepdim=True
    )  # two draws that disagree
    close(torch.cat(CLASSIFY.uncertainty(sure)), torch.tensor([0, np.log(2)]))
    close(
        torch.cat(CLASSIFY.uncertainty(CLASSIFY.statistics(torch.zeros(1, 4)))),
        torch.tensor([np.log(4), 0]),
    )


def test_regression_is_scored_in_the_target_s_units():
    raw = np.log(np.expm1(0.09))
    averaged = REGRESS.statistics(torch.tensor([[0.6, raw], [1.4, raw]])).mean(0).expand(2, 3)
    y = torch.tensor([113.0, 121.0], dtype=torch.float64)  # the prediction is N(110, 9 + 16)
    expected = {"nll": -stats.norm(110, 5).logpdf(y).mean(), "rmse": 65**0.5, "coverage_95": 0.5}
    assert REGRESS.metrics(averaged, y) == pytest.approx(expected, rel=1e-4)
    assert REGRESS.columns(REGRESS.temper(averaged, 4), None)["std"] == pytest.approx(10, rel=1e-4)
    assert fit_temperature(REGRESS, averaged, y)[0] == pytest.approx(65 / 25, rel=1e-3)


def test_temperature_scaling_undoes_a_known_overconfidence():
    logits, y = labelled(20_000)
    assert fit_temperature(CLASSIFY, CLASSIFY.statistics(2.5 * logits), y)[0] == pytest.approx(
        2.5, rel=0.03
    )
    close(CLASSIFY.temper(CLASSIFY.statistics(logits), 2), CLASSIFY.statistics(logits / 2))


def test_conformal_sets_reach_their_level_even_from_few_examples():
    logits, y = labelled(40_000)
    scores = CLASSIFY.nonconformity(CLASSIFY.statistics(3 * logits), y).view(-1, 20)
    coverage = np.mean(
        [
            (scores[i - 1] <= conformal_threshold(row, 0.9)).double().mean()
            for i, row in enumerate(scores)
        ]
    )
    assert coverage == pytest.approx(19 / 21, abs=0.006) and coverage >= 0.9
    fit, held = split_validation(90, 0.9, 0)
    assert sorted([*fit.tolist(), *held.tolist()]) == list(range(90)) and len(held) == 30
    assert len(split_validation(20, 0.9, 0)[1]) == 0


def test_out_of_domain_figures_match_independent_libraries():
    generator = np.random.default_rng(0)
    inside, outside = generator.beta(2, 3, 3000).round(2), generator.beta(2, 1.5, 2000).round(2)
    result, is_inside = separation(inside, outside, 1.0), np.r_[np.ones(3000), np.zeros(2000)]
    fpr, tpr, _ = metrics.roc_curve(is_inside, -np.r_[inside, outside], drop_intermediate=False)
    p, q = result["histogram"]["inside"], result["histogram"]["outside"]
    assert result["auroc"] == pytest.approx(metrics.auc(fpr, tpr))
    assert result["fpr_at_95_tpr"] == pytest.approx(fpr[tpr >= 0.95][0])
    p, q = np.array(p) + 1e-7, np.array(q) + 1e-7
    assert result["symmetrised_kl"] == pytest.approx(
        stats.entropy(p, q) + stats.entropy(q, p), rel=1e-3
    )


def test_the_verdict_tells_the_truth_from_a_paired_interval():
    generator = np.random.default_rng(0)
    base, noise = generator.exponential(1, 2500), generator.normal(0, 0.5, 2500)
    noise -= noise.mean()
    assert paired_interval(noise) == pytest.approx((-0.0196, 0.0196), abs=0.003)

    def sentence(gain, **others):
        return verdict({"swa": base, "swag": base + noise - gain} | others, "swag", "test")[
            "sentence"
        ]

    assert sentence(0.1).startswith("swag is best") and "0.100 below swa" in sentence(0.1)
    assert "within noise" in sentence(0.005) and "noise" not in sentence(0.1)
    assert sentence(-0.1).startswith("SWAG did not help") and "0.100 above swa" in sentence(-0.1)
    assert sentence(0.1, deep_ensemble=base - 0.2).startswith("deep_ensemble is best")
