"""SWAG with its scale and a temperature fitted on validation data. `predict` uses it by default."""

from dataclasses import replace

from swag_dist.inference.calibration.temperature import choose_posterior, scale_penalty
from swag_dist.inference.methods.base import Method
from swag_dist.inference.methods.context import FitContext, Fitted

_MOST_WIDENINGS = 3
_NO_DRAWS = (
    "{} makes no draws (scale 0), as the mean alone was clearly better on validation data. Far "
    "from the training data its predictions can then be confidently wrong. The method `swag` "
    "always draws."
)


class SwagCalibrated(Method):
    """SWAG with a fitted scale and temperature. It tries each scale with its own temperature, and keeps the best
    pair.

    While the largest scale is the best, it also tries twice that. The temperature then gets its slope.
    """

    name, position = "swag_calibrated", 40
    essential, needs_validation, preference = True, True, 3
    builds_on, curve_label = ("swa_temperature", "the draws"), "swag"

    def fit(self, context: FitContext) -> Fitted:
        settings, penalised, points = context.settings, {}, []
        due, widenings = sorted({0.0, settings.scale, *settings.scales}), 0
        is_searching = len(due) > 2
        while due:
            scale = due.pop(0)
            context.announce(f"calibrating {self.curve_label} at scale {scale:g}")
            draws = context.draws(scale, mixture=self.mixture)
            fit = context.fit_temperature(draws)
            penalty = scale_penalty(scale, settings.scale)
            penalised[scale] = replace(fit, objective=fit.objective + penalty)
            plain, tempered = (context.validation_nll(draws, t) for t in (1.0, fit.temperature))
            points.append({"scale": scale, "nll": plain, "nll_tempered": tempered})
            if not due and is_searching and widenings < _MOST_WIDENINGS:
                best = context.agree(min(penalised, key=lambda key: penalised[key].objective))
                due, widenings = [2 * scale] * (best == scale), widenings + 1
        mean_alone = {0.0: penalised.pop(0.0)}
        scale = context.agree(choose_posterior(penalised, mean_alone))
        draws = context.draws(scale, mixture=self.mixture)
        return Fitted(
            draws,
            context.fit_rising_temperature(draws),
            chosen={"scale": scale},
            keeps_draws=scale > 0,
            # The chains of a mixture still disagree far from the data.
            caveats=[] if scale or self.mixture else [_NO_DRAWS.format(self.name)],
            curves={"scale": {self.curve_label: points}},
        )


class MultiSwagCalibrated(SwagCalibrated):
    """Calibrated SWAG for the mixture of the chains."""

    name, position = "multiswag_calibrated", 51
    mixture, curve_label = True, "multiswag"
    builds_on = "multiswa_temperature", "the draws"

    def applies(self) -> bool:
        return self.chains > 1
