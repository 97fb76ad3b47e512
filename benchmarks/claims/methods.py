"""The ways to predict from one run: first its members, and then their calibration."""

from collections.abc import Callable

from torch import nn

from swag_dist.core.store.checkpoint import read_last, read_state
from swag_dist.inference.ensembles.draws import CollectedIterates
from swag_dist.inference.ensembles.ensemble import DropoutMasks, Ensemble, TrainedNetworks
from swag_dist.inference.methods.baselines.laplace import Laplace
from swag_dist.inference.methods.context import FitContext, Fitted
from swag_dist.inference.methods.registry import best_swag_method

Members = Callable[[FitContext], Ensemble]
Maker = Callable[[FitContext], Fitted]


class _Once:
    """Gives a context the same members each time, so that their predictions are reused."""

    def __init__(self, make: Members) -> None:
        self._make = make

    def __call__(self, context: FitContext) -> Ensemble:
        name = self._make.__name__
        if name not in context.fits:
            context.fits[name] = Fitted(self._make(context))
        return context.fits[name].ensemble


class _LaplaceOfTheRun(Laplace):
    def networks(self, context: FitContext, model: nn.Module | None = None) -> Ensemble:
        return self.job(context).last_weights([context.run], model)


@_Once
def networks(context: FitContext) -> Ensemble:
    """Each chain's last weights."""
    folder = context.run.checkpoints
    states = [
        read_state(folder, read_last(folder), chain)["model"]
        for chain in range(context.posterior.chains)
    ]
    return TrainedNetworks(context.model, [state.copy for state in states], context.world)


@_Once
def dropout(context: FitContext) -> Ensemble:
    return DropoutMasks(networks(context), context.settings.num_samples, context.settings.seed)


@_Once
def laplace(context: FitContext) -> Ensemble:
    return _LaplaceOfTheRun(context.job.config).fit(context).ensemble


@_Once
def iterates(context: FitContext) -> Ensemble:
    return CollectedIterates(context.posterior)


def means(context: FitContext) -> Ensemble:
    return context.draws(0, mixture=True)


def diagonal(context: FitContext) -> Ensemble:
    return context.draws(context.settings.diag_scale, rank=0)


def draws(context: FitContext) -> Ensemble:
    return context.draws(context.settings.scale)


def plain(members: Members) -> Maker:
    return lambda context: Fitted(members(context))


def tempered(members: Members) -> Maker:
    return lambda context: Fitted(members(context), context.fit_temperature(members(context)))


def rising(members: Members) -> Maker:
    return lambda context: Fitted(
        members(context), context.fit_rising_temperature(members(context))
    )


def shipped(context: FitContext) -> Fitted:
    """What `predict` would use."""
    return best_swag_method(context).fitted(context)


with_one_temperature = tempered(lambda context: shipped(context).ensemble)
