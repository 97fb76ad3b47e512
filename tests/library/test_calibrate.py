"""`calibrate` against the job's own evaluation, and on models and batches as users have them."""

import copy
import itertools
import json
import shutil
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from swag_dist import SWAG, Posterior, Predictor, SwagError, calibrate
from swag_dist.core.posterior.state import load_tensors, model_state
from swag_dist.core.store.checkpoint import read_last, read_state
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder
from swag_dist.library import calibration
from swag_dist.library.folder import check_folder
from swag_dist.service.report import figures
from swag_dist.training.config.load import flatten
from swag_dist.training.config.stored import folder_of
from swag_dist.training.models.build import build_model, initial_seed
from tests.support.networks import Blocks, Unusual
from tests.support.ranks import on_ranks
from tests.support.runs import ROOT, command, complete, data_of, results_of, small, task_of

JOB = {
    "model.name": "tests.support.networks:Blocks",
    "model.args": {"norm": True},
    "evaluate.max_passes": 3,
}
SETTINGS = {"num_samples": 5, "scales": [1.0], "max_passes": 3}


@pytest.fixture(scope="module")
def job(images, tmp_path_factory):
    config = small(images, tmp_path_factory.mktemp("job"), JOB)
    return config, complete(config)


class Subclassed(DataLoader):
    """It might do anything in `__iter__`, so it must be read as it is."""


def like_the_job(config, out, how):
    data, run = data_of(config), folder_of(config)
    model = build_model(config.model, task_of(config), initial_seed(config))
    load_tensors(model, read_state(run.checkpoints, read_last(run.checkpoints), 0)["model"])
    if how == "sharded":
        for module in (*model.blocks, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))

    def loader(split):
        (batch,) = data.loader(split).in_order(10_000)
        rows = TensorDataset(batch["x"], batch["y"])
        if how in ("padded", "subclass"):
            kind = Subclassed if how == "subclass" else DataLoader
            return kind(rows, 64, sampler=DistributedSampler(rows))
        if how == "listed":
            return list(DataLoader(rows, 64, sampler=DistributedSampler(rows)))
        if how == "subset":
            return DataLoader(
                rows, 64, sampler=SubsetRandomSampler(range(len(rows))), drop_last=True
            )
        if how == "parts":
            return DataLoader(
                Subset(rows, torch.arange(len(rows)).tensor_split(2)[dist.get_rank()].tolist()), 64
            )
        return DataLoader(rows, 64, shuffle=True, drop_last=True)

    posterior, batches = (
        Posterior.load(run.posterior.uri),
        {n: loader(n) for n in ("validation", "test")},
    )
    with mock.patch.object(calibration, "reshuffled", list):  # to keep the job's very batches
        return calibrate(
            model, posterior, **batches, refresh=data.batchnorm_batches, out=out / how, **SETTINGS
        )


def each_way(config, out, ways):
    figures.run_figures = lambda *_: []
    return [like_the_job(config, out, how) for how in ways]


@pytest.mark.long
def test_it_gives_the_results_of_the_job_on_one_rank_and_on_two(job, tmp_path, capsys):
    config, expected = job
    ways = ("subset", "padded", "parts", "sharded", "subclass", "listed")
    first, second = on_ranks(2, each_way, config, tmp_path, ways)
    assert first == second
    alone, (*same_order, subclass, listed) = like_the_job(config, tmp_path, "alone"), first
    tables = ("test", "validation", "fitted", "conformal", "default_method")
    for results in (alone, *same_order):
        assert results["data"]["examples"] == {"validation": 1000, "test": 301}
        ours, theirs = (
            flatten({name: outcome[name] for name in tables}) for outcome in (results, expected)
        )
        # Only a job knows the classes' shares in training.
        theirs |= {key: value for key, value in ours.items() if ".base_rate." in key}
        assert ours == pytest.approx(theirs, abs=1e-4)
        assert results["diagnostics"]["straightness"] == pytest.approx(
            expected["diagnostics"]["straightness"]
        )
        assert results["verdict"]["outcome"] == expected["verdict"]["outcome"]
    for results in (subclass, listed):  # whose order, and so whose held-out third, is another
        assert results["data"]["examples"] == {"validation": 1000, "test": 301}
        assert results["test"]["swag"] == pytest.approx(expected["test"]["swag"], abs=1e-4)

    capsys.readouterr()
    command("inspect", tmp_path / "alone")
    command("compare", tmp_path / "alone", tmp_path / "padded", folder_of(config).root)
    printed = capsys.readouterr().out
    assert "in your own loop" in printed and "epochs of sgd" not in printed
    assert "padded and alone were scored on different" not in printed
    for arguments, message in (
        (["evaluate", tmp_path / "alone"], "Call that again"),
        (["predict", tmp_path / "alone", "x.npz", "--out", "x.csv"], "model=model"),
    ):
        with pytest.raises(SwagError, match=message):
            command(*arguments)


def trained(model, batches, loss):
    """The model, in training mode and with gradients, and its posterior."""
    optimizer, swag = torch.optim.SGD(model.parameters(), 0.1), SWAG(model, 3)
    for epoch in range(8):
        for batch in batches:
            optimizer.zero_grad()
            loss(batch).backward()
            optimizer.step()
        if epoch >= 4:
            swag.collect()
    return model, swag.posterior()


def examples(width=36, seed=0):
    torch.manual_seed(seed)
    x = torch.randn(200, width)
    return x, x[:, :3].argmax(1)


def batches_of(*tensors):
    return list(zip(*(tensor.split(40) for tensor in tensors), strict=True))


def classifier(model):
    batches = batches_of(*examples())
    return *trained(
        model, batches, lambda b: nn.functional.cross_entropy(model(b[0]), b[1])
    ), batches


@pytest.mark.parametrize("build", [Unusual, lambda: Blocks(norm=True)])
def test_it_leaves_the_model_and_the_generator_as_it_found_them(tmp_path, build):
    model, posterior, batches = classifier(build())
    model.head.eval()

    def state():
        grads = [p.grad.clone() for p in model.parameters() if p.grad is not None]
        tensors = [t.clone() for t in model_state(model).values()] + [torch.get_rng_state()]
        return tensors + grads, [(m.training, sorted(vars(m))) for m in model.modules()]

    (x, y), before = examples(), state()
    results = calibrate(
        model,
        posterior,
        validation=batches,
        test=batches,
        refresh=batches,
        out=tmp_path,
        num_samples=3,
    )
    frame = Predictor(tmp_path, model=model).predict(x)
    assert (frame["label"].astype(int) == y.numpy()).mean() == results["test"]["swag_calibrated"][
        "accuracy"
    ]
    assert results == json.loads((tmp_path / "results.json").read_text())

    def fail_among_the_draws(*_):
        assert next(passes) < 60, "the user's own mistake"

    passes = itertools.count()
    with (
        model.head.register_forward_hook(fail_among_the_draws),
        pytest.raises((SwagError, AssertionError), match="own mistake"),
    ):
        calibrate(model, posterior, validation=batches, refresh=batches, out=tmp_path)
    after = state()
    assert all(map(torch.equal, before[0], after[0])) and before[1] == after[1]
    assert Predictor(tmp_path, model=model).predict(x).equals(frame)  # the failure lost nothing


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 3)

    def forward(self, input_ids, attention_mask):
        return SimpleNamespace(logits=(self.table(input_ids) * attention_mask[..., None]).sum(1))


def test_dict_batches_of_any_length_and_outputs_with_logits(tmp_path):
    torch.manual_seed(0)
    batches = []
    for length in (2, 5, 3, 4):
        ids = torch.randint(9, (30, length))
        mask = (torch.arange(length) == 0).long().expand(30, -1)
        batches.append(
            {
                "input_ids": ids,
                "attention_mask": mask,
                "labels": ids[:, 0] % 3,
                "id": ["a"] * 30,
                "row": ids[:, 0],
            }
        )
    model = Tokens()
    _, posterior = trained(
        model,
        batches * 9,
        lambda b: nn.functional.cross_entropy(
            model(b["input_ids"], b["attention_mask"]).logits, b["labels"]
        ),
    )
    results = calibrate(
        model, posterior, validation=batches, out=tmp_path, classes="abc", **SETTINGS
    )
    assert results["validation"]["swag_cascade"]["accuracy"] == 1
    asked = {"input_ids": torch.tensor([[4] * 7]), "attention_mask": torch.eye(1, 7)}
    assert list(Predictor(tmp_path, model=Tokens()).predict(asked)["label"]) == ["b"]


def test_one_output_is_a_regression_with_fitted_noise_or_a_binary_logit(tmp_path):
    (x, _), (new, _) = examples(2), examples(2, seed=1)
    y, new_y = (100 + 3 * inputs[:, 0] + torch.randn(200) for inputs in (x, new))
    model, batches = nn.Linear(2, 1).double(), batches_of(x, y[:, None])
    _, posterior = trained(model, batches, lambda b: (model(b[0].double()) - b[1]).square().mean())
    results = calibrate(
        model,
        posterior,
        validation=batches,
        test=batches_of(new, new_y),
        out=tmp_path,
        num_samples=5,
    )
    metrics, frame = (
        results["test"]["swag_calibrated"],
        Predictor(tmp_path, model=model).predict(new),
    )
    assert metrics["nll"] == pytest.approx(1.42, abs=0.15) and 0.9 < metrics["coverage_95"] < 0.99
    assert np.sqrt(((frame["mean"] - new_y.numpy()) ** 2).mean()) == pytest.approx(metrics["rmse"])

    model, batches = nn.Linear(2, 1), batches_of(x, (x[:, :1] > 0).float())
    loss = nn.functional.binary_cross_entropy_with_logits
    _, posterior = trained(model, batches, lambda b: loss(model(b[0]), b[1]))
    results = calibrate(
        model, posterior, validation=batches, out=tmp_path, num_samples=2
    )  # replaces
    assert results["validation"]["last_iterate"]["nll"] == pytest.approx(
        loss(model(x), (x[:, :1] > 0).float()).item()
    )


def test_labels_and_masks_are_told_from_the_targets(tmp_path):
    x, _ = examples(3)
    model, batches = nn.Linear(3, 3), batches_of(x, (x > 0).float())
    _, posterior = trained(
        model, batches, lambda b: nn.functional.binary_cross_entropy_with_logits(model(b[0]), b[1])
    )
    calibrate(model, posterior, validation=batches, out=tmp_path / "labels", num_samples=2)
    assert Predictor(tmp_path / "labels", model=model).spec.labels == ["0", "1", "2"]

    images = torch.randn(200, 3, 4, 4)
    masks = images.argmax(1).masked_fill(images.amax(1) < 0.5, 255)
    model, batches = nn.Conv2d(3, 3, 1), batches_of(images, masks)
    _, posterior = trained(
        model, batches, lambda b: nn.functional.cross_entropy(model(b[0]), b[1], ignore_index=255)
    )
    results = calibrate(model, posterior, validation=batches, out=tmp_path / "masks", num_samples=2)
    right = (model(images).argmax(1) == masks)[masks != 255].double().mean()
    assert results["validation"]["last_iterate"]["accuracy"] == pytest.approx(float(right))

    model, batches = nn.Conv2d(3, 1, 1), batches_of(images, (images[:, :1] > 0).float())
    loss = nn.functional.binary_cross_entropy_with_logits
    _, posterior = trained(model, batches, lambda b: loss(model(b[0]), b[1]))
    results = calibrate(
        model, posterior, validation=batches, out=tmp_path / "binary", num_samples=2
    )
    assert results["validation"]["last_iterate"]["nll"] == pytest.approx(
        loss(model(images), (images[:, :1] > 0).float()).item(), abs=1e-6
    )


def test_mistakes_are_named_before_anything_is_written(tmp_path):
    model, posterior, batches = classifier(Blocks(norm=True))
    (x, y), softmax = examples(), copy.deepcopy(model)
    softmax.register_forward_hook(lambda _, inputs, logits: logits.softmax(1))
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/results.json").write_text("mine")
    good = {
        "model": model,
        "posterior": posterior,
        "validation": batches,
        "refresh": batches,
        "out": tmp_path / "out",
    }
    for wrong, message in (
        ({"refresh": None}, r"BatchNorm \(blocks.0.1\).*`refresh`"),
        ({"validation": iter(batches)}, "`validation` is an iterator"),
        ({"refresh": (batch for batch in batches)}, "`refresh` is an iterator"),
        ({"test": []}, "`test` has no batches"),
        ({"test": [(x, y, y)]}, "2 items before its last"),
        ({"task": "multilabel"}, "a row of 3 zeros and ones"),
        ({"validation": list(zip(x, y, strict=True))}, "Is it a Dataset"),
        ({"validation": [{"x": x}]}, "no tensor of targets"),
        (
            {"validation": [{"a": x, "b": x, "y": y}]},
            "tensors a, b, but the model's forward takes x",
        ),
        ({"test": [(x, y + 1)]}, "A target is 3, but the model's classes are 0 to 2"),
        ({"model": softmax}, "returns probabilities"),
        ({"model": nn.Linear(2, 2)}, "doesn't fit the posterior"),
        ({"posterior": SWAG(model)}, r"swag.posterior\(\), not SWAG"),
        ({"classes": ["a", "b"]}, "has 3 classes"),
        ({"num_sample": 3}, "num_samples"),
        ({"batchnorm_augment": True}, "batches that are augmented"),
        ({"rank": 9}, "the posterior has 3"),
        ({"out": tmp_path / "theirs"}, "already holds results.json"),
    ):
        with pytest.raises(SwagError, match=message):
            calibrate(**good | wrong)
    assert [file.name for file in tmp_path.rglob("*")] == ["theirs", "results.json"]


def test_a_stored_posterior_is_neither_cut_down_nor_taken_for_another(tmp_path):
    stored = shutil.copytree(ROOT / "tests/formats/v1/run/posterior", tmp_path / "chains/posterior")
    (run := RunFolder(Location(str(stored.parent)))).config.write_bytes(
        b"data:\n  source: your own loop"
    )
    with pytest.raises(SwagError, match="would be lost"):
        check_folder(run, Posterior.load(stored, chain=1))

    model, _, batches = classifier(Blocks())
    swag = SWAG(model, 2, parameters=["head"])
    for _ in range(2):
        swag.collect()
    swag.save(tmp_path / "head/posterior")
    calibrate(model, swag.posterior(), validation=batches, out=tmp_path / "head", num_samples=1)
    model.gate.bias.data += 5
    of_head = calibrate(
        model, swag.posterior(), validation=batches, out=tmp_path / "head", num_samples=1
    )
    assert of_head["validation"]["swa"] == of_head["validation"]["last_iterate"]


def test_a_model_may_return_a_tuple_of_its_logits_and_take_prepared_batches(tmp_path):
    class Tupled(nn.Linear):
        def forward(self, x):
            return (super().forward(x),)

    x, model = torch.randn(60, 2), Tupled(2, 2, bias=False)
    swag = SWAG(model, 2)
    for size in (1.0, 1.1):
        model.weight.data = size * torch.eye(2)
        swag.collect()
    results = calibrate(
        model,
        swag.posterior(),
        validation=[(-x, x.argmax(1))],
        prepare=lambda batch: (-batch[0], batch[1]),
        out=tmp_path,
        num_samples=2,
    )
    assert results["validation"]["last_iterate"]["accuracy"] == 1


FACTORY = "from torch import nn\ndef build():\n    return nn.Sequential(nn.Linear(4, 3))\n"


def test_its_folder_predicts_scores_new_data_and_compares_given_a_factory(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_factory.py").write_text(FACTORY)
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 3)), torch.randn(600, 4)
    y, swag = torch.multinomial(model(x).softmax(1), 1)[:, 0], SWAG(model)
    for _ in range(4):
        model[0].weight.data += 0.02 * torch.randn(3, 4)
        swag.collect()
    arguments = {"validation": [(x[:300], y[:300])], "test": [(x[300:], y[300:])], "num_samples": 3}
    results = calibrate(model, swag.posterior(), out="mine", **arguments)
    np.savez("new.npz", x=x[300:].numpy(), y=y[300:].numpy())
    factory = ("--model", "own_factory:build")

    with pytest.raises(SwagError, match="--model module:function"):
        command("predict", "mine", "new.npz", "--out", "p.csv")
    command("predict", "mine", "new.npz", "--out", "p.csv", *factory)
    expected = Predictor("mine", model=model).predict(x[300:])["confidence"]
    assert pd.read_csv("p.csv")["confidence"].tolist() == pytest.approx(expected.tolist())

    command("evaluate", "mine", "--data", "new.npz", *factory)
    again = results_of("mine/evaluations/1")
    assert again["test"]["swag"] == pytest.approx(results["test"]["swag"])
    assert again.keys() - results.keys() == {"new_data"}
    command("evaluate", "mine", "--data", "new.npz", "--recalibrate", *factory)
    command("compare", "mine", "mine/evaluations/2")
    assert "150 test" in capsys.readouterr().out
    with pytest.raises(SwagError, match=r"has no train\.lr"):
        command("evaluate", "mine", "train.lr=1", "--data", "new.npz", *factory)
