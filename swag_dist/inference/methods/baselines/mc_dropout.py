"""Monte Carlo dropout (Gal and Ghahramani 2016)."""

from swag_dist.inference.ensembles.ensemble import DropoutMasks
from swag_dist.inference.methods.base import JobMethod, Training
from swag_dist.inference.methods.baselines.sgd import ANNEALED
from swag_dist.inference.methods.context import FitContext, Fitted
from swag_dist.training.models.build import build_skeleton
from swag_dist.training.tasks.base import Task


class McDropout(JobMethod):
    """S passes with dropout on, of an annealed network that was trained with it."""

    name, position, predicts = "mc_dropout", 110, False

    def trainings(self) -> list[Training]:
        dropout = {"model.dropout": self.config.baselines.dropout}
        return [Training(self.name, {**ANNEALED.changes, **dropout}).tuned(self.config, self.name)]

    def check(self, task: Task, has_validation: bool) -> None:
        (training,) = self.trainings()
        build_skeleton(training.config(self.config).model, task)  # it needs dropout layers

    def fit(self, context: FitContext) -> Fitted:
        (training,) = self.trainings()
        model = self.job(context).build_model(training.config(self.config).model)
        network = self.networks(context, model)
        return Fitted(DropoutMasks(network, context.settings.num_samples, context.settings.seed))
