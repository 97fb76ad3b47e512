"""`cluster/slurm.sh` on a real Slurm of two nodes. Debian 12 has 22.05, with its change to `srun`."""

import os
import re
import shutil

import pytest

from tests.cluster.jobs import assert_each_collection_counted_once
from tests.support.hosts import hosts
from tests.support.runs import ROOT

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("slurmctld"), reason="needs slurmctld and slurmd"),
    pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores"),
]

CONFIG = """
ClusterName=test
SlurmctldHost=first
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ReturnToService=2
SlurmdParameters=config_overrides
StateSaveLocation={private}/state
SlurmdSpoolDir={private}/spool
SlurmctldPidFile={private}/slurmctld.pid
SlurmdPidFile={private}/slurmd.pid
NodeName=first,second CPUs={cpus}
PartitionName=all Nodes=ALL Default=YES
"""


def test_a_job_runs_on_two_nodes_and_each_has_the_cpus_that_were_asked_for(job, tmp_path):
    with hosts(tmp_path, "first", "second") as nodes:
        first = nodes[0]
        (tmp_path / "slurm.conf").write_text(
            CONFIG.format(private=first.private, cpus=os.cpu_count())
        )
        for node in nodes:
            node.env["SLURM_CONF"] = str(tmp_path / "slurm.conf")
            node.run("mkdir", "state", "spool")
        first.start("slurmctld", "slurmctld", "-D", until="Running as primary")
        for node in nodes:
            node.start("slurmd", "slurmd", "-D", until="started on")
        script = (ROOT / "cluster/slurm.sh").read_text().replace("#SBATCH --gpus-per-node=8\n", "")
        (tmp_path / "slurm.sh").write_text(script)
        for rank in (0, 1):
            (tmp_path / f"{rank}-train").write_text(
                "import os; print('cores', len(os.sched_getaffinity(0)))"
            )
        settings = [
            f"run.storage={tmp_path}",
            f"model.args.orders={tmp_path}",
            "model.args.pause=0",
        ]
        settings += ["scaling.cpus_per_worker=1.5", "tracking.enabled=false"]  # one worker a node
        sbatch = ["sbatch", "--wait", "--cpus-per-task=2", f"--output={tmp_path / 'out'}"]
        client, log = first.start("sbatch", *sbatch, tmp_path / "slurm.sh", "train", job, *settings)
        assert client.wait(600) == 0, log.read_text() + (tmp_path / "out").read_text()
    logs = [(tmp_path / f"job/logs/rank-{rank}.log").read_text() for rank in (0, 1)]
    assert {re.search(r"process \d+ on (\w+)", log)[1] for log in logs} == {"first", "second"}
    assert all(int(re.search(r"cores (\d+)", log)[1]) >= 2 for log in logs)
    assert_each_collection_counted_once(tmp_path / "job")
