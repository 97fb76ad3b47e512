"""The config's section `baselines`."""

import pkgutil
from typing import Annotated

from pydantic import AfterValidator, Field

from swag_dist.errors import suggest
from swag_dist.plugins import PACKAGE
from swag_dist.training.config.sections.base import (
    Count,
    Positive,
    Section,
)


def _check_baseline(name: str) -> str:
    """A baseline is a file in methods/baselines. It isn't imported here, as that would load torch."""
    folder = PACKAGE / "inference" / "methods" / "baselines"
    known = [file.name for file in pkgutil.iter_modules([str(folder)])]
    if name not in known:
        raise ValueError(f"it should be one of {', '.join(known)}.{suggest(name, known)}")
    return name


def _check_trained(name: str) -> str:
    known = ("sgd", "deep_ensemble", "mc_dropout", "swa_dropout", "sgld")
    if name not in known:
        raise ValueError(
            f"those with a training of their own are {', '.join(known)}.{suggest(name, known)}"
        )
    return name


Baseline = Annotated[str, AfterValidator(_check_baseline)]
TrainedBaseline = Annotated[str, AfterValidator(_check_trained)]


class BaselinesConfig(Section):
    """Other methods to compare with. Most need trainings of their own."""

    methods: list[Baseline] = []
    """Any of `sgd`, `mc_dropout`, `swa_dropout`, `sgld`, `laplace`, `sgd_iterates` and
    `deep_ensemble`. Add `sgd` to learn whether SWAG beats ordinary training."""
    epochs: dict[TrainedBaseline, Count] = {}
    """A baseline's own epochs, as in `{sgd: 20, deep_ensemble: 20}`, the latter for each member. By
    default they are `train.epochs`. An annealed network is often better with fewer."""
    lr: dict[TrainedBaseline, Positive] = {}
    """A baseline's own first learning rate, as in `{sgd: 0.2}`; by default `train.lr`."""
    boosting: bool = False
    """Also fits boosted trees on the same examples, and [blends](method.md#trees-and-the-blend) them with the
    network. It suits tables."""
    ensemble_size: Annotated[int, Field(ge=2)] = 5
    """The networks of `deep_ensemble`. Each costs a whole training."""
    dropout: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The rate that the dropout baselines train and predict with."""
    sgld_lr: Positive | None = None
    """The constant rate of the `sgld` baseline; by default `train.lr`. Lower it if that baseline
    diverges."""
    laplace_priors: Annotated[list[Positive], Field(min_length=1)] = [1e1, 1e2, 1e3, 1e4, 1e5]
    """The prior precisions that `laplace` tries on validation data. Extend the list if it chooses
    an end."""
