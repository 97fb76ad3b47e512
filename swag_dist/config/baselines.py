"""The extra trainings that the baselines need: the main recipe with a few settings changed."""

from typing import Any

from swag_dist.config.load import change
from swag_dist.config.schema import Config
from swag_dist.keys import derive_seed

COLLECTING = ("swa_dropout", "sgld")  # the others need only their last weights


def ensemble_members(config: Config) -> list[str]:
    return ["sgd", *(f"member_{index}" for index in range(1, config.baselines.ensemble_size))]


def baseline_trainings(config: Config) -> dict[str, Config]:
    """All take as many epochs as the main run. Like the paper's SGD, most anneal their rate."""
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
    needs: dict[str, dict[str, dict[str, Any]]] = {
        "sgd": {"sgd": annealed},
        "laplace": {"sgd": annealed},
        "deep_ensemble": members,
        "mc_dropout": {"mc_dropout": annealed | dropout},
        "swa_dropout": {"swa_dropout": dropout},
        "sgld": {"sgld": langevin},
        "sgd_iterates": {},
    }
    return {
        name: change(config, {"swag.chains": 1, "swag.validate_mean": False} | changes)
        for method, trainings in needs.items()
        if method in settings.methods
        for name, changes in trainings.items()
    }
