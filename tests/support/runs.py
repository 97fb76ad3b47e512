"""Small data, configs and runs."""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from swag_dist.core.distributed.mesh import Mesh
from swag_dist.core.store.lease import lease
from swag_dist.core.store.location import Location
from swag_dist.core.store.publishing import publish
from swag_dist.service.jobs.claims import claim
from swag_dist.service.workers.build_trainer import build_trainer
from swag_dist.service.workers.job import Job, work
from swag_dist.training.config.load import change, config_text, load_config, validate
from swag_dist.training.config.stored import folder_of
from swag_dist.training.data.array_files import StoredArray
from swag_dist.training.data.kinds.arrays import Arrays, array_source
from swag_dist.training.data.kinds.images.kind import ImageArrays
from swag_dist.training.data.options import SourceOptions
from swag_dist.training.data.packing import pack
from swag_dist.training.data.prepare import settings_for_data
from swag_dist.training.reporter import Reporter
from swag_dist.training.sources import open_data
from swag_dist.training.tasks.registry import build_task
from tests.support.devices import own_device

ROOT = Path(__file__).parents[2]


def image_arrays(count, seed):
    generator = np.random.default_rng(seed)
    y = np.sort(generator.integers(3, size=count))
    x = generator.normal(100, 40, (count, 6, 6))
    x[np.arange(count), 2 * y] += 30
    return x.clip(0, 255).astype(np.uint8), y


def pack_arrays(out, splits, **options):
    named = {
        split: {"x": StoredArray.of("x", x), "y": StoredArray.of("y", y)}
        for split, (x, y) in splits.items()
    }
    kind = ImageArrays if splits["train"][0].ndim > 2 else Arrays
    pack(array_source(kind, named, SourceOptions()), Location.of(out), **options)
    return out


def pack_images(out, test_labels=lambda y: y):
    x, y = image_arrays(301, 1)
    splits = {"train": image_arrays(1400, 0), "test": (x, test_labels(y))}
    return pack_arrays(out, splits, validation=1000, shard_bytes=1000)


def small(data, storage, changes=()):
    """Four epochs of 12 steps, collecting after the first two."""
    tree = {
        "run": {"storage": str(storage)},
        "data": {"source": str(data)},
        "model": {"args": {"hidden": [8]}},
        "train": {"epochs": 4, "batch_size": 32},
        "swag": {"start_epoch": 2, "every": 0.5, "max_rank": 3},
        "evaluate": {"num_samples": 5, "batchnorm_examples": 100, "scales": [1.0], "shift": []},
        "scaling": {"device": "cpu"},
        "tracking": {"enabled": False},
    }
    return change(validate(tree), dict(changes))


def on_datasets(storage, changes=()):
    """The same on the Datasets and a model of `lab.py`, with epochs of 5 steps."""
    code = {"model": {"name": "tests.support.lab:net"}, "swag.every": 0.4, "data.loader_threads": 0}
    return small("tests.support.lab:load", storage, code | dict(changes))


CNN = {"model.name": "cnn", "model.args": {"channels": [4], "hidden": 8}}


def data_of(config, device="cpu"):
    return open_data(config).on(torch.device(device))


def task_of(config):
    return build_task(config.task, open_data(config).spec)


def trainer(config, reporter=None, device="cpu"):
    mesh = Mesh.create(config.swag.chains)
    mesh.world.first(lambda: open_data(config) and None)
    data, run = data_of(config, device), folder_of(config)
    return build_trainer(config, data, task_of(config), mesh, run, reporter or Reporter())


def complete(config, trains=True):
    """Train and evaluate on the current ranks, and return the results."""
    run, world = folder_of(config), Mesh.create().world
    cuda = own_device().type == "cuda"
    with ExitStack() as stack:
        token = None
        if world.rank == 0:
            token = stack.enter_context(lease(run.root))
            open_data(config)
            if trains:
                claim(run, config)
        token = world.all_gather_object(token)[0]
        work(Job(config, open_data(config), run, token, cuda, trains, evaluates=True))
        if world.rank == 0:  # published without a report, which is slow to draw
            run.pending.config.write_bytes(config_text(config).encode())
            run.pending.report.write_bytes(b"")
            publish(run, run)
        world.all_gather_object(None)
    return run.read_results().as_stored()


def results_of(run):
    return json.loads((Path(run) / "results.json").read_text())


def cli(*arguments, cwd=None, env=None, fails=False):
    """Run the command in a new process; return all that it printed."""
    done = subprocess.run(
        [sys.executable, "-m", "swag_dist", *map(str, arguments)],
        cwd=cwd,
        env=env,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert (done.returncode != 0) == fails and "Traceback (" not in done.stdout, done.stdout
    return done.stdout


def command(*arguments):
    """Run the command in this process, where its errors are exceptions."""
    import signal

    from swag_dist.cli.main import app

    handler = signal.getsignal(signal.SIGTERM)
    try:
        assert not app([str(argument) for argument in arguments], standalone_mode=False)
    finally:
        signal.signal(signal.SIGTERM, handler)


def houses(count, seed, noise=20):
    generator = np.random.default_rng(seed)
    area, city = (
        generator.uniform(30, 200, count).round(1),
        generator.choice(["Oslo", "Köln"], count),
    )
    price = 3 * area + 100 * (city == "Oslo") + generator.normal(0, noise, count)
    return pd.DataFrame(
        {"id": [f"h{i}" for i in range(count)], "area": area, "city": city, "price": price}
    )


def recipe(name, *overrides):
    """As `train` loads it: with the settings that suit its data."""
    return settings_for_data(load_config(name, overrides))
