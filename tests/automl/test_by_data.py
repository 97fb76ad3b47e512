import pytest

from swag_dist.automl.tables.cells import TableForm
from swag_dist.automl.tables.kind import Table
from swag_dist.core.store.location import Location
from swag_dist.training.data.index import Dataset
from swag_dist.training.data.shards import Shards
from tests.support.runs import recipe


def recipe_for(folder, name, examples, *overrides):
    spec = Table(inputs={}, columns=[], table=TableForm(encoding="utf-8", headerless_columns=None))
    shards = Shards(Location("."), [{"examples": examples}])
    Dataset(spec, {"train": shards}).write_index(Location.of(folder))
    return recipe(name, f"data.source={folder}", *overrides)


@pytest.mark.parametrize(
    ("rows", "batch_size", "chains"), [(300, 64, 5), (5000, 128, 5), (10**6, 1024, 1)]
)
def test_a_recipe_follows_the_size_of_the_table(tmp_path, rows, batch_size, chains):
    config = recipe_for(tmp_path, "tabular-regression", rows)
    assert (config.train.batch_size, config.swag.chains, config.by_data) == (batch_size, chains, [])


def test_an_entry_applies_only_to_the_kind_and_the_task_that_it_names(tmp_path):
    entries = (
        "by_data=[{kind: table, task: regression, set: {train.lr: 0.5}}, "
        "{kind: text, set: {train.lr: 0.6}}, {task: multilabel, set: {train.lr: 0.7}}]"
    )
    assert recipe_for(tmp_path, "tabular-regression", 10, entries).train.lr == 0.5


def test_the_command_line_wins_also_inside_a_mapping_that_an_entry_replaces(tmp_path):
    overrides = [
        "by_data=[{set: {model.args: {a: 1}, train.lr: 0.1}}]",
        "model.args.b=2",
        "train.lr=0.5",
    ]
    config = recipe_for(tmp_path, "tabular-regression", 100, *overrides)
    assert (config.model.args, config.train.lr) == ({"a": 1, "b": 2}, 0.5)


@pytest.mark.parametrize(("epochs", "start"), [(6, 1), (150, 1), (1, 0)])
def test_more_epochs_keep_the_recipe_s_start_so_that_a_run_goes_on(tmp_path, epochs, start):
    config = recipe_for(tmp_path, "text-classifier", 5000, f"train.epochs={epochs}")
    assert (config.train.epochs, config.start_epoch) == (epochs, start)
