"""A run is tied to what it was trained from, and is scored only on what its weights never saw."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from swag_dist import Predictor, SwagError
from swag_dist.training.config.load import change
from swag_dist.training.data.options import SourceOptions
from swag_dist.training.data.packing import open_source
from swag_dist.training.data.prepare import prepare_data
from tests.automl.tables.test_held_out import visits
from tests.support.runs import command, houses, results_of, small

MODEL = """from torch import nn
def build(in_features, num_outputs, **rest):
    return nn.Linear(in_features, num_outputs)
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pack(table, name, *flags):
    shutil.rmtree(name, ignore_errors=True)
    table.to_csv(f"{name}.csv", index=False)
    command("pack", f"{name}.csv", "--target", table.columns[3], *flags, "--out", name)


def train(name, changes=(), verb="train"):
    with open("c.yaml", "w") as file:
        json.dump(
            small(name, "runs", {"run.name": name, "train.lr": 0.01, **dict(changes)}).model_dump(),
            file,
        )
    command(verb, "c.yaml", "--no-ray")


@pytest.mark.parametrize("what", ["prices", "test", "names", "logarithm"])
def test_a_finished_run_with_other_data_behind_its_name_is_refused(what, capsys):
    table = houses(200, 0)
    houses(30, 1).to_csv("test.csv", index=False)
    pack(table, "a", "--test", "test.csv")
    train("a")
    pack(table, "a", "--test", "test.csv")
    train("a")
    assert "already finished" in capsys.readouterr().out
    houses(30, 2 if what == "test" else 1).replace(
        "Oslo", "Oulu" if what == "names" else "Oslo"
    ).to_csv("test.csv", index=False)
    changed = {
        "prices": table.assign(price=table["price"] * 2),
        "names": table.replace("Oslo", "Oulu"),
    }
    pack(
        changed.get(what, table),
        "a",
        "--test",
        "test.csv",
        *["--log-target"] * (what == "logarithm"),
    )
    with pytest.raises(SwagError, match=r"The data has changed .* another run.name"):
        train("a")


def test_so_is_a_finished_sweep():
    sweep = {"sweep": {"space": {"evaluate.num_samples": [2]}}}
    pack(houses(200, 0), "a")
    train("a", sweep, "sweep")
    pack(houses(200, 1), "a")
    with pytest.raises(SwagError, match="The data has changed"):
        train("a", sweep, "sweep")


def test_so_is_one_whose_model_was_edited_and_its_secrets_are_in_no_file(tmp_path):
    pack(houses(200, 0), "a")
    (tmp_path / "mine.py").write_text(MODEL)
    args = {
        "github_token": "FAKE-1-SECRET",
        "url": "https://example.invalid/w?X-Amz-Signature=FAKE-2-SECRET",
    }
    train("a", custom := {"model.name": "mine:build", "model.args": args})
    assert not [
        f for f in (tmp_path / "runs").rglob("*") if f.is_file() and b"-SECRET" in f.read_bytes()
    ]
    (tmp_path / "mine.py").write_text(MODEL.replace("outputs)\n", "outputs, False)\n"))
    with pytest.raises(SwagError, match=r"mine.py has changed"):
        train("a", custom)


def test_a_config_of_the_user_s_in_the_run_s_folder_is_not_replaced(tmp_path):
    pack(houses(200, 0), "a")
    (tmp_path / "runs/a").mkdir(parents=True)
    (tmp_path / "runs/a/config.yaml").write_text("data: {source: digits}  # mine")
    with pytest.raises(SwagError, match="would be replaced"):
        train("a")


def test_a_run_that_starts_from_another_is_scored_on_none_of_its_rows_or_its_ancestors(tmp_path):
    table, trained = houses(900, 0).assign(area=lambda t: t["area"] + t.index / 1e4), set()
    for name, rows, parent in (
        ("a", slice(300), None),
        ("b", slice(300, 600), "a"),
        ("c", slice(900), "b"),
    ):
        pack(table[rows], name)
        train(name, {"model.weights": parent and f"runs/{parent}"})
        command("predict", f"runs/{name}", name, "--split", "train", "--out", "o.csv")
        trained |= set(pd.read_csv("o.csv")["target"]) if name != "c" else set()
    command("predict", "runs/c", "c", "--out", "o.csv")
    fresh = (~pd.read_csv("o.csv")["target"].isin(trained)).sum()
    assert results_of("runs/c")["data"]["examples"]["test"] == fresh < 60
    shutil.rmtree("runs/b")
    command("evaluate", "runs/c", "--no-ray")
    assert results_of("runs/c/evaluations/1")["data"]["examples"]["test"] == fresh


def test_nor_on_new_rows_of_its_groups(tmp_path):
    table = visits(100, 6).rename(columns={"who": "patient_id"})
    pack(table[::2], "a")
    train("a")
    pack(table[1::2], "b", "--seed", "1", "--validation-size", "0.3", "--test-size", "0.3")
    config = small("b", tmp_path, {"model.weights": str(tmp_path / "runs/a")})
    assert len(set(prepare_data(config).splits["test"].groups)) < 15
    assert (
        len(set(prepare_data(change(config, {"data.keep_apart": False})).splits["test"].groups))
        == 30
    )
    error = results_of("runs/a")["error"]["swag_calibrated"]
    assert (error["examples"], error["groups"]) == (30, 10)


def test_new_data_is_scored_without_the_rows_that_trained():
    table = houses(300, 0).assign(area=lambda t: t["area"] + t.index / 1e4)
    pack(table[:200], "a")
    train("a")
    table.to_csv("all.csv", index=False)
    command("evaluate", "runs/a", "--data", "all.csv")
    results = results_of("runs/a/evaluations/1")
    assert (
        results["data"]["examples"]["test"] == 140
        and "160 of the examples" in results["warnings"][-1]
    )
    table.loc[300] = ["Total", 0, "", table["price"].sum()]
    table.to_csv("all.csv", index=False)
    with pytest.raises(SwagError, match="line 302 is a total"):
        command("evaluate", "runs/a", "--data", "all.csv")


def test_a_temperature_leaves_the_mean_of_a_logarithm_s_model_alone():
    table = houses(400, 0, noise=0)
    table["price"] *= np.exp(np.random.default_rng(0).standard_t(3, 400) / 4)
    pack(table, "a", "--log-target")
    train("a")
    plain, tempered = (
        Predictor("runs/a", method=method).predict(table) for method in ("swa", "swa_temperature")
    )
    assert not np.allclose(plain["upper_95"], tempered["upper_95"], rtol=1e-2)
    np.testing.assert_allclose(plain["mean"], tempered["mean"])


def test_a_few_replicates_stay_examples_and_training_rows_are_still_known_again():
    table = houses(300, 0).assign(area=lambda t: t["area"] + t.index / 1e4)
    table = pd.concat([table, table[:8].assign(price=lambda t: t["price"] + 7)]).drop(columns="id")
    table.to_csv("t.csv", index=False)
    source = open_source("t.csv", SourceOptions(target=["price"]))
    assert "replicates" in " ".join([*source.remarks, *source.assignment.remarks])
    assert not source.spec.repeats_by_chance
