"""SWAG with its scale and a temperature fitted on validation data. `predict` uses it by default."""

from dataclasses import replace

from swag_dist.calibration.temperature import choose_posterior, scale_penalty
from swag_dist.config.schema import EvaluateConfig
from swag_dist.methods.base import Method
from swag_dist.methods.context import FitContext, Fitted

_NO_DRAWS = (
    "{} makes no draws (scale 0), as the mean alone was clearly better on validation data. Far "
    "from the training data its predictions can then be confidently wrong. The method `swag` "
    "always draws."
)


def _at_the_edge(scale: float, settings: EvaluateConfig) -> list[str]:
    tried = {settings.scale, *settings.scales}
    if len(tried) < 2 or scale < max(tried):
        return []
    wider = ",".join(f"{own:g}" for own in (*sorted(tried), 2 * scale, 4 * scale))
    return [
        f"Calibration chose the scale {scale:g}, the largest that it tried. Try "
        f"{settings.prefix}scales=[{wider}], which needs no training."
    ]


class SwagCalibrated(Method):
    """Tries each scale with its own temperature, and keeps the best pair."""

    name, position = "swag_calibrated", 40
    essential, needs_validation, preference = True, True, 3
    curve_label = "swag"

    def fit(self, context: FitContext) -> Fitted:
        settings, fits, penalised, points = context.settings, {}, {}, []
        for scale in sorted({0.0, settings.scale, *settings.scales}):
            context.announce(f"calibrating {self.curve_label} at scale {scale:g}")
            draws = context.draws(scale, mixture=self.mixture)
            fit = fits[scale] = context.fit_temperature(draws)
            penalty = scale_penalty(scale, settings.scale)
            penalised[scale] = replace(fit, objective=fit.objective + penalty)
            plain, tempered = (context.validation_nll(draws, t) for t in (1.0, fit.temperature))
            points.append({"scale": scale, "nll": plain, "nll_tempered": tempered})
        mean_alone = {0.0: penalised.pop(0.0)}
        scale = context.agree(choose_posterior(penalised, mean_alone))
        return Fitted(
            context.draws(scale, mixture=self.mixture),
            fits[scale],
            chosen={"scale": scale},
            keeps_draws=scale > 0,
            caveats=[] if scale else [_NO_DRAWS.format(self.name)],
            curves={"scale": {self.curve_label: points}},
            advice=_at_the_edge(scale, settings),
        )


class MultiSwagCalibrated(SwagCalibrated):
    """The same for the mixture of the chains."""

    name, position = "multiswag_calibrated", 51
    mixture, curve_label = True, "multiswag"

    def applies(self) -> bool:
        return self.chains > 1
