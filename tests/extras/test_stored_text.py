"""Runs on text that release 69f984b stored. `tests/formats/test_v2_kinds.py` has the other kinds."""

import pytest

from tests.formats.test_v2_kinds import assert_as_released, predicted

pytestmark = pytest.mark.extras


@pytest.mark.parametrize("run", ["reviews", "language"])
def test_a_run_predicts_the_same_without_the_hub(run):
    assert_as_released(predicted(run), run)
