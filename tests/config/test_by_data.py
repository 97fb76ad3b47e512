import pytest

from swag_dist.config.load import load_config
from swag_dist.data.index import FORMAT
from swag_dist.store.location import Location


def recipe(folder, name, spec, examples, *overrides):
    index = {"spec": spec, "splits": {"train": {"examples": examples}}}
    FORMAT.write(Location.of(str(folder)) / "index.json", index)
    return load_config(name, [f"data.source={folder}", *overrides])


@pytest.mark.parametrize(("rows", "batch_size"), [(300, 32), (5000, 128), (10**6, 512)])
def test_a_recipe_follows_the_size_of_the_table(tmp_path, rows, batch_size):
    config = recipe(tmp_path, "tabular-regression", {"table": {"a": 1}}, rows)
    assert (config.model.name, config.train.batch_size) == ("tabular", batch_size)
    assert config.by_data == []


def test_other_data_gets_the_recipe_as_it_is_written(tmp_path):
    assert recipe(tmp_path, "tabular-regression", {}, 10**6).model.name == "mlp"


def test_the_command_line_wins_also_inside_a_mapping_that_an_entry_replaces(tmp_path):
    own = ["model.args.layers=2", "train.lr=0.5"]
    config = recipe(tmp_path, "text-classifier", {"text": {"a": 1}}, 100, *own)
    assert (config.model.name, config.model.args, config.train.lr) == ("text", {"layers": 2}, 0.5)


@pytest.mark.parametrize(("epochs", "start"), [(48, 12), (150, 12), (10, 5)])
def test_more_epochs_keep_the_recipe_s_start_so_that_a_run_goes_on(tmp_path, epochs, start):
    own = f"train.epochs={epochs}"
    config = recipe(tmp_path, "tabular-regression", {"table": {"a": 1}}, 5000, own)
    assert (config.train.epochs, config.start_epoch) == (epochs, start)
