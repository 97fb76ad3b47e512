"""The deployment files, held to the rules of the systems that read them."""

import json
import re
import shlex
import subprocess

import psutil
import pytest
import yaml
from ray.autoscaler._private.auth_token import AUTH_TOKEN_REMOTE_PATH
from ray.autoscaler._private.docker import docker_start_cmds
from ray.autoscaler._private.util import prepare_config, validate_config

from swag_dist.service.ray.cluster import loopback, private_home
from swag_dist.training.config.load import load_config
from swag_dist.training.config.machine import check_workers
from tests.cluster.jobs import all_end
from tests.support.runs import ROOT
from tests.support.servers import free_port, kill_tree

pytestmark = pytest.mark.cluster

DOCKERFILE = (ROOT / "docker/Dockerfile").read_text().replace("\\\n", " ")
IMAGE_ENV = dict(
    pair.split("=", 1)
    for line in re.findall("(?m)^ENV (.*)", DOCKERFILE)
    for pair in shlex.split(line)
)


def read(path):
    return yaml.safe_load((ROOT / path).read_text())


def test_the_launcher_mounts_the_token_where_the_image_s_user_looks_and_shows_it_the_gpus():
    config = prepare_config(read("cluster/launcher-aws.yaml"))
    validate_config(config)
    home, docker = IMAGE_ENV.get("HOME", "/root"), config["docker"]  # as the launcher finds it
    options = docker["run_options"] + docker["worker_run_options"]
    mounts = {AUTH_TOKEN_REMOTE_PATH: ""}
    command = docker_start_cmds("ubuntu", "image", mounts, "name", options, "c", home, "docker")
    user = re.search(r"useradd --create-home --uid 1000 (\w+)", DOCKERFILE)[1]
    assert f":/home/{user}/.ray/auth_token " in command and "nofile=65536" in command
    assert IMAGE_ENV["NVIDIA_VISIBLE_DEVICES"] == "all" and "--gpus=all" in command


def test_the_head_s_policy_lets_it_pass_on_the_workers_role():
    nodes = read("cluster/launcher-aws.yaml")["available_node_types"]
    statements = json.loads((ROOT / "cluster/aws-head-policy.json").read_text())["Statement"]
    (passed,) = [
        statement["Resource"] for statement in statements if statement["Action"] == "iam:PassRole"
    ]
    assert passed.endswith("role/" + nodes["gpu"]["node_config"]["IamInstanceProfile"]["Name"])


def test_the_launcher_takes_the_efa_cards_in_the_head_s_security_group():
    from ray.autoscaler._private.aws.config import _configure_from_network_interfaces

    config = _configure_from_network_interfaces(prepare_config(read("cluster/launcher-aws.yaml")))
    head, gpu = (
        config["available_node_types"][node_type]["node_config"] for node_type in ("head", "gpu")
    )
    assert set(gpu["SecurityGroupIds"]) == set(head["SecurityGroupIds"]) and gpu["Placement"]


def test_the_rdma_patch_adds_to_parts_that_the_cluster_has():
    for change in read("cluster/rdma-patch.yaml"):
        part = read("cluster/raycluster.yaml")
        for key in change["path"].split("/")[1:-1]:
            part = part[int(key) if key.isdigit() else key]
        assert isinstance(part, dict)


@pytest.mark.parametrize(
    ("resolved", "chosen"), [("127.0.1.1", "10.0.0.5"), ("fe80::1 10.1.0.7", "10.1.0.7")]
)
def test_slurm_s_head_never_advertises_a_loopback_address(resolved, chosen):
    lines = re.findall("(?m)^(?:addresses|head)=.*", (ROOT / "cluster/slurm.sh").read_text())
    hostname = (
        f'hostname() {{ [[ $1 == --ip-address ]] && echo "{resolved}" || echo "10.0.0.5 "; }}'
    )
    script = "\n".join(["set -euo pipefail", hostname, *lines, 'echo "$head"'])
    assert subprocess.check_output(["bash", "-c", script], text=True).split() == [chosen]


def test_the_launcher_s_start_command_can_be_run_again(tmp_path):
    commands = read("cluster/launcher-aws.yaml")
    script = commands["head_start_ray_commands"][0].split()[0]
    start = [ROOT / "docker" / script, "--head", f"--port={free_port()}", "--num-cpus=0"]
    families = []
    try:
        for _ in range(2):
            with loopback(), private_home(str(tmp_path)):
                subprocess.run([*start, "--include-dashboard=false"], check=True, timeout=200)
            node = psutil.Process(int((tmp_path / ".ray-node.pid").read_text()))
            families.append([node, *node.children()])
        all_end(families[0])
        assert {"raylet", "gcs_server"} <= {process.name() for process in families[1]}
    finally:
        for family in families:
            for process in filter(psutil.Process.is_running, family):
                kill_tree(process.pid)


def test_kuberay_s_own_containers_get_the_token_and_our_version_of_ray():
    """KubeRay 1.6 gives its init container, autoscaler and submitter a token only by `authOptions`.

    The init container copies the Ray container's `env`, but not its `envFrom`.
    """
    spec = read("cluster/raycluster.yaml")["spec"]
    assert IMAGE_ENV["RAY_AUTH_MODE"] == spec["authOptions"]["mode"] == "token"
    guide = (ROOT / "docs/guides/clusters.md").read_text()
    assert re.search(f"secret generic {spec['authOptions']['secretName']} .*=auth_token=", guide)
    assert f"ray=={spec['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()


def test_the_rayjob_has_the_cluster_s_spec_and_keeps_its_gpus_busy():
    job, cluster = read("cluster/rayjob.yaml")["spec"], read("cluster/raycluster.yaml")["spec"]
    assert job["rayClusterSpec"] == cluster
    _, _, name, *overrides = shlex.split(job["entrypoint"])
    config = load_config(name, overrides)
    check_workers(config, config.scaling.workers)
    sharing = config.scaling.workers // (config.swag.chains if config.independent else 1)
    assert config.train.batch_size // sharing >= 32 and config.scaling.device == "cuda"


def test_the_shell_scripts_pass_shellcheck():
    scripts = [ROOT / "cluster/slurm.sh", ROOT / "docker/restart-ray"]
    assert subprocess.run(["shellcheck", *scripts]).returncode == 0


def test_compose_publishes_on_loopback_only():
    services = read("docker/compose.yaml")["services"].values()
    hosts = {port.split(":")[0] for service in services for port in service.get("ports", [])}
    assert hosts == {"127.0.0.1"}
