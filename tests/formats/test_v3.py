"""Version 3 of packed data and of the predictor, with its predictions. Never regenerate these.

`table` has folds, weights, a distribution and unfamiliarity, and `photos` a frozen backbone.
"""

import json
from pathlib import Path

import pandas as pd

from swag_dist import Predictor
from swag_dist.data.index import Dataset
from swag_dist.data.options import InputOptions
from swag_dist.store.location import Location
from swag_dist.store.run import RunFolder

V3 = Path(__file__).parent / "v3"


def assert_predicts_as_stored(run):
    stored = json.loads((V3 / "predictions.json").read_text())[run]
    expected, frame = (
        pd.DataFrame(stored["columns"]),
        Predictor(V3 / run).predict(V3 / stored["input"]),
    )
    pd.testing.assert_frame_equal(
        frame[list(expected)], expected, rtol=1e-4, atol=1e-6, check_dtype=False
    )
    assert RunFolder(Location.of(V3 / run)).read_results().out_of_fold


def test_a_table_s_run_predicts_the_same():
    assert_predicts_as_stored("table")


def test_packed_data_opens_with_its_weights():
    assert set(Dataset.open(Location.of(V3 / "table-packed")).splits["train"].notes["weights"]) == {
        1,
        2,
        3,
    }
    with_targets = Predictor(V3 / "table").blocks(V3 / "table-packed", InputOptions(split="train"))
    assert sum(len(block["x"]) for block in with_targets) == 48
