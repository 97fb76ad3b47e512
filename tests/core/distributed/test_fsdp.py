"""The library on models after `fully_shard`, against one process."""

import json

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from swag_dist import SWAG, Posterior, SwagError
from swag_dist.core.posterior.shards import copy_into, joined, local
from tests.support import dense
from tests.support.dense import close, walk
from tests.support.devices import assert_same, own_device
from tests.support.networks import Blocks
from tests.support.ranks import on_ranks

INPUTS = torch.randn(5, 36, generator=torch.Generator().manual_seed(0))


def network(shape=None, dimension=None, *, seed=0, bf16=False, **options):
    """With `shape`, it is sharded over a mesh of that shape, or over one `dimension` of it."""
    torch.manual_seed(seed)
    model = Blocks().to(own_device())
    model.start.zero_()
    if shape:
        mesh = init_device_mesh(own_device().type, shape, mesh_dim_names=("a", "b")[: len(shape)])
        policy = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None)
        for module in (*model.blocks, model):
            fully_shard(
                module, mesh=mesh[dimension] if dimension else mesh, mp_policy=policy, **options
            )
    return model


def collect(swag, model, steps, chain=0):
    trainable = [p for p in model.parameters() if p.requires_grad]
    sizes = [p.numel() for p in trainable]
    for iterate in walk(7, sum(sizes), chain)[steps] - 1:
        for parameter, part in zip(trainable, iterate.split(sizes), strict=True):
            copy_into(parameter, part.view(parameter.shape))
        swag.collect()
    return swag


@torch.no_grad()
def describe(posterior, model):
    outputs = []
    for draw in range(3):
        posterior.sample_into(model, draw, seed=5)
        outputs.append(model(INPUTS.to(own_device())))  # which leaves the root gathered
    return posterior.mean, posterior.variance, posterior.deviations, torch.stack(outputs)


def sharded(folder, shape, left_whole):
    model = network()
    ignored = {model.get_parameter(name) for name in left_whole}
    mesh = init_device_mesh(own_device().type, shape, mesh_dim_names=("a", "b")[: len(shape)])
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, ignored_params=ignored)
    swag = collect(SWAG(model, 4), model, slice(7))
    swag.save(folder)
    empty = not local(model.gate.weight).numel()
    described = (
        describe(swag.posterior(), model),
        describe(Posterior.load(folder), network(shape, seed=1)),
    )
    return described, len(swag.aggregator.moments.mean), empty


@pytest.mark.parametrize(("shape", "left_whole"), [((2,), []), ((3,), ["head.bias"]), ((2, 2), [])])
def test_shards_give_the_posterior_the_draws_and_the_outputs_of_one_process(
    tmp_path, shape, left_whole
):
    plain = network()
    expected = describe(collect(SWAG(plain, 4), plain, slice(7)).posterior(), plain)
    results = on_ranks(torch.Size(shape).numel(), sharded, tmp_path, shape, left_whole)
    alone = describe(Posterior.load(tmp_path), network(seed=1))
    for described in [alone, *(result for both, _, _ in results for result in both)]:
        for actual, wanted in zip(described[:3], expected, strict=False):
            assert_same(actual, wanted)
        close(described[3], expected[3], 1e-5)
    assert (expected[3][1:] - expected[3][:-1]).abs().amax((1, 2)).min() > 0.01
    assert sum(held for _, held, _ in results) == len(expected[0])
    assert any(empty for _, _, empty in results)


def go_on(folder, shape, steps):
    model = network(shape)
    swag = SWAG(model, 4)
    if steps.start:
        swag.load(folder)
    collect(swag, model, steps).save(folder)


def test_each_layout_goes_on_from_another_and_frozen_weights_are_written_once(tmp_path):
    on_ranks(3, go_on, tmp_path, (3,), slice(0, 2))
    frozen = set((tmp_path / "shards").glob("*frozen*"))
    on_ranks(3, go_on, tmp_path, (3,), slice(2, 3))
    assert len(frozen) == 3 and set((tmp_path / "shards").glob("*frozen*")) == frozen
    on_ranks(2, go_on, tmp_path, None, slice(3, 5))
    on_ranks(2, go_on, tmp_path, (2,), slice(5, 7))
    columns = json.loads((tmp_path / "manifest.json").read_text())["chains"][0]["columns"]
    assert ["place" in column["shards"][0] for column in columns] == [False, False, True, True]
    plain = network()
    expected = describe(collect(SWAG(plain, 4), plain, slice(7)).posterior(), plain)
    for actual, wanted in zip(
        describe(Posterior.load(tmp_path), network(seed=1)), expected, strict=True
    ):
        close(actual, wanted)


def two_chains(folder):
    model = network((2, 2), "b", bf16=True)
    swag = SWAG(model, 3, chains=2)
    collect(swag, model, slice(7), swag.mesh.chain).save(folder)
    posterior = swag.posterior()
    posterior.sample_into(model, 1)
    drawn = torch.cat([joined(p).flatten() for p in model.parameters() if p.requires_grad])
    return posterior.mean, drawn, swag.aggregator.all_reduce().summary.spectrum


def test_sharded_chains_in_mixed_precision_pool_as_the_dense_formula_says(tmp_path):
    (mean, drawn, spectrum), *_ = on_ranks(4, two_chains, tmp_path)
    wanted, variance, covariance = dense.gaussian([walk(7, len(mean), c) - 1 for c in (0, 1)], 3)
    stored = Posterior.load(tmp_path)
    close(mean, wanted)
    close(dense.covariance_of(stored), covariance, 1e-5)
    close(drawn, stored.sample(1))
    close(spectrum, torch.linalg.eigvalsh(covariance - variance.diag()).flip(0)[:8], 1e-4)


def refusals():
    def by_columns():
        layer = nn.Linear(4, 4, bias=False).to(own_device())
        mesh = init_device_mesh(own_device().type, (2,))
        SWAG(fully_shard(layer, mesh=mesh, shard_placement_fn=lambda _: Shard(1)))

    def late():
        model = network()
        swag = collect(SWAG(model), model, slice(1))
        fully_shard(model, mesh=init_device_mesh(own_device().type, (2,)))
        swag.collect()

    def drifted():
        model = network((2, 1))
        swag = collect(SWAG(model), model, slice(2), chain=dist.get_rank())
        swag.posterior()

    messages = []
    for attempt in (by_columns, lambda: SWAG(network((2,)), chains=2), late, drifted):
        with pytest.raises(SwagError) as raised:
            attempt()
        messages.append(str(raised.value))
    return messages


def test_a_sharding_that_would_be_collected_wrongly_is_refused_by_name():
    wanted = ("Shard(dim=1)", "this rank's chain has", "sharded after SWAG began", "drifted apart")
    for messages in on_ranks(2, refusals):
        assert all(words in message for words, message in zip(wanted, messages, strict=True)), (
            messages
        )
