"""Calibrated SWAG at a fraction of its cost: draws only where the mean is unsure."""

from swag_dist.core.store.predictor import StageRecord
from swag_dist.errors import UsageError
from swag_dist.inference.ensembles.cascade import Cascade, fit_stages, stage_draws, stage_members
from swag_dist.inference.methods.base import Method
from swag_dist.inference.methods.context import FitContext, Fitted
from swag_dist.inference.methods.registry import best_swag_method
from swag_dist.training.tasks.base import Task


class SwagCascade(Method):
    """SWAG that draws only where the mean is unsure, within `evaluate.max_passes` on average.

    `ensembles/cascade.py` says how.
    """

    name, position = "swag_cascade", 60

    def applies(self) -> bool:
        return self.settings.max_passes is not None

    def check(self, task: Task, has_validation: bool) -> None:
        if task.wide_bytes:
            raise UsageError(
                f"{self.settings.prefix}max_passes doesn't work with a language model."
            )
        if not has_validation or type(task).uncertainty is Task.uncertainty:
            raise UsageError(
                f"{self.settings.prefix}max_passes needs validation data to fit on, and a task that defines "
                "`uncertainty`, which decides the examples that get draws."
            )

    def fit(self, context: FitContext) -> Fitted:
        max_passes, calibrated = (
            context.settings.max_passes,
            best_swag_method(context).fitted(context),
        )
        assert max_passes is not None
        mean, draws = context.draws(scale=0), calibrated.ensemble
        counts = stage_draws(max_passes, draws.size if calibrated.keeps_draws else 0)
        context.announce(f"fitting {self.name}")
        fitting = [
            context.splits.fitting_examples(members)
            for members in stage_members(mean, draws, counts)
        ]
        added, targets = [averaged for averaged, _ in fitting], fitting[0][1]
        own_stages = fit_stages(context.task, added, counts, targets, max_passes)
        stages = [StageRecord(**s) for s in context.agree([s.model_dump() for s in own_stages])]

        chosen = dict(calibrated.chosen)
        for stage in stages:
            chosen[f"temperature_after_{stage.draws}"] = stage.temperature
        caveats = []
        if len(stages) == 1:
            why = (
                f"{self.settings.prefix}max_passes leaves no room"
                if calibrated.keeps_draws
                else "they didn't help"
            )
            caveats = [f"{self.name} makes no draws, as {why}, so its model uncertainty is 0."]
        return Fitted(Cascade(mean, draws, stages), chosen=chosen, caveats=caveats)
