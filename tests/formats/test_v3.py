"""Version 3 of packed data and of the predictor, with its predictions. Never regenerate these.

`table` has folds, weights, a distribution and unfamiliarity, and `photos` a frozen backbone.

`whole` has what else release 0.2.0 stored: a run with folds and its checkpoints, lineage and data, a fine-tuned
backbone, a logged model without its copy of the package, and the findings of `monitor`. Its paths were made
relative, and its reports and logs removed.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from mlflow import MlflowClient

from swag_dist import Predictor, audit, monitor
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder
from swag_dist.training.data.index import Dataset
from swag_dist.training.data.options import InputOptions
from tests.support.runs import command, results_of

V3 = Path(__file__).parent / "v3"
WHOLE = V3 / "whole"


def assert_predicts_as_stored(run, folder=V3, opened=None, has_folds=True, atol=1e-6):
    stored = json.loads((folder / "predictions.json").read_text())[run]
    expected, frame = (
        pd.DataFrame(stored["columns"]),
        Predictor(opened or folder / run)
        .predict(folder / stored["input"])
        .head(len(stored["columns"]["total_uncertainty"])),
    )
    pd.testing.assert_frame_equal(
        frame[list(expected)], expected, rtol=1e-4, atol=atol, check_dtype=False
    )
    assert RunFolder(Location.of(folder / run)).read_results().out_of_fold == has_folds


def test_a_table_s_run_predicts_the_same():
    assert_predicts_as_stored("table")


def test_packed_data_opens_with_its_weights():
    assert set(
        Dataset.open(Location.of(V3 / "table-packed")).splits["train"].metadata["weights"]
    ) == {
        1,
        2,
        3,
    }
    with_targets = Predictor(V3 / "table").blocks(V3 / "table-packed", InputOptions(split="train"))
    assert sum(len(block["x"]) for block in with_targets) == 48


def test_a_run_with_folds_predicts_the_same_and_is_evaluated_audited_and_monitored(
    tmp_path, monkeypatch
):
    assert_predicts_as_stored("folds", WHOLE)
    monkeypatch.chdir(shutil.copytree(WHOLE, tmp_path / "whole"))
    command("evaluate", "folds", "--no-ray", "tracking.enabled=false")
    new, released = results_of("folds/evaluations/1"), results_of("folds")
    for method in ("last_iterate", "swa", "multiswag"):
        assert new["validation"][method] == pytest.approx(released["validation"][method], abs=1e-5)
    assert len(audit("folds")) == 150
    released = json.loads(Path("drift.json").read_text())
    found = monitor("folds", "new.csv", "drift.json")
    assert found["estimated"]["accuracy"] == pytest.approx(
        released["estimated"]["accuracy"], abs=1e-4
    )
    assert [column["moved"] for column in found["columns"]] == [
        column["moved"] for column in released["columns"]
    ]


def test_a_registered_model_predicts_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (client := MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")).create_registered_model("visits")
    client.create_model_version("visits", (WHOLE / "registered").as_uri())
    assert_predicts_as_stored("folds", WHOLE, "models:/visits/1")
    command("inspect", "models:/visits/1")
