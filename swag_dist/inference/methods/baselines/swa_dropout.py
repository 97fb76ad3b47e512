"""SWA-Dropout, from the SWAG paper."""

from swag_dist.core.store.snapshot import Snapshot
from swag_dist.inference.ensembles.draws import PosteriorDraws, ShardedPosterior
from swag_dist.inference.ensembles.ensemble import DropoutMasks
from swag_dist.inference.methods.base import Training
from swag_dist.inference.methods.baselines.mc_dropout import McDropout
from swag_dist.inference.methods.context import FitContext, Fitted


class SwaDropout(McDropout):
    """S passes with dropout on, of the SWA mean of a training with dropout."""

    name, position = "swa_dropout", 120

    def trainings(self) -> list[Training]:
        dropout = {"model.dropout": self.config.baselines.dropout}
        return [Training(self.name, dropout, collects=True).tuned(self.config, self.name)]

    def fit(self, context: FitContext) -> Fitted:
        (training,) = self.trainings()
        model = self.job(context).build_model(training.config(self.config).model)
        snapshot = Snapshot.open(training.folder(context.run).posterior)
        mean = PosteriorDraws(ShardedPosterior(snapshot, model, context.world), context.recipe(0))
        return Fitted(DropoutMasks(mean, context.settings.num_samples, context.settings.seed))
