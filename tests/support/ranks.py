"""Runs a function on real ranks, with the device and the backend of `devices.py`."""

import multiprocessing
import os
import queue
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.support import devices

# Ranks fork from a server that has the slow imports behind it, so a test starts in milliseconds.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])


def _main(rank, size, folder, done, function, args):
    try:
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", "lo")
        torch.set_num_threads(1)
        devices.join(
            rank, size, init_method=f"file://{folder}/store", timeout=timedelta(seconds=120)
        )
        torch.save(function(*args), f"{folder}/{rank}.pt")
        dist.barrier()
        done.put(None)
    except BaseException:
        done.put(f"rank {rank}:\n{traceback.format_exc()}")


def on_ranks(size, function, *args):
    """Return what the module-level `function(*args)` returns on each of `size` ranks."""
    done = _CONTEXT.Queue()
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            _CONTEXT.Process(target=_main, args=(rank, size, folder, done, function, args))
            for rank in range(size)
        ]
        for rank in ranks:
            rank.start()
        try:
            waiting = size
            while waiting:
                try:
                    failure = done.get(timeout=0.5)
                except queue.Empty:
                    assert not any(rank.exitcode for rank in ranks), "a rank died"
                    continue
                assert failure is None, failure
                waiting -= 1
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
        return [
            torch.load(f"{folder}/{rank}.pt", "cpu", weights_only=False) for rank in range(size)
        ]
