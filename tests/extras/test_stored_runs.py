"""Stored runs that need transformers. `tests/formats/` has the other kinds."""

import pytest

from tests.formats.test_v2_kinds import assert_as_released, predicted
from tests.formats.test_v3 import WHOLE, assert_predicts_as_stored

pytestmark = pytest.mark.extras


@pytest.mark.parametrize("run", ["reviews", "language"])
def test_a_run_predicts_the_same_without_the_hub(run):
    assert_as_released(predicted(run), run)


def test_a_run_with_a_frozen_backbone_predicts_the_same():
    assert_predicts_as_stored("photos")


def test_a_run_with_a_fine_tuned_backbone_predicts_the_same():
    assert_predicts_as_stored("adapters", WHOLE, has_folds=False)
