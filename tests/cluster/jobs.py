"""Starts jobs in the background, and follows them."""

import subprocess
from contextlib import contextmanager, suppress

import psutil

from swag_dist import Posterior
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import read_if_present
from tests.support.servers import free_port, kill_tree, wait_for


@contextmanager
def started(command, log, env=None):
    with open(log, "a") as file:
        process = subprocess.Popen(
            list(map(str, command)), stdout=file, stderr=file, start_new_session=True, env=env
        )
    try:
        yield process
    finally:
        kill_tree(process.pid)
        process.wait()


def reach(storage, epoch):
    wait_for(lambda: len(read_if_present(Location.of(storage / "job/history.json"), [])) >= epoch)


def all_end(processes, seconds=60):
    def running(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != "zombie"

    wait_for(lambda: not any(map(running, processes)), seconds)


def torchrun(ranks=2):
    where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["torchrun", f"--nproc-per-node={ranks}", *where, "-m", "swag_dist"]


def assert_each_collection_counted_once(run):
    history = read_if_present(Location.of(run) / "history.json")
    assert [row["collections"] for row in history] == [0] * 4 + list(range(1, 9))
    assert Posterior.load((Location.of(run) / "posterior").uri, chain=0).count == 8
