"""Monte Carlo dropout (Gal and Ghahramani 2016)."""

from swag_dist.data.index import Dataset
from swag_dist.inference.ensemble import DropoutMasks
from swag_dist.methods.base import Fitted, Method, Training
from swag_dist.methods.baselines.sgd import ANNEALED
from swag_dist.methods.context import FitContext
from swag_dist.models.build import build_skeleton
from swag_dist.tasks.base import Task


class McDropout(Method):
    """S passes with dropout on, of an annealed network that was trained with it."""

    name, position, predicts = "mc_dropout", 110, False

    def trainings(self) -> list[Training]:
        dropout = {"model.dropout": self.config.baselines.dropout}
        return [Training(self.name, {**ANNEALED.changes, **dropout}).tuned(self.config, self.name)]

    def check(self, dataset: Dataset, task: Task) -> None:
        (training,) = self.trainings()
        build_skeleton(training.config(self.config).model, task)  # it needs dropout layers

    def fit(self, context: FitContext) -> Fitted:
        (training,) = self.trainings()
        model = context.build_model(training.config(self.config).model)
        network = context.last_weights([context.folder_of(training)], model)
        return Fitted(DropoutMasks(network, context.settings.num_samples, context.settings.seed))
