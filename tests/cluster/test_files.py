"""The deployment files, held to the rules of the systems that read them."""

import json
import os
import re
import shlex
import subprocess
import venv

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


def test_the_launcher_starts_both_kinds_of_node_in_the_guide_s_network(tmp_path, monkeypatch):
    """AWS is an emulator in this process."""
    import boto3
    import moto
    from ray.autoscaler._private.aws.config import bootstrap_aws
    from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

    monkeypatch.setenv("HOME", str(tmp_path))  # the launcher writes a key there
    guide = (ROOT / "docs/guides/clusters.md").read_text()
    with moto.mock_aws():
        ec2, iam = boto3.client("ec2", "us-east-1"), boto3.client("iam", "us-east-1")
        for name in re.search("for name in (.*); do", guide)[1].split():
            iam.create_instance_profile(InstanceProfileName=name)
        vpc = ec2.create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
        group = ec2.create_security_group(GroupName="g", Description="g", VpcId=vpc)["GroupId"]
        ids = {"SECURITY_GROUP": group, "IMAGE_ID": ec2.describe_images()["Images"][0]["ImageId"]}
        for index, name in enumerate(("HEAD_SUBNET", "GPU_SUBNET")):
            subnet = ec2.create_subnet(VpcId=vpc, CidrBlock=f"10.0.{index}.0/24")
            ids[name] = subnet["Subnet"]["SubnetId"]
        mapped = re.findall(r"--subnet-id (\w+) --map-public-ip-on-launch", guide)
        for name in ("HEAD_SUBNET", *mapped):
            ec2.modify_subnet_attribute(SubnetId=ids[name], MapPublicIpOnLaunch={"Value": True})
        text = (ROOT / "cluster/launcher-aws.yaml").read_text()
        text = re.sub("|".join(ids), lambda found: ids[found[0]], text)
        config = bootstrap_aws(prepare_config(yaml.safe_load(text)))
        provider = AWSNodeProvider(config["provider"], config["cluster_name"])
        for node_type in config["available_node_types"].values():
            provider.create_node(node_type["node_config"], {}, 1)
        started = {
            node["InstanceType"]: node
            for reservation in ec2.describe_instances()["Reservations"]
            for node in reservation["Instances"]
        }
    head, gpu = started["m6i.2xlarge"], started["p4d.24xlarge"]
    assert (head["SubnetId"], gpu["SubnetId"]) == (ids["HEAD_SUBNET"], ids["GPU_SUBNET"])
    cards = [card for node in (head, gpu) for card in node["NetworkInterfaces"]]
    assert {card["Groups"][0]["GroupId"] for card in cards} == {group}


def test_the_image_for_efa_has_the_cuda_runtime_under_the_plugin_s_name(tmp_path):
    folder = re.search(r'if \[ -n "\$EFA" \]; then link-cudart (\S+);', DOCKERFILE)[1]
    assert folder in IMAGE_ENV["LD_LIBRARY_PATH"].split(":")
    venv.create(tmp_path)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    (runtime := packages / "nvidia/cu13/lib/libcudart.so.13").parent.mkdir(parents=True)
    script = [ROOT / "docker/link-cudart", tmp_path / "linked"]
    env = os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    refused = subprocess.run(script, env=env, capture_output=True, text=True)
    assert refused.returncode and "needs a CUDA build of torch" in refused.stderr
    runtime.touch()
    subprocess.run(script, env=env, check=True)
    assert (tmp_path / "linked/libcudart.so").resolve() == runtime.resolve()


def test_the_rdma_patch_grants_the_capability_with_which_the_image_lifts_the_limit():
    patch = {
        change["path"].split("/")[-1]: change["value"] for change in read("cluster/rdma-patch.yaml")
    }
    capability, program = re.search(r"setcap cap_(\w+)=ep (\S+)", DOCKERFILE).groups()
    assert patch["securityContext"]["capabilities"]["add"] == [capability.upper()]
    (script,) = patch["args"]
    assert f"docker/{script} " in DOCKERFILE and program in (ROOT / "docker" / script).read_text()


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
    scripts = [
        ROOT / "cluster/slurm.sh",
        *(ROOT / "docker" / name for name in ("restart-ray", "link-cudart", "lift-memlock")),
    ]
    assert subprocess.run(["shellcheck", *scripts]).returncode == 0


def test_compose_publishes_on_loopback_only():
    services = read("docker/compose.yaml")["services"].values()
    hosts = {port.split(":")[0] for service in services for port in service.get("ports", [])}
    assert hosts == {"127.0.0.1"}
