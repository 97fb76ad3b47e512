"""What the frameworks' callbacks share: when to hold the rate and collect, and what to do at the end."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from swag_dist.core.distributed.mesh import Mesh
from swag_dist.core.posterior.batchnorm import tracking_layers
from swag_dist.core.posterior.derived import restoring_modes
from swag_dist.core.posterior.layout import trainable_parameters
from swag_dist.core.posterior.moments import check_rank
from swag_dist.core.posterior.shards import place_of
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder
from swag_dist.errors import UsageError
from swag_dist.library.batches import BatchReader, check_reusable
from swag_dist.library.calibration import calibrate, check_arguments
from swag_dist.library.folder import check_folder, drop_evaluation
from swag_dist.library.posterior import Posterior
from swag_dist.library.swag import SWAG
from swag_dist.library.task_choice import model_output
from swag_dist.training.data.batch import as_model_takes

_OTHER_SCALE = 2.0  # a ratio of spreads, which augmentation doesn't reach
_NOT_SETTINGS = ("test", "refresh", "task", "classes", "prepare", "register")


def try_first_batch(
    name: str, model: nn.Module, batches: Iterable[Any], prepare: Callable[[Any], Any] | None
) -> None:
    """Run one batch as `calibrate` will, to fail early. The model's modes and the generator stay as they are."""
    weight = next(parameter for parameter in model.parameters() if parameter.is_floating_point())
    with restoring_modes(model), torch.random.fork_rng(devices=[]):
        for given in batches:
            batch = BatchReader(model.eval(), prepare)(name, given)
            model_output(model, as_model_takes(batch, weight))
            return


@contextmanager
def first_inputs(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Record the input of the first layer with weights that runs, under that layer's name."""
    found: dict[str, Tensor] = {}
    names = {
        module: n for n, module in model.named_modules() if list(module.parameters(recurse=False))
    }

    def note(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if not found and inputs and isinstance(inputs[0], Tensor):
            found[names[module]] = inputs[0].detach().clone()

    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(note))
        yield found


def refuse_other_inputs(scored: dict[str, Tensor], trained: dict[str, Tensor]) -> None:
    """Raise if `forward` and the training step feed the model differently. Each argument is from `first_inputs` on
    the same batch.
    """
    for name in scored.keys() & trained.keys():
        if not (scored[name].is_floating_point() and trained[name].is_floating_point()):
            continue
        (ours, our_mean), (theirs, their_mean) = (
            torch.std_mean(batch[name].float()) for batch in (scored, trained)
        )
        is_scaled = max(ours, theirs) > _OTHER_SCALE * min(ours, theirs)
        if is_scaled or abs(our_mean - their_mean) > _OTHER_SCALE * max(ours, theirs):
            raise UsageError(
                f"The training step gives {name or 'the model'} inputs with a mean of {their_mean:.3g} and a "
                f"spread of {theirs:.3g}, but `forward` gives it {our_mean:.3g} and {ours:.3g}, so the "
                "scores would be wrong. Move that scaling into `forward` or `on_after_batch_transfer`."
            )


@dataclass
class Phase:
    """The collecting, once it has begun. A checkpoint holds it."""

    rates: list[float]  # of the optimisers' parameter groups
    every: int
    steps: int = 0  # optimiser steps so far


class Collector:
    """Holds the learning rate from a given point on, collects, and saves or calibrates at the end.

    Steps are those of the optimiser, however many batches each accumulates. After training, `swag`
    is the `SWAG` object, and `results` what `calibrate` returned.

    Args:
        out: a folder or `s3://` URI that all ranks share. The posterior is saved in `out/posterior`.
        start_epoch: the epochs of burn-in. By default it is half of all steps.
        start_step: the same in steps.
        lr: the rate to hold; by default the one that the schedule has reached by then. Parameter
            groups keep their ratios, and the highest gets this rate.
        every: the steps between collections. By default it is an epoch, or as much less as gives
            `max_rank` collections.
        max_rank: as for `SWAG`.
        parameters: as for `SWAG`.
        offload: as for `SWAG`.
        validation: batches as for `calibrate`, which is then called at the end.
        options: more arguments of `calibrate`. Its `refresh` is by default the training loader.
    """

    def __init__(
        self,
        out: str | os.PathLike[str] | None = None,
        *,
        start_epoch: int | None = None,
        start_step: int | None = None,
        lr: float | None = None,
        every: int | None = None,
        max_rank: int = 20,
        parameters: Sequence[str] | None = None,
        offload: bool = False,
        validation: Iterable[Any] | None = None,
        **options: Any,
    ) -> None:
        check_rank(max_rank, "max_rank")
        if start_epoch is not None and start_step is not None:
            raise UsageError("Give start_epoch or start_step, not both.")
        for name, value, least in (
            ("start_epoch", start_epoch, 0),
            ("start_step", start_step, 0),
            ("every", every, 1),
        ):
            if value is not None and not (isinstance(value, int) and value >= least):
                raise UsageError(f"{name} should be a whole number from {least} up, not {value!r}.")
        if lr is not None and not lr > 0:
            raise UsageError(f"lr should be above 0, not {lr!r}.")
        if validation is None and options:
            raise UsageError(
                f"`{next(iter(options))}` would go to calibrate, which needs `validation`."
            )
        if validation is not None:
            if out is None:
                raise UsageError("Calibrating needs `out`, the folder for the results.")
            batches = {n: options[n] for n in ("test", "refresh") if options.get(n) is not None}
            settings = {k: v for k, v in options.items() if k not in _NOT_SETTINGS}
            check_arguments(batches | {"validation": validation}, options.get("task"), settings)
        self._run = None if out is None else RunFolder(Location.of(out))
        self._start_epoch, self._start_step, self._lr, self._every = (
            start_epoch,
            start_step,
            lr,
            every,
        )
        self._max_rank, self._parameters, self._offload = max_rank, parameters, offload
        self._validation, self._options = validation, options
        self._phase: Phase | None = None
        self.swag: SWAG | None = None
        self.results: dict[str, Any] | None = None

    def _begin(
        self, model: nn.Module, steps: float, epoch_steps: float, resumed: Mapping[str, Any] | None
    ) -> None:
        """Call as training starts. A length that isn't known is infinite. `resumed` is a stored phase."""
        for name, parameter in trainable_parameters(model).items():
            place_of(parameter, name)  # which refuses other kinds of sharding before the burn-in
        self._model, self._steps, self._epoch_steps = model, steps, epoch_steps
        self._phase, self.results = Phase(**resumed) if resumed else None, None
        self.swag = self._new_swag() if resumed else None
        if run := self._run:
            world = Mesh.create(1, next(model.parameters()).device).world
            world.first(lambda: check_folder(run, None))
        if self._validation is not None and self._has_built_in_task:
            try_first_batch("validation", model, self._validation, self._prepare)
        if resumed:
            return
        if math.isinf(steps) and self._start_epoch is None and self._start_step is None:
            raise UsageError(
                "The length of this training isn't known, so give start_epoch or start_step."
            )
        if math.isinf(min(steps, epoch_steps)) and self._every is None:
            raise UsageError("The length of an epoch isn't known, so give `every`.")
        first = self._first_step()
        if math.isfinite(steps) and math.isfinite(first) and steps - first < 2 * (self._every or 1):
            warnings.warn(
                f"SWAG needs 2 collections, but starts at step {first:.0f} of {steps:.0f}.",
                stacklevel=2,
            )

    @property
    def _has_built_in_task(self) -> bool:
        return ":" not in (self._options.get("task") or "")

    def _prepare(self, batch: Any) -> Any:
        """What the framework does to a batch between its loader and the model, and then the user."""
        return self._options["prepare"](batch) if self._options.get("prepare") else batch

    def _refresh(self, model: nn.Module, training_batches: Any) -> Any:
        """The batches for BatchNorm, if the model has any and will be calibrated."""
        if self._validation is None or not tracking_layers(model):
            return None
        if self._options.get("refresh") is not None:
            return self._options["refresh"]
        try:
            check_reusable("refresh", training_batches)
        except UsageError:
            raise UsageError(
                f"BatchNorm can't be refreshed from the training's {type(training_batches).__name__}. "
                "Give the callback a DataLoader as `refresh`."
            ) from None
        return training_batches

    def _first_step(self) -> float:
        if self._start_epoch is not None:
            return self._start_epoch and self._start_epoch * self._epoch_steps
        return self._steps // 2 if self._start_step is None else self._start_step

    def _new_swag(self) -> SWAG:
        return SWAG(self._model, self._max_rank, parameters=self._parameters, offload=self._offload)

    def _before_step(self, groups: Sequence[dict[str, Any]], step: int, epoch: float) -> None:
        """`step` and `epoch` count those that are done. `groups` are the optimisers'."""
        is_due = (
            step >= self._first_step() if self._start_epoch is None else epoch >= self._start_epoch
        )
        if self._phase is None and is_due:
            rates = [float(group["lr"]) for group in groups]
            if self._lr is not None:
                rates = [self._lr * (rate / max(rates) if max(rates) else 1) for rate in rates]
            if not max(rates):
                raise UsageError(f"The schedule's rate is 0 at step {step}, so give SWAG its `lr`.")
            filling = (self._steps - step) / max(2, self._max_rank)
            self._phase = Phase(rates, self._every or max(1, int(min(self._epoch_steps, filling))))
            self.swag = self._new_swag()
        self._hold(groups)

    def _hold(self, groups: Sequence[dict[str, Any]]) -> None:
        for group, rate in zip(groups, self._phase.rates if self._phase else (), strict=False):
            group["lr"] = rate

    def _after_step(self, groups: Sequence[dict[str, Any]]) -> None:
        if self._phase and self.swag:
            self._hold(groups)  # a scheduler has just moved them, and loggers read them next
            self._phase.steps += 1
            if self._phase.steps % self._phase.every == 0:
                self.swag.collect()

    def _stored_phase(self) -> dict[str, Any] | None:
        return asdict(self._phase) if self._phase else None

    def _end(self, training_batches: Any) -> None:
        if (count := self.swag.count if self.swag else 0) < 2:
            warnings.warn(
                f"Training ended after {count} of SWAG's collections, so there is no posterior.",
                stacklevel=2,
            )
            return
        if self._run is None or self.swag is None:
            return
        run = self._run
        self.swag.mesh.world.first(lambda: drop_evaluation(run))
        self.swag.save(run.posterior.uri)
        if self._validation is not None:
            options = self._options | {"refresh": self._refresh(self._model, training_batches)}
            options["prepare"] = self._prepare
            posterior = Posterior.load(run.posterior.uri)
            self.results = calibrate(
                self._model, posterior, validation=self._validation, out=run.root.uri, **options
            )
