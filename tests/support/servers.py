"""Real servers on loopback, each ended by its own process id."""

import http.client
import json
import socket
import subprocess
import time
import urllib.request
from contextlib import closing, contextmanager, suppress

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


def call(port, body=None, path="/predict", kind="application/json", token=None):
    """The status of a request to a served model, and its JSON or text."""
    headers = {"Content-Type": kind} | ({"Authorization": f"Bearer {token}"} if token else {})
    content = json.dumps(body).encode() if isinstance(body, dict) else body
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("GET" if body is None else "POST", path, content, headers)
        response = connection.getresponse()
        is_json, text = "json" in response.headers["Content-Type"], response.read().decode()
        return response.status, json.loads(text) if is_json else text
