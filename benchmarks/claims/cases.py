"""The data sets, the recipes that each family of methods may try on them, and the methods that are compared."""

from dataclasses import dataclass
from itertools import product
from typing import Any

from benchmarks.claims.methods import (
    Maker,
    diagonal,
    draws,
    dropout,
    iterates,
    laplace,
    means,
    networks,
    plain,
    rising,
    shipped,
    tempered,
    with_one_temperature,
)

Settings = dict[str, Any]


def annealed(members: int, epochs: int, lr: float) -> Settings:
    """Annealed networks of so many epochs each. Their posterior isn't used."""
    return {
        "train.schedule": "annealed",
        "swag.chains": members,
        "swag.mode": "independent",
        "train.epochs": epochs,
        "train.lr": lr,
        "swag.start_epoch": epochs - 1,
        "swag.every": 0.5,
    }


def swag(chains: int, epochs: int, start: int, every: float, lr: float, swag_lr: float) -> Settings:
    """Independent chains of so many epochs each, at `lr` until `start` and then at `swag_lr`."""
    return {
        "train.schedule": "constant",
        "swag.chains": chains,
        "swag.mode": "independent",
        "train.epochs": epochs,
        "train.lr": lr,
        "swag.start_epoch": start,
        "swag.every": every,
        "swag.lr": swag_lr,
    }


def constant(chains: int, epochs: int, lr: float) -> Settings:
    """Chains at one learning rate, which collect 20 iterates in their second half."""
    return swag(chains, epochs, epochs // 2, epochs / 40, lr, lr)


@dataclass(frozen=True)
class Row:
    """A method, which uses the try of its `family` that is best for it, or for the row that it `follows`.

    If it has a `rival`, it prefers tries that are no worse than that row on clean validation data.
    """

    family: str
    make: Maker
    follows: str | None = None
    rival: str | None = None


@dataclass(frozen=True)
class Case:
    """A data set with a network. Each family has as many `tries`, of about the same budget of epochs."""

    title: str
    config: str
    settings: Settings
    tries: dict[str, list[Settings]]
    rows: dict[str, Row]
    has_unknown_classes: bool = False


ENSEMBLE, SWAG = "An ensemble, with a temperature", "SWAG as shipped"
_AGAINST_AN_ENSEMBLE = {
    ENSEMBLE: Row("ensemble", tempered(networks)),
    "The same, with a rising temperature": Row("ensemble", rising(networks), ENSEMBLE),
    "The chains' means, with a temperature": Row("chains", tempered(means), SWAG),
    "The means, with a rising temperature": Row("chains", rising(means), SWAG),
    "The draws, with a temperature": Row("chains", with_one_temperature, SWAG),
    SWAG: Row("chains", shipped, rival=ENSEMBLE),
}
_IN_THE_PAPER = {
    "SGD": ("sgd", networks),
    "SWA": ("swag", means),
    "MC dropout": ("dropout", dropout),
    "SGLD": ("sgld", iterates),
    "Laplace": ("sgd", laplace),
    "An ensemble": ("ensemble", networks),
    "SGD's iterates": ("swag", iterates),
    "SWAG-Diagonal": ("swag", diagonal),
    "SWAG": ("swag", draws),
}
_RATES = (0.025, 0.05)
CASES = {
    "fashion": Case(
        "Fashion-MNIST, MLP, 48 epochs",
        "fashion-multiswag",
        {},
        {
            "ensemble": [annealed(n, 48 // n, lr) for n, lr in product((3, 4), _RATES)],
            "chains": [constant(n, 48 // n, lr) for n, lr in product((3, 4), _RATES)],
        },
        _AGAINST_AN_ENSEMBLE,
    ),
    "cifar100": Case(
        "CIFAR-100's first 20 classes, 4 convolutions, 80 epochs",
        "cifar100-small",
        {},
        {
            "ensemble": [annealed(2, 40, 0.1), annealed(3, 27, 0.1)],
            "chains": [swag(1, 80, 48, 0.5, 0.2, 0.2), swag(2, 40, 24, 0.5, 0.2, 0.1)],
        },
        _AGAINST_AN_ENSEMBLE,
    ),
    "methods": Case(
        "Fashion-MNIST's first 5 classes, MLP, at most 24 epochs",
        "fashion-mlp",
        {"data.classes": [0, 1, 2, 3, 4]},
        {
            "sgd": [annealed(1, epochs, lr) for epochs, lr in product((12, 24), _RATES)],
            "swag": [constant(1, epochs, lr) for epochs, lr in product((12, 24), _RATES)],
            "dropout": [
                annealed(1, 24, lr) | {"model.dropout": rate}
                for rate, lr in product((0.05, 0.2), _RATES)
            ],
            "sgld": [
                constant(1, 24, lr) | {"train.optimizer": "sgld", "train.sgld_temperature": heat}
                for lr, heat in product((0.1, 0.3), (1.0, 0.1))
            ],
            "ensemble": [annealed(n, 24 // n, lr) for n, lr in product((2, 3), _RATES)],
            "chains": [constant(n, 24 // n, lr) for n, lr in product((2, 3), _RATES)],
        },
        {
            **{
                name: Row(family, plain(members))
                for name, (family, members) in _IN_THE_PAPER.items()
            },
            **{
                f"{name}, with a temperature": Row(family, tempered(members))
                for name, (family, members) in _IN_THE_PAPER.items()
            },
            SWAG: Row("chains", shipped),
        },
        has_unknown_classes=True,
    ),
}
