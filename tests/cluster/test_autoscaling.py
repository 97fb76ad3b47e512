"""Clusters that start with no worker node, on Ray's own autoscaler and its fake node provider."""

import json
import os
import re
from contextlib import contextmanager

import pandas as pd
import psutil
import pytest
import torch
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FAKE_HEAD_NODE_TYPE,
    FakeMultiNodeProvider,
)

from swag_dist.service.ray.cluster import loopback, private_home
from swag_dist.training.config.stored import folder_of
from tests.cluster.jobs import assert_each_collection_counted_once, started
from tests.support.runs import cli, complete, small
from tests.support.servers import free_port, wait_for
from tests.training.data.test_webdataset import written

pytestmark = pytest.mark.cluster


@contextmanager
def autoscaling(folder, node, most, version=2):
    """Gives the environment of a job on it, and a function that counts its worker nodes.

    Ray's `AutoscalingCluster` isn't used, because it ends every Ray process on the machine.
    """
    address = f"127.0.0.1:{free_port()}"
    # By its class, because Ray's wheel lacks the defaults of the type `fake_multinode`.
    module = f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider"
    provider = {
        "type": "external",
        "module": module,
        "gcs_address": address,
        "launch_multiple": True,
    }
    provider |= dict.fromkeys(
        ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True
    )
    resources = node | {"object_store_memory": 100 << 20}
    config = {
        "cluster_name": "test",
        "max_workers": most,
        "provider": provider,
        "head_node_type": FAKE_HEAD_NODE_TYPE,
        "available_node_types": {
            FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "node": {
                "resources": resources,
                "node_config": {},
                "min_workers": 0,
                "max_workers": most,
            },
        },
        "auth": {},
        "docker": {},
        "file_mounts": {},
        "idle_timeout_minutes": 30,
        "upscaling_speed": 1.0,
    }
    for key in ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray"):
        config[f"{key}_commands"] = []
    config |= {"worker_start_ray_commands": [], "cluster_synced_files": []}
    (folder / "cluster.json").write_text(json.dumps(config))
    command = [
        "ray",
        "start",
        "--head",
        "--block",
        f"--port={address.split(':')[1]}",
        "--num-cpus=0",
    ]
    command += ["--include-dashboard=false", f"--object-store-memory={100 << 20}"]
    with loopback(), private_home(str(folder)):
        env = os.environ | {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    env |= {"RAY_enable_autoscaler_v2": str(version - 1), "PYTHONUNBUFFERED": "1"}
    env |= {"RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID, "RAY_NODE_TYPE_NAME": FAKE_HEAD_NODE_TYPE}
    command.append(f"--autoscaling-config={folder / 'cluster.json'}")
    with started(command, log := folder / "head.log", env) as head:
        wait_for(lambda: "Ray runtime started" in log.read_text() or head.poll() is not None)
        assert head.poll() is None, log.read_text()

        def nodes():
            family = psutil.Process(head.pid).children(recursive=True)
            return sum(process.name() == "raylet" for process in family) - 1

        yield os.environ | {"RAY_ADDRESS": address}, nodes


@pytest.mark.slow
def test_a_job_indexes_on_new_nodes_starts_with_the_least_and_grows(job, tmp_path):
    written(tmp_path / "shards", lambda x, y: {"png": x, "json": {"label": y}}, 480, 60)
    settings = [f"data.source={tmp_path}/shards/train-*.tar", "data.label=json.label"]
    settings += ["scaling.workers=3", "scaling.min_workers=1", "scaling.stall_seconds=40"]
    settings += ["model.args.pause=0.8", "model.args.pause_below=2", "tracking.enabled=false"]
    with autoscaling(tmp_path, {"CPU": 1}, most=2) as (env, nodes):
        output = cli("train", job, f"run.storage={tmp_path}", *settings, env=env)
        assert nodes() == 2
    order = "no GPU now.*Asked the cluster for 1 worker.*room for more workers.*2 of 3 workers"
    assert re.search(order, output, re.DOTALL), output
    assert_each_collection_counted_once(tmp_path / "job")


@pytest.mark.slow
def test_a_sweep_uses_nodes_that_arrive_later(job, tmp_path):
    settings = ["sweep.space={train.lr: [0.05, 0.02]}", "scaling.workers=1", "scaling.device=cpu"]
    with autoscaling(tmp_path, {"CPU": 1}, most=2, version=1) as (env, nodes):
        more = ["model.args.pause=0.15", "tracking.enabled=false"]
        cli("sweep", job, f"run.storage={tmp_path}", *settings, *more, env=env)
        assert nodes() == 2
    logs = [log.read_text().splitlines() for log in tmp_path.glob("job/trials/*/logs/rank-0.log")]
    assert len(logs) == 2 and max(log[0] for log in logs) < min(log[-1] for log in logs)  # times


def test_too_large_a_job_is_told_so_and_predict_scales_up(job, images, tmp_path):
    complete(config := small(images, tmp_path))
    predict = ["predict", folder_of(config).root, images, "--out", tmp_path / "p.csv", "--workers"]
    settings = ["scaling.workers=3", "scaling.wait_seconds=10", "tracking.enabled=false"]
    with autoscaling(tmp_path, {"CPU": 1}, most=2) as (env, nodes):
        output = cli("train", job, f"run.storage={tmp_path}", *settings, env=env, fails=True)
        assert "needs 3 workers with 1 CPU each, but the cluster has room for 0" in output
        assert nodes() == 0  # and none was paid for
        assert "Asked the cluster for 1 worker" in cli(*predict, 1, env=env)
    assert len(pd.read_csv(tmp_path / "p.csv")) == 301


@pytest.mark.skipif(torch.cuda.is_available(), reason="the node's GPU must be a pretence")
@pytest.mark.slow
def test_auto_asks_for_a_gpu_and_one_that_torch_can_t_see_is_an_error(job, tmp_path):
    with autoscaling(tmp_path, {"CPU": 2, "GPU": 2}, most=1) as (env, _):
        output = cli("train", job, f"run.storage={tmp_path}", env=env, fails=True)
    assert (
        "torch can't use the GPU that Ray offers" in output and "NVIDIA_VISIBLE_DEVICES" in output
    )
