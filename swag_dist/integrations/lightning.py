"""SWAG for Lightning's `Trainer`. It needs the extra `lightning`."""

import math
from contextlib import ExitStack, suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.distributed.tensor import DTensor

from swag_dist.errors import UsageError
from swag_dist.library.callback import Collector, first_inputs, refuse_other_inputs, try_first_batch


def _groups(trainer: Trainer) -> list[dict[str, Any]]:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]


class SWAGCallback(Collector, Callback):  # type: ignore[misc]
    """Adds SWAG to a Lightning training. Pass it in `Trainer(callbacks=...)`.

    Its state goes into Lightning's checkpoints.

    To calibrate, the LightningModule needs a `forward` that takes the batches' inputs. Its
    batch hooks, or the DataModule's, are applied as in validation.
    """

    _resumed: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        """Return the state for a checkpoint. Lightning stores it from rank 0 alone, so that rank gets every shard."""
        if self._resumed or self.swag is None:
            return self._resumed or {}
        tensors = self.swag.state_dict()
        for name, tensor in tensors.items():
            if isinstance(tensor, DTensor):
                whole = tensor.full_tensor()
                tensors[name] = whole.cpu() if self._trainer.is_global_zero else tensor
        return {"phase": self._stored_phase(), "posterior": tensors}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed = state_dict  # the model isn't on its device yet

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._trainer, self._watching = trainer, ExitStack()
        self._is_checked = self._validation is None or not self._has_built_in_task
        resumed, self._resumed = self._resumed or {}, None
        if not trainer.global_step:  # any state is from a checkpoint that was only tested
            resumed = {}
        elif not resumed and not trainer.ckpt_path and self.swag:
            resumed = self.state_dict()  # a second `fit` goes on where the first one ended
        batches, steps = trainer.num_training_batches, trainer.estimated_stepping_batches
        epoch_steps = (
            batches if math.isinf(batches) else math.ceil(batches / trainer.accumulate_grad_batches)
        )
        self._refresh(module, trainer.train_dataloader)  # so that any error comes now
        self._begin(module, math.inf if steps < 0 else steps, epoch_steps, resumed.get("phase"))
        if self.swag:
            if trainer.ckpt_path and any(
                isinstance(tensor, DTensor) for tensor in resumed["posterior"].values()
            ):
                raise UsageError(
                    f"{trainer.ckpt_path} holds only rank 0's part of the posterior. Resume from a "
                    "checkpoint of the burn-in."
                )
            self.swag.load_state_dict(resumed["posterior"])

    def _prepare(self, batch: Any) -> Any:
        trainer, stage = self._trainer, self._trainer.state.stage
        trainer.validating = True  # hooks ask it whether to augment
        try:
            batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
            return super()._prepare(trainer.strategy.batch_to_device(batch, dataloader_idx=0))
        finally:
            trainer.state.stage = stage

    def _watch_first_step(self, module: LightningModule, batch: Any) -> None:
        """A `training_step` that scales its inputs itself trains on others than `forward` gets."""
        with (
            first_inputs(module) as scored,
            suppress(UsageError),
        ):  # training batches may differ in form
            try_first_batch("training", module, [batch], super()._prepare)
        self._watching.callback(lambda: refuse_other_inputs(scored, trained))
        trained = self._watching.enter_context(first_inputs(module))

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Any, *_: Any
    ) -> None:
        if not self._is_checked:
            self._is_checked = True
            self._watch_first_step(module, batch)
        self._step_before = trainer.global_step  # which counts each optimiser's steps
        done = trainer.global_step // len(trainer.optimizers)
        self._before_step(_groups(trainer), done, trainer.current_epoch)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._watching.close()
        if trainer.global_step > self._step_before:
            self._after_step(_groups(trainer))

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._end(trainer.train_dataloader)
