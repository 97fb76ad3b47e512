"""The config's section `tracking`."""

from typing import Annotated

from pydantic import Field

from swag_dist.training.config.sections.base import Natural, Section


class TrackingConfig(Section):
    """What is sent to MLflow, and to Ray Train's callbacks."""

    enabled: bool = True
    """Set it to `false` to leave MLflow out. The run's folder holds everything either way."""
    uri: str | None = None
    """The tracking server. By default it is `MLFLOW_TRACKING_URI`, or else
    `<run.storage>/mlflow.db` (`runs/mlflow.db` with `s3://` storage). Set it on a cluster."""
    experiment: Annotated[str, Field(min_length=1)] = "swag-dist"
    """The MLflow experiment that the run appears in."""
    log_every: Natural = 50
    """Steps between the logged losses, gradient norms, learning rates and throughputs; 0 is never. Logging more often
    doesn't make the host wait for a GPU more often."""
    profile_steps: Natural = 0
    """Writes a `torch.profiler` trace of this many steps on each worker, to `traces/` in the run's folder and to
    MLflow. Try 5. The first ten steps of each start are skipped."""
    log_model: bool = True
    """Logs a model that MLflow can serve. It is a second copy of the posterior, so turn it off for
    large ones."""
    register: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = None
    """Registers that model under this name in MLflow's registry, with the verdict and the metrics as
    tags. It can be added to a finished run."""
    callbacks: list[Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")]] = []
    """Subclasses of `ray.train.UserCallback`, each as `module:Class`. They get the metrics and
    checkpoints that the workers report to Ray Train. A job without Ray, such as a `fit` on one worker, ignores them."""
