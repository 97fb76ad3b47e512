"""The CUDA path. `make test-gpu` runs these, and the distributed tests on the GPU."""

import psutil
import pytest
import torch

from swag_dist import SWAG, Posterior, SwagError
from swag_dist.core.distributed.mesh import checksum
from tests.support import dense
from tests.support.dense import Bag, close, fit, walk
from tests.support.ranks import on_ranks
from tests.support.runs import data_of, small

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("offload", [False, True])
def test_the_gpu_collects_and_draws_what_the_cpu_does(offload, tmp_path):
    iterates, model = walk(7, 5003), Bag((5000,), (3,)).cuda()
    expected, swag = (
        fit(Bag((5000,), (3,)), iterates, 4).posterior(),
        fit(model, iterates, 4, offload=offload),
    )
    assert swag.aggregator.moments.ring.is_pinned() == offload
    swag.save(tmp_path)
    for posterior in (swag.posterior(), Posterior.load(tmp_path)):
        close(posterior.deviations, expected.deviations)
        close(posterior.sample_many([0, 1]), expected.sample_many([0, 1]), 1e-5)
        close(posterior.log_prob(expected.sample(0)), expected.log_prob(expected.sample(0)), 1e-4)
        posterior.sample_into(model, 2)
        close(dense.flatten(model), expected.sample(2), 1e-5)
    close(swag.aggregator.all_reduce().variance, expected.variance)


@pytest.mark.parametrize("offload", [False, True])
def test_collect_does_not_synchronise_and_still_refuses_non_finite_weights(offload):
    model = Bag((100,)).cuda()
    swag = SWAG(model, 3, offload=offload)
    for _ in range(3):
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error")
        try:
            swag.collect()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    model.items[0].data[5] = float("nan")
    swag.collect()
    with pytest.raises(SwagError, match="Non-finite"):
        swag.posterior()
    assert swag.count == 3 and swag.posterior().mean.isfinite().all()


def test_the_checksum_sees_one_changed_bit():
    weights = torch.randn(5003, device="cuda")
    before = checksum([weights])
    weights.view(torch.int32)[77] ^= 1
    assert checksum([weights]) != before


def whole_posterior_on_the_host():
    posterior = fit(Bag((5000,)).cuda(), walk(4, 5000), 3, offload=True).posterior()
    return posterior.mean.device.type


def test_with_offload_several_ranks_gather_the_posterior_on_the_host():
    assert on_ranks(2, whole_posterior_on_the_host) == ["cpu", "cpu"]


def test_the_pinned_ring_takes_only_its_own_size():
    model, process = (
        Bag((13_500_000,)).cuda(),
        psutil.Process(),
    )  # five columns are just over 2²⁸ bytes
    SWAG(Bag((5,)).cuda(), 4, offload=True).collect()  # CUDA's own start-up
    before, swag = process.memory_info().rss, SWAG(model, 4, offload=True)
    assert process.memory_info().rss - before < 1.2 * swag.aggregator.moments.ring.nbytes


def test_draws_are_exact_with_tf32_switched_on():
    posterior = fit(Bag((4096,)).cuda(), 100 * walk(20, 4096)).posterior()
    expected = posterior.sample_many(range(8))
    torch.set_float32_matmul_precision("high")
    try:
        close(posterior.sample_many(range(8)), expected, 1e-5)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_batches_arrive_whole_and_without_making_the_host_wait(images, tmp_path):
    config = small(images, tmp_path, {"data.augment": {"crop": 1, "resized_crop": True}})
    on_cpu, on_gpu = (data_of(config, device).loader("train") for device in ("cpu", "cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        batches = list(on_gpu.epoch(0, 32, 0, 1))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for batch, expected in zip(batches, on_cpu.epoch(0, 32, 0, 1), strict=True):
        close(batch["x"], expected["x"], 1e-2)
