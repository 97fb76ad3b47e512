"""Checks that MLflow answers."""

from dataclasses import replace

from swag_dist.mlflow_settings import calling
from swag_dist.redaction import redact
from swag_dist.service.findings import Finding
from swag_dist.service.mlflow.settings import tracking_uri
from swag_dist.training.config.schema import Config


def check_tracking(config: Config, nodes: int) -> Finding:
    """Ask the tracking server from this node, as only a job's driver talks to it. Nothing is written."""
    if not config.tracking.enabled:
        return Finding("MLflow", "is turned off")
    uri = tracking_uri(config)
    if uri.startswith("sqlite"):
        finding = Finding("MLflow", f"uses the file {uri.removeprefix('sqlite:///')}")
        remedy = "Only one node can open that safely, and it may vanish with it. Set tracking.uri to an MLflow server."
        return replace(finding, status="warning", remedy=remedy) if nodes > 1 else finding
    with calling(retries=1):
        from swag_dist.service.mlflow.client import find_experiment

        try:
            find_experiment(uri, config.tracking.experiment)
        except Exception as error:  # MLflow has a different kind for each way of failing
            return Finding(
                "MLflow",
                redact(f"{uri} can't be used from the node that leads the job: {_reason(error)}"),
                "FAILED",
                "Start the server, or mend tracking.uri or the head's MLFLOW_TRACKING_* credentials. "
                "tracking.enabled=false does without it.",
            )
    return Finding("MLflow", f"{redact(uri)} answers")


def _reason(error: BaseException) -> str:
    """The first cause, which says "Connection refused" where MLflow's own message has a page of retries."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
