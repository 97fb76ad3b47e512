"""SWAG's state in a user's own checkpoint, and on a subgroup of the ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from swag_dist import SWAG, Posterior, SwagError
from tests.core.distributed.test_fsdp import collect, network
from tests.support.dense import Bag, fit, walk
from tests.support.devices import assert_same
from tests.support.ranks import on_ranks


def through_dcp(folder, shape, steps):
    model = network(shape)
    swag = SWAG(model, 4)
    if steps.start:
        dcp.load({"swag": swag}, checkpoint_id=folder / str(steps.start))
    dcp.save({"swag": collect(swag, model, steps)}, checkpoint_id=folder / str(steps.stop))
    return swag.posterior().sample(1)


def through_a_file(folder, shape, steps):
    model = network(shape)
    swag = SWAG(model, 4)
    if steps.start:
        swag.load_state_dict(torch.load(folder / str(steps.start), weights_only=True))
    state = collect(swag, model, steps).state_dict()
    if dist.get_rank() == 0:
        torch.save(state, folder / str(steps.stop))
    return swag.posterior().sample(1)


@pytest.mark.parametrize(
    ("store", "layouts"),
    [
        (through_a_file, [(3, None), (1, None), (2, (2,))]),
        (through_dcp, [(3, (3,)), (2, None), (4, (2, 2)), (2, (2,))]),
    ],
)
def test_it_goes_on_from_a_checkpoint_on_other_ranks_and_layouts(tmp_path, store, layouts):
    ends = [0, 2, 3, 5, 7] if len(layouts) == 4 else [0, 2, 5, 7]
    for (ranks, shape), start, stop in zip(layouts, ends, ends[1:], strict=False):
        draws = on_ranks(ranks, store, tmp_path, shape, slice(start, stop))
    model = network()
    assert_same(draws[0], collect(SWAG(model, 4), model, slice(7)).posterior().sample(1))
    if store is through_a_file:  # the last was saved by one shard alone
        assert "only some rows" in on_ranks(2, load_or_explain, tmp_path / "7")[1]


def load_or_explain(file):
    try:
        SWAG(network(), 4).load_state_dict(torch.load(file, weights_only=True))
    except SwagError as error:
        return str(error)


def test_a_state_is_a_copy_and_one_that_doesn_t_fit_changes_nothing(tmp_path):
    swag = fit(Bag((3, 2), ()), walk(3, 7), 3)
    state, before = swag.state_dict(), swag.posterior().sample(0)
    swag.collect()
    swag.save(tmp_path)
    for other, message in (
        (fit(Bag((2, 3), ()), walk(2, 7)).state_dict(), "other parameters, or shapes: items.0"),
        (fit(Bag((3, 2), ()), walk(5, 7), 2).state_dict(), "holds 2 columns"),
        (state | {"format_version": torch.tensor(2)}, "newer format"),
        ({k: v for k, v in state.items() if "column2" not in k}, "at least 3"),
        (Bag((1,)).state_dict(), "no format_version"),
    ):
        with pytest.raises(SwagError, match=message):
            swag.load_state_dict(other)
    assert swag.count == 4
    swag.load_state_dict(state)
    assert torch.equal(swag.posterior().sample(0), before)

    swag.load_state_dict((other := fit(Bag((3, 2), ()), walk(4, 7, seed=1), 3)).state_dict())
    swag.save(tmp_path)  # where columns of the same numbers, but other values, were written before
    assert torch.equal(Posterior.load(tmp_path).deviations, other.posterior().deviations)


def on_a_subgroup(folder):
    groups, rank = [dist.new_group([0, 2]), dist.new_group([1])], dist.get_rank()
    swag = fit(Bag((5, 3)), walk(4 + rank % 2, 15, rank % 2), 3, process_group=groups[rank % 2])
    swag.save(folder / str(rank % 2))
    swag.load_state_dict(swag.state_dict())
    with pytest.raises(SwagError, match="isn't in the process_group"):
        SWAG(Bag((2,)), process_group=groups[1 - rank % 2])
    return swag.posterior().sample(0), len(swag.aggregator.moments.mean)


def test_subgroups_collect_apart(tmp_path):
    draws, held = zip(*on_ranks(3, on_a_subgroup, tmp_path), strict=True)
    assert held == (7, 15, 8)
    for rank, draw in enumerate(draws):
        expected = fit(Bag((5, 3)), walk(4 + rank % 2, 15, rank % 2), 3).posterior().sample(0)
        assert_same(draw, expected)
        assert_same(Posterior.load(tmp_path / str(rank % 2)).sample(0), expected)
