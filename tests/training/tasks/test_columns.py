import pytest
import torch

from swag_dist import Regression, SwagError
from swag_dist.inference.calibration.conformal import output_columns
from tests.support.tasks import REGRESS


def columns_of(**given):
    task = type("Own", (Regression,), {"columns": lambda *_: given})(REGRESS.spec)
    return {name: v.tolist() for name, v in output_columns(task, torch.ones(2, 3), None).items()}


def test_a_task_s_columns_may_have_any_shape():
    columns = columns_of(box=torch.arange(4).view(2, 2), unit="m", tags=[["a"], ["b", "c"]])
    expected = {"box_0": [0, 2], "box_1": [1, 3], "unit": ["m", "m"], "tags": [["a"], ["b", "c"]]}
    assert expected.items() <= columns.items()


def test_a_column_of_the_wrong_length_is_named():
    with pytest.raises(SwagError, match="'box' has 3 rows for 2"):
        columns_of(box=[1, 2, 3])
