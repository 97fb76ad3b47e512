"""The data sets, and the recipes that each family may try on them."""

from dataclasses import dataclass
from typing import Any

Settings = dict[str, Any]


def single(epochs: int, lr: float) -> Settings:
    """One annealed network."""
    return {"baselines.epochs.sgd": epochs, "baselines.lr.sgd": lr}


def ensemble(members: int, epochs: int, lr: float) -> Settings:
    """Annealed networks of so many epochs each."""
    return {
        "baselines.ensemble_size": members,
        "baselines.epochs.deep_ensemble": epochs,
        "baselines.lr.deep_ensemble": lr,
    }


def swag(chains: int, epochs: int, start: int, every: float, lr: float, swag_lr: float) -> Settings:
    """Independent chains of so many epochs each, at `lr` until `start` and then at `swag_lr`."""
    return {
        "swag.chains": chains,
        "swag.mode": "independent",
        "train.epochs": epochs,
        "swag.start_epoch": start,
        "swag.every": every,
        "train.lr": lr,
        "swag.lr": swag_lr,
    }


@dataclass(frozen=True)
class Case:
    """Each family has as many `tries`, of at most `budget` epochs in all.

    SWAG's recipe is chosen by its draws. Its first chain's mean, which costs one pass, is scored too.
    """

    title: str
    config: str
    budget: int
    tries: dict[str, list[Settings]]
    student_epochs: int = 0
    outside_scales: tuple[float, ...] = ()  # at which draws are also tried out of domain

    @property
    def families(self) -> dict[str, list[Settings]]:
        return self.tries | {"mean": self.tries["swag"]}


_RATES = (0.025, 0.05, 0.1)
CASES = {
    "fashion": Case(
        "Fashion-MNIST, MLP",
        "fashion-mlp",
        budget=40,
        tries={
            "single": [single(epochs, lr) for epochs in (40, 20, 10) for lr in _RATES],
            "ensemble": [
                ensemble(members, 40 // members, lr) for members in (2, 3, 4) for lr in _RATES
            ],
            "swag": [
                swag(chains, epochs, start, every, 0.05, rate)
                for chains, epochs, start, every in (
                    (1, 40, 12, 1),
                    (2, 20, 6, 0.5),
                    (4, 10, 3, 0.25),
                )
                for rate in _RATES
            ],
        },
        student_epochs=10,
        outside_scales=(1, 4),
    ),
    "cifar100": Case(
        "CIFAR-100, 20 classes, 4 convolutions",
        "cifar100-small",
        budget=80,
        tries={
            # Shorter trainings, more members and lower rates did worse in a wider search, and more
            # chains no better.
            "single": [single(80, lr) for lr in (0.2, 0.3, 0.5)],
            "ensemble": [ensemble(2, 40, lr) for lr in (0.05, 0.1, 0.2)],
            "swag": [
                swag(1, 80, 48, 0.5, lr, swag_lr)
                for lr, swag_lr in ((0.2, 0.2), (0.3, 0.3), (0.5, 0.2))
            ],
        },
    ),
}
