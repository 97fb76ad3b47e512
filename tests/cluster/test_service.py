"""From a submission to a served model, with a real cluster, S3 and MLflow."""

import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import torch
import yaml
from mlflow import MlflowClient

from swag_dist import Posterior, Predictor
from swag_dist.core.store.checkpoint import read_last
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import read_if_present
from tests.cluster.jobs import started
from tests.support.runs import ROOT, cli, command, image_arrays
from tests.support.servers import call, free_port, wait_for

pytestmark = pytest.mark.cluster


def is_ready(port):
    with suppress(OSError):
        return call(port, path="/health")[0] == 200


def replicas(cluster):
    nodes = [psutil.Process(pid) for pid in cluster["raylet_pids"]]
    found = []
    for process in (child for node in nodes for child in node.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            found += (
                [process] if re.search("ServeReplica.*:Model", " ".join(process.cmdline())) else []
            )
    return found


def test_submit_list_follow_stop_resume_register_serve_and_move_the_alias_under_load(
    cluster, s3, mlflow_server, job, tmp_path, monkeypatch
):
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", cluster["submit_to"])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store := mlflow_server[0])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shared = ["scaling.workers=1", "train.batch_size=4", "train.epochs=4", "swag.start_epoch=2"]
    shared += ["tracking.log_model=true", "tracking.register=story"]
    submit = ["submit", "train", job, *shared, "run.name=story", f"run.storage={s3('runs')}"]
    run = Location.of(s3("runs/story"))

    cli(*submit, "model.args.pause=0.25", "--detach")
    wait_for(lambda: read_if_present(run / "history.json"))
    listed = cli("jobs", "list")
    assert re.search(r"story +story-\w+ +running +[12]/4 +0:\d\d:\d\d training", listed), listed
    assert f"{store}/#/experiments/" in listed
    assert "has stopped" in cli("jobs", "stop", "story")
    assert "Did you mean 'story'" in cli("jobs", "logs", "stroy", fails=True)
    last = read_last(run / "checkpoints")
    assert last["step"] < last["steps"] and "The same command resumes" in cli(
        "jobs", "logs", "story"
    )
    cli(*submit, "model.args.pause=0.25", "--detach")
    log = cli("jobs", "logs", "story", "--follow")
    assert "Resuming after" in log and "models:/story/1" in log

    command(
        "train",
        job,
        *shared,
        "model.args.pause=0",
        f"run.storage={tmp_path}",
        "evaluate.seed=1",
        "--no-ray",
    )
    unbroken, resumed = (
        Posterior.load(uri) for uri in (tmp_path / "job/posterior", (run / "posterior").uri)
    )
    assert torch.equal(unbroken.sample(0), resumed.sample(0))

    client, port, x = MlflowClient(store, store), free_port(), image_arrays(1, 5)[0]
    client.set_registered_model_alias("story", "champion", 1)
    expected = [
        Predictor(f"models:/story/{version}", trust_code=True).predict(x).confidence[0]
        for version in (1, 2)
    ]
    serve = ["serve", "models:/story@champion", "--port", port, "--replicas", 2]
    assert "--trust-code" in cli(*serve, fails=True)
    answers, is_over = [], threading.Event()

    def load():
        while not is_over.wait(0.05):
            answers.append(call(port, {"rows": [{"x": x[0].tolist()}]}))

    def all_from(version, count=40):
        latest = [answer["predictions"][0]["confidence"] for _, answer in answers[-count:]]
        return latest == [pytest.approx(expected[version - 1], rel=1e-6)] * count

    env = os.environ | {"RAY_ADDRESS": cluster["ray_address"]}
    with (
        started(
            [sys.executable, "-m", "swag_dist", *serve, "--trust-code"], tmp_path / "log", env
        ) as server,
        ThreadPoolExecutor(4) as pool,
    ):
        wait_for(lambda: server.poll() is not None or is_ready(port))
        assert server.poll() is None, (tmp_path / "log").read_text()
        clients = [pool.submit(load) for _ in range(4)]
        try:
            wait_for(lambda: all_from(1))
            client.set_registered_model_alias("story", "champion", 2)
            wait_for(lambda: all_from(2))
            victim, _ = replicas(cluster)
            victim.kill()
            wait_for(lambda: len(set(replicas(cluster)) - {victim}) == 2)
        finally:
            is_over.set()
        assert [pending.result() for pending in clients] and {status for status, _ in answers} == {
            200
        }
        assert call(port, path="/health")[1]["model"] == "models:/story/2"
        server.terminate()
        assert server.wait(120) == 0 and "Traceback" not in (tmp_path / "log").read_text()
    wait_for(lambda: not replicas(cluster))


RAY_SERVICE = """
import sys, yaml
from swag_dist.service.ray.cluster import connected
from swag_dist.user_code import import_object
from tests.support.servers import call
with connected(None, 2, False):
    from ray import serve
    from ray.serve.schema import ServeDeploySchema
    (app,) = ServeDeploySchema.model_validate(yaml.safe_load(sys.argv[1])).applications
    serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[2])})
    serve.run(import_object(app.import_path)(app.args | {"run": sys.argv[3], "replicas": 1}))
    row = call(int(sys.argv[2]), path="/openapi.json", token="sesame")[1]["paths"]["/predict"]["post"]
    body = row["requestBody"]["content"]["application/json"]["example"]
    print("statuses", [call(int(sys.argv[2]), body, token=own)[0] for own in ("sesame", "wrong")])
"""


@pytest.mark.slow
def test_the_ray_service_s_application_answers_behind_ray_s_own_proxy():
    config = yaml.safe_load((ROOT / "cluster/rayservice.yaml").read_text())["spec"]["serveConfigV2"]
    output = subprocess.check_output(
        [
            sys.executable,
            "-c",
            RAY_SERVICE,
            config,
            str(free_port()),
            ROOT / "tests/formats/v3/table",
        ],
        env=os.environ | {"SWAG_DIST_TOKEN": "sesame"},
        text=True,
        cwd=ROOT,
    )
    assert "statuses [200, 401]" in output


def test_sigterm_to_all_of_its_processes_ends_the_service_cleanly(tmp_path):
    serve = ["serve", str(ROOT / "tests/formats/v3/table"), "--port", str(port := free_port())]
    with started([sys.executable, "-m", "swag_dist", *serve], tmp_path / "log", None) as server:
        wait_for(lambda: server.poll() is not None or is_ready(port))
        for process in (parent := psutil.Process(server.pid), *parent.children(recursive=True)):
            process.terminate()
        assert server.wait(120) == 0, (tmp_path / "log").read_text()
