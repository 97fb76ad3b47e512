"""Small data, configs and runs."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from swag_dist.config.load import change, validate
from swag_dist.config.stored import claim, folder_of
from swag_dist.data.packing import pack
from swag_dist.data.prepare import prepare_data
from swag_dist.data.sources.arrays import StoredArray, array_source
from swag_dist.distributed.mesh import Mesh
from swag_dist.evaluation.inference import Workbench
from swag_dist.store.lease import lease
from swag_dist.store.location import Location
from swag_dist.training.loop import Trainer
from swag_dist.training.reporter import Reporter
from swag_dist.training.work import Job, work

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
    pack(array_source(named), Location.of(out), **options)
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
        "evaluate": {"num_samples": 5, "batchnorm_examples": 100, "scales": [1.0]},
        "scaling": {"device": "cpu"},
        "tracking": {"enabled": False},
    }
    return change(validate(tree), dict(changes))


CNN = {"model.name": "cnn", "model.args": {"channels": [4], "hidden": 8}}


def trainer(config, reporter=None, device="cpu"):
    mesh = Mesh.create(config.swag.chains)
    mesh.world.first(lambda: prepare_data(config) and None)
    bench = Workbench(config, prepare_data(config), torch.device(device))
    return Trainer(config, bench, mesh, folder_of(config), reporter or Reporter())


def complete(config):
    """Train and evaluate on the current ranks, and return the results."""
    run, world = folder_of(config), Mesh.create().world
    if world.rank:
        token = world.gather(None)[0]
        work(Job(config, prepare_data(config), run, token, False, results=run))
    else:
        with lease(run.root) as token:
            claim(run, config)
            dataset = prepare_data(config)
            world.gather(token)
            work(Job(config, dataset, run, token, False, results=run))
    return run.read_results()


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
