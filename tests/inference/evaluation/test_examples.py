import pytest

from tests.support.runs import complete, small


@pytest.mark.long
def test_the_surest_and_least_sure_are_of_all_blocks(images, tmp_path):
    settings = {"evaluate.examples": 2, "evaluate.batch_size": 8}
    blocks = {"evaluate.memory_mb": 0.005, "run.name": "blocks"}
    whole, in_blocks = (
        complete(small(images, tmp_path, settings | own))["predictions"] for own in ({}, blocks)
    )
    assert [own["row"] for own in whole] == [own["row"] for own in in_blocks]
    confidences = [own["probabilities"][0] for own in whole]
    assert len(confidences) == 4 and confidences == sorted(confidences, reverse=True)
