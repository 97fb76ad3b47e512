"""The service's HTTP side and its replica, over a real socket but without Ray."""

import asyncio
import base64
import html
import http.client
import io
import json
import re
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pandas as pd
import pytest
import uvicorn
from PIL import Image

from swag_dist import Predictor, SwagError
from swag_dist.service.serving import ingress
from swag_dist.service.serving.connections import ImpatientProtocol
from swag_dist.service.serving.replica import PredictRequest, ServedRun, ServeOptions
from tests.support.runs import ROOT, command
from tests.support.servers import call, wait_for

TABLE = ROOT / "tests/formats/v3/table"
NEW = pd.read_csv(ROOT / "tests/formats/v3/new.csv")
ROWS = json.loads(NEW.to_json(orient="records"))


@pytest.fixture(scope="module")
def table():
    return ServedRun(ServeOptions(run=str(TABLE)))


@contextmanager
def service(run, gate=None, batches=None):
    async def ask(predict_requests):
        if batches is not None:
            batches.append(len(predict_requests))
        if gate:
            await asyncio.to_thread(gate.wait)
        return await asyncio.to_thread(run.version.answer, predict_requests)

    async def describe():
        return run.version.description() | {"problem": None}

    app = ingress.Ingress(ask, describe, 1)
    server = uvicorn.Server(
        uvicorn.Config(app, http=ImpatientProtocol, lifespan="off", ws="none", log_level="error")
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
        try:
            yield listener.getsockname()[1], app
        finally:
            if gate:
                gate.set()
            server.should_exit = True
            thread.join()


def same(predictions, frame):
    pd.testing.assert_frame_equal(pd.DataFrame(predictions), frame, rtol=1e-5, check_dtype=False)


@pytest.mark.automl
def test_json_and_csv_give_predict_s_columns_and_values(table):
    with service(table) as (port, _):
        same(call(port, {"rows": ROWS})[1]["predictions"], Predictor(TABLE).predict(NEW))
        expected = Predictor(TABLE, method="swa").predict(NEW)
        same(call(port, {"rows": ROWS, "method": "swa"})[1]["predictions"], expected)
        for body in (
            NEW.to_csv(index=False).encode(),
            NEW.to_csv(index=False, sep=";").encode("utf-16"),
        ):
            same(call(port, body, "/predict?method=swa", "text/csv")[1]["predictions"], expected)
        assert "review" in call(port, {"rows": ROWS, "max_error": 1e9})[1]["predictions"][0]
        metrics = call(port, path="/metrics")[1]
    assert 'swag_dist_requests_total{status="200"} 5' in metrics
    assert (
        'flagged_share{flag="review"}' in metrics and 'flagged_share{flag="unfamiliar"}' in metrics
    )
    assert "swag_dist_request_seconds_count 5" in metrics


@pytest.mark.automl
def test_waiting_requests_share_a_batch_in_which_a_bad_row_fails_only_its_own(table):
    bodies = [{"rows": [row]} for row in ROWS * 2]
    bodies += [{"rows": [ROWS[0], ROWS[0] | {"area": value}]} for value in ("1e999", 1e100, [1])]
    gate, batches = threading.Event(), []
    with service(table, gate, batches) as (port, app), ThreadPoolExecutor(16) as pool:
        pending = [pool.submit(call, port, body) for body in bodies]
        wait_for(lambda: app.waiting == len(bodies))
        gate.set()
        answers = [future.result() for future in pending]
    assert len(batches) <= 2
    for body, (_, answer) in zip(bodies[:-3], answers, strict=False):
        same(answer["predictions"], Predictor(TABLE).predict(body["rows"]))
    for status, answer in answers[-3:]:
        assert status == 422 and re.search(
            r"Row (1\b|2 of the input, counted from 1).*'area'", answer["error"]
        )


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        (b"{", "application/json", "Invalid JSON"),
        (b"[" * 100_000, "application/json", "Invalid JSON"),
        ({"rows": []}, "application/json", "at least 1"),
        ({"rows": "/etc/passwd"}, "application/json", "rows"),
        ({"rows": [ROWS[0], {"city": "Oslo"}]}, "application/json", "Row 1 has no column"),
        ({"rows": ROWS, "method": "swg"}, "application/json", "Did you mean 'swag'"),
        ({"rows": ROWS, "max_eror": 1}, "application/json", "max_eror"),
        ({"rows": ROWS, "max_error": -1}, "application/json", "greater than 0"),
        (b"a,b\n1,2\n", "text/csv", "^body.csv has no column"),
        (b"\x89PNG", "image/png", "no image"),
    ],
    ids=range(10),
)
@pytest.mark.automl
def test_a_bad_request_is_told_why(table, body, kind, words):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    (answer,) = table.version.answer([PredictRequest(kind, body, {})])
    assert answer.status == 422 and re.search(words, json.loads(answer.body)["error"])


@pytest.mark.automl
def test_a_large_body_and_a_full_queue_are_refused_without_waiting(table, monkeypatch):
    monkeypatch.setattr(ingress, "MOST_WAITING", 2)
    with service(table, gate := threading.Event()) as (port, app), ThreadPoolExecutor(2) as pool:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request(
            "POST", "/predict", headers={"Content-Length": str(ingress.MOST_BYTES + 1)}
        )
        assert connection.getresponse().status == 413
        connection.close()
        pending = [pool.submit(call, port, {"rows": ROWS}) for _ in range(2)]
        wait_for(lambda: app.waiting == 2)
        assert call(port, {"rows": ROWS})[0] == 503
        gate.set()
        assert [future.result()[0] for future in pending] == [200, 200]
        assert call(port, {"rows": [{}] * 100_001})[0] == 413


@pytest.mark.automl
def test_a_token_guards_all_but_readiness_and_the_example_in_the_docs_works(table, monkeypatch):
    with pytest.raises(SwagError, match="needs a token"):
        command("serve", TABLE, "--host", "0.0.0.0")
    monkeypatch.setenv(ingress.TOKEN, "sesame")
    with service(table) as (port, _):
        assert call(port, path="/health") == (200, {"status": "ready"})
        assert {call(port, path=page, token="wrong")[0] for page in ("/docs", "/metrics")} == {401}
        assert call(port, {"rows": ROWS})[0] == 401
        page = call(port, path="/docs", token="sesame")[1]
        curl = html.unescape(re.search("<pre>(curl .*?)</pre>", page)[1])
        assert "sesame" not in page and "Oslo" in page
        assert (
            len(json.loads(subprocess.check_output(f"{curl} -s", shell=True))["predictions"]) == 1
        )
        assert "area" in json.dumps(call(port, path="/openapi.json", token="sesame")[1])


@pytest.mark.automl
def test_an_image_comes_as_the_body_or_in_base64_and_never_as_a_path():
    run, file = ROOT / "tests/formats/v2/kinds/scenes", io.BytesIO()
    Image.effect_noise((20, 12), 60).convert("RGB").save(file, "PNG")
    expected = Predictor(run).predict([file.getvalue()])["mask"][0].tolist()
    with service(ServedRun(ServeOptions(run=str(run)))) as (port, _):
        assert (
            call(port, file.getvalue(), kind="image/png")[1]["predictions"][0]["mask"] == expected
        )
        row = {"image": base64.b64encode(file.getvalue()).decode()}
        assert call(port, {"rows": [row]})[1]["predictions"][0]["mask"] == expected
        status, answer = call(
            port, {"rows": [row, {"image": str(ROOT / "tests/formats/v3/new.png")}]}
        )
        assert status == 422 and "Row 1: 'image'" in answer["error"]


@pytest.mark.automl
@pytest.mark.parametrize(
    ("name", "lists"), [("classes", ["conformal_set"]), ("labels", ["labels", "conformal_set"])]
)
def test_sets_are_json_arrays(name, lists):
    run, new = ROOT / "tests/formats/v2/kinds" / name, ROOT / "tests/formats/v2/kinds/new.csv"
    with service(ServedRun(ServeOptions(run=str(run)))) as (port, _):
        rows = call(port, new.read_bytes(), kind="text/csv")[1]["predictions"]
    expected = Predictor(run).predict(new)
    for column in lists:
        assert [row[column] for row in rows] == list(map(json.loads, expected[column]))
