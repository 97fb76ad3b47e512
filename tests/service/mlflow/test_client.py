import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository

from swag_dist import mlflow_settings as settings
from swag_dist.service.mlflow.client import Store
from tests.support.runs import small


class Strict(BaseHTTPRequestHandler):
    """A tracking server that has no experiment, allows none, and is slow to store a file."""

    def answer(self, status, **body):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        self.answer(404, error_code="RESOURCE_DOES_NOT_EXIST", message="none")

    def do_POST(self):
        self.answer(403, error_code="PERMISSION_DENIED", message="ask your administrator")

    def do_PUT(self):
        time.sleep(1.5)
        with suppress(BrokenPipeError):  # the client may have given up
            self.answer(200)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Strict) as running:
        threading.Thread(target=running.serve_forever).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_a_refused_experiment_gives_the_server_s_reason(server, tmp_path):
    with pytest.raises(MlflowException, match="ask your administrator"):
        Store(small("any", tmp_path, {"tracking.uri": server}))


def test_the_short_timeout_does_not_cut_off_uploads(server, tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "_ANSWER_SECONDS", 1)
    (file := tmp_path / "model").write_text("large")
    artifacts = HttpArtifactRepository(f"{server}/api/2.0/mlflow-artifacts/artifacts")
    with settings.calling(retries=0):
        with settings.uploading():
            artifacts.log_artifact(str(file))
        with pytest.raises(MlflowException, match=r"timeout|timed out"):
            artifacts.log_artifact(str(file))
