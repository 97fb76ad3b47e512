"""A user's own optimizer and schedule."""

import copy
import inspect

import pytest
import torch
from torch import nn

from swag_dist import Posterior, SwagError
from swag_dist.service.jobs.plan import make_plan
from swag_dist.training.config.load import change
from swag_dist.training.config.sections.train import TrainConfig
from swag_dist.training.optimizers import build_optimizer
from swag_dist.training.sources import open_data
from tests.support import lab
from tests.support.ranks import on_ranks
from tests.support.runs import complete, on_datasets, trainer
from tests.support.workloads import EachStep

LAB = "tests.support.lab"
IN_TORCH = [
    f"torch.optim:{name}"
    for name, kind in inspect.getmembers(torch.optim, inspect.isclass)
    if issubclass(kind, torch.optim.Optimizer)
    and name not in ("Optimizer", "Muon")  # which takes no biases
]
LAYERED = {"train.optimizer": f"{LAB}:layered", "train.schedule": f"{LAB}:one_cycle"}


class Killed(Exception):
    pass


def train(config, until=None):
    def kill(job):
        if job.step == until:
            raise Killed

    job = trainer(change(config, {"checkpoint.every_steps": 1}))
    job.hooks = [*job.hooks, EachStep(kill)]
    try:
        job.run()
    except Killed:
        assert until


@pytest.mark.parametrize(
    "changes",
    [
        *({"train.optimizer": name} for name in (*IN_TORCH, f"{LAB}:Unusual")),
        LAYERED,
        {"train.optimizer_args": {"nesterov": True, "decay_biases_and_norms": False}},
    ],
    ids=lambda changes: changes.get("train.optimizer", "nesterov"),
)
def test_any_optimizer_resumes_bit_for_bit(tmp_path, changes):
    noisy = {
        "task": {"name": f"{LAB}:Noisy", "args": {"noise": 0.1}},
        "data.args.augment": True,
        "train.lr": 0.01,
    }
    noisy |= {"train.epochs": 2, "swag.start_epoch": 1}
    unbroken, broken = (on_datasets(tmp_path / name, noisy | changes) for name in "ab")
    train(unbroken)
    for until in (3, 8, None):
        train(broken, until)
    first, second = (Posterior.load(tmp_path / name / "run/posterior") for name in "ab")
    assert torch.equal(first.sample(0), second.sample(0)) and first.variance.sum() > 0


def test_the_scheduler_has_the_burn_in_and_then_groups_keep_their_shares(tmp_path):
    job, rates = trainer(on_datasets(tmp_path, LAYERED | {"train.lr": 0.1, "swag.lr": 0.02})), []
    job.hooks = [
        EachStep(lambda _: rates.append([group["lr"] for group in job.optimizer.param_groups]))
    ]
    job.run()
    scheduler = lab.one_cycle(optimizer := lab.layered(lab.net(), 0.1), 10)
    for found in rates[:10]:
        assert found == scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert rates[10:] == [pytest.approx([0.002, 0.02])] * 10


def test_the_baseline_of_ordinary_training_follows_the_user_s_schedule_to_the_end(tmp_path):
    import pandas as pd

    complete(on_datasets(tmp_path, LAYERED | {"train.lr": 0.1, "baselines.methods": ["sgd"]}))
    (history,) = tmp_path.glob("run/baselines/*/history.json")
    rates = pd.read_json(history).lr
    assert rates.is_monotonic_decreasing and rates[1] > 0.05 and rates[3] < 1e-5


@pytest.mark.parametrize("name", ["sgd", "adamw", "muon", "torch.optim:Adam"])
def test_biases_and_norms_can_be_left_out_of_the_decay(tmp_path, name):
    arguments = {"decay_biases_and_norms": False, "weight_decay": 0.5}
    settings = on_datasets(
        tmp_path, {"train.optimizer": name, "train.optimizer_args": arguments}
    ).train
    groups = build_optimizer(lab.net(), settings, 1).param_groups
    assert [(group["weight_decay"], len(group["params"])) for group in groups] == [(0.5, 2), (0, 4)]


def trained(storage, changes):
    train(on_datasets(storage, changes), until=12)
    train(on_datasets(storage, changes))
    return Posterior.load(storage / "run/posterior").mean


@pytest.mark.long
@pytest.mark.parametrize(
    "changes",
    [
        {"train.optimizer": "torch.optim:NAdam", "scaling.sharding": "fsdp"},
        {"train.optimizer": "torch.optim:LBFGS"},
    ],
)
def test_two_workers_end_as_one_does(tmp_path, changes):
    changes |= {"model.name": f"{LAB}:linear", "train.lr": 0.01}
    one = trained(tmp_path / "one", changes | {"scaling.sharding": "none"})
    assert torch.allclose(on_ranks(2, trained, tmp_path / "two", changes)[0], one, atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"train.optimizer": "adam"},
            "should be sgd, adamw, muon, sgld, or module:name. Did you mean 'adamw'",
        ),
        ({"train.optimizer_args": {"nestrov": True}}, "Did you mean 'nesterov'"),
        ({"train.optimizer": f"{LAB}:one_cycle"}, "train.optimizer_args.lr isn't an argument"),
        ({"train.schedule": f"{LAB}:plateau"}, "ReduceLROnPlateau"),
        (LAYERED | {"swag.start_epoch": 0}, "swag.start_epoch is 0"),
        (LAYERED | {"train.warmup_epochs": 1}, "Warm up in"),
    ],
)
def test_a_mistake_stops_the_job_before_training(tmp_path, changes, message):
    with pytest.raises(SwagError, match=message):
        config = on_datasets(tmp_path, changes)
        make_plan(config, open_data(config))


@pytest.mark.parametrize(
    "arguments", [{}, {"nesterov": True, "decay_biases_and_norms": False}, {"momentum": 0}]
)
def test_the_built_in_sgd_takes_the_steps_of_torch_s_to_the_bit(arguments):
    torch.manual_seed(0)
    ours, x = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 1)), torch.randn(9, 5)
    theirs, optimizer = (
        copy.deepcopy(ours),
        build_optimizer(ours, TrainConfig(optimizer_args=arguments), 9),
    )
    twins = dict(zip(ours.parameters(), theirs.parameters(), strict=True))
    groups = [
        group | {"params": [twins[p] for p in group["params"]]} for group in optimizer.param_groups
    ]
    for model, stepping in ((ours, optimizer), (theirs, torch.optim.SGD(groups, fused=True))):
        for _ in range(4):
            model(x).square().mean().backward()
            stepping.step()
            stepping.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
