"""`Trainer`: the training loop. Everything else that happens during training is a `Hook`.

A step depends only on the weights, the optimiser's state and its own index: data order, dropout
and the learning rate are all keyed by it. That is why a resumed run ends as an unbroken one does.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from swag_dist.core.distributed.mesh import Mesh
from swag_dist.core.posterior.shards import is_sharded, mesh_of
from swag_dist.core.store.checkpoint import Window
from swag_dist.errors import DivergedError, is_out_of_memory
from swag_dist.keys import derive_seed
from swag_dist.training.config.schedule import Schedule
from swag_dist.training.config.sections.train import TrainConfig
from swag_dist.training.data.batch import Batch, batch_length, copy_batch
from swag_dist.training.data_parallel import DataParallel, Loss, ShardedParallel
from swag_dist.training.learning_rates import LearningRates
from swag_dist.training.optimizers import needs_closure

# A poll looks at the loss, and lets the hooks talk to the other ranks. That makes the host wait for a GPU, and all
# ranks for the slowest. So polls are this many steps apart, or more if that would be less than this many seconds.
POLL_STEPS, _POLL_SECONDS = 50, 2.0


class EpochBatches(Protocol):
    """Gives one replica its batches of one epoch. `DataModule.epoch` is one."""

    def __call__(
        self, seed: int, batch_size: int, replica: int, replicas: int, first_step: int, /
    ) -> Iterator[Batch]:
        """Yield this replica's part of each global batch.

        Args:
            seed: decides the order of the examples, and their augmentation.
            batch_size: of a global batch, which the replicas share.
            replica: this replica's number, from 0.
            replicas: how many share each batch.
            first_step: how many batches to skip, when resuming within the epoch.
        """


class EpochTiming:
    """This rank's examples in the present epoch, and how long it has waited for them."""

    def __init__(self) -> None:
        self.started, self.examples, self.data_seconds = time.perf_counter(), 0, 0.0

    def timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        asked = self.started
        for batch in batches:
            self.data_seconds += time.perf_counter() - asked
            self.examples += batch_length(batch)
            yield batch
            asked = time.perf_counter()


class Hook:
    """Does one job during training. Each method is called on every rank, in the hooks' order."""

    def before_training(self, trainer: "Trainer") -> None:
        """Called once. A hook may move the trainer to a later step here."""

    def before_wrapping(self, trainer: "Trainer") -> None:
        """Called before the model is wrapped in DDP: at the start, and when the burn-in ends."""

    def before_update(self, trainer: "Trainer") -> None:
        """Called once the gradients are known and clipped, before the optimizer's step."""

    def after_step(self, trainer: "Trainer") -> None:
        """Called after the optimizer's step, which `trainer.step` already counts."""

    def after_waiting(self, trainer: "Trainer") -> None:
        """Called whenever the host has waited for the device's loss, so that reading other tensors costs no wait."""

    def after_epoch(self, trainer: "Trainer") -> None:
        """Called after an epoch's last step. Its row is `trainer.history[-1]`, to which a hook may add."""

    def after_training(self, trainer: "Trainer") -> None:
        """Called once, also after a request to stop."""


@dataclass
class Trainer:
    """Trains a model with DDP or FSDP2. Create it, and call `run`, on every rank of the mesh.

    Attributes:
        schedule: gives each step's learning rate, and the number of steps.
        settings: the batch size, the clipping, and how gradients are accumulated.
        seed: decides the data order and the dropout.
        independent: whether each chain has its own burn-in. Otherwise all ranks share one.
        stage: names the training in messages.
        lr_keys: the settings that a user should lower if it diverges.
        scheduler_steps: for how many steps the user's own scheduler sets the learning rate.
    """

    model: nn.Module
    optimizer: torch.optim.Optimizer
    batches: EpochBatches
    loss: Loss
    schedule: Schedule
    mesh: Mesh
    settings: TrainConfig
    seed: int
    independent: bool = False
    hooks: Sequence[Hook] = ()
    stage: str = "training"
    lr_keys: str = "train.lr or swag.lr"
    scheduler_steps: int = 0

    def __post_init__(self) -> None:
        self.step = 0
        self.steps = self.schedule.steps  # a hook may change this, to finish earlier or later
        self.history: list[dict[str, float]] = []  # one row an epoch
        self.seconds = 0.0  # spent training, up to the last checkpoint
        self.windows: list[Window] = []  # of iterates, that early stopping has scored
        self.is_best = False  # early stopping sets it, to have this step's checkpoint kept
        self.stop_requested = False  # a hook sets it, once it has written a checkpoint
        device = next(self.model.parameters()).device
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=device)  # of this epoch
        self.parallel = DataParallel(self.model, self.loss, self.settings)
        if mesh_of(self.model.parameters()) is not None:
            self.parallel = ShardedParallel(self.model, self.loss, self.settings, self.mesh)
        self.term_sums: dict[str, Tensor] = {}  # the same for the loss's named terms
        self._rates = LearningRates(self.optimizer, self.schedule, self.scheduler_steps)
        self._needs_closure = needs_closure(self.optimizer)
        self.lr = self.settings.lr  # of the last step
        self.step_loss = torch.zeros((), device=device)  # this replica's, in the last step
        self._clipped_norm: Tensor | None = None
        self._last_poll, self._next_poll = (0, time.perf_counter()), POLL_STEPS  # with its time
        self.timing = EpochTiming()
        self.data_chain = self.mesh.chain  # whose data order this rank follows

    def run(self) -> bool:
        """Train to the end and return True, or return False after a request to stop."""
        for hook in self.hooks:
            hook.before_training(self)
        first_step = self.step
        self._last_poll, self._next_poll = (self.step, time.perf_counter()), self.step + POLL_STEPS
        while self.step < self.steps and not self.stop_requested:
            if self.step in (first_step, self.schedule.burn_in):
                self._within_memory(self._wrap_model)
            self.timing = EpochTiming()
            for batch in self.timing.timed(self._rest_of_epoch()):
                self._within_memory(self.train_step, batch)
                for hook in self.hooks:
                    hook.after_step(self)
                if self.stop_requested:
                    break
            if self.step % self.schedule.epoch_steps == 0:
                self._end_epoch()
        for hook in self.hooks:
            hook.after_training(self)
        return self.step == self.steps

    def _within_memory(self, action: Callable[..., None], *arguments: object) -> None:
        """Call `action`. With `train.accumulate=auto`, running out of memory restarts the job with smaller passes."""
        try:
            action(*arguments)
        except Exception as error:
            if self.parallel.accumulation.is_automatic and is_out_of_memory(error):
                self.parallel.accumulation.start_again(self.parallel.replicas.size)
            raise

    def gradient_norm(self) -> Tensor:
        """The norm of this step's gradient before any clipping, on the device. Call on every rank."""
        norm = self._clipped_norm
        if norm is None:
            gradients = [p.grad for p in self._parameters() if p.grad is not None]
            norm = nn.utils.get_total_norm(
                [g.coalesce().values() if g.is_sparse else g for g in gradients]
            )
        return cast(Any, norm).full_tensor() if is_sharded(norm) else norm

    def _parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def mean_loss_sum(self) -> float:
        """The epoch's summed loss so far, averaged over the ranks. Call on every rank."""
        loss = float(self.mesh.world.sum_to_host(self.loss_sum)) / self.mesh.world.size
        for hook in self.hooks:
            hook.after_waiting(self)
        if not math.isfinite(loss):
            raise DivergedError(
                f"The loss diverged by step {self.step} of {self.stage}, at a learning rate of "
                f"{self.lr:g}. Lower {self.lr_keys}, or set "
                "train.clip_norm."
            )
        return loss

    def mean_term_sums(self) -> dict[str, float]:
        """The same for each named term of the loss. Call on every rank."""
        each = self.mesh.world.all_gather_object(
            {name: float(total) for name, total in self.term_sums.items()}
        )
        names = dict.fromkeys(name for sums in each for name in sums)
        return {name: sum(sums.get(name, 0) for sums in each) / len(each) for name in names}

    def _wrap_model(self) -> None:
        """Forked chains share their burn-in, on all ranks. After it, each has its own replicas."""
        for hook in self.hooks:
            hook.before_wrapping(self)
        if self.step < self.schedule.burn_in and not self.independent:
            self.parallel.regroup(self.mesh.world)
            self.data_chain = 0
        else:
            self.parallel.regroup(self.mesh.replicas)
            self.data_chain = self.mesh.chain
        parallel, seed = self.parallel, self._dropout_seed()
        if parallel.accumulation.is_automatic and parallel.can_try_alone:
            try_step = partial(parallel.try_alone, next(self._rest_of_epoch()), seed)
            parallel.accumulation.fit(try_step, parallel.replicas.size, self.mesh.world)
        if parallel.replicas.size > 1:
            parallel.wrap(next(self._rest_of_epoch()), seed)

    def _rest_of_epoch(self) -> Iterator[Batch]:
        epoch, done = divmod(self.step, self.schedule.epoch_steps)
        seed = derive_seed(self.seed, "epoch", self.data_chain, epoch)
        replicas = self.parallel.replicas
        batches = self.batches(seed, self.settings.batch_size, replicas.rank, replicas.size, done)
        return islice(
            batches, self.schedule.epoch_steps - done
        )  # a chain may have examples to spare

    def _dropout_seed(self) -> int:
        replica = self.parallel.replicas.rank
        return derive_seed(self.seed, "dropout", self.data_chain, replica, self.step)

    def train_step(self, batch: Batch) -> None:
        """Compute one batch's gradients, and update the weights. Call on every rank."""
        self.lr = self._rates.set(self.step)
        self.step_loss = self._backward(copy_batch(batch) if self._needs_closure else batch)
        self.loss_sum += self.step_loss
        for name, term in self.parallel.terms.items():
            self.term_sums[name] = self.term_sums.get(name, 0) + term.double()
        for hook in self.hooks:
            hook.before_update(self)
        if self._needs_closure:
            self.optimizer.step(partial(self._loss_again, batch))
        else:
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        if self.step >= self._next_poll:
            self._poll()

    def _poll(self) -> None:
        """Stop a training that has diverged, and agree on the next poll."""
        self.mean_loss_sum()
        (step, then), now = self._last_poll, time.perf_counter()
        steps = self.mesh.world.first(
            lambda: int(_POLL_SECONDS * (self.step - step) / (now - then))
        )
        self._last_poll, self._next_poll = (self.step, now), self.step + max(POLL_STEPS, steps)

    @property
    def has_polled(self) -> bool:
        """Whether the last step ended with a poll. It is the same on every rank."""
        return self._last_poll[0] == self.step

    def _backward(self, batch: Batch) -> Tensor:
        """Compute and clip the gradients, and return this replica's loss."""
        loss = self.parallel.backward(batch, self._dropout_seed())
        if clip := self.settings.clip_norm:
            self._clipped_norm = nn.utils.clip_grad_norm_(self._parameters(), clip)
        return loss

    def _loss_again(self, batch: Batch) -> float:
        """An optimizer's closure. It returns the global batch's loss, so that all replicas decide alike."""
        self.optimizer.zero_grad()
        replicas = self.parallel.replicas
        return float(replicas.sum_to_host(self._backward(copy_batch(batch)))) / replicas.size

    def _end_epoch(self) -> None:
        self.history.append(
            {
                "epoch": self.step // self.schedule.epoch_steps,
                "step": self.step,
                "lr": self.lr,
                "train_loss": self.mean_loss_sum() / self.schedule.epoch_steps,
                "collections": 0,
            }
        )
        for name, total in self.mean_term_sums().items():
            self.history[-1][f"train_loss_{name}"] = total / self.schedule.epoch_steps
        self.loss_sum.zero_()
        self.term_sums = {}
        for hook in self.hooks:
            hook.after_epoch(self)
