import ipaddress
import json
import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from mlflow import MlflowClient

from swag_dist import Posterior, SwagError
from swag_dist.core.store import lease as leases
from swag_dist.core.store import location
from swag_dist.core.store.location import Location
from tests.cluster.jobs import all_end, reach, started, torchrun
from tests.support import dense
from tests.support.runs import cli

pytestmark = pytest.mark.cluster


def assert_same(a, b):
    for chain in (0, 1):
        ours, theirs = (Posterior.load(folder / "job/posterior", chain=chain) for folder in (a, b))
        for name in ("mean", "variance", "deviations"):
            assert torch.equal(getattr(ours, name), getattr(theirs, name))


def tracked(storage, uri):
    """The status, and the epochs logged."""
    client, note = MlflowClient(uri), json.loads((storage / "job/mlflow.json").read_text())
    (run,) = client.search_runs(["1"], f"tags.`swag_dist.run` = '{storage}/job'")
    assert run.info.run_id == note["run_id"]
    return run.info.status, sorted(
        m.step for m in client.get_metric_history(note["run_id"], "epoch/train_loss")
    )


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    """Two forked chains on an embedded Ray with the product's own settings alone, traced."""
    storage = tmp_path_factory.mktemp("unbroken")
    env = {
        k: v
        for k, v in os.environ.items()
        if not k.startswith(("RAY_", "MLFLOW_", "GLOO_", "AWS_", "DO_NOT"))
    }
    (storage / "home").mkdir()
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect", "-o", storage / "trace"]
    train = [
        "swag-dist",
        "train",
        job,
        "swag.chains=2",
        f"run.storage={storage}",
        "tracking.log_model=true",
    ]
    subprocess.run([*trace, *train], env=env | {"HOME": str(storage / "home")}, check=True)
    return storage


def test_an_embedded_run_connects_only_to_loopback_and_the_resolver(unbroken):
    calls = re.findall(r'htons\((\d+)\).*?"([0-9a-f.:]+)"', (unbroken / "trace").read_text())
    resolvers = re.findall(r"nameserver\s+(\S+)", Path("/etc/resolv.conf").read_text())
    outside = {
        (address, port)
        for port, address in calls
        if not ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
        and not (address in resolvers and port == "53")
    }
    assert len(calls) > 10 and not outside


def test_kill_9_before_at_and_after_the_fork_ends_bit_for_bit_with_one_mlflow_run(
    job, unbroken, mlflow_server, tmp_path
):
    settings = [
        "swag.chains=2",
        f"run.storage={tmp_path}",
        f"tracking.uri={mlflow_server[0]}",
        "checkpoint.every_steps=5",
    ]
    for epoch in (2, 4, 5, 9, None):  # collection starts, and the chains fork, after epoch 4
        with started(
            [*torchrun(), "train", job, *settings, "--no-ray"], tmp_path / "log"
        ) as process:
            if epoch:
                reach(tmp_path, epoch)
            else:
                assert process.wait() == 0, (tmp_path / "log").read_text()
    assert_same(unbroken, tmp_path)
    assert tracked(tmp_path, mlflow_server[0]) == ("FINISHED", list(range(1, 13)))


def test_on_ray_a_killed_worker_a_killed_driver_and_ctrl_c_lose_nothing(
    job, unbroken, mlflow_server, tmp_path
):
    uri, log = mlflow_server[0], tmp_path / "log"
    command = [
        "swag-dist",
        "train",
        job,
        "swag.chains=2",
        f"run.storage={tmp_path}",
        f"tracking.uri={uri}",
    ]
    command.append("model.args.pause=0.2")  # so that epochs are left after each blow
    with started(command, log) as driver:
        reach(tmp_path, 2)
        family = psutil.Process(driver.pid).children(recursive=True)
        next(p for p in family if "RayTrainWorker" in " ".join(p.cmdline())).kill()
        reach(tmp_path, 4)
        family = psutil.Process(driver.pid).children(recursive=True)
        workers = [p for p in family if "RayTrainWorker" in " ".join(p.cmdline())]
        driver.kill()
        all_end(workers)
        for process in family:  # some of Ray's idle agents take over a minute to notice
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert "A worker or its node was lost" in log.read_text()
    for stop in (signal.SIGINT, signal.SIGTERM):  # a terminal's, and `ray job stop`'s
        with started(command, log) as driver:
            reach(tmp_path, len(json.loads((tmp_path / "job/history.json").read_text())) + 1)
            family = psutil.Process(driver.pid).children(recursive=True)
            os.killpg(driver.pid, stop)  # to the group that we started
            assert driver.wait() == 130
            all_end(family)
        assert (
            tracked(tmp_path, uri)[0] == "KILLED" and "The same command resumes" in log.read_text()
        )
        assert not re.search("Traceback|SIGTERM received", log.read_text()), log.read_text()
    cli(*command[1:])
    assert_same(unbroken, tmp_path)
    assert tracked(tmp_path, uri) == ("FINISHED", list(range(1, 13)))


def test_a_hanging_mlflow_stalls_nothing_and_gets_the_run_later(job, mlflow_server, tmp_path):
    uri, server = mlflow_server
    family = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
    settings = [f"run.storage={tmp_path}", f"tracking.uri={uri}", "model.args.pause=0", "--no-ray"]
    try:
        for process in family:
            process.suspend()
        output = cli("train", job, *settings, env=os.environ | {"MLFLOW_HTTP_REQUEST_TIMEOUT": "2"})
    finally:
        for process in family:
            process.resume()
    assert "swag-dist sync" in output and (tmp_path / "job/report.html").exists()
    cli("sync", tmp_path / "job")
    assert tracked(tmp_path, uri) == ("FINISHED", list(range(1, 13)))


def test_on_s3_a_fault_at_each_write_leaves_a_snapshot_and_a_passing_fault_is_retried(
    s3, monkeypatch
):
    iterates, real = dense.walk(5, 4), location.shutil.copyfileobj
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    for failing, lasting in [
        *((n, True) for n in range(5)),
        (4, False),
    ]:  # mean, M2, column, rest, manifest
        model, uri, uploads, faults = dense.Bag((4,)), s3(f"fault-{failing}-{lasting}"), [], []
        swag = dense.fit(model, iterates[:4], 3)
        swag.save(uri)
        dense.assign(model, iterates[4])
        swag.collect()

        def upload(
            source, sink, size, failing=failing, lasting=lasting, uploads=uploads, faults=faults
        ):
            if not any(source is seen for seen in uploads):
                uploads.append(source)
            if uploads[failing : failing + 1] == [source] and (lasting or not faults):
                faults.append(source)
                raise OSError("connection reset")
            real(source, sink, size)

        with monkeypatch.context() as patch, suppress(SwagError):
            patch.setattr(location.shutil, "copyfileobj", upload)
            swag.save(uri)
        assert len(faults) == (location.ATTEMPTS if lasting else 1)
        dense.close(Posterior.load(uri).mean, iterates[: 4 if lasting else 5].mean(0))


def test_on_s3_a_live_lease_holds_and_a_silent_one_is_taken_over(s3, monkeypatch):
    folder = Location.of(s3("leased"))
    monkeypatch.setattr(leases, "_alive", lambda holder: None)  # as seen from another machine
    monkeypatch.setattr(leases, "EXPIRY_SECONDS", 2)
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.2)
    with leases.lease(folder), pytest.raises(SwagError, match="Another job"), leases.lease(folder):
        pass
    monkeypatch.setattr(leases, "RENEW_SECONDS", 60)
    with (
        leases.lease(folder) as stalled,
        leases.lease(folder),
        pytest.raises(SwagError, match="taken it over"),
    ):
        leases.check_held(folder, stalled)
