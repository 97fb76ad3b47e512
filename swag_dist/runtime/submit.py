"""Submits a job through Ray Jobs, and follows it."""

import logging
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from swag_dist.config.load import change, config_text, own_modules
from swag_dist.config.schema import Config
from swag_dist.errors import SwagError, UsageError
from swag_dist.redaction import redact, redact_tree
from swag_dist.store.location import Location
from swag_dist.terminal import Terminal
from swag_dist.user_code import store_code

_SILENCE_LIMIT_SECONDS = 120  # for a head that stops answering


def _reason(error: Exception) -> str:
    text = redact(str(error).strip().splitlines()[0])
    if any(word in str(error) for word in ("401", "403", "uthentication")):
        return "it refuses this client's token. Set RAY_AUTH_TOKEN, or RAY_AUTH_TOKEN_PATH, to the cluster's"
    return text


class JobsClient:
    """Talks to a cluster's Ray Jobs API."""

    def __init__(self, address: str) -> None:
        if not address.startswith(("http://", "https://")):
            raise UsageError(
                f"--address is the dashboard's URL, such as http://HEAD:8265, not {redact(address)}."
            )
        if os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
            os.environ.setdefault("RAY_AUTH_MODE", "token")
        for name in (
            "RAY_ADDRESS",
            "RAY_API_SERVER_ADDRESS",
        ):  # Ray would prefer these to the option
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

    def submit(self, name: str, entrypoint: str, folder: Path) -> str:
        """Upload the folder as the job's working directory. Return the job's id."""
        job = f"{name.replace(' ', '-')}-{uuid.uuid4().hex[:8]}"
        variables = {
            "PYTHONUNBUFFERED": "1",
            "RAY_JOB_STOP_WAIT_TIME_S": "60",
        }  # time to tell MLflow
        runtime_env = {"working_dir": str(folder), "env_vars": variables}
        self._ask(
            lambda: self._client.submit_job(
                entrypoint=entrypoint, submission_id=job, runtime_env=runtime_env
            )
        )
        return job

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


def submit(address: str, command: str, config: Config, terminal: Terminal, *, detach: bool) -> None:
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
        folder, package = Path(name), Path(__file__).parents[1]
        shutil.copytree(
            package, folder / package.name, ignore=shutil.ignore_patterns("__pycache__")
        )
        store_code(config.run.code, own_modules(config), Location(name))
        (folder / "job.yaml").write_text(config_text(shipped), "utf-8")
        job = client.submit(config.run.name, f"python -m swag_dist {command} job.yaml", folder)
    terminal.say(f"Submitted {job}. It goes on if this command ends.")
    terminal.say(f"  follow it:  ray job logs --address {client.address} --follow {job}")
    terminal.say(f"  stop it:    ray job stop --address {client.address} {job}")
    if not detach:
        client.follow(job, terminal.say)
