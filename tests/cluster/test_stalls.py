"""Workers that stop, hang or fail on their own, on Ray and under torchrun."""

import json
import os
import re
import signal

import psutil
import pytest
import ray.train

from tests.cluster.jobs import (
    all_end,
    assert_each_collection_counted_once,
    reach,
    started,
    torchrun,
)
from tests.support.servers import wait_for

pytestmark = pytest.mark.cluster

ECC_ERROR = """
error = torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")
error.error_code = 214
raise error
"""


def settings(job, folder):
    return [job, f"run.storage={folder}", f"model.args.orders={folder}", "tracking.enabled=false"]


def order(folder, name, code):
    (folder / "order").write_text(code)
    (folder / "order").rename(folder / name)


def process_of(folder, rank, driver):
    log = folder / f"job/logs/rank-{rank}.log"
    pid = int(re.findall(r"process (\d+)", wait_for(lambda: log.exists() and log.read_text()))[-1])
    return next(p for p in psutil.Process(driver.pid).children(recursive=True) if p.pid == pid)


@pytest.mark.slow
def test_a_stopped_worker_is_named_and_the_budget_of_restarts_refills(job, tmp_path):
    limits = ["scaling.stall_seconds=20", "scaling.max_failures=1", "model.args.pause=0.1"]
    command = ["swag-dist", "train", *settings(job, tmp_path), *limits]
    with started([*command, "tracking.callbacks=[noting:Note]"], log := tmp_path / "log") as driver:
        reach(tmp_path, 5)
        os.kill((stopped := process_of(tmp_path, 1, driver)).pid, signal.SIGSTOP)
        all_end([stopped], 120)
        reach(tmp_path, 8)
        order(tmp_path, "0-train", ECC_ERROR)
        assert driver.wait() == 0, log.read_text()
    assert f"stalled. Rank 1 (process {stopped.pid} on " in log.read_text()
    assert re.search("A GPU on .* failed: CUDA error: uncorrectable.* Resuming", log.read_text())
    assert_each_collection_counted_once(tmp_path / "job")
    assert (tmp_path / "job/logs/rank-1.log").read_text().count("started as rank 1 of 2") == 3

    reports = list(map(json.loads, (tmp_path / "reports.jsonl").read_text().splitlines()))
    assert len(reports) > 8 and all(report["there"] for report in reports)
    assert reports[-2]["epoch"] == 12 and reports[-2]["examples_per_second"] > 0
    result = ray.train.Result.from_path(str(tmp_path / "job/ray/job"))
    nll = json.loads((tmp_path / "job/results.json").read_text())["test"]["swag"]["nll"]
    assert result.metrics["test.swag.nll"] == nll and len(result.best_checkpoints) == 2


@pytest.mark.parametrize("on_ray", [True, False], ids=["ray", "torchrun"])
@pytest.mark.slow
def test_an_error_on_one_rank_ends_the_job_with_that_error(job, tmp_path, on_ray):
    command = ["swag-dist", "train"] if on_ray else [*torchrun(), "train", "--no-ray"]
    with started([*command, *settings(job, tmp_path)], log := tmp_path / "log") as driver:
        reach(tmp_path, 2)
        order(
            tmp_path, "1-train", "print('my note'); raise RuntimeError('my gloo connection reset')"
        )
        assert driver.wait(120) == 1  # and not after the ten minutes that make a stall
    assert "Error: The job failed on rank 1 with RuntimeError: my gloo" in log.read_text()
    assert "Resuming" not in log.read_text()
    assert re.search("(?s)my note.*Traceback", (tmp_path / "job/logs/rank-1.log").read_text())


@pytest.mark.slow
def test_one_rank_that_runs_out_of_memory_restarts_all_with_smaller_passes(job, tmp_path):
    more = ["train.accumulate=auto", "scaling.max_failures=0"]
    with started(
        ["swag-dist", "train", *settings(job, tmp_path), *more], log := tmp_path / "log"
    ) as driver:
        reach(tmp_path, 5)
        order(tmp_path, "1-train", "raise torch.OutOfMemoryError('CUDA out of memory.')")
        assert driver.wait(300) == 0, log.read_text()
    assert "Each worker now makes 2 passes of up to 8 examples" in log.read_text()
    assert_each_collection_counted_once(tmp_path / "job")


def test_under_torchrun_a_hung_step_is_named_and_slow_work_is_not(job, tmp_path):
    command = ["train", "--no-ray", *settings(job, tmp_path), "scaling.stall_seconds=6"]
    with started([*torchrun(), *command], log := tmp_path / "log") as driver:
        reach(tmp_path, 5)
        order(tmp_path, "0-train", "time.sleep(1000)")
        assert driver.wait(120) == 1
    assert re.search(r"Rank 0 \(.*\) made no progress for 6 s.* at paced.py, line", log.read_text())
    command += ["train.validate_every=1"]
    with started([*torchrun(), *command], log := tmp_path / "again") as driver:
        reach(tmp_path, 12)
        order(tmp_path, "1-eval", "time.sleep(22)")
        assert driver.wait() == 0, log.read_text()
    assert re.search(r"Rank 1 \(.*\) is alive and still at work", log.read_text())
    assert_each_collection_counted_once(tmp_path / "job")
