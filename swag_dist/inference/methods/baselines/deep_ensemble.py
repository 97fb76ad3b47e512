"""A deep ensemble (Lakshminarayanan, Pritzel and Blundell 2017)."""

from swag_dist.inference.methods.base import JobMethod, Training
from swag_dist.inference.methods.baselines.sgd import ANNEALED, Sgd
from swag_dist.inference.methods.context import FitContext, Fitted
from swag_dist.keys import derive_seed


class DeepEnsemble(JobMethod):
    """Annealed networks from different seeds, of which the first is `sgd` if their settings agree."""

    name, position, also_runs = "deep_ensemble", 160, ("sgd",)

    def trainings(self) -> list[Training]:
        first = ANNEALED.tuned(self.config, "deep_ensemble")
        is_sgd = first in Sgd(self.config).trainings()
        members = [first if is_sgd else Training("member_0", first.changes)]
        for index in range(1, self.config.baselines.ensemble_size):
            seed = derive_seed(self.config.run.seed, f"member_{index}")
            members.append(Training(f"member_{index}", {**first.changes, "run.seed": seed}))
        return members

    def fit(self, context: FitContext) -> Fitted:
        return Fitted(self.networks(context))


class DeepEnsembleTemperature(DeepEnsemble):
    """The same networks, with a temperature on their average."""

    name, position, needs_validation = "deep_ensemble_temperature", 161, True

    def fit(self, context: FitContext) -> Fitted:
        return context.tempered(super().fit(context).ensemble)
