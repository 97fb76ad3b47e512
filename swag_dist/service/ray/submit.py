"""Submits a job through Ray Jobs, and finds, follows and stops it."""

import json
import logging
import os
import re
import shlex
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder
from swag_dist.errors import SwagError, UsageError, listing, suggest
from swag_dist.plugins import PACKAGE
from swag_dist.redaction import redact, redact_tree
from swag_dist.service.git_state import SUBMITTED, git_state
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
_CONFIG = "job.yaml"
# Ray puts such lines at the top of a job's log.
_RAY_LINE = re.compile(r"\S+ \S+\s+INFO \w+\.py:|Running entrypoint for job")


class JobFailedError(SwagError):
    """A submitted job ran, and ended with an error."""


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


def dashboard_address(given: str | None) -> str | None:
    """Return the dashboard's URL, as it is given or else in the environment."""
    urls = (os.environ.get(name, "") for name in _ADDRESS_VARIABLES)
    return given or next((url for url in urls if url.startswith("http")), None)


class JobsClient:
    """Talks to a cluster's Ray Jobs API."""

    def __init__(self, address: str | None) -> None:
        address = dashboard_address(address)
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

    def check_version(self) -> None:
        """Raise unless the cluster has this machine's release of Ray, as the uploaded package needs that."""
        answer = self._ask(lambda: self._client._do_request("GET", "/api/version").json())
        theirs, ours = answer["ray_version"], version("ray")
        release = ours.split(".")[:2]
        if theirs.split(".")[:2] != release:
            raise UsageError(
                f"The cluster at {self.address} runs Ray {theirs}, but this swag-dist has Ray {ours}. "
                f"Give its nodes Ray {'.'.join(release)}."
            )

    def submit(
        self,
        name: str,
        arguments: Sequence[str],
        folder: Path,
        config: Config,
        *,
        is_run: bool = False,
    ) -> str:
        """Start swag-dist with these arguments in an upload of the folder. Return the job's id.

        `jobs` lists only those that make a run.
        """
        job = f"{name.replace(' ', '-')}-{uuid.uuid4().hex[:8]}"
        variables = {
            "PYTHONUNBUFFERED": "1",
            STOP_WAIT: str(HALTING_SECONDS + _ENDING_SECONDS),
            SUBMITTED: json.dumps(git_state(config)),
        }
        epochs = "" if config.sweep else str(config.train.epochs)
        self._ask(
            lambda: self._client.submit_job(
                entrypoint=shlex.join(["python", "-m", "swag_dist", *arguments]),
                submission_id=job,
                runtime_env={"working_dir": str(folder), "env_vars": variables},
                metadata={_RUN: folder_of(config).root.uri, _EPOCHS: epochs} if is_run else {},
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
        """Show the log as it grows. Raise unless the job succeeds: `JobFailedError` if its log says why."""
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
                    ending = f"The job {job} ended as {info.status.value}."
                    if info.driver_exit_code is None and info.message:  # it never ran
                        raise SwagError(f"{ending} {redact(info.message)}")
                    raise JobFailedError(ending)
            time.sleep(1)


def _for_the_cluster(config: Config) -> Config:
    uri = config.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI")
    shipped = change(config, {"run.code": None, "scaling.address": None, "tracking.uri": uri})
    if redact_tree(shipped.model_dump()) != shipped.model_dump():
        raise UsageError(
            "The config holds a password or key, and the cluster would store it with the job. Put "
            "credentials in the nodes' environment, as AWS_ACCESS_KEY_ID or MLFLOW_TRACKING_PASSWORD."
        )
    return shipped


@contextmanager
def _upload(address: str | None, config: Config) -> Iterator[tuple[JobsClient, Path]]:
    """Give a client, and a folder with this package, the config and the user's code. Data stays where it is."""
    text, client = config_text(_for_the_cluster(config)), JobsClient(address)
    client.check_version()
    with tempfile.TemporaryDirectory() as name:  # a copy, as Ray leaves out what git ignores
        shutil.copytree(
            PACKAGE, Path(name, PACKAGE.name), ignore=shutil.ignore_patterns("__pycache__")
        )
        store_code(config.run.code, user_modules_of(config), Location(name))
        Path(name, _CONFIG).write_text(text, "utf-8")
        yield client, Path(name)


def _passes(client: JobsClient, job: str, show: Callable[[str], None]) -> bool:
    """Follow a job of the doctor's, and return whether no check has failed. It doesn't outlive this command."""
    try:
        client.follow(job, lambda line: None if _RAY_LINE.match(line) else show(line))
    except JobFailedError:
        return False
    except KeyboardInterrupt:
        client.stop(job)
        raise
    return True


def submit_doctor(
    address: str | None, config: Config, options: Sequence[str], terminal: Terminal
) -> bool:
    """Run `swag-dist doctor` with this config on a cluster, and return whether no check has failed."""
    with _upload(address, config) as (client, folder):
        job = client.submit("doctor", ["doctor", _CONFIG, *options], folder, config)
    return _passes(client, job, terminal.say)


def submit(
    address: str | None,
    command: str,
    config: Config,
    terminal: Terminal,
    *,
    detach: bool,
    checks: bool = True,
) -> None:
    """Start `train` or `sweep` on a cluster, with `checks` only once the doctor's quick ones have passed there."""
    with _upload(address, config) as (client, folder):
        if checks:
            terminal.say("Checking the cluster.")
            doctor = client.submit("doctor", ["doctor", _CONFIG, "--quick"], folder, config)
            if not _passes(client, doctor, terminal.say):
                raise SwagError(
                    "The job wasn't started, as the cluster failed a check. --no-checks starts it anyway."
                )
        job = client.submit(config.run.name, [command, _CONFIG], folder, config, is_run=True)
    terminal.say(f"Submitted {job}. It goes on if this command ends.")
    terminal.say(f"  follow it:  swag-dist jobs logs {job} --follow --address {client.address}")
    terminal.say(f"  stop it:    swag-dist jobs stop {job} --address {client.address}")
    if not detach:
        client.follow(job, terminal.say)
