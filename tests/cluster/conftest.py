"""A real S3 server, MLflow server and two-node Ray cluster, all on loopback."""

import json
import os
import secrets
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from pyarrow import fs

from tests.support.runs import ROOT
from tests.support.servers import free_port, kill_tree, serving

RAY_AGENT_PORT = 52365  # Ray's default

# Slow enough in training for a test to strike at a chosen epoch. A test makes something happen on a
# rank by writing Python to `orders/RANK-train` or `orders/RANK-eval`, which is run once.
MODEL = """
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

class Net(nn.Sequential):
    def __init__(self, pause=0.0, fail=False, orders=None, pause_below=99):
        super().__init__(nn.Flatten(), nn.Linear(36, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 3))
        self.pause, self.fail, self.orders, self.pause_below = pause, fail, orders, pause_below

    def forward(self, x):
        if self.fail:
            raise KeyError("the user's own mistake")
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        order = Path(self.orders or "none", f"{rank}-{'train' if self.training else 'eval'}")
        if self.orders and order.exists():
            code = order.read_text()
            order.unlink()
            exec(code)
        time.sleep(self.pause * self.training * (ranks < self.pause_below))
        return super().forward(x.mean(1) if x.shape[1] == 3 else x)
"""
CALLBACK = """
import json, os
from ray.train import UserCallback

class Note(UserCallback):
    def after_report(self, run_context, metrics, checkpoint):
        with checkpoint.as_directory() as folder:
            pointer = json.load(open(f"{folder}/swag-dist.json"))
        with open(os.path.dirname(pointer["run"]) + "/reports.jsonl", "a") as file:
            print(json.dumps(metrics[0] | {"there": os.path.exists(pointer["checkpoint"])}), file=file)
"""
CONFIG = """
model: {name: "paced:Net", args: {pause: 0.03}}
train: {epochs: 12, batch_size: 32}
swag: {start_epoch: 4, max_rank: 4}
evaluate: {num_samples: 3, scales: []}
scaling: {workers: 2}
tracking: {log_model: false}
"""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Two halves run side by side. Clusters that take Ray's default ports are all in one."""
    default_ports = {
        "test_submit.py",
        "test_service.py",
        "test_sweeps.py",
        "test_autoscaling.py",
        "test_files.py",
    }
    for item in items:
        if item.get_closest_marker("cluster"):
            item.add_marker(
                pytest.mark.xdist_group("ports" if item.path.name in default_ports else "rest")
            )


@pytest.fixture(scope="session", autouse=True)
def environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", secrets.token_hex(16))
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        yield


@pytest.fixture(scope="session")
def job(tmp_path_factory, images):
    """A config with the user's model beside it."""
    folder = tmp_path_factory.mktemp("job")
    (folder / "paced.py").write_text(MODEL)
    (folder / "noting.py").write_text(CALLBACK)
    (folder / "job.yaml").write_text(f"{CONFIG}data: {{source: {images}}}\n")
    return folder / "job.yaml"


@pytest.fixture(scope="session")
def s3(environment):
    """Gives the URI of a path in a bucket."""
    port = free_port()
    with serving(
        [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port],
        f"http://127.0.0.1:{port}",
    ):
        options = {
            "endpoint_override": f"127.0.0.1:{port}",
            "scheme": "http",
            "region": "us-east-1",
        }
        fs.S3FileSystem(allow_bucket_creation=True, **options).create_dir("bucket")
        yield lambda path: f"s3://bucket/{path}?" + "&".join(f"{k}={v}" for k, v in options.items())


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    """Gives the server's URL and its process."""
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--workers",
        1,
        "--host",
        "127.0.0.1",
        "--port",
        port,
    ]
    command += [
        "--backend-store-uri",
        f"sqlite:///{folder}/db",
        "--artifacts-destination",
        folder / "artifacts",
    ]
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with serving(command, f"http://127.0.0.1:{port}/health", env) as server:
        yield f"http://127.0.0.1:{port}", server


@pytest.fixture(scope="module")
def agent_port_in_use():
    """As on a machine where another Ray runs, such as the one that `swag-dist train` starts."""
    with socket.socket() as holder:
        with suppress(OSError):  # one does
            holder.bind(("127.0.0.1", RAY_AGENT_PORT))
            holder.listen()
        yield


@pytest.fixture(scope="module")
def cluster(environment, agent_port_in_use, tmp_path_factory):
    command = [sys.executable, ROOT / "cluster/loopback.py", "--port", str(free_port())]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, cwd=tmp_path_factory.mktemp("head")
    ) as script:
        try:
            yield json.loads(next(line for line in script.stdout if line.startswith(b"{")))
            script.terminate()
            script.wait(60)
        finally:
            kill_tree(script.pid)
