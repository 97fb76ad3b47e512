"""Stochastic gradient Langevin dynamics (Welling and Teh 2011)."""

from swag_dist.core.store.snapshot import Snapshot
from swag_dist.inference.ensembles.draws import CollectedIterates, ShardedPosterior
from swag_dist.inference.methods.base import Training
from swag_dist.inference.methods.baselines.sgd_iterates import SgdIterates
from swag_dist.inference.methods.context import FitContext, Fitted


class Sgld(SgdIterates):
    """The last K iterates of SGLD at a constant rate, collected on the run's own plan."""

    name, position = "sgld", 130

    def trainings(self) -> list[Training]:
        settings = self.config.baselines
        rate = settings.lr.get(self.name) or settings.sgld_lr or self.config.train.lr
        changes = {
            "train.optimizer": "sgld",
            "train.schedule": "constant",
            "train.lr": rate,
            "swag.lr": rate,
        }
        return [Training(self.name, changes, collects=True).tuned(self.config, self.name)]

    def fit(self, context: FitContext) -> Fitted:
        (training,) = self.trainings()
        snapshot = Snapshot.open(training.folder(context.run).posterior)
        return Fitted(CollectedIterates(ShardedPosterior(snapshot, context.model, context.world)))
