"""The trees' distributions, on data whose own is known."""

import numpy as np
import pytest
import torch

from swag_dist.inference.ensembles.growing import Rows, fit_shape, grow_trees
from swag_dist.inference.ensembles.trees import Trees
from swag_dist.training.data.kinds.arrays import Arrays
from swag_dist.training.tasks.classification import Classification
from swag_dist.training.tasks.regression import Regression


def predicted(task, x, y, new):
    rows, fold = np.ones(len(y)), np.arange(len(y)) % 2
    folds = [tuple(Rows(x[m], y[m], rows[m]) for m in (fold != k, fold == k)) for k in (0, 1)]
    grown = Trees(None, **grow_trees(task, folds, seed=0))
    trees = Trees.from_tensors(None, grown.tensors())
    return trees.statistics(task, trees.scores(np.array(new, np.float32)))


def test_the_spread_follows_the_inputs():
    generator = np.random.default_rng(0)
    x = generator.integers(2, size=(2000, 2)).astype(np.float32)
    y = 2 * x[:, 0] + generator.normal(size=2000) * np.where(x[:, 1], 1, 0.2)
    task = Regression(Arrays(inputs={}, target_mean=1, target_std=2))
    averaged = predicted(task, x, y, [[0, 0], [1, 1]])
    assert task.mean(averaged).tolist() == pytest.approx([0, 2], abs=0.15)
    assert task.doubt(averaged).tolist() == pytest.approx([0.2, 1], rel=0.25)


def test_a_class_that_training_lacked_keeps_a_chance():
    x = np.random.default_rng(0).normal(size=(100, 1)).astype(np.float32)
    task = Classification(Arrays(inputs={}, classes=["a", "b", "c"]))
    averaged = predicted(task, x, (x[:, 0] > 0).astype(int), [[-1], [1]])
    assert averaged[:, :3].argmax(1).tolist() == [0, 1]
    assert task.nll(averaged, torch.tensor([2, 2])).max() < 10


def test_em_finds_the_peaks_of_weighted_values():
    generator = np.random.default_rng(0)
    values = np.concatenate([generator.normal(-2, 0.3, 2000), generator.normal(3, 1, 2000)])
    found = fit_shape(values, np.repeat([3.0, 1.0], 2000), components=2)
    np.testing.assert_allclose(found, [[0.75, 0.25], [-2, 3], [0.3, 1]], atol=0.05)


def test_the_stored_trees_hold_no_row_s_extreme_value():
    x = np.append(np.linspace(0, 1, 59), 7654.25).astype(np.float32)[:, None]
    rows = Rows(x, (x[:, 0] > 0.5).astype(int), np.ones(60))
    task = Classification(Arrays(inputs={}, classes=["a", "b"]))
    ((text,),) = grow_trees(task, [(rows, rows)], seed=0)["texts"]
    assert "threshold" in text and "7654.2" not in text
