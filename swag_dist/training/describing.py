"""Describes a user's Datasets, by trying their model on a few examples.

The layout of a batch is the first with which the model runs, and the task follows from its output and the targets.
"""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from swag_dist.errors import SwagError, UsageError, listing
from swag_dist.training.config.schema import Config
from swag_dist.training.data.batch import Collated, batch_bytes, copy_batch, in_float32, leaves
from swag_dist.training.data.datasets.checks import class_names, sampled_targets
from swag_dist.training.data.datasets.kind import NOT_SCORED, Collate, TorchData
from swag_dist.training.data.datasets.layout import (
    ONE_INPUT,
    TARGET_KEYS,
    BatchLayout,
    everything_as_inputs,
    form_of,
    possible_layouts,
)
from swag_dist.training.data.datasets.reading import check_picklable
from swag_dist.training.data.datasets.survey import summarised
from swag_dist.training.data.seeded import SeededDataset
from swag_dist.training.data.targets import field_of, guess_task, target_fields
from swag_dist.training.models.build import asks_for_outputs, build_model, build_skeleton
from swag_dist.training.tasks.base import Task
from swag_dist.training.tasks.outputs import call_model, only_tensor
from swag_dist.training.tasks.registry import build_task, user_task_class
from swag_dist.training.tasks.regression import Regression
from swag_dist.user_code import wrap_user_errors

# Two sizes show which entries have a row for each example. They are even, as mixup's collate functions need.
_SMALL, _LARGER, _MANY = 2, 6, 64


def _first_tensor(output: Any) -> Tensor:
    """Of several outputs, the first is the one that is scored."""
    for _, leaf in leaves(output):
        if isinstance(leaf, Tensor) and leaf.ndim:
            return leaf
    raise UsageError(
        f"The model should return a tensor with a row for each example, not {type(output).__name__}."
    )


def _refuse_several_outputs(output: Any) -> None:
    is_torchvision_s = isinstance(output, Mapping) and "out" in output
    if not isinstance(output, Tensor) and not is_torchvision_s:
        raise UsageError(
            f"The model returns {form_of(output)}, so it isn't clear what to score. Name a task whose `forward` picks "
            "the logits, as in `return super().forward(model, batch)[0]`."
        )


class _Describing:
    """Works out the `TorchData` of a config, from one of its Datasets that is scored."""

    def __init__(self, config: Config, scored: SeededDataset, train: SeededDataset) -> None:
        self._config, self._scored, self._train = config, scored, train
        self._collate = Collate(config.data.collate, config.data.folder)
        rows = np.linspace(0, len(scored) - 1, _MANY).astype(int).tolist()

        def batch_of(
            size: int, seed: int = 0
        ) -> Any:  # read anew, as a collate function may change its examples
            return self._collate(scored.fetch(rows[:size], 0), seed)

        self._small, self._larger, self._many = map(batch_of, (_SMALL, _LARGER, _MANY))
        if not self._collate.is_told and summarised(self._many) != summarised(
            batch_of(_MANY, seed=1)
        ):
            raise UsageError(
                f"{config.data.collate} changes its batches at random, so those that are scored would be augmented "
                "too. Give it a parameter `training`, and augment only if that is true."
            )
        if config.data.loader_threads:
            check_picklable(self._small, "A batch")
        self._user_task = user_task_class(config.task.name)
        self._kind = self._user_task.packed_for if self._user_task else config.task.name

    def _overrides(self, method: str) -> bool:
        defined = getattr(self._user_task, method, None)
        return defined is not None and not defined.__module__.startswith("swag_dist.")

    def _with_inputs(self, layout: BatchLayout) -> TorchData:
        """The spec, so far without its target."""
        small, larger = (
            in_float32(layout.model_inputs(batch)) for batch in (self._small, self._larger)
        )
        has_rows = all(
            isinstance(values, Tensor) and values.shape[:1] == (size,) and not values.is_sparse
            for entries, size in ((small, _SMALL), (larger, _LARGER))
            for values in entries.values()
        )
        return TorchData(
            inputs={name: field_of(values) for name, values in larger.items()} if has_rows else {},
            collate=self._config.data.collate,
            layout=layout,
            dataset_classes=class_names(self._train.dataset, layout),
            batch_bytes=batch_bytes(self._many) // _MANY,
            keeps_targets=bool(self._user_task and not self._kind),
            has_own_loss=self._overrides("loss") or self._overrides("forward"),
        )

    def _targets(self, layout: BatchLayout) -> Tensor:
        """Enough targets to tell the task by. A rare count or a rare second label would change it."""
        some = layout.targets(self._many)
        if some.ndim > 2:  # masks
            return some
        batches = [
            y
            for dataset in (self._scored, self._train)
            for y in sampled_targets(dataset, layout, self._collate)
        ]
        return torch.cat([y for y in batches if y.shape[1:] == some.shape[1:]] or [some])

    def _all_targets(self, layout: BatchLayout) -> Tensor:
        """The distinct values among all training targets."""
        batches = sampled_targets(self._train, layout, self._collate, most=len(self._train))
        values: Tensor = torch.cat([y.unique() for y in batches]).unique()
        return values

    def _target_without_model(self, spec: TorchData) -> dict[str, Any]:
        """For a model that must be told its number of outputs, or that only the user's task can call."""
        y, names = self._targets(spec.layout), class_names(self._train.dataset, spec.layout)
        is_binary = bool(((y == 0) | (y == 1)).all())
        if y[0].numel() == 1:
            guessed = "regression" if y.is_floating_point() and not is_binary else "classification"
        else:
            guessed = "segmentation" if y.ndim > 2 else "multilabel" if is_binary else "regression"
        kind = self._kind or guessed
        if spec.keeps_targets and kind != "classification":
            return {"target_shape": list(y.shape[1:])}
        if kind == "regression":
            if y[0].numel() > 1:
                raise UsageError(
                    "A regression has one number as its target. For several, name a task of your own."
                )
            mean, std = float(y.double().mean()), float(y.double().std()) or 1.0
            if (
                ":" in self._config.model.name or spec.has_own_loss
            ):  # their code works in the target's own units
                return {"noise_std": std}
            return {"target_mean": mean, "target_std": std}
        if kind == "language_model":
            raise UsageError(
                "A language model's factory must know the size of its vocabulary by itself."
            )
        count = y.shape[1] if y.ndim == 2 and y.shape[1] > 1 else len(names or ())
        if not count:
            values = self._all_targets(spec.layout)
            count = int(values[values != 255].max() if kind == "segmentation" else values.max()) + 1
        return self._with_names(kind, torch.empty(1, count), y, names)

    @staticmethod
    def _with_names(
        kind: str, output: Tensor, y: Tensor, names: Sequence[str] | None
    ) -> dict[str, Any]:
        with suppress(UsageError):  # names that don't fit the model's outputs give way to numbers
            return target_fields(kind, output, y, names)
        return target_fields(kind, output, y, None)

    def _language_target(self, spec: TorchData, output: Tensor) -> dict[str, Any] | None:
        """None unless each label is the token at its own place, as transformers has it, or the next one."""
        y, tokens = spec.layout.targets(self._many), spec.layout.model_inputs(self._many)
        for ids in tokens.values() if output.ndim == 3 and y.ndim == 2 else ():
            if not isinstance(ids, Tensor) or ids.shape != y.shape:
                continue
            is_scored = y != NOT_SCORED
            are_own = (y == ids)[is_scored].all()
            # After a row's last label comes padding, and not that token.
            are_next = (y[:, :-1] == ids[:, 1:])[is_scored[:, :-1] & is_scored[:, 1:]]
            for shifts, fits in ((True, are_own), (False, len(are_next) and are_next.all())):
                if fits:
                    return {
                        "vocabulary": output.shape[2],
                        "target_shape": [y.shape[1]],
                        "shifts_labels": shifts,
                    }
        return None

    def _target(self, spec: TorchData, output: Tensor) -> dict[str, Any]:
        y = spec.layout.targets(self._many)
        if spec.keeps_targets:
            return {"target_shape": list(y.shape[1:])}
        if self._kind in (None, "language_model") and (
            found := self._language_target(spec, output)
        ):
            return found
        if self._kind == "language_model":
            raise UsageError(
                "The task language_model needs logits of the shape (batch, tokens, vocabulary), and labels that are "
                f"the input's own tokens, with {NOT_SCORED} where none is scored."
            )
        y = self._targets(spec.layout)
        kind = self._kind or guess_task(output, y)
        fields = self._with_names(kind, output, y, class_names(self._train.dataset, spec.layout))
        if fields.get("noise_std"):  # until evaluation measures it
            fields["noise_std"] = float(y.double().std()) or 1.0
        return fields

    @torch.no_grad()
    def _try(self, model: nn.Module) -> tuple[BatchLayout, Any]:
        """Return the first layout with which the model runs, and its output. Raise the first error if there is none."""
        errors = []
        device = next(model.parameters(), torch.empty(0)).device
        for layout in possible_layouts(self._small, inspect.signature(model.forward).parameters):
            inputs = copy_batch(Collated(in_float32(layout.model_inputs(self._small)), _SMALL))
            try:
                with wrap_user_errors("The model"):
                    placed = tree_map_only(Tensor, lambda values: values.to(device), dict(inputs))
                    return layout, call_model(model.float().eval(), placed)
            except SwagError as error:
                errors.append(error)
        raise errors[0]

    def _tried_model(self, task: Task) -> tuple[BatchLayout, Any]:
        if (
            self._config.scaling.sharding == "fsdp"
        ):  # it may not fit here, and shapes are all that is needed
            with suppress(SwagError):
                return self._try(build_skeleton(self._config.model, task, sharded=True))
        return self._try(build_model(self._config.model, task, 0))

    def spec(self) -> TorchData:
        config, is_told = self._config, asks_for_outputs(self._config.model)
        # Until there is a model, a tuple's target is taken to be its last item, or with a user's loss its second.
        is_plain_tuple = isinstance(self._small, list | tuple) and not self._overrides("loss")
        guessed = next(possible_layouts(self._small, ONE_INPUT))
        first = self._with_inputs(
            everything_as_inputs(self._small) if is_plain_tuple and guessed.items > 2 else guessed
        )
        target = self._target_without_model(first) if is_told else None
        task = (
            Regression(first)
            if target is None
            else build_task(config.task, first.model_copy(update=target))
        )
        try:
            layout, output = self._tried_model(task)
        except UsageError as error:
            if error.__cause__ is None or not self._overrides(
                "forward"
            ):  # unless the model itself failed
                raise
            spec = self._with_inputs(everything_as_inputs(self._small))
            return spec.model_copy(update=self._target_without_model(spec))
        spec = self._with_inputs(layout)
        if not spec.has_own_loss:
            self._refuse_unclear_target(layout)
        if not (self._overrides("forward") or self._overrides("statistics")):
            _refuse_several_outputs(output if self._user_task else only_tensor(output))
        if target is not None and layout.target != first.layout.target:
            target = self._target_without_model(spec)
        return spec.model_copy(
            update=self._target(spec, _first_tensor(output)) if target is None else target
        )

    def _refuse_unclear_target(self, layout: BatchLayout) -> None:
        advice = "so it isn't clear which is the target. Drop the others in data.collate, or use them in a loss."
        if layout.items and layout.target[0] != layout.items - 1:
            raise UsageError(
                f"A batch has {layout.items} items, of which the model takes {layout.target[0]}, {advice}"
            )
        keys = [
            key for key in TARGET_KEYS if isinstance(self._small, Mapping) and key in self._small
        ]
        if len(keys) > 1:
            raise UsageError(f"A batch has the keys {listing(keys)}, {advice}")


def describe_datasets(config: Config, scored: SeededDataset, train: SeededDataset) -> TorchData:
    """Return the spec of a config's Datasets. `scored` is one that evaluation reads."""
    return _Describing(config, scored, train).spec()
