"""`doctor` on the loopback cluster, whose second node gets the faults that a file names."""

import os
import re
from itertools import chain
from urllib.parse import parse_qs, urlsplit

import pytest

from swag_dist.core.store.location import Location
from tests.support.runs import cli
from tests.support.servers import free_port

pytestmark = pytest.mark.cluster

# Python runs this as it starts, in each of the cluster's processes. The second node has its jobs' files in runtime1.
PLANTING = """
import os, sys, threading, time
from pathlib import Path

here = Path(__file__).parent
faults = (here / "faults").read_text().split() if "runtime1" in os.environ.get("PYTHONPATH", "") else []
if "storage" in faults:
    os.environ["AWS_ENDPOINT_URL"] = "http://127.0.0.1:1"
    os.environ["AWS_MAX_ATTEMPTS"] = "1"
if "versions" in faults:
    sys.path.insert(0, str(here / "older"))

def in_a_worker():
    while not getattr(sys.modules.get("swag_dist.service.doctor.collectives"), "check_collectives", None):
        time.sleep(0.02)
    if "collectives" in faults:
        import torch.distributed as dist
        real = dist.all_reduce

        def all_reduce(tensor, *arguments, **options):
            tensor[-1] += len(tensor) > 1000  # what it sends is wrong, so all ranks get a wrong sum
            return real(tensor, *arguments, **options)

        dist.all_reduce = all_reduce
    while "speed" in faults:  # this takes the interpreter away from the worker
        pass

if {"collectives", "speed"} & set(faults):
    threading.Thread(target=in_a_worker, daemon=True).start()
"""
FAULTS = ["storage", "MLflow", "versions", "speed", "collectives"]


@pytest.fixture(scope="module")
def planted(tmp_path_factory, s3):
    folder = tmp_path_factory.mktemp("planted")
    (folder / "sitecustomize.py").write_text(PLANTING)
    (folder / "faults").write_text("")
    (folder / "older/torch-2.11.0.dist-info").mkdir(parents=True)
    (folder / "older/torch-2.11.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.11.0\n")
    (endpoint,) = parse_qs(urlsplit(s3("")).query)["endpoint_override"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        patch.setenv("AWS_ENDPOINT_URL", f"http://{endpoint}")
        yield folder / "faults"


@pytest.fixture
def with_faults(planted, cluster, mlflow_server):
    """Runs a command on the cluster, and returns its output and its lines by their status."""

    def run(faults, command, *arguments, fails):
        planted.write_text(" ".join(faults))
        uri = f"http://127.0.0.1:{free_port()}" if "MLflow" in faults else mlflow_server[0]
        settings = ["run.storage=s3://bucket/doctor?region=us-east-1", f"tracking.uri={uri}"]
        output = cli(command, "--address", cluster["submit_to"], *arguments, *settings, fails=fails)
        print(output)
        lines = {}
        for status, check, text in re.findall(
            r"(?m)^(ok|warning|FAILED|skipped) +(.{15})(.*)", output
        ):
            lines.setdefault(status, {})[check.strip()] = text
        return output, lines

    return run


def test_a_sound_cluster_passes_and_a_job_is_estimated_and_nothing_is_left(with_faults, job, s3):
    _, lines = with_faults([], "doctor", job, fails=False)
    assert {"versions", "storage", "MLflow", "collectives", "speed", "tiny job"} < lines[
        "ok"
    ].keys()
    assert "all-reduce of 2 ranks" in lines["ok"]["network"] and "gloo" in lines["ok"]["network"]
    assert {"steps", "memory", "time", "space"} < lines["ok"].keys()
    assert not [name for name in Location.of(s3("doctor")).files() if not name.startswith("_data")]


@pytest.mark.slow
@pytest.mark.parametrize("faults", [FAULTS, *([fault] for fault in FAULTS)], ids="+".join)
def test_each_planted_fault_is_named_with_its_node_and_nothing_else_is(with_faults, faults):
    _, lines = with_faults(faults, "doctor", fails=True)
    failed = lines["FAILED"]
    assert failed.keys() == set(faults)
    named = [re.findall(r"node (\w{8})\)", failed[fault]) for fault in faults if fault != "MLflow"]
    assert all(len(nodes) == 1 for nodes in named) and len(set(chain(*named))) <= 1
    assert "torch is 2.11.0 on" in failed.get("versions", "torch is 2.11.0 on")
    assert ("tiny job" in lines.get("skipped", ())) == bool(
        {"storage", "collectives"} & set(faults)
    )


def test_submit_starts_no_job_on_a_cluster_that_fails_a_quick_check(with_faults, job, cluster):
    output, lines = with_faults(["versions", "MLflow"], "submit", "train", job, fails=True)
    assert list(lines["FAILED"]) == ["versions"] and "MLflow" in lines["warning"]
    assert "--no-checks" in output
    assert "Nothing has been submitted" in cli("jobs", "list", "--address", cluster["submit_to"])
