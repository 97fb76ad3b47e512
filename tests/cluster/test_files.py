"""What can be checked of the deployment files without their platforms."""

import shlex
import subprocess

import pytest
import yaml
from ray.autoscaler._private.util import validate_config

from swag_dist.config.load import load_config
from swag_dist.config.machine import check_workers
from tests.support.runs import ROOT

pytestmark = pytest.mark.cluster


def read(path):
    return yaml.safe_load((ROOT / path).read_text())


def test_the_launcher_file_fits_ray_s_schema():
    config = read("cluster/launcher-aws.yaml")
    validate_config(config | {"cluster_synced_files": []})  # which `ray up` fills in
    assert config["head_node_type"] in config["available_node_types"]


def test_the_slurm_script_passes_shellcheck():
    assert subprocess.run(["shellcheck", ROOT / "cluster/slurm.sh"]).returncode == 0


def test_the_rayjob_has_the_cluster_s_spec_and_a_valid_command():
    job, cluster = read("cluster/rayjob.yaml")["spec"], read("cluster/raycluster.yaml")["spec"]
    assert job["rayClusterSpec"] == cluster
    assert f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
    _, _, name, *overrides = shlex.split(job["entrypoint"])
    check_workers(load_config(name, overrides), 16)


def test_compose_publishes_on_loopback_only():
    ports = [
        port
        for service in read("docker/compose.yaml")["services"].values()
        for port in service.get("ports", [])
    ]
    assert len(ports) == 3 and all(port.startswith("127.0.0.1:") for port in ports)
