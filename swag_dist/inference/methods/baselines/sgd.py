"""Ordinary training: by default as many epochs as the run, with the rate annealed as in the paper."""

from swag_dist.inference.methods.base import JobMethod, Training
from swag_dist.inference.methods.context import FitContext, Fitted

ANNEALED = Training("sgd", {"train.schedule": "annealed"})


class Sgd(JobMethod):
    """One annealed network."""

    name, position = "sgd", 100
    cheap_baseline, annealed = True, True

    def trainings(self) -> list[Training]:
        return [ANNEALED.tuned(self.config, "sgd")]

    def fit(self, context: FitContext) -> Fitted:
        return Fitted(self.networks(context))


class SgdTemperature(Sgd):
    """The same network with temperature scaling (Guo et al. 2017)."""

    name, position = "sgd_temperature", 101
    needs_validation = True

    def fit(self, context: FitContext) -> Fitted:
        return context.tempered(super().fit(context).ensemble)
