from types import SimpleNamespace

import pytest
import torch

from swag_dist import SwagError
from swag_dist.service.jobs import plan as plans
from swag_dist.service.ray import capacity
from swag_dist.training.config.load import examples, load_config
from swag_dist.training.sources import open_data
from tests.support.runs import small


@pytest.fixture
def one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=8e10)
    )
    monkeypatch.setattr(capacity, "gpu_count", lambda: 1)
    monkeypatch.setattr(capacity, "is_embedded", lambda: True)


def plan_of(images, folder, changes):
    config = small(images, folder, changes)
    return plans.make_plan(config, open_data(config))


def test_on_one_gpu_two_workers_become_one_and_two_chains_share_it(one_gpu, images, tmp_path):
    plan = plan_of(images, tmp_path, {"scaling.device": "auto", "scaling.workers": 2})
    assert plan.check_this_machine(2, 2, may_shrink=True)
    for name in examples():
        config = load_config(name, ["data.source=any", "scaling.device=auto"])
        needs = capacity.Needs.of(config, cuda=True)
        assert needs.least == needs.most == min(config.swag.chains, config.scaling.workers)
        assert 0.9 < needs.most * needs.bundle["GPU"] <= 1
    with pytest.raises(SwagError, match="needs 2 GPUs"):
        plan_of(images, tmp_path, {"scaling.device": "cuda"}).check_this_machine(
            2, 2, may_shrink=True
        )


def test_offloaded_columns_must_fit_in_the_host_s_memory(one_gpu, images, tmp_path, monkeypatch):
    large = {"model.args.hidden": [20_000] * 2, "swag.max_rank": 20, "scaling.device": "cuda"}
    monkeypatch.setattr(plans, "memory_bytes", lambda: 16e9)
    assert plan_of(images, tmp_path, large).check_this_machine(1, 1, may_shrink=False)
    plan = plan_of(images, tmp_path, large | {"swag.offload": True})
    with pytest.raises(SwagError, match=r"host memory, 33\.7 GB of it for swag\.offload"):
        plan.check_this_machine(1, 1, may_shrink=False)
