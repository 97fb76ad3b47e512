import os
import subprocess
import sys

import pytest
from mlflow import MlflowClient

from swag_dist import Predictor
from swag_dist.core.store.documents import read_json
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import read_if_present
from tests.cluster.jobs import assert_each_collection_counted_once
from tests.support.runs import cli, pack_images
from tests.support.servers import kill_tree, wait_for

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def submit(cluster, s3, mlflow_server, job):
    data = pack_images(s3("data"))

    def submit(command, name, *overrides, **options):
        settings = [f"run.name={name}", f"run.storage={s3('runs')}", f"data.source={data}"]
        settings += [f"tracking.uri={mlflow_server[0]}", "model.args.pause=0", *overrides]
        return cli("submit", "--address", cluster["submit_to"], command, job, *settings, **options)

    return submit


def tracked(s3, mlflow_server, name):
    note = read_json(Location.of(s3(f"runs/{name}/mlflow.json")))
    return MlflowClient(mlflow_server[0]).get_run(note["run_id"])


def test_a_submitted_job_trains_on_s3_with_the_user_s_code_and_leaks_no_secret(
    submit, s3, mlflow_server, images
):
    output = submit("train", "one", "train.epochs=6", "tracking.log_model=true")
    assert (
        "epoch 6/6" in output
        and "swag-dist jobs stop" in output
        and "MLflow is behind" not in output
    )
    run = tracked(s3, mlflow_server, "one")
    assert run.info.status == "FINISHED" and run.data.metrics["test.swag.accuracy"] > 0.45
    assert len(Predictor(s3("runs/one"), trust_code=True).predict(images)) == 301
    stored = output + str(run.data) + Location.of(s3("runs/one/config.yaml")).read_bytes().decode()
    assert (
        os.environ["RAY_AUTH_TOKEN"] not in stored
        and os.environ["AWS_SECRET_ACCESS_KEY"] not in stored
    )


@pytest.mark.slow
def test_a_submitted_sweep_runs_trials_side_by_side(submit, s3, mlflow_server):
    space = "sweep.space={swag.lr: [0.01, 0.02], swag.max_rank: [0, 2]}"
    submit("sweep", "many", space, "train.epochs=6", "scaling.workers=1")
    summary = read_json(Location.of(s3("runs/many/sweep.json")))
    assert summary["trainings"] == 2 and all(row["nll"] > 0 for row in summary["rows"])
    assert tracked(s3, mlflow_server, "many").info.status == "FINISHED"


def test_a_user_s_error_is_reported_once_without_retries_and_fails_the_command(
    submit, s3, mlflow_server
):
    output = submit("train", "broken", "model.args.fail=true", fails=True)
    assert output.count("the user's own mistake") == 1 and "(paced.py, line" in output
    assert "Resuming" not in output and "ended as FAILED" in output
    assert tracked(s3, mlflow_server, "broken").info.status == "FAILED"


def test_a_wrong_token_and_a_secret_in_the_config_are_refused(submit):
    env = os.environ | {"RAY_AUTH_TOKEN": "wrong"}
    assert "RAY_AUTH_TOKEN" in submit("train", "no", env=env, fails=True)
    output = submit("train", "no", "tracking.uri=http://me:hunter2@127.0.0.1:1", fails=True)
    assert "holds a password" in output and "hunter2" not in output


def test_a_path_that_only_the_driver_sees_is_explained(cluster, job, tmp_path):
    # /proc/self/cwd is another folder for each process, as a local disk is for each node.
    settings = [
        "run.storage=/proc/self/cwd/runs",
        "tracking.enabled=false",
        f"scaling.address={cluster['ray_address']}",
    ]
    assert "A path on one node's own disk" in cli("train", job, *settings, cwd=tmp_path, fails=True)


def test_shards_are_mapped_in_order_by_processes_that_stay(cluster):
    script = f"""
import os
from swag_dist.service.ray.cluster import connected
with connected("{cluster["ray_address"]}", 1, False):
    from swag_dist.service.ray.mapping import on_ray
    calls = []
    found = list(on_ray(lambda item: (item, os.getpid(), len(calls.append(0) or calls)), range(9), 2))
print([item for item, _, _ in found], len({{pid for _, pid, _ in found}}), max(count for _, _, count in found) > 4)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.splitlines()[-1] == f"{list(range(9))} 2 True"


def test_losing_a_node_finishes_on_the_other_with_each_collection_counted_once(
    cluster, job, tmp_path
):
    command = [
        sys.executable,
        "-m",
        "swag_dist",
        "train",
        job,
        "scaling.min_workers=1",
        f"run.storage={tmp_path}",
    ]
    env = os.environ | {"RAY_ADDRESS": cluster["ray_address"]}
    history = Location.of(tmp_path / "job/history.json")
    with subprocess.Popen(
        command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as driver:
        try:
            wait_for(lambda: len(read_if_present(history, [])) >= 6)
            kill_tree(cluster["raylet_pids"][1])
            output = driver.communicate(timeout=800)[0]
        finally:
            kill_tree(driver.pid)
    assert driver.returncode == 0 and "1 of 2 workers" in output and "SQLite" in output, output
    assert_each_collection_counted_once(tmp_path / "job")
