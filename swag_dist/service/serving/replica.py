"""What a replica does: it answers a batch of requests together, as far as their methods and shapes agree."""

import json
import logging
import os
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from swag_dist.core.store.location import Location
from swag_dist.core.store.publishing import current_evaluation
from swag_dist.core.store.registry import is_in_mlflow, pinned
from swag_dist.core.store.run import PREDICTOR_FILE, RunFolder
from swag_dist.core.store.snapshot import Snapshot
from swag_dist.errors import SwagError, UsageError
from swag_dist.inference.prediction.predictor import Predictor
from swag_dist.redaction import redact
from swag_dist.training.config.load import top_module
from swag_dist.training.data.examples import LARGEST_VALUE, Examples, count, join
from swag_dist.training.data.labels import column_key
from swag_dist.training.data.options import InputOptions
from swag_dist.user_code import use_code

MOST_ROWS = 100_000  # in one request
MOST_ANSWER_BYTES = 64 << 20  # of the answer to one, as the example's answer suggests it
_MESSAGE_END = 600  # characters from each end of an error, which may quote a long cell
FLAGS = ("review", "unfamiliar")
_ALIAS_SECONDS = 3


class ServeOptions(BaseModel):
    """The flags of `swag-dist serve`, which are also the `args` of a RayService."""

    model_config = ConfigDict(extra="forbid")

    run: str
    replicas: int = 1
    method: str | None = None
    device: str = "cpu"
    trust_code: bool = False
    model: str | None = None
    code: str | None = None  # the folder that has its module, unless that is installed


class PredictRequest(NamedTuple):
    """A request to /predict."""

    content_type: str
    body: bytes
    query: dict[str, str]
    charset: str | None = None


class PredictResponse(NamedTuple):
    """The response to a request, and what the metrics count of it."""

    status: int
    body: bytes
    model: str = ""
    rows: int = 0
    flagged: dict[str, int] | None = None  # for those of FLAGS that the rows have

    @classmethod
    def error(cls, status: int, message: str) -> "PredictResponse":
        if len(message) > 2 * _MESSAGE_END:
            message = f"{message[:_MESSAGE_END]}…{message[-_MESSAGE_END:]}"
        return cls(status, json.dumps({"error": redact(message)}).encode())


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    method: str | None = None
    max_error: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None


class _Rows(_Settings):
    rows: Annotated[list[dict[str, Any]], Field(min_length=1)]


class _TooManyRowsError(UsageError):
    def __init__(self, most: int) -> None:
        super().__init__(f"A request may have {most:,} rows. Send them in several.")


class _Read(NamedTuple):
    """A request whose examples are ready for the model."""

    predictor: Predictor
    max_error: float | None
    blocks: list[Examples]

    @property
    def form(self) -> object:
        """Equal for requests that can share a pass. One that fills a block shares none."""
        shapes = tuple(
            (name, values.shape[1:], values.dtype) for name, values in self.blocks[0].items()
        )
        return (self.predictor, self.max_error, shapes) if len(self.blocks) == 1 else id(self)


class Version:
    """One model. It opens a `Predictor` for each method that requests ask for.

    It works from a copy of the run's files, which a later evaluation can't replace.
    """

    def __init__(self, run: str, options: ServeOptions) -> None:
        self.name = redact(run) if is_in_mlflow(run) else Location.of(run).name
        self._folder = tempfile.TemporaryDirectory(prefix="swag-dist-served-")
        run = run if is_in_mlflow(run) else _private_copy(run, self._folder.name)
        self.most_rows = MOST_ROWS
        if options.model and options.code:
            use_code(Location.of(options.code), [top_module(options.model)])
        self._open = cache(
            lambda method: Predictor(
                run,
                method=method,
                device=options.device,
                trust_code=options.trust_code,
                model=options.model,
            )
        )
        self.default: Predictor = self._open(options.method)
        self.example = {"rows": [self.default.spec.example_row()]}
        # This also warms the model up.
        predict_request = PredictRequest("application/json", json.dumps(self.example).encode(), {})
        self._example_answer = self.answer([predict_request])[0]
        if self._example_answer.status == 500:
            raise SwagError(json.loads(self._example_answer.body)["error"])
        self.most_rows = max(1, min(MOST_ROWS, MOST_ANSWER_BYTES // len(self._example_answer.body)))

    def description(self) -> dict[str, Any]:
        """Describe the model, for /health and /docs."""
        return {
            "model": self.name,
            "method": self.default.method,
            "task": self.default.spec.description(),
            "most_rows": self.most_rows,
            "inputs": self.default.spec.row_schema(),
            "example": self.example,
            "answer": json.loads(self._example_answer.body),
        }

    def answer(self, predict_requests: Sequence[PredictRequest]) -> list[PredictResponse]:
        answers, alike = {}, defaultdict[object, dict[int, _Read]](dict)
        for index, predict_request in enumerate(predict_requests):
            try:
                read = self._read(predict_request)
                alike[read.form][index] = read
            except Exception as error:  # whatever one request does, the others go on
                answers[index] = _refusal(error)
        for requests in alike.values():
            answers |= zip(requests, self._predicted(list(requests.values())), strict=True)
        return [answers[index] for index in range(len(predict_requests))]

    def _read(self, predict_request: PredictRequest) -> _Read:
        settings = _Settings.model_validate(predict_request.query)
        if predict_request.content_type == "text/csv":
            predictor = self._predictor(settings.method)
            return _Read(
                predictor,
                settings.max_error,
                _csv_blocks(predictor, predict_request, self.most_rows),
            )
        if predict_request.content_type.startswith("image/"):
            if not self.default.spec.takes_image_files:
                raise UsageError(f"This model takes {self.default.spec.title}, and no image.")
            inputs: Any = [predict_request.body]
        else:
            given = _Rows.model_validate_json(
                _decoded(predict_request) if predict_request.charset else predict_request.body
            )
            settings = settings.model_copy(
                update=given.model_dump(include={"method", "max_error"}, exclude_none=True)
            )
            self._check(given.rows)
            inputs = self.default.spec.from_rows(given.rows)
        predictor = self._predictor(settings.method)
        return _Read(predictor, settings.max_error, list(predictor.blocks(inputs)))

    def _predictor(self, method: str | None) -> Predictor:
        return self.default if method in (None, self.default.method) else self._open(method)

    def _check(self, rows: Sequence[dict[str, Any]]) -> None:
        """A column that is left out is no missing value, or a row's answer would depend on the others."""
        if len(rows) > self.most_rows:
            raise _TooManyRowsError(self.most_rows)
        names = self.default.spec.input_names
        for index, row in enumerate(rows):
            spelled = {column_key(name): name for name in row if name not in names}
            for name in names:
                if (given := name if name in row else spelled.get(column_key(name))) is None:
                    raise UsageError(
                        f"Row {index} has no column {name!r}. For a missing value, send null."
                    )
                value = row[given]
                if isinstance(value, list | dict) or (
                    isinstance(value, int) and abs(value) > LARGEST_VALUE
                ):
                    raise UsageError(
                        f"Row {index}: column {name!r} should hold one text, or one number of a usual size."
                    )

    def _predicted(self, requests: Sequence[_Read]) -> list[PredictResponse]:
        predictor, max_error, blocks = requests[0]
        if len(requests) > 1:
            blocks = [join([request.blocks[0] for request in requests])]
        try:
            frames = [predictor.predict_block(block, max_error=max_error) for block in blocks]
        except Exception as error:
            if len(requests) == 1:
                return [_refusal(error)]
            return [self._predicted([request])[0] for request in requests]
        rows, answers, done = [], [], 0
        for frame in frames:  # `to_dict` takes ten times as long
            names = frame.columns.tolist()
            rows += [dict(zip(names, row, strict=True)) for row in frame.to_numpy(object).tolist()]
        _parse_lists(rows)
        for request in requests:
            request_rows = rows[done : (done := done + sum(map(count, request.blocks)))]
            body = pydantic_core.to_json(
                {"predictions": request_rows},
                inf_nan_mode="null",
                fallback=lambda value: value.tolist(),
            )
            flagged = {
                flag: sum(row[flag] for row in request_rows)
                for flag in FLAGS
                if flag in request_rows[0]
            }
            answers.append(PredictResponse(200, body, self.name, len(request_rows), flagged))
        return answers


def _parse_lists(rows: Sequence[dict[str, Any]]) -> None:
    """Make arrays of the lists that a table holds as JSON text. A user's task may have other text there."""
    for name in ("conformal_set", "labels"):
        for row in rows if rows and name in rows[0] else ():
            with suppress(TypeError, ValueError):
                if isinstance(parsed := pydantic_core.from_json(row[name]), list):
                    row[name] = parsed


def _private_copy(run: str, folder: str) -> str:
    """Of all that predicts. Return the run itself if it has none of that, so that its error is the usual."""
    named, copy = RunFolder(Location.of(run)), RunFolder(Location(folder))
    if not ((predictor := current_evaluation(named).predictor) / PREDICTOR_FILE).exists():
        return run
    predictor.copy_tree(copy.predictor)
    Snapshot.open(named.trained.posterior).copy_to(copy.posterior)
    named.trained.code.copy_tree(copy.code)
    return folder


def _decoded(predict_request: PredictRequest) -> str:
    try:
        return predict_request.body.decode(str(predict_request.charset))
    except (LookupError, ValueError):
        raise UsageError(
            f"The body isn't text in its charset, {predict_request.charset}."
        ) from None


def _csv_blocks(
    predictor: Predictor, predict_request: PredictRequest, most_rows: int
) -> list[Examples]:
    """As `predict` reads the same file, except that no row is left out."""
    body = _decoded(predict_request).encode() if predict_request.charset else predict_request.body
    options = InputOptions(encoding="utf-8" if predict_request.charset else None, keeps_rows=True)
    if not predictor.spec.input_names:
        raise UsageError(f"This model takes {predictor.spec.title}, and no table.")
    blocks = []
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "body.csv")).write_bytes(body)
        try:
            for block in predictor.blocks(file, options):
                blocks.append(block)
                if sum(map(count, blocks)) > most_rows:
                    raise _TooManyRowsError(most_rows)
        except UsageError as error:
            error.args = (str(error).replace(folder + os.sep, ""),)
            raise
    return blocks


def _refusal(error: Exception) -> PredictResponse:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "The body"
        return PredictResponse.error(
            422, f'{where}: {first["msg"]}. Send {{"rows": [{{…}}, …]}}; /docs has an example.'
        )
    if isinstance(error, UsageError):
        return PredictResponse.error(
            413 if isinstance(error, _TooManyRowsError) else 422, str(error)
        )
    logging.getLogger(__name__).error("A request failed.", exc_info=error)
    return PredictResponse.error(
        500, _without_folders(f"The model failed with {type(error).__name__}: {error}")
    )


def _without_folders(message: str) -> str:
    """So that no client learns the server's paths."""
    return re.sub(r"(?<![\w:/])(?:sqlite:|file:)?/\S*/", "", redact(message))


class ServedRun:
    """Holds the current version. A new one takes over only once it is ready, so no request fails."""

    def __init__(self, options: ServeOptions) -> None:
        self._options, self._named = options, pinned(options.run)
        self.version = Version(self._named, options)
        self.problem: str | None = None  # why it isn't following the alias

    def follow_alias(self) -> None:
        """Load each new version that the alias names, for ever, so call it in a thread.

        It returns at once unless the run is named by an alias.
        """
        while self._named != self._options.run:
            time.sleep(_ALIAS_SECONDS * (10 if self.problem else 1))
            try:
                if (named := pinned(self._options.run)) != self._named:
                    self.version, self._named = Version(named, self._options), named
                self.problem = None
            except Exception as error:  # the version at hand goes on serving
                self.problem = _without_folders(str(error))
