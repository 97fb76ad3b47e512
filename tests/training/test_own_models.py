"""Nothing of a user's model, data or code is silently lost or misread."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

from swag_dist import SWAG, Classification, SwagError, calibrate, refresh_batchnorm
from swag_dist.core.store.location import Location
from swag_dist.service.jobs.claims import claim
from swag_dist.service.jobs.origin import check_same_order
from swag_dist.service.workers import trainings
from swag_dist.training.config.load import change
from swag_dist.training.config.stored import folder_of
from swag_dist.training.data import loader
from swag_dist.training.data.index import Dataset
from swag_dist.training.data.options import SourceOptions
from swag_dist.training.data.packing import open_source, pack
from swag_dist.training.reporter import Reporter
from swag_dist.training.sources import open_data
from swag_dist.user_code import code_files
from tests.support.runs import command, complete, pack_arrays, small, trainer

CPU = torch.device("cpu")


class WithDecoder(nn.Module):
    def __init__(self, key="aux_loss"):
        super().__init__()
        self.head, self.decoder, self.key = nn.Linear(4, 2), nn.Linear(2, 4), key

    def forward(self, x):
        logits = self.head(x)
        return {"logits": logits, self.key: (self.decoder(logits) - x).square().mean()}


def squashed(last):
    return nn.Sequential(
        nn.Linear(4, 1 + (last == "Softmax")), nn.Sigmoid() if last == "Sigmoid" else nn.Softmax(1)
    )


class Noisy(Classification):
    def forward(self, model, batch):
        return model(batch["x"] + torch.randn_like(batch["x"]) if model.training else batch["x"])


@pytest.fixture
def config(tmp_path):
    x = np.random.default_rng(0).normal(size=(400, 4)).astype("f4")
    return small(pack_arrays(tmp_path / "p", {"train": (x, (x[:, 0] > 0) * 1)}), tmp_path)


@pytest.mark.parametrize(
    ("key", "trains"), [("aux_loss", True), ("router_z_loss", True), ("error", False)]
)
def test_a_loss_beside_the_logits_is_added_and_weights_without_one_are_named(config, key, trains):
    reporter = mock.Mock(wraps=Reporter())
    model = {"name": f"{__name__}:WithDecoder", "args": {"key": key}}
    training = trainer(change(config, {"model": model}), reporter)
    before = training.model.decoder.weight.clone()
    training.run()
    assert torch.equal(training.model.decoder.weight, before) != trains
    assert ("decoder.weight, decoder.bias" in str(reporter.warn.call_args_list)) != trains


@pytest.mark.parametrize("last", ["Sigmoid", "Softmax"])
def test_probabilities_are_never_taken_for_logits(config, tmp_path, last):
    with pytest.raises(SwagError, match=f"Leave its {last.lower()} out"):
        trainer(
            change(config, {"model": {"name": f"{__name__}:squashed", "args": {"last": last}}})
        ).run()
    swag, x = SWAG(model := squashed(last)), torch.randn(50, 4)
    for _ in range(2):
        swag.collect()
    with pytest.raises(SwagError, match=f"Leave its {last.lower()} out"):
        calibrate(
            model, swag.posterior(), validation=[(x, (x[:, 0] > 0).long())], out=tmp_path / "c"
        )


def test_sorted_batches_give_the_statistics_of_shuffled_ones_or_are_refused():
    torch.manual_seed(0)
    x = 2 * torch.randn(4, 6).repeat_interleave(200, 0) + torch.randn(800, 6)
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 8), nn.ReLU(), nn.BatchNorm1d(8))
    refresh_batchnorm(model, iter(x[torch.randperm(800)].split(50)))
    shuffled = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(SwagError, match="Shuffle the loader"):
        refresh_batchnorm(model, iter(x.split(50)))
    torch.testing.assert_close(model.state_dict(), shuffled)
    refresh_batchnorm(model, [(batch, batch[:, 0]) for batch in x.split(50)])
    torch.testing.assert_close(model.state_dict(), shuffled, rtol=0.1, atol=0.03)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.automl
def test_weights_hold_across_the_windows_of_a_split_that_streams(tmp_path, replicas):
    is_late = np.arange(4000) >= 2000
    table = {
        "a": np.arange(4000) / 7,
        "w": np.where(is_late, 9, 1),
        "y": np.where(is_late, "new", "old"),
    }
    pd.DataFrame(table).to_csv(tmp_path / "t.csv", index=False)
    source = open_source(
        str(tmp_path / "t.csv"), SourceOptions(target=["y"], weight="w", random_split=True)
    )
    data = pack(source, Location.of(tmp_path / "p"), shard_bytes=8000)
    streamed = loader.Loader(data.splits["train"], loader.Preprocessor(data.spec, CPU), 20_000)
    y = torch.cat(
        [batch["y"] for rank in range(replicas) for batch in streamed.epoch(0, 32, rank, replicas)]
    )
    assert (
        streamed.streams
        and len(y) == 3200
        and (y == 0).double().mean() == pytest.approx(0.9, abs=0.01)
    )
    resumed = torch.cat([batch["y"] for batch in streamed.epoch(0, 32, 0, replicas, 60)])
    assert torch.equal(resumed, y[60 * 32 // replicas : 3200 // replicas])


def test_an_unfinished_run_that_streams_keeps_its_memory_setting(config):
    claim(run := folder_of(config), config)
    trainer(config, mock.Mock(wraps=Reporter(), asks_to_stop=lambda: True)).run()
    check_same_order(change(config, {"data.memory_mb": 100}), open_data(config), run)
    with pytest.raises(SwagError, match="decides the order of its batches"):
        check_same_order(change(config, {"data.memory_mb": 0.001}), open_data(config), run)


def test_with_folds_a_baseline_that_runs_out_of_memory_costs_only_its_row(config, monkeypatch):
    def build(*arguments, stage="training", **options):
        if stage != "training":
            raise MemoryError
        return real(*arguments, **options)

    real = trainings.build_trainer
    monkeypatch.setattr(trainings, "build_trainer", build)
    results = complete(
        change(config, {"swag.mode": "folds", "swag.chains": 2, "baselines.methods": ["sgd"]})
    )
    assert "sgd" in results["failures"] and "multiswag" in results["test"]


def test_images_that_are_pinned_have_the_usual_strides(tmp_path):
    for index in range(20):
        (tmp_path / f"in/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (index, 0, 0)).save(tmp_path / f"in/{index % 2}/{index}.png")
    command("pack", tmp_path / "in", "--out", tmp_path / "p")
    spec = Dataset.open(Location.of(tmp_path / "p")).spec
    files = np.array([(tmp_path / "in/0/0.png").read_bytes()] * 2, object)
    ((decoded, _),) = loader.Preprocessor(spec, CPU).decoded([({"x": files}, None)])
    assert torch.from_numpy(decoded["x"]).is_contiguous()  # as pinning makes its tensors


@pytest.mark.long
def test_a_task_that_reads_its_model_is_exported(config, tmp_path):
    complete(change(config, {"task": f"{__name__}:Noisy"}))
    command("export", tmp_path / "run", "--out", tmp_path / "m.onnx", "--trust-code")
    assert (tmp_path / "m.onnx").stat().st_size


def test_a_run_keeps_the_files_that_its_code_reads_and_never_this_package(tmp_path):
    files = {
        "lab/__init__.py": "import swag_dist, helper\nA = Path(__file__).parent / 'arch.json'\nB = f'{A}.txt'",
        "helper.py": "open(Path(__file__).with_name('sizes.yaml'))",
        "lab/arch.json": "", "lab/words/en.txt": "", "sizes.yaml": "",
    }  # fmt: skip
    others = {"swag_dist/__init__.py": "", "lab/patients.csv": "", "lab/.env": "", "notes.txt": ""}
    for name, text in (files | others).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert {str(file.relative_to(tmp_path)) for file in code_files(tmp_path, ["lab"])} == set(files)
