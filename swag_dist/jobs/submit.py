"""`swag-dist submit`."""

import os
import shutil
import tempfile
from pathlib import Path

from swag_dist.config.load import change, config_text, own_modules
from swag_dist.config.schema import Config
from swag_dist.errors import UsageError
from swag_dist.redaction import redact_tree
from swag_dist.runtime.submit import JobsClient
from swag_dist.store.location import Location
from swag_dist.terminal import Terminal
from swag_dist.user_code import store_code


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
