"""Version 4 of packed data and of the predictor, and version 2 of the lineage. Never regenerate these.

`table` started from another run. It has hashed rare categories, and recalibrated quantiles.
`blend` has trees, and a network with members.
"""

from pathlib import Path

from swag_dist import Predictor
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder
from swag_dist.training.data.lineage import stored_inheritance, stored_keys
from tests.formats.test_v3 import assert_predicts_as_stored

V4 = Path(__file__).parent / "v4"


def test_a_table_s_run_predicts_the_same():
    # Its `model_uncertainty` is a tiny difference of large squares, in which rounding shows.
    assert_predicts_as_stored("table", V4, has_folds=False, atol=1e-5)


def test_its_packed_data_and_its_lineage_open():
    assert len(Predictor(V4 / "table").predict(V4 / "table-packed")) == 25
    run = RunFolder(Location.of(V4 / "table"))
    assert stored_inheritance(run).preparation["mean"] and len(stored_keys(run, "inherited"))


def test_a_blend_with_trees_predicts_the_same():
    assert_predicts_as_stored("blend", V4)
