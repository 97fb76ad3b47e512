"""A run feeds its starting weights rightly, calibrates on what they haven't seen, and ships no worse."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from swag_dist import Predictor, SwagError
from swag_dist.service.jobs.origin import record_origin
from swag_dist.service.jobs.plan import make_plan
from swag_dist.training.config.load import change
from swag_dist.training.config.stored import folder_of
from swag_dist.training.data.prepare import prepare_data
from swag_dist.training.sources import open_data
from tests.support.runs import command, complete, pack_arrays, results_of, small

RAW = {"data.normalize": {"mean": [0.0], "std": [1.0]}}


def linear():
    return nn.Linear(6, 3)


def examples(count, seed, shift=0):
    z = np.random.default_rng(seed).normal(size=(count, 6))
    return (z * np.geomspace(0.1, 10, 6) + 1 + shift).astype("f4"), z[:, :3].argmax(1)


@pytest.fixture
def config(tmp_path):
    """It starts from the best possible weights, which take their inputs raw."""
    weight = 30 * torch.eye(3, 6) / torch.tensor(np.geomspace(0.1, 10, 6)).float()
    torch.save({"weight": weight, "bias": -weight.sum(1)}, tmp_path / "best.pt")
    data = pack_arrays(tmp_path / "p", {"train": examples(500, 0), "test": examples(400, 1)})
    model = {"name": f"{__name__}:linear", "weights": str(tmp_path / "best.pt")}
    return small(data, tmp_path, {"model": model})


def test_weights_that_took_other_inputs_are_refused_with_the_setting_that_fits(config):
    with pytest.raises(SwagError, match=r'data.normalize={"mean": \[0.0\], "std": \[1.0\]}'):
        make_plan(config, open_data(config))
    with pytest.raises(SwagError, match="Say how the inputs"):
        make_plan(headless := change(config, {"model.reinitialize": ["bias"]}), open_data(headless))


@pytest.mark.long
def test_the_starting_weights_ship_if_training_spoils_them_and_outlive_their_file(config, tmp_path):
    (file := tmp_path / "c.yaml").write_text(
        change(config, RAW | {"train.lr": 30.0}).model_dump_json()
    )
    command("train", file, "--no-ray")
    Path(config.model.weights).unlink()
    command("evaluate", tmp_path / "run", "--replace", "--no-ray", "--trust-code")
    results, (x, y) = results_of(tmp_path / "run"), examples(300, 2)
    assert (
        results["default_method"] == "initial" and results["verdict"]["outcome"] == "did_not_help"
    )
    assert results["data"]["examples"] == {"train": 450, "validation": 200, "test": 200}
    assert (Predictor(tmp_path / "run", trust_code=True).predict(x).label.astype(int) == y).all()


def test_calibration_never_rests_on_examples_that_the_weights_may_have_seen(config, tmp_path):
    given = prepare_data(change(config, {"data.validation_unseen": True})).splits
    taken = prepare_data(config).splits
    assert not set(taken["validation"].metadata["rows"]) & set(taken["test"].metadata["rows"])
    assert set(taken["validation"].metadata["rows"]) < set(given["test"].metadata["rows"])
    one_source = pack_arrays(tmp_path / "q", {"train": examples(500, 0)})
    for changes in ({"data.source": str(one_source)}, {"swag.mode": "folds", "swag.chains": 2}):
        with pytest.raises(SwagError, match="may have trained on the validation examples"):
            prepare_data(change(config, changes))


def test_a_run_that_starts_from_another_keeps_its_normalisation(config, tmp_path):
    parent = change(config, {"model.weights": None, "run.name": "parent"})
    complete(parent)
    record_origin(parent, open_data(parent), folder_of(parent))
    moved = pack_arrays(tmp_path / "q", {"train": examples(500, 5, shift=3)})
    child = change(config, {"model.weights": str(tmp_path / "parent"), "data.source": str(moved)})
    assert prepare_data(child).spec.mean == prepare_data(parent).spec.mean
    x, y = examples(500, 5)
    renamed = pack_arrays(tmp_path / "r", {"train": (x, np.array(["b", "a", "c"])[y])})
    with pytest.raises(SwagError, match="other classes"):
        prepare_data(change(child, {"data.source": str(renamed)}))
