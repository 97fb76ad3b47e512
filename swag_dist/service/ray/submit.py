"""Submits a job through Ray Jobs, and finds, follows and stops it."""

import logging
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder
from swag_dist.errors import SwagError, UsageError, listing, suggest
from swag_dist.plugins import PACKAGE
from swag_dist.redaction import redact, redact_tree
from swag_dist.terminal import Terminal
from swag_dist.training.config.load import change, config_text, user_modules_of
from swag_dist.training.config.schema import Config
from swag_dist.training.config.stored import folder_of
from swag_dist.user_code import store_code

STOP_WAIT = "RAY_JOB_STOP_WAIT_TIME_S"  # how long Ray waits for a job to end, before it kills it
HALTING_SECONDS, _ENDING_SECONDS = 240, 60  # to write a checkpoint, and then to tell MLflow
_SILENCE_LIMIT_SECONDS = 120  # for a head that stops answering
_ADDRESS_VARIABLES = ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")
_RUN, _EPOCHS = "swag_dist.run", "swag_dist.epochs"  # in a job's metadata


@dataclass(frozen=True)
class SubmittedJob:
    """A job that `submit` has sent to a cluster."""

    id: str
    run: RunFolder
    epochs: str  # that it was given, or nothing for a sweep
    state: str  # Ray's, in lower case
    is_over: bool


def _reason(error: Exception) -> str:
    text = redact(str(error).strip().splitlines()[0])
    if any(word in str(error) for word in ("401", "403", "uthentication")):
        return "it refuses this client's token. Set RAY_AUTH_TOKEN, or RAY_AUTH_TOKEN_PATH, to the cluster's"
    return text


class JobsClient:
    """Talks to a cluster's Ray Jobs API."""

    def __init__(self, address: str | None) -> None:
        urls = (os.environ.get(name, "") for name in _ADDRESS_VARIABLES)
        address = address or next((url for url in urls if url.startswith("http")), None)
        if not address:
            raise UsageError(
                "Name the Ray dashboard with --address http://HEAD:8265, or in RAY_API_SERVER_ADDRESS."
            )
        if not address.startswith(("http://", "https://")):
            raise UsageError(
                f"--address is the dashboard's URL, such as http://HEAD:8265, not {redact(address)}."
            )
        if os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
            os.environ.setdefault("RAY_AUTH_MODE", "token")
        for name in _ADDRESS_VARIABLES:  # Ray would prefer these to the option
            os.environ.pop(name, None)
        from ray.job_submission import JobSubmissionClient

        logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.ERROR)
        logging.getLogger("ray").setLevel(logging.ERROR)
        self.address = redact(address)
        self._client: Any = self._ask(lambda: JobSubmissionClient(address))

    def _ask(self, request: Callable[[], Any]) -> Any:
        try:
            return request()
        except Exception as error:  # Ray has a different kind for each way of failing
            raise SwagError(
                f"The Ray cluster at {self.address} can't be used: {_reason(error)}."
            ) from None

    def submit(self, config: Config, entrypoint: str, folder: Path) -> str:
        """Upload the folder as the job's working directory. Return the job's id."""
        job = f"{config.run.name.replace(' ', '-')}-{uuid.uuid4().hex[:8]}"
        variables = {"PYTHONUNBUFFERED": "1", STOP_WAIT: str(HALTING_SECONDS + _ENDING_SECONDS)}
        runtime_env = {"working_dir": str(folder), "env_vars": variables}
        metadata = {
            _RUN: folder_of(config).root.uri,
            _EPOCHS: "" if config.sweep else str(config.train.epochs),
        }
        self._ask(
            lambda: self._client.submit_job(
                entrypoint=entrypoint, submission_id=job, runtime_env=runtime_env, metadata=metadata
            )
        )
        return job

    def jobs(self) -> list[SubmittedJob]:
        """List our jobs. Those that are going on come first, and then the newest."""
        ours = [
            job
            for job in self._ask(self._client.list_jobs)
            if job.submission_id and _RUN in (job.metadata or {})
        ]
        return [
            SubmittedJob(
                job.submission_id,
                RunFolder(Location.of(job.metadata[_RUN])),
                job.metadata[_EPOCHS],
                job.status.value.lower(),
                job.status.is_terminal(),
            )
            for job in sorted(
                ours, key=lambda job: (job.status.is_terminal(), -(job.start_time or 0))
            )
        ]

    def find(self, name: str) -> SubmittedJob:
        """Find a job by its id, or by its run's name."""
        jobs = self.jobs()
        found = [job for job in jobs if job.id == name] or [
            job for job in jobs if job.run.root.name == name
        ]
        if not found:
            known = dict.fromkeys(job.run.root.name for job in jobs)
            raise UsageError(
                f"The cluster at {self.address} has no job or run named {name!r}.{suggest(name, known)}"
            )
        if len(going := [job.id for job in found if not job.is_over]) > 1:
            raise UsageError(
                f"Several jobs of {name} are running. Name one by its id: {listing(going)}."
            )
        return found[0]

    def log(self, job: str) -> str:
        return redact(self._ask(lambda: self._client.get_job_logs(job)))

    def stop(self, job: str) -> str:
        """Stop a job, wait until it has ended, and return its state."""
        self._ask(lambda: self._client.stop_job(job))
        while not (status := self._ask(lambda: self._client.get_job_status(job))).is_terminal():
            time.sleep(1)
        return str(status.value.lower())

    def follow(self, job: str, show: Callable[[str], None]) -> None:
        """Show the log as it grows. Raise unless the job succeeds."""
        shown, heard = 0, time.monotonic()
        while True:
            try:
                info = self._ask(lambda: self._client.get_job_info(job))
                log = self._ask(lambda: self._client.get_job_logs(job))
            except SwagError:
                if time.monotonic() - heard > _SILENCE_LIMIT_SECONDS:
                    raise
            else:
                heard, over = time.monotonic(), info.status.is_terminal()
                end = len(log) if over else log.rfind("\n") + 1
                for line in log[shown:end].splitlines():
                    show(redact(line))
                shown = max(shown, end)
                if info.status == "SUCCEEDED":
                    return
                if over:
                    # Without an exit code it never ran, so its log doesn't say why.
                    why = (
                        f" {redact(info.message)}"
                        if info.driver_exit_code is None and info.message
                        else ""
                    )
                    raise SwagError(f"The job {job} ended as {info.status.value}.{why}")
            time.sleep(1)


def submit(
    address: str | None, command: str, config: Config, terminal: Terminal, *, detach: bool
) -> None:
    """Ship this package, the config and the user's code. Data and weights stay where they are."""
    uri = config.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI")
    shipped = change(config, {"run.code": None, "scaling.address": None, "tracking.uri": uri})
    if redact_tree(shipped.model_dump()) != shipped.model_dump():
        raise UsageError(
            "The config holds a password or key, and the cluster would store it with the job. Put "
            "credentials in the nodes' environment, as AWS_ACCESS_KEY_ID or MLFLOW_TRACKING_PASSWORD."
        )
    client = JobsClient(address)
    with tempfile.TemporaryDirectory() as name:  # a copy, as Ray leaves out what git ignores
        folder, package = Path(name), PACKAGE
        shutil.copytree(
            package, folder / package.name, ignore=shutil.ignore_patterns("__pycache__")
        )
        store_code(config.run.code, user_modules_of(config), Location(name))
        (folder / "job.yaml").write_text(config_text(shipped), "utf-8")
        job = client.submit(config, f"python -m swag_dist {command} job.yaml", folder)
    terminal.say(f"Submitted {job}. It goes on if this command ends.")
    terminal.say(f"  follow it:  swag-dist jobs logs {job} --follow --address {client.address}")
    terminal.say(f"  stop it:    swag-dist jobs stop {job} --address {client.address}")
    if not detach:
        client.follow(job, terminal.say)
