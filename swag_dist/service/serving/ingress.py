"""The service's HTTP side: it admits requests, gathers them in batches for the replicas, and counts them.

A batch is whatever has arrived while the replicas were busy, so a lone request waits for no other. Large
requests queue apart, and a replica works on a batch of each kind at once, so small ones never wait for them.
"""

import asyncio
import json
import os
import secrets
import shlex
import time
from collections import Counter as Tally
from collections.abc import Awaitable, Callable, Sequence
from email.message import Message
from importlib.resources import files
from typing import Any
from urllib.parse import quote

import jinja2
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
)
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response

from swag_dist.errors import LostWorkerError
from swag_dist.service.serving.replica import PredictRequest, PredictResponse

TOKEN = "SWAG_DIST_TOKEN"
MOST_BYTES = 16 << 20  # of one body
MOST_WAITING, _MOST_WAITING_BYTES = 1024, 256 << 20
UPLOAD_SECONDS = 60  # for a whole body
_SMALL_BYTES = 16 << 10  # up to which a body is small
_SMALL_BATCH, _LARGE_BATCH = (256, 64 << 10), (8, 256 << 10)  # in requests, and in bytes
_PATHS = {
    "/predict": "POST",
    "/health": "GET",
    "/docs": "GET",
    "/openapi.json": "GET",
    "/metrics": "GET",
}

Ask = Callable[[Sequence[PredictRequest]], Awaitable[list[PredictResponse]]]


class _Metrics:
    def __init__(self) -> None:
        common: dict[str, Any] = {"namespace": "swag_dist", "registry": CollectorRegistry()}
        self.registry = common["registry"]
        self._requests = Counter("requests", "Requests to /predict.", ["status"], **common)
        self._seconds = Histogram("request_seconds", "Their latency.", **common)
        self._rows = Counter("rows", "Rows that were predicted.", **common)
        self._checked = Counter(
            "checked_rows", "Rows that had the flag's column.", ["flag"], **common
        )
        self._flagged = Counter("flagged_rows", "Those in which it was true.", ["flag"], **common)
        self._share = Gauge("flagged_share", "Their share since the start.", ["flag"], **common)
        self._totals: Tally[tuple[str, str]] = Tally()

    def add(self, answer: PredictResponse, seconds: float) -> None:
        self._requests.labels(answer.status).inc()
        self._seconds.observe(seconds)
        self._rows.inc(answer.rows)
        for flag, rows in (answer.flagged or {}).items():
            self._checked.labels(flag).inc(answer.rows)
            self._flagged.labels(flag).inc(rows)
            self._totals.update({(flag, "checked"): answer.rows, (flag, "flagged"): rows})
            self._share.labels(flag).set(
                self._totals[flag, "flagged"] / self._totals[flag, "checked"]
            )


class _Queue:
    """Requests that wait for the replicas, which each take one of its batches at a time."""

    def __init__(self, ask: Ask, replicas: int, limits: tuple[int, int]) -> None:
        self._ask, self._replicas, (self._most_requests, self._most_bytes) = ask, replicas, limits
        self._waiting: dict[asyncio.Future[PredictResponse], PredictRequest] = {}
        self._senders: set[asyncio.Task[None] | None] = set()

    async def answer(self, predict_request: PredictRequest) -> PredictResponse:
        """If this is cancelled, a request that is still waiting is dropped."""
        future: asyncio.Future[PredictResponse] = asyncio.get_running_loop().create_future()
        self._waiting[future] = predict_request
        if len(self._senders) < self._replicas:
            self._senders.add(asyncio.create_task(self._send_batches()))
        try:
            return await future
        finally:
            self._waiting.pop(future, None)

    async def _send_batches(self) -> None:
        try:
            while self._waiting:
                batch, size = dict[asyncio.Future[PredictResponse], PredictRequest](), 0
                while (
                    self._waiting and len(batch) < self._most_requests and size < self._most_bytes
                ):
                    future = next(iter(self._waiting))
                    batch[future] = self._waiting.pop(future)
                    size += len(batch[future].body)
                try:
                    answers = await self._ask(list(batch.values()))
                except LostWorkerError as error:
                    answers = [PredictResponse.error(503, str(error))] * len(batch)
                for future, answer in zip(batch, answers, strict=True):
                    if not future.done():  # else its client has gone
                        future.set_result(answer)
        finally:
            self._senders.discard(asyncio.current_task())


class Ingress:
    """The service's HTTP side, as an ASGI application.

    `ask` and `describe` reach one of the `replicas`, or raise LostWorkerError.
    """

    def __init__(
        self,
        ask: Ask,
        describe: Callable[[], Awaitable[dict[str, Any]]],
        replicas: int,
    ) -> None:
        self._describe = describe
        self._token, self._metrics = os.environ.get(TOKEN), _Metrics()
        self._small, self._large = (
            _Queue(ask, replicas, limits) for limits in (_SMALL_BATCH, _LARGE_BATCH)
        )
        self.waiting = self._admitted_bytes = 0

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        """As an ASGI application."""
        response = await self.respond(Request(scope, receive))
        await response(scope, receive, send)

    async def respond(self, request: Request) -> Response:
        path, started = request.scope["path"], time.perf_counter()
        if path not in _PATHS:
            return _response(PredictResponse.error(404, f"There are {', '.join(_PATHS)}."))
        if request.method != _PATHS[path]:
            return _response(PredictResponse.error(405, f"{path} takes {_PATHS[path]}."))
        given = request.headers.get("authorization", "").encode()
        is_authorised = not self._token or secrets.compare_digest(
            given, f"Bearer {self._token}".encode()
        )
        if path == "/health":
            return await self._health(detailed=is_authorised)
        if not is_authorised:
            answer = PredictResponse.error(
                401, "Send the service's token as `Authorization: Bearer TOKEN`."
            )
        elif path == "/predict":
            answer = await self._predict(request)
        else:
            return await self._page(path, str(request.base_url))
        self._metrics.add(answer, time.perf_counter() - started)
        return _response(answer)

    async def _health(self, *, detailed: bool) -> Response:
        try:
            described = await self._describe()
        except LostWorkerError:
            return JSONResponse({"status": "unavailable"}, 503)
        details = {key: described[key] for key in ("model", "method", "problem") if described[key]}
        return JSONResponse({"status": "ready"} | (details if detailed else {}))

    async def _page(self, path: str, url: str) -> Response:
        if path == "/metrics":
            return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)
        try:
            described = await self._describe()
        except LostWorkerError as error:
            return _response(PredictResponse.error(503, str(error)))
        if path == "/openapi.json":
            return JSONResponse(_openapi(described))
        source = files(__package__).joinpath("docs.html.jinja").read_text("utf-8")
        page = jinja2.Environment(autoescape=True).from_string(source)
        return HTMLResponse(
            page.render(
                described,
                curl=curl_command(url, described["example"]),
                answer=json.dumps(described["answer"], indent=2, ensure_ascii=False),
                limits=f"{MOST_BYTES >> 20} MiB and {described['most_rows']:,} rows",
            )
        )

    async def _predict(self, request: Request) -> PredictResponse:
        too_large = f"A body may have {MOST_BYTES >> 20} MiB. Send the rows in several requests."
        if int(request.headers.get("content-length", 0)) > MOST_BYTES:
            return PredictResponse.error(413, too_large)
        body, full = (
            bytearray(),
            PredictResponse.error(503, "The queue is full. Try again in a moment."),
        )
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._admitted_bytes += len(chunk)
                    if len(body) > MOST_BYTES:
                        return PredictResponse.error(413, too_large)
                    if len(body) > _SMALL_BYTES and self._admitted_bytes > _MOST_WAITING_BYTES:
                        return full
            return (
                full if self.waiting >= MOST_WAITING else await self._answer(request, bytes(body))
            )
        except ClientDisconnect:
            return PredictResponse.error(400, "The body was cut off.")
        except TimeoutError:
            return PredictResponse.error(
                408, f"A body must arrive within {UPLOAD_SECONDS} seconds."
            )
        finally:
            self._admitted_bytes -= len(body)

    async def _answer(self, request: Request, body: bytes) -> PredictResponse:
        """Wait for the answer, unless the client leaves first."""
        (header := Message())["content-type"] = request.headers.get("content-type", "")
        predict_request = PredictRequest(
            header.get_content_type(),
            body,
            dict(request.query_params),
            header.get_content_charset(),
        )
        queue = self._small if len(body) <= _SMALL_BYTES else self._large
        answer = asyncio.ensure_future(queue.answer(predict_request))
        left = asyncio.ensure_future(
            request.receive()
        )  # after the body, only a disconnection comes
        self.waiting += 1
        try:
            await asyncio.wait([answer, left], return_when=asyncio.FIRST_COMPLETED)
            return (
                answer.result()
                if answer.done()
                else PredictResponse.error(499, "The client has left.")
            )
        finally:
            self.waiting -= 1
            answer.cancel()
            left.cancel()


def _response(answer: PredictResponse) -> Response:
    headers = {"Retry-After": "1"} if answer.status == 503 else {}
    if answer.model:
        headers["X-Model"] = quote(answer.model, ":/")
    return Response(answer.body, answer.status, headers, "application/json")


def curl_command(url: str, example: dict[str, Any]) -> str:
    """Return a `curl` command that sends the example to the service."""
    token = f' -H "Authorization: Bearer ${TOKEN}"' if os.environ.get(TOKEN) else ""
    body = shlex.quote(json.dumps(example, ensure_ascii=False))
    return (
        f"curl {shlex.quote(url + 'predict')}{token} -H 'Content-Type: application/json' -d {body}"
    )


def _openapi(described: dict[str, Any]) -> dict[str, Any]:
    row = {
        "type": "object",
        "properties": described["inputs"],
        "required": list(described["inputs"]),
    }
    fields = {
        "rows": {"type": "array", "items": row, "minItems": 1, "maxItems": described["most_rows"]},
        "method": {"type": "string"},
        "max_error": {"type": "number"},
    }
    schema = {"type": "object", "properties": fields, "required": ["rows"]}
    answer = {"application/json": {"example": described["answer"]}}
    operation = {
        "summary": described["task"],
        "requestBody": {
            "content": {"application/json": {"schema": schema, "example": described["example"]}}
        },
        "responses": {
            "200": {"description": "One prediction for each row.", "content": answer},
            "408": {"description": "The body took too long to arrive."},
            "413": {"description": "The body is too large, or has too many rows."},
            "422": {"description": "`error` names the row and the column that can't be used."},
            "503": {"description": "The queue is full, or no replica answers."},
        },
    }
    info = {"title": described["model"], "version": described["method"]}
    return {"openapi": "3.1.0", "info": info, "paths": {"/predict": {"post": operation}}}
