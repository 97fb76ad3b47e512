import pytest

from tests.support.runs import complete, small


@pytest.mark.long
def test_the_surest_and_least_sure_are_of_all_blocks(images, tmp_path):
    settings = {"evaluate.examples": 2, "evaluate.batch_size": 8}
    blocks = {"evaluate.memory_mb": 0.005, "run.name": "blocks"}
    whole, in_blocks = (
        complete(small(images, tmp_path, settings | changes))["predictions"]
        for changes in ({}, blocks)
    )
    assert [example["row"] for example in whole] == [example["row"] for example in in_blocks]
    confidences = [example["probabilities"][0] for example in whole]
    assert len(confidences) == 4 and confidences == sorted(confidences, reverse=True)
