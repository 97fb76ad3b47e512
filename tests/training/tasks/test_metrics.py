import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import calibration, metrics
from torchmetrics.functional.classification import multiclass_calibration_error

from swag_dist.inference.evaluation.scoring import separation
from tests.support.dense import close
from tests.support.tasks import CLASSIFY, REGRESS, labelled


def test_classification_metrics_match_independent_libraries():
    logits, y = labelled(2000)
    averaged = CLASSIFY.statistics(1.4 * logits)
    p = averaged[:, :-1]
    confidence, predicted = p.max(1)
    observed, stated = calibration.calibration_curve(
        predicted == y, confidence, n_bins=20, strategy="quantile"
    )
    wrong = (predicted != y)[confidence.argsort(descending=True)].numpy()
    assert CLASSIFY.metrics(averaged, y) == pytest.approx(
        {
            "nll": metrics.log_loss(y, p),
            "accuracy": metrics.accuracy_score(y, predicted),
            "brier": metrics.brier_score_loss(y, p),
            "ece": multiclass_calibration_error(p, y, 4, n_bins=15).item(),
            "ece_equal_mass": np.abs(observed - stated).mean(),
            "aurc": np.mean([wrong[:kept].mean() for kept in range(1, len(y) + 1)]),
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
    levels = (np.arange(100_000) + 0.5) / 100_000
    above = y.numpy()[:, None] - stats.norm(110, 5).ppf(levels)
    expected["crps"] = 2 * np.maximum(levels * above, (levels - 1) * above).mean()
    assert REGRESS.metrics(averaged, y) == pytest.approx(expected | {"aurc": 7}, rel=1e-4)
    assert REGRESS.columns(REGRESS.temper(averaged, 4), None)["std"] == pytest.approx(10, rel=1e-4)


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
