"""Real servers on loopback, each ended by its own process id."""

import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import psutil


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def kill_tree(pid):
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def serving(command, url, env=None):
    def answers():
        assert server.poll() is None, f"{command} ended"
        with suppress(OSError), urllib.request.urlopen(url, timeout=5):
            return True
        return False

    server = subprocess.Popen(list(map(str, command)), env=env, stdout=subprocess.DEVNULL)
    try:
        wait_for(answers)
        yield server
    finally:
        kill_tree(server.pid)
        server.wait()
