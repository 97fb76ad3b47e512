"""One client can't stop the service, and each row of a request gets its own answer."""

import json
import shutil
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from swag_dist.service.serving import connections, ingress, replica
from swag_dist.service.serving.replica import PredictRequest, ServedRun, ServeOptions
from tests.formats.test_v3 import WHOLE
from tests.service.serving.test_ingress import service
from tests.support.servers import call, wait_for

ROW = {"age": 40, "city": "Tromsø", "seen_at": "2024-01-05T10:00-07:00"}
LARGE = json.dumps({"rows": [ROW] * 400}).encode()


@pytest.fixture(scope="module")
def run():
    return ServedRun(ServeOptions(run=str(WHOLE / "folds")))


def answer(run, body, kind="application/json", charset=None):
    (found,) = run.version.answer([PredictRequest(kind, body, {}, charset)])
    return found.status, json.loads(found.body)


def sent(port, body, length=None):
    client = socket.create_connection(("127.0.0.1", port), timeout=30)
    client.sendall(
        b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b"
        % (length or len(body), body)
    )
    return client


def test_a_posted_table_has_its_charset_and_an_answer_for_each_row(run):
    line = "{age},{city},{seen_at}\n".format(**ROW)
    body = f"age,city,seen_at\n{line},,\n\n{line}"
    with service(run) as (port, _):
        utf, latin = (
            call(port, body.encode(name), kind=f"text/csv; charset={name}")[1]
            for name in ("utf-8", "latin-1")
        )
    assert utf == latin and [row["unseen"] for row in utf["predictions"]] == [False, True, False]
    assert answer(run, body.encode("latin-1"), "text/csv", "utf-8")[0] == 422


def test_stalled_clients_hold_up_nobody_and_are_cut_off(run, monkeypatch):
    monkeypatch.setattr(ingress, "_MOST_WAITING_BYTES", len(LARGE))
    monkeypatch.setattr(ingress, "UPLOAD_SECONDS", 1)
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.5)
    with service(run) as (port, _), ExitStack() as stack:
        uploading = stack.enter_context(sent(port, LARGE, 10**6))
        silent = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=30))
        silent.sendall(b"POST /pre")
        assert call(port, {"rows": [ROW]})[0] == 200
        assert b" 408 " in uploading.recv(100) and not silent.recv(100)
        assert call(port, LARGE)[0] == 200


def test_a_small_request_passes_large_ones_and_those_whose_clients_left_are_dropped(run):
    gate, large = threading.Event(), []

    def slowly(predict_requests):
        if predict_requests[0].body == LARGE:
            large.extend(predict_requests)
            gate.wait()
        return run.version.answer(predict_requests)

    slow = SimpleNamespace(version=SimpleNamespace(answer=slowly))
    with service(slow) as (port, app), ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        stack.callback(gate.set)
        first = pool.submit(call, port, LARGE)
        wait_for(lambda: large)
        with sent(port, LARGE):
            wait_for(lambda: app.waiting == 2)
        wait_for(lambda: app.waiting == 1)
        assert call(port, {"rows": [ROW]})[0] == 200
        gate.set()
        assert first.result()[0] == 200
    assert len(large) == 1


def test_answers_errors_and_memory_are_bounded(run, monkeypatch):
    tracemalloc.start()
    for index in range(5):
        assert (
            answer(run, json.dumps({"rows": [ROW | {"city": f"{index}{'A' * 10**6}"}]}).encode())[0]
            == 200
        )
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    status, refusal = answer(run, json.dumps({"rows": [ROW], "method": "A" * 10**5}).encode())
    assert kept < 10**6 and status == 422 and len(refusal["error"]) < 2000
    monkeypatch.setattr(replica, "MOST_ANSWER_BYTES", 10_000)
    assert answer(ServedRun(ServeOptions(run=str(WHOLE / "folds"))), LARGE)[0] == 413


def test_a_served_model_needs_none_of_its_files_and_names_no_path(tmp_path):
    served = ServedRun(ServeOptions(run=str(shutil.copytree(WHOLE / "folds", tmp_path / "mine"))))
    shutil.rmtree(tmp_path / "mine")
    assert (
        answer(served, json.dumps({"rows": [ROW], "method": "swag", "max_error": 0.5}).encode())[0]
        == 200
    )
    assert str(tmp_path) not in json.dumps(served.version.description())
