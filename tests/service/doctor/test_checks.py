"""The doctor's judgements of what can't be planted on one machine's CPUs, and its work on real ranks."""

import json
import os
import threading
from contextlib import ExitStack
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import version

import pytest
import torch

from swag_dist.core.distributed.mesh import Mesh
from swag_dist.core.store.documents import read_json, write_json
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder
from swag_dist.errors import LostWorkerError
from swag_dist.service.doctor import storage
from swag_dist.service.doctor.collectives import check_speeds, check_transport, suspects
from swag_dist.service.doctor.rehearsal import rehearse
from swag_dist.service.doctor.tiny_job import posterior_error, tiny_config, train_tiny_chains
from swag_dist.service.machines import (
    Machine,
    Reach,
    check_locked_memory,
    check_shared_memory,
    check_versions,
    this_machine,
)
from swag_dist.service.workers.connection import Connection
from swag_dist.training.config.sections.scaling import ScalingConfig
from swag_dist.training.config.stored import folder_of
from swag_dist.training.sources import open_data
from tests.support.ranks import on_ranks
from tests.support.runs import CNN, cli, on_datasets, small

SOUND = Machine({"torch": "2.13.0"}, "580.65", 8 << 30, None, ("mlx5_0",), True)


def test_this_machine_has_the_versions_that_it_runs():
    assert this_machine().versions["torch"] == torch.__version__.partition("+")[0]


def test_the_version_that_few_nodes_have_is_the_wrong_one_even_on_the_head():
    older = replace(SOUND, versions={"torch": "2.12.0"})
    (finding,) = check_versions(older, {"a": SOUND, "b": SOUND})
    assert (
        finding.has_failed and "2.12.0 on the node that leads the job, but 2.13.0" in finding.text
    )
    (finding,) = check_versions(SOUND, {"a": SOUND, "b": replace(SOUND, driver="590.1")})
    assert not finding.has_failed and "580.65, 590.1" in finding.text


def test_docker_s_shared_memory_fails_only_with_nccl():
    nodes = {"a": SOUND, "b": replace(SOUND, shared_bytes=64 << 20)}
    assert [check_shared_memory(nodes, reach).status for reach in Reach] == [
        "warning",
        "FAILED",
        "FAILED",
    ]
    assert "67 MB on b." in check_shared_memory(nodes, Reach.ONE_NODE).text


def test_little_locked_memory_fails_only_where_nccl_would_use_rdma():
    nodes = {"a": SOUND, "b": replace(SOUND, locked_bytes=8 << 20)}
    assert [check_locked_memory(nodes, reach).has_failed for reach in Reach] == [False, False, True]
    assert "on b," in check_locked_memory(nodes, Reach.SEVERAL_NODES).text
    assert not check_locked_memory(
        {"b": replace(nodes["b"], may_use_rdma=False)}, Reach.SEVERAL_NODES
    ).has_failed


def test_a_node_that_hangs_on_the_storage_is_named(tmp_path, monkeypatch):
    def on_each_node(function, cuda):
        return {"a": function()}, {
            "b": "No answer came within 180 s",
            "c": "No module named 'pyarrow'",
        }

    monkeypatch.setattr(storage, "on_each_node", on_each_node)
    (finding,) = storage.check_storage(Location.of(tmp_path / "scratch"), False, ["c"], timed=False)
    assert finding.has_failed and finding.text == "On b: No answer came within 180 s."


@pytest.mark.parametrize(
    ("networks", "nodes", "fails"),
    [
        ("Socket", {"a": SOUND, "b": SOUND}, True),
        ("IB", {"a": SOUND, "b": SOUND}, False),
        ("Socket", {"a": SOUND}, False),
        ("Socket", dict.fromkeys("ab", replace(SOUND, rdma=())), False),
    ],
)
def test_sockets_fail_only_between_nodes_with_a_faster_network(networks, nodes, fails):
    assert check_transport(Connection(16, 1.0, "NCCL", networks), nodes).has_failed == fails


def test_a_worker_is_slow_only_if_it_lags_in_every_turn():
    findings = check_speeds([[9, 10, 9], [3, 10, 3], [4, 5, 4], [10, 9, 10], [9, 9, 9]], "abcde")
    assert ["rank 2 on c" in finding.text for finding in findings if finding.has_failed] == [True]


@pytest.mark.parametrize(
    ("groups", "named"),
    [([[2], [1, 2], [2, 3]], [2]), ([[1, 2], [2, 3]], [2]), ([[0, 1]], [0, 1])],
)
def test_a_wrong_sum_is_traced_to_the_fewest_ranks_that_explain_it(groups, named):
    assert suspects(groups) == named


def interrupted_and_resumed(folder):
    world = Mesh.create().world
    config = tiny_config(Location.of(folder), ScalingConfig(workers=world.size))
    world.first(lambda: open_data(config) and None)
    with pytest.raises(LostWorkerError):
        train_tiny_chains(open_data(config), cuda=False)
    train_tiny_chains(open_data(config), cuda=False)
    return folder_of(config)


@pytest.mark.parametrize("ranks", [1, pytest.param(4, marks=pytest.mark.long)])
def test_the_tiny_job_agrees_with_float64_unless_an_iterate_was_another(tmp_path, ranks):
    run = on_ranks(ranks, interrupted_and_resumed, tmp_path)[0]
    assert posterior_error(run) < 1e-5
    first, second = (
        run.root / "witness/chain1" / name for name in (run.root / "witness/chain1").children()[:2]
    )
    write_json(first, read_json(second))
    assert posterior_error(run) > 1e-3


def rehearsed(config, folder):
    run, world = RunFolder(Location.of(folder)), Mesh.create().world
    world.first(lambda: open_data(config) and None)
    rehearse(open_data(config), run, cuda=False)
    return read_json(run.root / "measured.json") if world.rank == 0 else None


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (2, CNN | {"swag.chains": 2, "baselines.methods": ["sgd"]}),
        (2, {"scaling.sharding": "fsdp"}),
        (1, {"swag.mode": "folds", "swag.chains": 3}),
        (1, None),
    ],
)
def test_a_rehearsal_trains_and_evaluates_the_job_and_scales_to_its_length(
    images, tmp_path, ranks, changes
):
    longer = {"train.epochs": 4000, "swag.start_epoch": 2000}
    config = (
        on_datasets(tmp_path, longer)
        if changes is None
        else small(images, tmp_path, changes | longer)
    )
    measured = on_ranks(ranks, rehearsed, config, tmp_path / "rehearsal")[0]
    steps = 4000 * (open_data(config).epoch_examples // config.train.batch_size)
    assert measured["training"] > steps / 2 * measured["step"] > 0 and measured["evaluation"] > 0
    assert (measured["baselines"] > 0) == bool(config.baselines.methods)
    assert 0 < measured["waiting_share"] < 1 and measured["host_bytes"] > 1e8
    assert not folder_of(config).root.exists()


def test_submit_names_both_versions_of_ray(tmp_path):
    class Dashboard(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"version": "4", "ray_version": "2.55.0"}).encode())

    with HTTPServer(("127.0.0.1", 0), Dashboard) as server, ExitStack() as stack:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        stack.callback(server.shutdown)
        env = os.environ | {"RAY_AUTH_TOKEN": "any"}
        output = cli(
            "submit", "--address", address, "train", "digits", cwd=tmp_path, env=env, fails=True
        )
    assert f"runs Ray 2.55.0, but this swag-dist has Ray {version('ray')}." in output
