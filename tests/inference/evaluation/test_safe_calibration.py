"""Whole runs on the kinds of data that make calibration go wrong."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from swag_dist import Predictor, SwagError
from tests.support.runs import command, complete, pack_arrays, results_of, small

QUICK = ["tracking.enabled=false", "--no-ray"]


def test_a_small_easy_validation_set_does_no_real_harm(tmp_path):
    command(
        "train", "digits", f"run.storage={tmp_path}", "data.validation=0.1", "data.seed=5", *QUICK
    )
    results = results_of(tmp_path / "digits")
    assert results["test"]["swag_calibrated"]["nll"] < results["test"]["swag"]["nll"] + 0.02


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.long
def test_uncertainty_grows_far_from_the_data(seed, tmp_path):
    generator = np.random.default_rng(seed)
    area = generator.uniform(30, 200, (600, 1))
    data = pack_arrays(
        tmp_path / "p", {"train": (area, 3 * area[:, 0] + generator.normal(0, 20, 600))}
    )
    settings = [
        f"data.source={data}",
        f"run.storage={tmp_path}",
        "train.epochs=20",
        "baselines.boosting=false",
    ]
    command("train", "tabular-regression", *settings, *QUICK)
    near, far = Predictor(tmp_path / "tabular-regression").predict(np.array([[100.0], [3000]]))[
        "std"
    ]
    assert far > 2 * near


def test_dropping_the_draws_is_said_by_train_the_report_and_predict(images, tmp_path, capsys):
    (tmp_path / "c.yaml").write_text(json.dumps(small(images, tmp_path).model_dump()))
    command("train", tmp_path / "c.yaml", "evaluate.scale=300", "evaluate.scales=[]", "--no-ray")
    assert "makes no draws" in capsys.readouterr().err
    assert "makes no draws" in (tmp_path / "run/report.html").read_text()
    command("predict", tmp_path / "run", images, "--out", tmp_path / "p.csv")
    assert "makes no draws" in capsys.readouterr().err


@pytest.fixture(scope="module")
def rare(tmp_path_factory):
    generator = np.random.default_rng(0)
    y = generator.random(9000) < 0.05
    x = generator.normal(size=(9000, 2)) + y[:, None]
    folder = tmp_path_factory.mktemp("rare") / "p"
    return pack_arrays(
        folder, {"train": (x, np.where(y, "fraud", "ok"))}, validation=4000, test=4000
    )


def test_by_default_a_rare_class_is_covered_no_set_is_empty_and_its_ranking_is_scored(
    rare, tmp_path
):
    results = complete(small(rare, tmp_path))
    assert results["conformal"]["swag_calibrated"]["empty_share"] == 0
    assert all(
        figures["coverage"] > 0.8
        for figures in results["conformal_by_class"]["swag_calibrated"].values()
    )
    frame, scores = Predictor(tmp_path / "run").predict(rare), results["test"]["swag_calibrated"]
    truth, said = frame["target"] == "fraud", frame["label"] == "fraud"
    assert results["data"]["positive"] == "fraud"
    assert scores["auroc"] == pytest.approx(
        metrics.roc_auc_score(truth, frame["probability_fraud"])
    )
    assert scores["precision"] == pytest.approx(
        metrics.precision_score(truth, said, zero_division=0)
    )
    assert scores["recall"] == pytest.approx(metrics.recall_score(truth, said))


def test_marginal_sets_that_miss_a_class_are_reported_and_warned_of(rare, tmp_path):
    results = complete(small(rare, tmp_path, {"evaluate.conformal": "marginal"}))
    figures, by_class = (
        results[key]["swag_calibrated"] for key in ("conformal", "conformal_by_class")
    )
    assert figures["coverage"] > 0.88 and figures["empty_share"] > 0.02
    assert by_class["fraud"]["coverage"] < 0.2 < 0.9 < by_class["ok"]["coverage"]
    assert any("fraud" in text and "conformal=auto" in text for text in results["warnings"])


@pytest.mark.parametrize("kind", ["per_class", "adaptive"])
def test_predict_gives_the_sets_that_were_evaluated(rare, tmp_path, kind):
    results = complete(small(rare, tmp_path, {"evaluate.conformal": kind}))
    frame = Predictor(tmp_path / "run").predict(rare)
    sets = frame["conformal_set"].map(json.loads)
    covered = pd.Series(
        [target in members for target, members in zip(frame["target"], sets, strict=True)]
    )
    for name, figures in results["conformal_by_class"]["swag_calibrated"].items():
        assert covered[frame["target"] == name].mean() == pytest.approx(
            figures["coverage"], abs=0.006
        )
        assert kind == "adaptive" or figures["coverage"] > 0.8
    assert sets.map(len).mean() == pytest.approx(
        results["conformal"]["swag_calibrated"]["mean_size"], abs=0.001
    )


@pytest.mark.parametrize(
    ("validation", "changes", "message"),
    [
        (20, {}, "needs at least 27 validation examples, and there are 20"),
        (100, {"evaluate.conformal_level": 0.99}, "at least 297"),
        (45, {"evaluate.conformal": "per_class"}, "in every conformal set"),
        (30, {}, "too few, or too easy, to fit a temperature"),
        (0, {}, "not calibrated"),
    ],
)
def test_too_small_a_validation_set_is_named_with_the_size_that_would_do(
    tmp_path, validation, changes, message
):
    y = np.arange(600) % 2
    data = pack_arrays(
        tmp_path / "p", {"train": (y[:, None] + np.zeros((600, 2)), y)}, validation=validation
    )
    assert message in " ".join(complete(small(data, tmp_path, changes))["warnings"])


@pytest.mark.automl
def test_sets_of_classes_are_refused_for_a_regression_before_training(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 2))
    data = pack_arrays(tmp_path / "p", {"train": (x, x[:, 0])})
    with pytest.raises(SwagError, match="needs a classification"):
        command(
            "train",
            "tabular-regression",
            f"data.source={data}",
            f"run.storage={tmp_path}",
            "evaluate.conformal=per_class",
            *QUICK,
        )
