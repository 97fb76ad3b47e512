"""Scores the model on validation examples while it trains."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from swag_dist.core.distributed.aggregator import ShardedMomentAggregator
from swag_dist.core.distributed.mesh import Axis
from swag_dist.core.posterior.derived import replacing_weights
from swag_dist.core.posterior.state import load_tensors, model_state
from swag_dist.core.posterior.vector import share
from swag_dist.inference.ensembles.scorer import Scorer
from swag_dist.inference.ensembles.splits import Scores
from swag_dist.training.data.module import DataModule
from swag_dist.training.tasks.base import Task
from swag_dist.training.trainer import Hook, Trainer


class HeldOut:
    """Scores the model that is being trained on its chain's validation examples."""

    def __init__(self, data: DataModule, task: Task) -> None:
        self._data, self.task = data, task

    def scores(
        self, trainer: Trainer, add: Callable[[Scores, Tensor, Tensor], None] = Scores.add
    ) -> Scores | None:
        """Score the model, or return None for a chain without validation examples. Call on all its replicas, which
        share them.
        """
        if "validation" not in self._data.sizes:
            return None
        data, parallel = self._data, trainer.parallel
        split, sharers = (
            data.ordered("validation"),
            Axis() if parallel.sharded else parallel.replicas,
        )
        start, stop = share(0, split.examples, sharers.rank, sharers.size)
        scorer = Scorer(self.task, memory_bytes=data.config.evaluate.memory_mb * 2**20)
        scores, model = (
            Scores(self.task, stop - start, split.metadata.get("weights")),
            trainer.model.eval(),
        )
        dtype = data.autocast_dtype if parallel.sharded else None  # FSDP2 gathers the weights in it
        with torch.autocast(data.device.type, dtype, enabled=dtype is not None):
            for batch in scorer.small_batches(model, split.batches(start, stop)):
                add(scores, scorer.predict(model, batch).cpu(), batch["y"].cpu())
        model.train()
        scores.join(sharers)
        return scores

    @contextmanager
    def at_mean(self, trainer: Trainer, aggregator: ShardedMomentAggregator) -> Iterator[None]:
        """Make the model the mean of its chain's iterates, for the length of this context."""
        model, moments = trainer.model, aggregator.moments
        iterate = {name: tensor.detach().clone() for name, tensor in model_state(model).items()}
        with replacing_weights(model):
            if trainer.parallel.sharded:
                aggregator.weights.write(aggregator.ownership.spread(moments.mean))
            else:
                mean = moments.mean.new_zeros(aggregator.layout.size)
                mean[moments.start : moments.stop] = moments.mean
                aggregator.weights.write(trainer.mesh.replicas.sum(mean))
        self._data.refresh_batchnorm(model.eval(), self.task.forward)
        yield
        load_tensors(model.train(), iterate)


class Validate(Hook):
    """Adds validation metrics to the history: the iterate's, and with `aggregator` the mean's."""

    def __init__(
        self, held_out: HeldOut, every: int, aggregator: ShardedMomentAggregator | None
    ) -> None:
        self._held_out, self._every, self._aggregator = held_out, every, aggregator

    def after_epoch(self, trainer: Trainer) -> None:
        row = trainer.history[-1]
        if row["epoch"] % self._every:
            return
        trainer.parallel.share_buffers()
        row |= self._metrics(trainer, "validation")
        if self._aggregator and self._aggregator.moments.count:
            with self._held_out.at_mean(trainer, self._aggregator):
                row |= self._metrics(trainer, "swa_validation")

    def _metrics(self, trainer: Trainer, prefix: str) -> dict[str, float]:
        """The mean over the chains."""
        scores = self._held_out.scores(trainer)
        ranks = trainer.mesh.world.all_gather_object(scores and scores.metrics())
        chains = [metrics for metrics in ranks[:: trainer.parallel.replicas.size] if metrics]
        means = {name: sum(chain[name] for chain in chains) / len(chains) for name in chains[0]}
        return {f"{prefix}_{name}": value for name, value in means.items() if math.isfinite(value)}
