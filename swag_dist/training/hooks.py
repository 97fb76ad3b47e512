"""What happens around the steps of a training: collecting, reporting and validating."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from swag_dist.data.run_data import RunData
from swag_dist.distributed.aggregator import ShardedMomentAggregator
from swag_dist.distributed.mesh import Axis
from swag_dist.ensembles.scorer import Scorer
from swag_dist.ensembles.splits import Scores
from swag_dist.errors import listing
from swag_dist.posterior.derived import replacing_weights
from swag_dist.posterior.state import load_tensors, model_state
from swag_dist.posterior.vector import share
from swag_dist.tasks.base import Task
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


class ReportSpeed(Hook):
    """Reports each epoch's speed. It must come first, so that other hooks' time doesn't count."""

    def __init__(self, reporter: Reporter, device: torch.device) -> None:
        self._reporter, self._device = reporter, device

    def after_epoch(self, trainer: Trainer) -> None:
        timing, memory = trainer.timing, 0
        seconds = time.perf_counter() - timing.started
        if self._device.type == "cuda":
            memory = torch.cuda.max_memory_allocated(self._device)
            torch.cuda.reset_peak_memory_stats(self._device)
        ranks = trainer.mesh.world.gather((timing.examples, timing.data_seconds / seconds, memory))
        examples, waits, memories = zip(*ranks, strict=True)
        speed = {
            "epoch": trainer.history[-1]["epoch"],
            "examples_per_second": sum(examples) / seconds,
            "data_wait_share": max(waits),
        }
        self._reporter.measured(speed | ({"gpu_memory_gb": max(memories) / 1e9} if memory else {}))


class HeldOut:
    """Scores the model that is being trained on its chain's validation examples."""

    def __init__(self, data: RunData, task: Task) -> None:
        self._data, self.task = data, task

    def scores(
        self, trainer: Trainer, add: Callable[[Scores, Tensor, Tensor], None] = Scores.add
    ) -> Scores | None:
        """None for a chain that has no such examples. Call on all its replicas, which share them."""
        if "validation" not in self._data.dataset.splits:
            return None
        data, parallel = self._data, trainer.parallel
        split, sharers = (
            data.ordered("validation"),
            Axis() if parallel.sharded else parallel.replicas,
        )
        start, stop = share(0, split.examples, sharers.rank, sharers.size)
        scorer = Scorer(self.task, memory_bytes=data.config.evaluate.memory_mb * 2**20)
        scores, model = (
            Scores(self.task, stop - start, split.notes.get("weights")),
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
        """Meanwhile the model is the mean of its chain's iterates."""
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
        ranks = trainer.mesh.world.gather(scores and scores.metrics())
        chains = [own for own in ranks[:: trainer.parallel.replicas.size] if own]
        means = {name: sum(chain[name] for chain in chains) / len(chains) for name in chains[0]}
        return {f"{prefix}_{name}": value for name, value in means.items() if math.isfinite(value)}


class NameUntrained(Hook):
    """Warns, after the first epoch, of trainable weights that the loss has never reached."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._is_due = reporter, True

    def after_epoch(self, trainer: Trainer) -> None:
        if not self._is_due:
            return
        self._is_due, each = False, trainer.mesh.world.gather(list(trainer.without_gradient))
        if names := [name for name in each[0] if all(name in others for others in each)]:
            self._reporter.warn(
                f"These weights got no gradient in a whole epoch, so they don't train: {listing(names)}. "
                "Return a loss on them as `aux_loss` beside the `logits`, or freeze them."
            )
