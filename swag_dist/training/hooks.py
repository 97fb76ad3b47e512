"""What happens around the steps of a training: collecting the iterates, and reporting."""

from torch import nn

from swag_dist.core.distributed.aggregator import ShardedMomentAggregator
from swag_dist.errors import listing
from swag_dist.keys import derive_seed
from swag_dist.training.optimizers import SGLD
from swag_dist.training.reporter import Reporter
from swag_dist.training.trainer import Hook, Trainer


class Collect(Hook):
    """Adds the iterates to SWAG's moments, at the steps that the schedule names."""

    def __init__(self, aggregator: ShardedMomentAggregator) -> None:
        self.aggregator = aggregator

    def before_wrapping(self, trainer: Trainer) -> None:
        # The posterior is conditional on the weights that it doesn't cover, so they must stay.
        if trainer.step >= trainer.schedule.burn_in:
            for tensor in self.aggregator.weights.rest().values():
                tensor.requires_grad_(False)

    def after_step(self, trainer: Trainer) -> None:
        if trainer.schedule.collects(trainer.step):
            if trainer.schedule.starts_anew(trainer.step):
                self.aggregator.reset()
            self.aggregator.collect()

    def after_epoch(self, trainer: Trainer) -> None:
        trainer.history[-1]["collections"] = self.aggregator.moments.count


class ReportProgress(Hook):
    """Moves the user's progress bar."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter

    def after_step(self, trainer: Trainer) -> None:
        self._reporter.progress(trainer.stage, trainer.step, trainer.steps)


class NameUntrained(Hook):
    """Warns, after the first epoch, of trainable weights that the loss has never reached."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._is_due = reporter, True
        self._unreached: dict[str, nn.Parameter] = {}

    def before_training(self, trainer: Trainer) -> None:
        self._unreached = dict(trainer.model.named_parameters())

    def before_update(self, trainer: Trainer) -> None:
        self._unreached = {
            name: parameter
            for name, parameter in self._unreached.items()
            if parameter.requires_grad and parameter.grad is None
        }

    def after_epoch(self, trainer: Trainer) -> None:
        if not self._is_due:
            return
        self._is_due = False
        each = trainer.mesh.world.all_gather_object(list(self._unreached))
        if names := [name for name in each[0] if all(name in others for others in each)]:
            self._reporter.warn(
                f"These weights got no gradient in a whole epoch, so they don't train: {listing(names)}. "
                "Return a loss on them as `aux_loss` beside the `logits`, or freeze them."
            )


class SeedLangevinNoise(Hook):
    """Seeds SGLD's noise by the step, alike on replicas and differently on shards."""

    def before_update(self, trainer: Trainer) -> None:
        assert isinstance(trainer.optimizer, SGLD)
        seed = derive_seed(trainer.seed, trainer.data_chain, trainer.step)
        if trainer.parallel.sharded:
            seed = derive_seed(seed, "shard", trainer.mesh.replicas.rank)
        trainer.optimizer.noise.manual_seed(seed)
