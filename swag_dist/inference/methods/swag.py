"""SWAG at the config's settings, without calibration: the average over S draws."""

from dataclasses import replace

from swag_dist.inference.ensembles.ensemble import Ensemble
from swag_dist.inference.methods.base import Method
from swag_dist.inference.methods.context import FitContext, Fitted


def _with_curve(context: FitContext, label: str, draws: Ensemble) -> Fitted:
    """Also record the validation NLL of the first so many draws."""
    by_count = context.splits.sample(draws, final=True).nll_by_count
    points = [{"draws": count, "nll": nll} for count, nll in by_count.items()]
    return Fitted(
        draws, curves={"draws": {label: points}} if context.has_validation and points else {}
    )


class SwagDiagonal(Method):
    """Draws from the diagonal part of the covariance alone."""

    name, position, essential = "swag_diag", 30, True

    def fit(self, context: FitContext) -> Fitted:
        return _with_curve(context, self.name, context.draws(context.settings.diag_scale, rank=0))


class Swag(Method):
    """The paper's method. It also measures how much its draws disagree, and what the rank adds."""

    name, position = "swag", 31
    essential, preference = True, 1
    builds_on = "swa", "the draws"

    def fit(self, context: FitContext) -> Fitted:
        settings = context.settings
        draws = context.draws(settings.scale)
        fitted = _with_curve(context, self.name, draws)
        uncertainty = context.task.uncertainty(context.splits.sample(draws).statistics)
        if uncertainty is not None and draws.size > 1:
            data, model = uncertainty
            share = float(model.sum() / (data + model).sum())
            fitted = replace(fitted, diagnostics={"model_uncertainty_share": share})
        if settings.ranks and context.has_validation:
            points = []
            for rank in settings.ranks:
                context.announce(f"evaluating rank {rank}")
                nll = context.validation_nll(context.draws(settings.scale, rank=rank))
                points.append({"rank": rank, "nll": nll})
            fitted = replace(fitted, curves=fitted.curves | {"rank": {self.name: points}})
        return fitted


class MultiSwag(Method):
    """S draws in all, from each chain's own posterior in turn (Wilson and Izmailov 2020)."""

    name, position = "multiswag", 50
    essential, preference, mixture = True, 2, True
    builds_on = "swag", "mixing the chains"

    def applies(self) -> bool:
        return self.chains > 1

    def fit(self, context: FitContext) -> Fitted:
        return _with_curve(context, self.name, context.draws(context.settings.scale, mixture=True))
