"""How examples are dealt to the folds."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swag_dist import SwagError
from swag_dist.core.store.location import Location
from swag_dist.training.data.folds import assign_folds, with_folds
from swag_dist.training.data.index import Dataset
from swag_dist.training.data.shards import read_shard
from tests.support.runs import command, houses


def folded(table, folder, *options):
    table.to_csv(folder / "t.csv", index=False)
    command("pack", folder / "t.csv", "--target", "price", "--out", folder / "packed", *options)
    return with_folds(Dataset.open(Location.of(folder / "packed")), 5, 0)


def targets(shards, spec):
    return np.concatenate([read_shard(shards, record, spec)["y"] for record in shards.records])


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.integers(2, 7), st.integers(0, 9))
def test_each_fold_gets_its_share_of_every_class(sizes, folds, seed):
    classes = np.repeat(np.arange(len(sizes) + 1), [7, *sizes])
    assigned = assign_folds(classes, np.arange(len(classes), dtype=np.uint64), folds, seed)
    for rows in (classes >= 0, *(classes == label for label in set(classes))):
        assert np.ptp(np.bincount(assigned[rows], minlength=folds)) <= 1


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(1, 30), min_size=5, max_size=40), st.integers(0, 9))
def test_a_group_stays_in_one_fold_and_no_fold_is_empty(sizes, seed):
    groups = np.repeat(np.arange(len(sizes), dtype=np.uint64), sizes)
    assigned = assign_folds(np.random.default_rng(seed).normal(size=len(groups)), groups, 5, seed)
    assert (pd.Series(assigned).groupby(groups).nunique() == 1).all()
    assert set(assigned) == set(range(5))


def test_too_few_groups_are_refused():
    with pytest.raises(SwagError, match="3 different examples or groups, too few for 5 folds"):
        assign_folds(np.zeros(6), np.repeat(np.arange(3, dtype=np.uint64), 2), 5, 0)


@pytest.mark.automl
def test_no_chain_trains_on_its_fold_or_on_a_copy_of_it_and_none_on_the_test_set(tmp_path):
    table = houses(150, 0)
    data = folded(pd.concat([table, table[:60]]), tmp_path, "--drop", "id")
    scored, folds = (
        targets(data.splits["validation"], data.spec),
        data.splits["validation"].metadata["folds"],
    )
    tested = set(targets(data.splits["test"], data.spec))
    assert len(scored) == 210 - data.splits["test"].examples
    for chain, shards in enumerate(data.chains):
        assert set(targets(shards, data.spec)) == set(scored) - set(scored[folds == chain])
    assert not tested & set(scored)


@pytest.mark.automl
def test_with_time_chains_are_scored_only_on_later_rows_and_some_learn_from_the_latest(tmp_path):
    days = pd.date_range("2020-01-01", periods=200)
    table = (
        houses(200, 0).assign(day=days, price=np.arange(200) + 0.5).sample(frac=1, random_state=0)
    )
    data = folded(table, tmp_path, "--drop", "id", "--test-size", "0")
    scored, folds = (
        targets(data.splits["validation"], data.spec),
        data.splits["validation"].metadata["folds"],
    )
    trained = [targets(chain, data.spec) for chain in data.chains]
    assert set(folds) == {0, 1}
    for chain in (0, 1):
        assert trained[chain].max() < scored[folds == chain].min()
    assert [len(examples) for examples in trained[2:]] == [200] * 3
