import pytest
import torch
import torch.distributed as dist
from torch import nn

from swag_dist import SWAG, Posterior, SwagError
from tests.support import dense
from tests.support.dense import Bag, close, fit, walk
from tests.support.devices import assert_same
from tests.support.ranks import on_ranks

SHAPES, SIZE = ((5, 7), (1,), (11,)), 47


def describe(posterior):
    return posterior.mean, posterior.variance, posterior.deviations, posterior.sample(3, seed=5)


def collect_and_save(folder, shapes):
    model = Bag(*shapes)
    swag = fit(nn.parallel.DistributedDataParallel(model), walk(7, len(dense.flatten(model))), 4)
    swag.save(folder)
    moments = swag.aggregator.moments
    held = sum(t.untyped_storage().nbytes() for t in (moments.mean, moments.m2, moments.ring))
    return describe(swag.posterior()), held


@pytest.mark.parametrize(("ranks", "shapes"), [(1, SHAPES), (2, SHAPES), (3, SHAPES), (3, [(2,)])])
def test_any_number_of_ranks_gives_the_same_posterior_and_draws(tmp_path, ranks, shapes):
    plain = Bag(*shapes)
    size = len(dense.flatten(plain))
    expected = describe(fit(plain, walk(7, size), 4).posterior())
    results = on_ranks(ranks, collect_and_save, tmp_path, shapes)
    for described in [*(described for described, _ in results), describe(Posterior.load(tmp_path))]:
        for actual, wanted in zip(described, expected, strict=True):
            assert_same(actual, wanted)
    held = [held for _, held in results]
    assert sum(held) == (4 + 2) * size * 4
    assert max(held) == (4 + 2) * -(-size // ranks) * 4
    Posterior.load(tmp_path).sample_into(plain, 3, seed=5)  # saved from DDP
    assert_same(dense.flatten(plain), expected[3])


def go_on(folder):
    model = Bag(*SHAPES)
    swag = SWAG(model, 4)
    swag.load(folder)
    dense.assign(model, walk(1, SIZE, 9)[0])
    swag.collect()
    swag.save(folder)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_a_snapshot_of_three_ranks_goes_on_with_any_number(tmp_path, ranks):
    on_ranks(3, collect_and_save, tmp_path, SHAPES)
    on_ranks(ranks, go_on, tmp_path)
    iterates = torch.cat([walk(7, SIZE), walk(1, SIZE, 9)])
    close(dense.covariance_of(Posterior.load(tmp_path)), dense.gaussian([iterates], 4)[2])


def save_after_rotation(folder):
    swag = SWAG(Bag(*SHAPES), 4)
    swag.load(folder)
    if dist.get_rank() == 0:
        folder.rename(folder.with_name("older"))
    swag.save(folder)


def test_columns_of_another_sharding_that_have_gone_are_written_again(tmp_path):
    fit(Bag(*SHAPES), walk(7, SIZE), 4).save(tmp_path / "last")
    on_ranks(2, save_after_rotation, tmp_path / "last")
    close(Posterior.load(tmp_path / "last").deviations, dense.deviations(walk(7, SIZE), 4))


def misbehave(how, folder):
    model = Bag(*SHAPES)
    swag = fit(model, walk(3, SIZE))
    if dist.get_rank() == 1:
        if how == "drift":
            model.items[0].data[0, 0] += 1e-6
        if how == "extra":
            swag.collect()
        if how == "elsewhere":
            folder /= "local-disk"
    with pytest.raises(SwagError) as error:
        swag.save(folder)
    return str(error.value)


@pytest.mark.parametrize(
    ("how", "message"),
    [("drift", "drifted apart"), ("extra", "collected 3 and 4"), ("elsewhere", "shared storage")],
)
def test_replicas_that_disagree_stop_every_rank(tmp_path, how, message):
    assert all(message in text for text in on_ranks(2, misbehave, how, tmp_path))
    assert not (tmp_path / "manifest.json").exists()
