"""SWAG for the `Trainer` of transformers. It needs the extra `transformers`."""

import math
import shutil
import uuid
from collections.abc import Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from swag_dist.errors import UsageError
from swag_dist.library.callback import Collector

_KEY = "swag_dist"  # in trainer_state.json


def _folders(output_dir: str, step: int) -> tuple[Path, Path]:
    """A checkpoint's snapshot, and where it waits until the trainer has made that checkpoint."""
    return Path(output_dir, f"checkpoint-{step}", "swag"), Path(output_dir, f"swag-before-{step}")


class SWAGCallback(Collector, TrainerCallback):  # type: ignore[misc]
    """Adds SWAG to a transformers training. Pass it in `Trainer(callbacks=...)`.

    Each of the trainer's checkpoints gets a folder `swag`.

    With several nodes, the trainer's `output_dir` must be one that they share. A checkpoint that
    you have moved must be in the new `output_dir` to be resumed from.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        epoch_steps, loader = math.inf, given["train_dataloader"]
        with suppress(TypeError):  # an iterable dataset has no length
            if isinstance(loader, Sized):
                epoch_steps = math.ceil(len(loader) / args.gradient_accumulation_steps)
        resumed, self._staged = state.stateful_callbacks.get(_KEY, {}), 0
        self._id = resumed.get("id")  # tells this training's snapshots from another's
        self._refresh(given["model"], loader)  # so that any error comes now
        self._begin(given["model"], state.max_steps, epoch_steps, resumed.get("phase"))
        if self.swag and resumed["count"]:
            roots = args.output_dir, resumed["output_dir"]
            places = [folder for root in roots for folder in _folders(root, state.global_step)]
            if not (found := [place for place in places if (place / self._id).exists()]):
                raise UsageError(
                    f"{places[0]} is missing or another training's, so SWAG can't go on from this checkpoint. "
                    "If you have moved the checkpoint, put it into output_dir."
                )
            self.swag.load(found[0])

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._before_step(given["optimizer"].param_groups, state.global_step, state.epoch or 0)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._after_step(given["optimizer"].param_groups)
        if self._phase and self.swag:
            scheduler = getattr(given["lr_scheduler"], "scheduler", given["lr_scheduler"])
            scheduler._last_lr = list(self._phase.rates)  # which the trainer logs
            self._id = self._id or self.swag.mesh.world.first(lambda: f"id-{uuid.uuid4().hex}")
            state.stateful_callbacks[_KEY] = {
                "id": self._id,
                "phase": self._stored_phase(),
                "count": self._phase.steps // self._phase.every,
                "output_dir": str(Path(args.output_dir).absolute()),
            }
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        # The trainer deletes older checkpoints before it calls `on_save`. A kill in between would
        # leave no SWAG state, so that is written first.
        if control.should_save:
            self._stage(args, state)

    def _stage(self, args: Any, state: Any) -> None:
        if self.swag and self.swag.count and self._staged != state.global_step:
            self.swag.save(staged := _folders(args.output_dir, state.global_step)[1])
            self.swag.mesh.world.first((staged / self._id).touch)
            self._staged = state.global_step

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._stage(args, state)
        final, staged = _folders(args.output_dir, state.global_step)

        def move() -> None:
            if staged.exists():
                shutil.rmtree(final, ignore_errors=True)
                final.parent.mkdir(exist_ok=True)
                staged.rename(final)

        if self.swag:
            self.swag.mesh.world.first(move)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._end(given["train_dataloader"])
