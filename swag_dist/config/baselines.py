"""The extra trainings that the baselines need: the main recipe with a few settings changed."""

from typing import Any

from swag_dist.config.load import change
from swag_dist.config.schema import Config
from swag_dist.keys import derive_seed

COLLECTING = ("swa_dropout", "sgld")  # the others need only their last weights


def ensemble_members(config: Config) -> list[str]:
    return ["sgd", *(f"member_{index}" for index in range(1, config.baselines.ensemble_size))]


def trainings_needed(config: Config) -> dict[str, dict[str, dict[str, Any]]]:
    """Each baseline's trainings, as the settings that they change.

    All take as many epochs as the main run. Like the paper's SGD, most anneal their rate.
    """
    settings = config.baselines
    annealed: dict[str, Any] = {"train.schedule": "annealed"}
    dropout = {"model.dropout": settings.dropout}
    rate = settings.sgld_lr or config.train.lr
    langevin = {
        "train.optimizer": "sgld",
        "train.schedule": "constant",
        "train.lr": rate,
        "swag.lr": rate,
    }
    members = {
        name: annealed | ({"run.seed": derive_seed(config.run.seed, name)} if name != "sgd" else {})
        for name in ensemble_members(config)
    }
    return {
        "sgd": {"sgd": annealed},
        "laplace": {"sgd": annealed},
        "deep_ensemble": members,
        "mc_dropout": {"mc_dropout": annealed | dropout},
        "swa_dropout": {"swa_dropout": dropout},
        "sgld": {"sgld": langevin},
        "sgd_iterates": {},
    }


def baseline_changes(config: Config) -> dict[str, dict[str, Any]]:
    needed = trainings_needed(config)
    return {
        name: changes
        for method in needed
        if method in config.baselines.methods
        for name, changes in needed[method].items()
    }


def baseline_trainings(config: Config) -> dict[str, Config]:
    return {
        name: change(config, {"swag.chains": 1, "swag.validate_mean": False} | changes)
        for name, changes in baseline_changes(config).items()
    }
