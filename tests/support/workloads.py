"""What must hold for each workload in examples/workloads."""

import copy
import importlib
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from itertools import islice

import pytest
import torch

from swag_dist import Posterior
from swag_dist.core.store.checkpoint import newest_first, read_last
from swag_dist.core.store.location import Location
from swag_dist.training.config.load import load_config, user_modules_of
from swag_dist.training.config.stored import folder_of
from swag_dist.training.data.datasets.kind import Collate
from swag_dist.training.data.datasets.reading import BatchMaker
from swag_dist.training.models.build import initial_seed
from swag_dist.training.seeding import seed_generators
from swag_dist.training.trainer import Hook
from swag_dist.user_code import import_object, use_code
from tests.support.ranks import on_ranks
from tests.support.runs import ROOT, trainer
from tests.support.servers import kill_tree, wait_for

WORKLOADS = ROOT / "examples/workloads"


def workload(name, storage, *overrides):
    settings = [
        f"run.storage={storage}",
        "tracking.enabled=false",
        "scaling.device=cpu",
        *overrides,
    ]
    config = load_config(str(WORKLOADS / f"{name}.yaml"), settings)
    use_code(Location.of(WORKLOADS), user_modules_of(config))
    return config


def lines_of_glue(name):
    files = [WORKLOADS / f"{name}.yaml", *WORKLOADS.glob(f"{name}_task.py")]
    return sum(bool(line.strip()) for file in files for line in file.read_text().splitlines())


class EachStep(Hook):
    def __init__(self, action):
        self.after_step = action


def assert_the_script_s_losses(name, config, steps=50):
    """The script gets the batches that the collate function made for the job, and the same seeds."""
    job, batches, seeds, losses, collate = trainer(config), [], [], [], Collate.__call__

    def noted(*arguments, training=False):
        batch = collate(*arguments, training=training)
        batches.extend([copy.deepcopy(batch)] * training)
        return batch

    def note_loss(_):
        losses.append(float(job.loss_sum))
        job.loss_sum.zero_()
        job.stop_requested = job.step == steps

    job.parallel.seed_step = lambda seed, device: (seeds.append(seed), seed_generators(seed))
    job.hooks = [EachStep(note_loss)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Collate, "__call__", noted)
        job.run()

    def same_batches():
        for batch, seed in zip(batches, seeds, strict=False):
            seed_generators(seed)
            yield batch

    seed_generators(initial_seed(config))
    model = import_object(config.model.name)(**config.model.args)
    expected = list(
        islice(
            importlib.import_module(name).train(model, same_batches(), job.schedule.burn_in), steps
        )
    )
    assert len(losses) == len(expected) == steps <= job.schedule.burn_in
    assert losses == pytest.approx(list(map(float, expected)), abs=1e-5)
    assert sum(losses[-10:]) < sum(losses[:10])


def killed_inside_an_epoch(name, storage, overrides, after_step):
    """Run the command, and kill it once it has a checkpoint inside an epoch. Return that checkpoint's step."""
    command = [sys.executable, "-m", "swag_dist", "train", WORKLOADS / f"{name}.yaml", "--no-ray"]
    command += [
        f"run.storage={storage}",
        "tracking.enabled=false",
        "scaling.device=cpu",
        *overrides,
    ]
    checkpoints = Location.of(storage / name / "checkpoints")

    def has_got_there():
        assert process.poll() is None
        return any(int(file.name[5:-5]) >= after_step for file in newest_first(checkpoints))

    with subprocess.Popen(
        [*command, "checkpoint.every_steps=1"],
        stdout=subprocess.DEVNULL,
        env=os.environ
        | {"OMP_NUM_THREADS": "1"},  # as in this process, or it would round differently
    ) as process:
        try:
            while not has_got_there():
                pass
        finally:
            process.kill()
            wait_for(lambda: process.poll() is not None)
            kill_tree(process.pid)
    return read_last(checkpoints)["step"]


def rows_of_the_rest(name, storage, overrides):
    """Train to the end, and return the rows that this rank has trained on, by the seed of their epoch."""
    job, seen, read = trainer(workload(name, storage, *overrides, "data.loader_threads=0")), [], []
    on_host = BatchMaker.on_host

    def noted(maker, rows):
        read.extend([rows] * maker.training)
        return on_host(maker, rows)

    epoch_steps = job.schedule.epoch_steps
    job.hooks = [
        *job.hooks,
        EachStep(lambda _: seen.append(((job.step - 1) // epoch_steps, read[-1]))),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BatchMaker, "on_host", noted)
        job.run()
    return seen


def assert_resumes(name, folder, overrides):
    """Killed inside an epoch, it ends as an unbroken run does. On two workers it sees each example once an epoch."""
    unbroken = rows_of_the_rest(name, folder / "unbroken", overrides)
    epoch_steps = sum(epoch == 0 for epoch, _ in unbroken)
    step = killed_inside_an_epoch(name, folder / "killed", overrides, after_step=epoch_steps + 2)
    assert step % epoch_steps and step < len(unbroken)
    shutil.copytree(folder / "killed", folder / "wider")

    resumed = workload(name, folder / "killed", *overrides)
    trainer(resumed).run()
    ours, theirs = (
        Posterior.load(folder / storage / name / "posterior") for storage in ("killed", "unbroken")
    )
    assert torch.equal(ours.sample(0), theirs.sample(0))
    history = json.loads(folder_of(resumed).history.read_bytes())
    assert history == json.loads((folder / "unbroken" / name / "history.json").read_text())

    def counted(steps):
        return Counter((epoch, row) for epoch, rows in steps for row in rows)

    first, second = on_ranks(2, rows_of_the_rest, name, folder / "wider", overrides)
    assert counted([*unbroken[:step], *first, *second]) == counted(unbroken)
    assert set(counted(unbroken).values()) == {1}


def run_without_swag_dist(code, *arguments):
    """Run Python in which importing swag_dist fails."""
    blocked = "import sys\nsys.modules['swag_dist'] = None\n"
    subprocess.run(
        [sys.executable, "-c", blocked + code, *map(str, arguments)], cwd=WORKLOADS, check=True
    )
