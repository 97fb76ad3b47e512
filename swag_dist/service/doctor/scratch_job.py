"""Runs one of the doctor's own trainings as a job, in a folder that is deleted afterwards."""

from collections.abc import Callable

from swag_dist.core.store.lease import lease
from swag_dist.core.store.run import RunFolder
from swag_dist.service.ray.capacity import Needs
from swag_dist.service.ray.train import run_on_ray
from swag_dist.service.workers.job import Job
from swag_dist.training.config.load import change, data_module_of, user_modules_of
from swag_dist.training.data.module import DataModule
from swag_dist.user_code import store_code


def run_scratch_job(
    data: DataModule,
    run: RunFolder,
    needs: Needs,
    work: Callable[[bool], object],
    *,
    restarts: int = 0,
) -> None:
    """Call `work` on every rank of these workers. It is told whether they have GPUs.

    They are started, watched for stalls and restarted as any job's are.
    """
    config = change(data.config, {"scaling.max_failures": restarts, "tracking.callbacks": []})
    with lease(run.root) as token:
        store_code(config.run.code, user_modules_of(config), run.code, data_module_of(config))
        job = Job(config, data, run, token, "GPU" in needs.bundle, trains=False, then=work)
        run_on_ray(job, warn=lambda message: None, say=lambda message: None, needs=needs)
