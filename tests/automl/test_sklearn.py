"""The scikit-learn estimators."""

import pickle
import tempfile

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from swag_dist.sklearn import SWAGClassifier, SWAGRegressor
from tests.support.runs import houses

QUICK = {
    "swag.chains": 2,
    "evaluate.num_samples": 2,
    "train.epochs": 6,
    "train.lr": 0.05,
    "model.args.hidden": [16],
}


@pytest.mark.slow  # each check trains several times
@pytest.mark.parametrize("kind", [SWAGClassifier, SWAGRegressor])
def test_it_passes_scikit_learn_s_checks(kind):
    unequal = {"check_sample_weight_equivalence_on_dense_data": "repeated rows change the batches"}
    outcomes = check_estimator(
        kind(QUICK), expected_failed_checks=unequal, on_skip=None, on_fail=None
    )
    assert len(outcomes) > 40
    assert not {
        outcome["check_name"]: outcome["exception"]
        for outcome in outcomes
        if outcome["status"] == "failed"
    }


@pytest.mark.long
def test_a_dataframe_gives_means_spreads_and_intervals_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    table, new = houses(400, 0), houses(2000, 1)
    model = SWAGRegressor().fit(table[["area", "city"]], table.price)
    model, inputs = pickle.loads(pickle.dumps(model)), new[["area", "city"]]
    (mean, std), (lower, upper) = (
        model.predict(inputs, return_std=True),
        model.predict_interval(inputs).T,
    )
    assert np.sqrt(np.mean((mean - new.price) ** 2)) < 23 and 17 < np.median(std) < 25
    assert 0.86 < new.price.between(lower, upper).mean() < 0.95
    assert not hasattr(clone(model), "files_")
    assert not [path for path in tmp_path.iterdir() if not path.name.startswith("torchinductor")]


def test_it_is_cross_validated_in_a_pipeline():
    table = houses(200, 0)
    pipeline = make_pipeline(StandardScaler(), SWAGClassifier(QUICK))
    labels = np.where(table.price > 400, "dear", "cheap")
    assert cross_val_score(pipeline, table[["area"]], labels, cv=2).mean() > 0.8


def test_its_users_learn_what_became_of_each_column(caplog):
    table = houses(200, 0)
    model = SWAGRegressor(QUICK).fit(table[["area"]].assign(row=range(200)), table.price)
    assert list(model.columns_) == ["area", "row"] and "counts the rows" in model.columns_["row"]
    assert "'row' is left out" in caplog.text and "'area'" not in caplog.text


def test_sample_weights_decide_between_rows_that_disagree():
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(200, 1)), generator.integers(2, size=200)
    y[:5] = 2
    model = SWAGClassifier(QUICK).fit(x, y, sample_weight=np.array([1, 9, 0])[y])
    assert model.predict_proba(x).mean(0) == pytest.approx([0.1, 0.9, 0], abs=0.05)
    assert list(model.columns_) == ["x0"]
    for weights in (np.zeros(200), -np.ones(200), np.ones(3)):
        with pytest.raises(ValueError, match="sample_weight"):
            SWAGRegressor(QUICK).fit(x, y, sample_weight=weights)
