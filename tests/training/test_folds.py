"""Chains that each leave out a fold, and that stop early."""

import numpy as np
import pytest
import torch

from swag_dist import Posterior, Predictor
from swag_dist.inference.hooks.early_stopping import kept_epochs, optimism
from swag_dist.service.workers.reporter import FolderReporter
from swag_dist.training.config.stored import folder_of
from swag_dist.training.data.prepare import prepare_data
from swag_dist.training.data.shards import read_shard
from tests.support.ranks import on_ranks
from tests.support.runs import CNN, command, complete, houses, recipe, small
from tests.training.test_trainer import Killed

QUICK = [
    "baselines.boosting=false",
    "evaluate.num_samples=6",
    "model.args.hidden=[16]",
    "swag.chains=3",
]


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("houses")
    houses(200, 0).to_csv(folder / "t.csv", index=False)
    command(
        "pack", folder / "t.csv", "--target", "price", "--drop", "id", "--out", folder / "packed"
    )
    return folder / "packed"


def stopping(packed, storage):
    by_chain = [
        f"data.source={packed}",
        f"run.storage={storage}",
        "train.stop_early=true",
        "train.epochs=8",
    ]
    return recipe(
        "tabular-regression", *QUICK, *by_chain, "train.batch_size=16", "checkpoint.every_steps=5"
    )


def chains_of(config):
    folder = folder_of(config).posterior.uri
    chains = [Posterior.load(folder, chain=c) for c in range(config.swag.chains)]
    return [(chain.mean, chain.variance, chain.deviations) for chain in chains]


@pytest.fixture(scope="module")
def unbroken(packed, tmp_path_factory):
    config = stopping(packed, tmp_path_factory.mktemp("runs"))
    return complete(config), chains_of(config)


@pytest.mark.parametrize("workers", [2, 3, 4])
@pytest.mark.long
def test_any_number_of_workers_gives_the_same_chains_and_results(
    packed, unbroken, tmp_path, workers
):
    results = on_ranks(workers, complete, config := stopping(packed, tmp_path))[0]
    torch.testing.assert_close(chains_of(config), unbroken[1], rtol=1e-2, atol=2e-3)
    assert results["kept_epochs"] == unbroken[0]["kept_epochs"]
    for split in ("validation", "test"):
        nll = [outcome[split]["multiswag_calibrated"]["nll"] for outcome in (results, unbroken[0])]
        assert nll[0] == pytest.approx(nll[1], abs=2e-3)


@pytest.mark.automl
def test_a_run_that_is_killed_inside_and_between_windows_ends_as_an_unbroken_one(
    packed, unbroken, tmp_path, monkeypatch
):
    config = stopping(packed, tmp_path)
    for end in (7, 14, 15, 31, 50):

        def progress(self, stage, done, total, end=end):
            if done == end and stage.startswith("training"):
                raise Killed

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(FolderReporter, "progress", progress)
            complete(config)
    assert complete(config)["test"] == unbroken[0]["test"]
    torch.testing.assert_close(chains_of(config), unbroken[1], rtol=0, atol=0)


def test_each_example_is_scored_by_the_one_chain_that_left_it_out(images, tmp_path):
    config = small(
        images, tmp_path, {"swag.mode": "folds", "swag.chains": 3, "train.batch_size": 128}
    )
    results, data = complete(config), prepare_data(config)
    predictor, pool = Predictor(tmp_path / "run", method="swa"), data.splits["validation"]
    shards = [read_shard(pool, record, data.spec) for record in pool.records]
    batch = predictor.stored.batch(
        {name: np.concatenate([shard[name] for shard in shards]) for name in "xy"}
    )
    losses, model = [], predictor.stored.model.eval()
    for chain in range(3):
        Posterior.load(tmp_path / "run/posterior", chain=chain).sample_into(model, 0, scale=0)
        in_fold = torch.from_numpy(pool.metadata["folds"] == chain)
        logits = model(batch["x"][in_fold]).double()
        losses.append(
            torch.nn.functional.cross_entropy(logits, batch["y"][in_fold], reduction="none")
        )
    assert len(torch.cat(losses)) == 1400 and results["out_of_fold"]
    assert results["validation"]["swa"]["nll"] == pytest.approx(
        torch.cat(losses).mean().item(), rel=1e-5
    )


def test_folds_work_for_a_network_with_batchnorm_and_with_baselines(images, tmp_path):
    changes = {
        "swag.mode": "folds",
        "swag.chains": 2,
        "train.batch_size": 64,
        "baselines.methods": ["sgd"],
    }
    results = complete(small(images, tmp_path, CNN | changes))
    assert not results["failures"] and results["default_method"] == "multiswag_calibrated"
    for method in ("sgd_temperature", "multiswag_calibrated"):
        assert min(results[split][method]["accuracy"] for split in ("validation", "test")) > 0.5


def windows(*by_chain):
    return [
        {"epoch": 2 * i, "nll": np.mean(losses), "by_chain": losses}
        for i, losses in enumerate(by_chain)
    ]


def test_optimism_is_what_it_costs_to_let_the_other_folds_choose():
    assert optimism(windows([3, 3], [1, 1], [2, 2])) == 0
    assert optimism(windows([9, 9], [1, 3], [4, 2])) == pytest.approx((4 + 3) / 2 - 2)


def test_the_kept_epochs_are_those_of_the_best_window():
    assert kept_epochs(windows([3], [2], [1], [2])) == (3, 4)
    assert kept_epochs(windows([1], [2], [3])) == (0, 0)
