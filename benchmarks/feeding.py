"""What keeps a device waiting: switching draws, one draw, and checkpoints on slow storage.

python -m benchmarks.feeding draws
python -m benchmarks.feeding checkpoints         # needs moto
"""

import argparse
import logging
import os
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from benchmarks.measure import filled, medians, network, report
from benchmarks.uci import run
from swag_dist import Posterior

DELAY = 0.05


def draws(work: Path) -> None:
    cases = {}
    for base in (0, 100_000_000):
        model = nn.Sequential(
            network(base, 1_000_000).requires_grad_(False), network(1_000_000, 10_000)
        )
        filled(model, 20).save(work / str(base))
        cases[base] = partial(Posterior.load(work / str(base)).sample_into, model, 0)
    seconds = medians(cases, 9)
    report(
        "A draw on a frozen base 100 times its size, against none",
        f"{seconds[100_000_000] / seconds[0]:.2f}× time",
    )
    del cases
    swag = filled(model := network(25_000_000), 20)
    columns, out = swag.aggregator.moments.ring[:20], torch.empty(25_000_000)

    def floor() -> None:
        torch.mv(columns.T, torch.ones(20), out=out)
        out.normal_()

    seconds = medians({"draw": partial(swag.posterior().sample_into, model, 0), "floor": floor}, 7)
    report(
        "One draw, against `mv` and `normal_`",
        f"{seconds['draw'] / seconds['floor']:.2f}× time",
        f"{seconds['draw']:.2f} s",
    )


def checkpoints(work: Path) -> None:
    """An epoch lasts 4 s, as each step sleeps for a device. The last checkpoint, which all wait for, doesn't count."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from pyarrow import fs
    from werkzeug.serving import make_server

    from swag_dist.training.trainer import Trainer

    store, waits = DomainDispatcherApplication(create_backend_app), []
    server = make_server(
        "127.0.0.1", 0, lambda *arguments: time.sleep(DELAY) or store(*arguments), threaded=True
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    os.environ.update(
        AWS_ACCESS_KEY_ID="a", AWS_SECRET_ACCESS_KEY="b", AWS_EC2_METADATA_DISABLED="true"
    )
    options = {
        "endpoint_override": f"127.0.0.1:{server.port}",
        "scheme": "http",
        "region": "us-east-1",
    }
    fs.S3FileSystem(allow_bucket_creation=True, **options).create_dir("bucket")
    step, ended = Trainer.train_step, []

    def timed_step(trainer: Trainer, batch: Any) -> None:
        waits.extend(time.perf_counter() - moment for moment in ended[-1:])
        step(trainer, batch)
        time.sleep(4 / trainer.schedule.epoch_steps)
        ended.append(time.perf_counter())

    (work / "c.yaml").write_text(
        "data: {source: digits}\ntrain: {epochs: 9, batch_size: 8, validate_every: 0, lr: 0.005}"
    )
    storage = "s3://bucket/runs?" + "&".join(f"{key}={value}" for key, value in options.items())
    settings = [
        "swag.start_epoch=0",
        "swag.max_rank=3",
        "evaluate.num_samples=2",
        "evaluate.scales=[]",
        "tracking.enabled=false",
    ]
    with mock.patch.object(Trainer, "train_step", timed_step):
        run("train", work / "c.yaml", f"run.storage={storage}", *settings, "--no-ray")
    report("All time between steps, for each checkpoint", f"{sum(waits) / 8:.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["draws", "checkpoints"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as work:
        parts = {"draws": draws, "checkpoints": checkpoints}
        parts[options.part](Path(work))


if __name__ == "__main__":
    main()
