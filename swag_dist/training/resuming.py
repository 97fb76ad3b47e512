"""The hooks that let a training go on where it, or another with the same burn-in, stopped."""

import time
from collections.abc import Mapping
from typing import Any

from swag_dist.core.posterior.state import check_fit, load_tensors, model_state
from swag_dist.core.posterior.summary import health_figures
from swag_dist.core.store import checkpoint as stored
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder
from swag_dist.errors import UsageError
from swag_dist.training.checkpoints import Checkpointer
from swag_dist.training.optimizer_state import load_optimizer, optimizer_tensors
from swag_dist.training.trainer import Hook, Trainer


def check_same_data(checkpoint: Mapping[str, Any], fingerprint: str, run: RunFolder) -> None:
    """Raise if the training data has changed since the checkpoint was written."""
    if checkpoint["data"] != fingerprint:
        raise UsageError(
            f"The training data has changed since {run.root} was started. "
            "Restore it, or set another run.name."
        )


class Resume(Hook):
    """Moves the trainer to the newest checkpoint, if there is one.

    `data_fingerprint` ties the checkpoints to the training examples.
    """

    def __init__(self, files: Checkpointer, data_fingerprint: str) -> None:
        self._files, self._data_fingerprint = files, data_fingerprint

    def before_training(self, trainer: Trainer) -> None:
        if (state := self._files.restore(trainer.schedule.burn_in)) is None:
            return
        last, run = self._files.last, self._files.run
        check_same_data(last, self._data_fingerprint, run)
        shapes = {name: tensor.shape for name, tensor in state["model"].items()}
        check_fit(trainer.model, shapes, str(run.checkpoints))
        load_tensors(trainer.model, state["model"])
        load_optimizer(trainer.model, trainer.optimizer, state["optimizer"])
        trainer.step, trainer.history = last["step"], list(last["history"])
        if trainer.step <= trainer.schedule.burn_in:
            trainer.history = [row | {"collections": 0} for row in trainer.history]
        trainer.loss_sum.fill_(last["loss_sum"])
        trainer.term_sums = {
            name: trainer.loss_sum.new_tensor(total)
            for name, total in last.get("term_sums", {}).items()
        }
        trainer.seconds, trainer.windows = last["seconds"], list(last.get("windows", []))
        if trainer.windows:  # early stopping may have moved the end
            trainer.steps = last["steps"]
        self._files.tidy()


class SaveCheckpoints(Hook):
    """Writes a checkpoint after each epoch, and `every_steps`. It also sees a request to stop.

    It must come after the hooks that change the model, the posterior or the history.
    With `least_seconds`, an epoch that ends sooner than that after the last checkpoint gets none, unless
    it is the last or the best.
    """

    def __init__(
        self,
        files: Checkpointer,
        data_fingerprint: str,
        every_steps: int | None,
        least_seconds: float = 0,
    ) -> None:
        self.files, self._data_fingerprint = files, data_fingerprint
        self._every_steps, self._least_seconds = every_steps, least_seconds
        self._last_saved = 0.0

    def before_training(self, trainer: Trainer) -> None:
        self._last_saved = time.perf_counter()
        if trainer.is_best:
            self._save(trainer)

    def after_step(self, trainer: Trainer) -> None:
        is_inside_epoch = trainer.step % trainer.schedule.epoch_steps
        if trainer.has_polled:
            self.files.advance()
            trainer.stop_requested = self.files.is_halted()
        due = trainer.stop_requested or (
            self._every_steps and trainer.step % self._every_steps == 0
        )
        if due and is_inside_epoch:
            self._save(trainer)

    def after_epoch(self, trainer: Trainer) -> None:
        is_needed = trainer.is_best or trainer.stop_requested or trainer.step == trainer.steps
        if is_needed or not self._least_seconds or trainer.mesh.world.first(self._is_late):
            self._save(trainer)
            trainer.stop_requested |= self.files.is_halted()
        trainer.stop_requested |= self.files.stop_requested

    def after_training(self, trainer: Trainer) -> None:
        self.files.finish()
        # A sweep's winner is a copy of a finished training with fewer columns, and no diagnostics.
        finished = trainer.step == trainer.steps
        if finished and self.files.aggregator and self.files.last["diagnostics"] is None:
            self._save(trainer)
            self.files.finish()
        if finished:
            self.files.tidy()

    def _is_late(self) -> bool:
        return time.perf_counter() > self._last_saved + self._least_seconds

    def _save(self, trainer: Trainer) -> None:
        tensors, parallel = None, trainer.parallel
        if parallel.sharded:  # DDP does this in each step
            parallel.share_buffers()
        if parallel.replicas.rank < (trainer.mesh.replicas.size if parallel.sharded else 1):
            optimizer = optimizer_tensors(trainer.model, trainer.optimizer)
            tensors = {f"model/{name}": t for name, t in model_state(trainer.model).items()}
            tensors |= {f"optimizer/{name}": t for name, t in optimizer.items()}
        now, aggregator = time.perf_counter(), self.files.aggregator
        trainer.seconds += now - self._last_saved
        self._last_saved = now
        is_inside_epoch = trainer.step % trainer.schedule.epoch_steps
        state: stored.TrainingState = {
            "step": trainer.step,
            "steps": trainer.steps,
            "data": self._data_fingerprint,
            "loss_sum": trainer.mean_loss_sum() if is_inside_epoch else 0.0,
            "term_sums": trainer.mean_term_sums() if is_inside_epoch else {},
            "seconds": trainer.seconds,
            "history": list(trainer.history),
            "diagnostics": None,
            "windows": list(trainer.windows),
            "is_best": trainer.is_best,
        }
        if aggregator and (trainer.step == trainer.steps or trainer.is_best):
            chains = aggregator.mesh.chains.size
            state["diagnostics"] = health_figures(
                aggregator.summary(), chains, aggregator.independent
            )
        self.files.save(state, tensors)
        trainer.is_best = False


class ImportBurnIn(Hook):
    """Starts a new training from the burn-in that another left in `shared`.

    It must come before `Resume`, which then resumes from it.
    """

    def __init__(self, files: Checkpointer, shared: Location) -> None:
        self._run, self._shared = files.run, shared

    def before_training(self, trainer: Trainer) -> None:
        def copy() -> None:
            if stored.newest_first(self._shared) and not stored.newest_first(self._run.checkpoints):
                checkpoint = stored.read_last(self._shared)
                checkpoint["steps"] = trainer.schedule.steps
                stored.copy_states(checkpoint, self._shared, self._run)

        trainer.mesh.world.first(copy)


class ExportBurnIn(Hook):
    """Copies the checkpoint after an `epoch` of the burn-in to `shared`. It must follow `SaveCheckpoints`."""

    def __init__(self, files: Checkpointer, shared: Location, epoch: int) -> None:
        self._files, self._shared, self._epoch = files, shared, epoch

    def after_epoch(self, trainer: Trainer) -> None:
        if trainer.step == self._epoch * trainer.schedule.epoch_steps:
            files = self._files
            files.finish()
            trainer.stop_requested |= files.stop_requested
            trainer.mesh.world.first(
                lambda: stored.copy_states(files.last, files.run, self._shared)
            )
