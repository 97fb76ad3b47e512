"""The collected iterates as an ensemble, with no Gaussian fitted to them."""

from swag_dist.errors import UsageError
from swag_dist.inference.ensembles.draws import CollectedIterates
from swag_dist.inference.methods.base import JobMethod
from swag_dist.inference.methods.context import FitContext, Fitted
from swag_dist.training.tasks.base import Task


class SgdIterates(JobMethod):
    """The last K iterates of each chain, recovered from the deviation columns."""

    name, position, predicts = "sgd_iterates", 150, False

    def check(self, task: Task, has_validation: bool) -> None:
        if not self.config.swag.max_rank:
            raise UsageError(f"The baseline {self.name} needs swag.max_rank above 0.")

    def fit(self, context: FitContext) -> Fitted:
        return Fitted(CollectedIterates(context.posterior))
