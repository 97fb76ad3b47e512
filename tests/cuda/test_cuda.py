"""The CUDA path. These need only torch, NumPy, pyarrow and pytest: pytest --noconftest tests/cuda"""

import pytest
import torch

from swag_dist import SWAG, Posterior, SwagError
from swag_dist.distributed.mesh import checksum
from tests.support import dense
from tests.support.dense import Bag, close, fit, walk
from tests.support.ranks import on_ranks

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
