"""Hosts that share no folder and no loopback: two Ray nodes, and a third with S3 and MLflow."""

import json
import re
import sys

import pytest

from tests.cluster.conftest import CONFIG, MODEL
from tests.support.hosts import hosts
from tests.support.servers import wait_for

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

S3 = "endpoint_override=services:9000&scheme=http&region=us-east-1"

PREPARE = f"""
from pathlib import Path
from pyarrow import fs
options = dict(pair.split("=") for pair in {S3!r}.split("&"))
fs.S3FileSystem(allow_bucket_creation=True, **options).create_dir("bucket")
Path("paced.py").write_text({MODEL!r})
Path("job.yaml").write_text({CONFIG!r})
"""
INSPECT = f"""
import json
from mlflow import MlflowClient
from swag_dist import Posterior
from swag_dist.core.store.location import Location
run = Location.of("s3://bucket/runs/job?{S3}")
client = MlflowClient("http://services:5000")
tracked = client.get_run(json.loads((run / "mlflow.json").read_bytes())["run_id"])
print(json.dumps({{
    "status": tracked.info.status,
    "metrics": tracked.data.metrics,
    "epochs": sorted(m.step for m in client.get_metric_history(tracked.info.run_id, "epoch/lr")),
    "counts": [Posterior.load((run / "posterior").uri, chain=c).count for c in (0, 1)],
    "logs": [(run / f"logs/rank-{{rank}}.log").read_bytes().decode() for rank in range(4)],
}}))
"""


def test_a_submitted_job_of_two_chains_outlives_a_cut_link(images, tmp_path):
    with hosts(tmp_path, "services", "first", "second") as (services, first, second):
        store = ["--backend-store-uri=sqlite:///db", "--artifacts-destination=artifacts"]
        services.env["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
        mlflow = [
            "mlflow",
            "server",
            "--host=0.0.0.0",
            "--workers=1",
            "--allowed-hosts=services:5000",
        ]
        _, mlflow_log = services.start("mlflow", *mlflow, *store)
        moto = [sys.executable, "-m", "moto.server", "-H", services.address, "-p", 9000]
        services.start("s3", *moto, until="Running on")
        services.python(PREPARE)
        services.python(
            "from swag_dist.core.store.location import Location\n"
            f"Location.of('{images}').copy_tree(Location.of('s3://bucket/data?{S3}'))"
        )
        node = ["ray", "start", "--block", "--num-cpus=2", f"--object-store-memory={100 << 20}"]
        for host, role in (
            (first, ["--head", f"--dashboard-host={first.address}"]),
            (second, [f"--address={first.address}:6379"]),
        ):
            address_flag = f"--node-ip-address={host.address}"
            host.start("ray", *node, *role, address_flag, until="Ray runtime started")
        wait_for(lambda: "startup complete" in mlflow_log.read_text())

        settings = [f"run.storage=s3://bucket/runs?{S3}", f"data.source=s3://bucket/data?{S3}"]
        settings += ["swag.chains=2", "scaling.workers=4", "scaling.min_workers=2"]
        settings += ["tracking.uri=http://services:5000", "model.args.pause=0.1"]
        submit = ["swag-dist", "submit", "--address=http://first:8265", "train", "job.yaml"]
        client, log = services.start("client", *submit, *settings, until="epoch 6/12")
        second.cut_link()
        assert client.wait(600) == 0, log.read_text()
        found = json.loads(services.python(INSPECT))

    assert re.search("(?s)Resuming from the last.*2 of 4 workers.*multiswag", log.read_text())
    assert {re.search(r"of 4, process \d+ on (\w+)", log)[1] for log in found["logs"]} == {
        "first",
        "second",
    }
    assert (found["status"], found["counts"]) == ("FINISHED", [8, 8])
    assert found["epochs"] == list(range(1, 13))
    assert found["metrics"]["speed/examples_per_second"] > 0
    assert 0 < found["metrics"]["speed/data_wait_share"] < 1
