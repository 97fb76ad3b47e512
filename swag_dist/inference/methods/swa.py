"""Stochastic weight averaging (Izmailov et al. 2018): the posterior's mean, in one forward pass."""

from statistics import fmean

from swag_dist.inference.ensembles.draws import PosteriorDraws
from swag_dist.inference.methods.base import Method
from swag_dist.inference.methods.context import FitContext, Fitted


class Swa(Method):
    """The SWA weights, which are the posterior's mean. For forked chains it also checks that pooling them did no
    harm.
    """

    name, position = "swa", 20
    essential, cheap_baseline = True, True
    builds_on = "last_iterate", "averaging the iterates"

    def fit(self, context: FitContext) -> Fitted:
        mean, posterior = context.draws(scale=0), context.posterior
        if not context.has_validation or mean.chains == 1:
            return Fitted(mean)
        context.splits.sample(mean, final=True)
        own_means = [PosteriorDraws(posterior, context.recipe(0), c) for c in range(mean.chains)]
        diagnostics = {
            "pooled_swa_nll": context.validation_nll(mean),
            "chains_swa_nll": fmean(map(context.validation_nll, own_means)),
        }
        return Fitted(mean, diagnostics=diagnostics)


class SwaTemperature(Method):
    """The mean with a temperature, which is usually the cheap baseline to beat."""

    name, position = "swa_temperature", 21
    essential, cheap_baseline, needs_validation = True, True, True
    builds_on = "swa", "a temperature"

    def fit(self, context: FitContext) -> Fitted:
        return context.tempered(context.draws(scale=0))


class MultiSwaTemperature(Method):
    """The chains' means with a temperature on their average, in one pass for each chain."""

    name, position, needs_validation = "multiswa_temperature", 49, True
    mixture, builds_on = True, ("swa_temperature", "mixing the chains")

    def applies(self) -> bool:
        return self.chains > 1

    def fit(self, context: FitContext) -> Fitted:
        return context.tempered(context.draws(scale=0, mixture=True))
