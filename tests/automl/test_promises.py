"""On small tables with rare classes, copies and groups, the promises hold on fresh data.

The splits, the thresholds and the intervals are the product's, and a linear model stands in for the
network. `benchmarks/promises.py` trains the real one on the same tables.
"""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binom
from sklearn.linear_model import LogisticRegression

from benchmarks.promises import MAX_ERROR, World
from swag_dist import SwagError
from swag_dist.inference.calibration.conformal import Conformal
from swag_dist.inference.calibration.review import review_rule
from swag_dist.inference.calibration.temperature import split_validation
from swag_dist.inference.evaluation.intervals import error_interval
from swag_dist.training.tasks.classification import Classification
from tests.automl.tables.test_tables import source_of

pytestmark = pytest.mark.long

TABLES = 200


def outcome(world, folder):
    table, fresh = world.tables()
    fresh = fresh[fresh["y"].isin(table["y"])]
    source = source_of(folder, table, target=["y"], validation_size=0.2, test_size=0.1)
    task, chosen = Classification(source.spec), source.assignment
    train, validation, test = (table[chosen.owners["train"] == split] for split in range(3))
    model = LogisticRegression().fit(train[list("abcde")], train["y"])

    def scored(rows):
        chances = pd.DataFrame(model.predict_proba(rows[list("abcde")]), columns=model.classes_)
        averaged = torch.tensor(
            chances.reindex(columns=[*task.classes, "entropy"], fill_value=0).to_numpy()
        )
        labels = torch.from_numpy(np.searchsorted(task.classes, rows["y"]))
        scores = task.example_scores(averaged, labels) | {
            "predicted": task.predicted_class(averaged)
        }
        return averaged, labels, scores

    used = split_validation(len(validation), 9, 0, chosen.metadata_of("validation").get("groups"))
    averaged, labels, scores = scored(validation.iloc[torch.cat([used.spare, used.held_out])])
    conformal = Conformal.fit(
        "classes", 0.9, task, task.nonconformity(averaged, labels), labels, len(used.spare)
    )
    scores["held_out"] = torch.arange(len(labels)) >= len(used.spare)

    averaged, labels, new = scored(fresh)
    covered, wrong = (
        conformal.assess(task, averaged, labels)["covered"].numpy(),
        new["error"].numpy(),
    )
    low, high = error_interval(
        scored(test)[2]["error"].numpy(), chosen.metadata_of("test").get("groups")
    )["interval"]
    try:
        passed = ~review_rule(scores, MAX_ERROR, None, source.spec).flags(
            new["doubt"], new["predicted"]
        )
    except SwagError:
        passed = np.zeros(len(wrong), bool)
    return {
        "interval": low <= wrong.mean() <= high,
        "coverage": covered.mean(),
        "rarest": covered[labels == labels.bincount().argmin()].mean(),
        "granted": passed.any(),
        "broken": wrong[passed].sum() > MAX_ERROR * passed.sum(),
    }


def test_the_interval_the_sets_and_the_review_bound_hold_as_often_as_they_claim(tmp_path):
    worlds = [world for world in map(World, range(TABLES * 3 // 2)) if world.classes]
    found = pd.DataFrame([outcome(world, tmp_path) for world in worlds])
    allowed = binom.ppf(0.99, TABLES, 0.05)
    assert (~found["interval"]).sum() <= allowed and found["broken"].sum() <= allowed
    assert found["granted"].mean() > 0.5 and found[["coverage", "rarest"]].mean().min() >= 0.89


@pytest.mark.parametrize("size", [1, 5])
def test_the_interval_of_an_rmse_counts_groups(size):
    generator, groups, held = np.random.default_rng(0), np.repeat(np.arange(30), size), 0
    for _ in range(400):
        low, high = error_interval(np.abs(generator.normal(size=30))[groups], groups)["interval"]
        held += low <= 1 <= high
    assert 0.93 <= held / 400 <= 0.99


def test_the_interval_of_independent_examples_is_clopper_and_pearson_s():
    low, high = error_interval(np.arange(50) < 4, None)["interval"]
    assert (binom.sf(3, 50, low), binom.cdf(4, 50, high)) == pytest.approx((0.025, 0.025))
