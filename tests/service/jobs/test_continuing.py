"""Runs that go on from other runs: for more epochs, as a baseline, or as pretrained weights."""

import pytest
import torch

from swag_dist import Posterior, Predictor, SwagError
from swag_dist.core.posterior.layout import FlatWeights, Layout
from swag_dist.core.store.checkpoint import read_last
from swag_dist.service.jobs.claims import check_claim
from swag_dist.training.config.load import change, config_text
from swag_dist.training.config.stored import folder_of
from swag_dist.training.data.shard_module import ShardDataModule
from swag_dist.training.trainer import Trainer
from tests.support.ranks import on_ranks
from tests.support.runs import CNN, command, complete, image_arrays, small, trainer

CONSTANT = {"train.schedule": "constant", "evaluate.num_samples": 2, "evaluate.scales": []}


@pytest.fixture
def steps(monkeypatch):
    taken, step = [], Trainer.train_step
    monkeypatch.setattr(
        Trainer,
        "train_step",
        lambda trainer, batch: (taken.append(trainer.stage), step(trainer, batch)),
    )
    return taken


def draw(config):
    return Posterior.load(folder_of(config).posterior.uri).sample(0)


@pytest.mark.parametrize(
    ("epochs", "changes"),
    [
        (20, {"swag.start_epoch": 10, "train.validate_every": 10}),
        (4, CNN | {"swag.start_epoch": None}),  # which moves from 2 to 4
        (4, {"train.schedule": "cyclical", "swag.lr": 0.01, "swag.parameters": ["head"]}),
    ],
)
def test_continued_to_twice_its_epochs_it_equals_a_run_of_those(
    images, tmp_path, steps, epochs, changes, capsys
):
    short = small(
        images, tmp_path, CONSTANT | {"train.epochs": epochs, "train.batch_size": 128} | changes
    )
    longer = change(short, {"train.epochs": 2 * epochs})
    unbroken = change(longer, {"run.name": "unbroken"})
    before, continued = complete(short), complete(longer)
    assert len(steps) == 2 * epochs * 3
    assert continued["test"] == complete(unbroken)["test"] != before["test"]
    assert torch.equal(draw(longer), draw(unbroken))
    histories = [
        read_last(folder_of(variant).checkpoints)["history"] for variant in (longer, unbroken)
    ]
    assert histories[0] == histories[1]
    assert len(Predictor(tmp_path / "run").predict(image_arrays(2, 0)[0])) == 2
    command("compare", tmp_path / f"run/earlier/{epochs}-epochs", tmp_path / "run")
    assert "train.epochs" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        ({}, {"train.epochs": 3, "swag.start_epoch": 1}, "must be at least 4"),
        ({}, {"train.epochs": 8, "train.lr": 0.01}, "other settings"),
        ({"swag.start_epoch": None}, {"train.epochs": 6}, "With swag.start_epoch=2 it can go on"),
        (
            {"swag.lr": 0.01},
            {"train.epochs": 8, "swag.start_epoch": 4},
            "changed the learning rates",
        ),
        ({"swag.parameters": ["head"]}, {"train.epochs": 8, "swag.start_epoch": 4}, "freezing"),
        ({"train.schedule": "annealed"}, {"train.epochs": 8}, "can't be continued"),
    ],
)
def test_a_run_that_would_end_otherwise_is_not_continued(images, tmp_path, first, then, message):
    complete(config := small(images, tmp_path, CONSTANT | first))
    with pytest.raises(SwagError, match=message):
        check_claim(folder_of(config), change(config, then))


def test_a_run_whose_data_has_changed_keeps_its_predictor(images, tmp_path, monkeypatch):
    complete(small(images, tmp_path, CONSTANT))
    monkeypatch.setattr(ShardDataModule, "fingerprint", "other")
    with pytest.raises(SwagError, match="data has changed"):
        command("train", tmp_path / "run/config.yaml", "train.epochs=8", "--no-ray")
    assert len(Predictor(tmp_path / "run").predict(image_arrays(2, 0)[0])) == 2


@pytest.mark.parametrize(
    ("stopped_in", "epochs", "start"), [(4, 4, None), (5, 12, None), (5, 7, 2)]
)
def test_mistyped_epochs_can_be_taken_back(
    images, tmp_path, monkeypatch, stopped_in, epochs, start
):
    config = small(images, tmp_path, CONSTANT | {"swag.start_epoch": start})
    complete(config)
    command("evaluate", tmp_path / "run", "--no-ray")
    step = Trainer.train_step

    def failing(trainer, batch):
        assert len(trainer.history) < stopped_in, "stopped"
        step(trainer, batch)

    with monkeypatch.context() as patch, pytest.raises(Exception, match="stopped"):
        patch.setattr(Trainer, "train_step", failing)
        complete(change(config, {"train.epochs": 400}))
    meant = change(config, {"train.epochs": epochs})
    assert complete(meant)["test"] == complete(change(meant, {"run.name": "unbroken"}))["test"]
    assert (tmp_path / "run/earlier/4-epochs/evaluations/1/results.json").exists()


def test_a_baseline_s_epochs_are_checked_before_any_training(images, tmp_path, steps):
    changes = {"baselines.methods": ["sgld"], "baselines.epochs": {"sgld": 1}, "swag.every": 1}
    (file := tmp_path / "config.yaml").write_text(config_text(small(images, tmp_path, changes)))
    with pytest.raises(SwagError, match=r"baseline sgld.*baselines\.epochs"):
        command("train", file, "--no-ray")
    assert not steps


def test_the_annealed_baseline_branches_from_the_burn_in_and_ends_as_if_it_had_not(
    images, tmp_path, steps
):
    changes = {"baselines.methods": ["deep_ensemble"], "baselines.ensemble_size": 2}
    changes |= {
        "baselines.epochs": {"sgd": 6, "deep_ensemble": 2},
        "baselines.lr.deep_ensemble": 0.1,
    }
    results = complete(small(images, tmp_path, CONSTANT | CNN | changes))
    assert (steps.count("baseline sgd"), steps.count("baseline member_0")) == ((6 - 2) * 12, 2 * 12)
    assert not (tmp_path / "run/branches").exists()
    costs = {name: cost["epochs"] for name, cost in results["cost"].items()}
    assert (costs["swag"], costs["sgd"], costs["deep_ensemble_temperature"]) == (4, 6, 4)
    assert (
        results["verdict"]["annealed_baseline"] and "annealed" not in results["verdict"]["sentence"]
    )
    validation = results["validation"]
    assert validation["deep_ensemble_temperature"]["nll"] < validation["deep_ensemble"]["nll"]

    annealed = {"train.schedule": "annealed", "train.epochs": 6, "run.name": "alone"}
    alone = complete(small(images, tmp_path, CONSTANT | CNN | annealed))
    assert alone["test"]["last_iterate"] == results["test"]["sgd"]
    assert "was not compared with ordinary annealed training" in alone["verdict"]["sentence"]


def test_the_chains_means_get_a_temperature_and_a_branch_is_the_first_chain_s(images, tmp_path):
    changes = {"swag.chains": 2, "swag.mode": "independent", "baselines.methods": ["sgd"]}
    results = on_ranks(2, complete, config := small(images, tmp_path, CONSTANT | changes))[0]
    cost = results["cost"]["multiswa_temperature"]
    assert (cost["forward_passes"], cost["epochs"]) == (2, 8)
    model, x = (
        trainer(small(images, tmp_path, {"run.name": "unused"})).model.eval(),
        image_arrays(9, 2)[0],
    )
    predictor, members = Predictor(tmp_path / "run", method="multiswa_temperature"), []
    for chain in range(2):
        Posterior.load(folder_of(config).posterior.uri, chain=chain).sample_into(model, 0, scale=0)
        members.append(model(predictor.stored.preprocess({"x": x})["x"]).softmax(1).detach())
    temperature = results["fitted"]["multiswa_temperature"]["temperature"]
    expected = (sum(members).log() / temperature).softmax(1).amax(1)
    assert predictor.predict(x)["confidence"].tolist() == pytest.approx(expected.tolist(), abs=1e-5)
    alone = complete(
        small(images, tmp_path, CONSTANT | {"train.schedule": "annealed", "run.name": "alone"})
    )
    assert results["test"]["sgd"]["nll"] == pytest.approx(
        alone["test"]["last_iterate"]["nll"], abs=1e-4
    )


def test_model_weights_names_a_run_and_takes_its_mean(images, tmp_path):
    trainer(first := small(images, tmp_path, CNN)).run()
    model = trainer(
        change(first, {"run.name": "next", "model.weights": str(tmp_path / "run")})
    ).model
    layout = Layout.of(model)
    weights = torch.cat(list(FlatWeights(model, layout).read(0, layout.size)))
    assert torch.equal(weights, Posterior.load(tmp_path / "run/posterior").mean)
    assert model.body[1].num_batches_tracked == 48
