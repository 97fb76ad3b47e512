"""A single worker that trains several independent chains."""

import threading

import pytest
import torch

from swag_dist import Posterior, SwagError
from swag_dist.core.distributed.threaded_ranks import in_turn
from swag_dist.training.config.load import change
from swag_dist.training.config.machine import check_workers
from swag_dist.training.config.stored import folder_of
from tests.support.ranks import on_ranks
from tests.support.runs import CNN, complete, small

CHAINS = CNN | {
    "swag.chains": 2,
    "swag.mode": "independent",
    "model.dropout": 0.3,
    "data.augment": {"crop": 1},
    "train.schedule": "constant",
}


@pytest.mark.long
def test_the_chains_equal_those_of_a_worker_each_also_when_either_continues_the_other(
    images, tmp_path
):
    def on_two(config):
        return on_ranks(2, complete, config)[0]

    found = []
    for index, (first, then) in enumerate(
        [(on_two, on_two), (complete, on_two), (on_two, complete)]
    ):
        config = small(images, tmp_path, CHAINS | {"run.name": index, "train.epochs": 3})
        first(config)
        results = then(change(config, {"train.epochs": 4}))
        chains = [Posterior.load(folder_of(config).posterior.uri, chain=c) for c in range(2)]
        found.append(([(chain.mean, chain.deviations) for chain in chains], results["diagnostics"]))
    assert not torch.equal(*(mean for mean, _ in found[0][0]))
    for tensors, diagnostics in found[1:]:
        torch.testing.assert_close(tensors, found[0][0], rtol=0, atol=0)
        assert diagnostics["spectrum"] == pytest.approx(found[0][1]["spectrum"])


def test_forked_chains_still_need_a_worker_each(images, tmp_path):
    with pytest.raises(SwagError, match="a single worker can train any number"):
        check_workers(small(images, tmp_path, {"swag.chains": 2}), 1)


@pytest.mark.parametrize("failing", [0, 2])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_one_rank_s_error_ends_all(failing, error):
    def work(ranks):
        assert ranks.all_gather_object(ranks.rank) == [0, 1, 2]
        if ranks.rank == failing:
            raise error("the cause")
        ranks.all_gather_object(None)

    threads = threading.active_count()
    with pytest.raises(error, match="the cause"):
        in_turn(3, work)
    assert threading.active_count() <= threads
