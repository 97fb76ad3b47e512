"""What happens around the steps of a training: collecting, reporting and validating."""

import math
import time

import torch

from swag_dist.data.run_data import RunData
from swag_dist.distributed.aggregator import ShardedMomentAggregator
from swag_dist.distributed.mesh import Axis
from swag_dist.ensembles.scorer import Scorer
from swag_dist.ensembles.splits import Scores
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
            self.aggregator.collect()

    def after_epoch(self, trainer: Trainer) -> None:
        trainer.history[-1]["collections"] = self.aggregator.moments.count


class ReportProgress(Hook):
    """Moves the user's progress bar."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter

    def after_step(self, trainer: Trainer) -> None:
        self._reporter.progress(trainer.stage, trainer.step, trainer.schedule.steps)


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


class Validate(Hook):
    """Adds validation metrics to the history: the iterate's, and with `aggregator` the mean's."""

    def __init__(
        self, data: RunData, task: Task, every: int, aggregator: ShardedMomentAggregator | None
    ) -> None:
        self._data, self._task, self._every, self._aggregator = data, task, every, aggregator

    def after_epoch(self, trainer: Trainer) -> None:
        row = trainer.history[-1]
        if row["epoch"] % self._every:
            return
        trainer.parallel.share_buffers()
        row |= self._metrics(trainer, "validation")
        if self._aggregator and self._aggregator.moments.count:
            row |= self._metrics_of_mean(trainer, self._aggregator)

    def _precision(self, trainer: Trainer) -> torch.autocast:
        """float32, unless FSDP2 gathers this model's weights in less."""
        dtype = self._data.autocast_dtype if trainer.parallel.sharded else None
        return torch.autocast(self._data.device.type, dtype, enabled=dtype is not None)

    def _metrics(self, trainer: Trainer, prefix: str) -> dict[str, float]:
        """Each chain's replicas share the examples. The result is the mean over the chains."""
        split, replicas = self._data.ordered("validation"), trainer.parallel.replicas
        sharers = Axis() if trainer.parallel.sharded else replicas  # the scorer shares among shards
        start, stop = share(0, split.examples, sharers.rank, sharers.size)
        scorer = Scorer(self._task, memory_bytes=self._data.config.evaluate.memory_mb * 2**20)
        scores, model = Scores(self._task, stop - start), trainer.model.eval()
        with self._precision(trainer):
            for batch in scorer.small_batches(model, split.batches(start, stop)):
                scores.add(scorer.predict(model, batch).cpu(), batch["y"].cpu())
        model.train()
        scores.join(sharers)
        chains = trainer.mesh.world.gather(scores.metrics())[:: replicas.size]
        means = {name: sum(chain[name] for chain in chains) / len(chains) for name in chains[0]}
        return {f"{prefix}_{name}": value for name, value in means.items() if math.isfinite(value)}

    def _metrics_of_mean(
        self, trainer: Trainer, aggregator: ShardedMomentAggregator
    ) -> dict[str, float]:
        model, moments = trainer.model, aggregator.moments
        iterate = {name: tensor.detach().clone() for name, tensor in model_state(model).items()}
        with replacing_weights(model):
            if trainer.parallel.sharded:
                aggregator.weights.write(aggregator.ownership.spread(moments.mean))
            else:
                mean = moments.mean.new_zeros(aggregator.layout.size)
                mean[moments.start : moments.stop] = moments.mean
                aggregator.weights.write(trainer.mesh.replicas.sum(mean))
        self._data.refresh_batchnorm(model.eval(), self._task.forward)
        metrics = self._metrics(trainer, "swa_validation")
        load_tensors(model, iterate)
        return metrics
