"""Describes a user's Datasets, by trying their model on a few examples.

The layout of a batch is the first with which the model runs, and the task follows from its output and the targets.
"""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import Subset

from swag_dist.core.posterior.vector import chunks
from swag_dist.errors import SwagError, UsageError
from swag_dist.training.config.schema import Config
from swag_dist.training.data.batch import Collated, batch_bytes, copy_batch, in_float32, leaves
from swag_dist.training.data.datasets.kind import NOT_SCORED, Collate, TorchData
from swag_dist.training.data.datasets.layout import (
    ONE_INPUT,
    BatchLayout,
    everything_as_inputs,
    possible_layouts,
)
from swag_dist.training.data.datasets.reading import check_picklable
from swag_dist.training.data.datasets.seeded import SeededDataset
from swag_dist.training.data.datasets.survey import summarised
from swag_dist.training.data.targets import field_of, guess_task, target_fields
from swag_dist.training.models.build import asks_for_outputs, build_model, build_skeleton
from swag_dist.training.tasks.base import Task
from swag_dist.training.tasks.outputs import call_model
from swag_dist.training.tasks.registry import build_task, user_task_class
from swag_dist.training.tasks.regression import Regression
from swag_dist.user_code import wrap_user_errors

# Two sizes show which entries have a row for each example. They are even, as mixup's collate functions need.
_SMALL, _LARGER, _MANY = 2, 6, 64


def _class_names(dataset: Any, layout: BatchLayout) -> list[str] | None:
    """The names that torchvision's Datasets keep in `classes`, and Hugging Face's in their `features`."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    names = getattr(dataset, "classes", None)
    if isinstance(features := getattr(dataset, "features", None), dict):
        named: list[Any] = [features.get(key) for key in (layout.target[-1], "label")]
        names = next((feature.names for feature in named if hasattr(feature, "names")), names)
    return [str(name) for name in names] if isinstance(names, list | tuple | np.ndarray) else None


def _first_tensor(output: Any) -> Tensor:
    """Of several outputs, the first is the one that is scored."""
    for _, leaf in leaves(output):
        if isinstance(leaf, Tensor) and leaf.ndim:
            return leaf
    raise UsageError(
        f"The model should return a tensor with a row for each example, not {type(output).__name__}."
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
            batch_bytes=batch_bytes(self._many) // _MANY,
            keeps_targets=bool(self._user_task and not self._kind),
            has_own_loss=self._overrides("loss") or self._overrides("forward"),
        )

    def _all_targets(self, layout: BatchLayout) -> Tensor:
        """The distinct values among all training targets."""
        found = []
        for span in chunks(0, len(self._train), 256):
            found.append(layout.targets(self._collate(self._train.fetch(range(*span), 0))).unique())
        values: Tensor = torch.cat(found).unique()
        return values

    def _target_without_model(self, spec: TorchData) -> dict[str, Any]:
        """For a model that must be told its number of outputs, or that only the user's task can call."""
        y, names = spec.layout.targets(self._many), _class_names(self._train.dataset, spec.layout)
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
            return {
                "target_mean": float(y.double().mean()),
                "target_std": float(y.double().std()) or 1.0,
            }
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
            for shifts, labels, given in ((True, y, ids), (False, y[:, :-1], ids[:, 1:])):
                if ((labels == given) | (labels == NOT_SCORED)).all():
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
        kind = self._kind or guess_task(output, y)
        fields = self._with_names(kind, output, y, _class_names(self._train.dataset, spec.layout))
        if fields.get("noise_std"):  # until evaluation measures it
            fields["noise_std"] = float(y.double().std()) or 1.0
        return fields

    @torch.no_grad()
    def _try(self, model: nn.Module) -> tuple[BatchLayout, Tensor]:
        """Return the first layout with which the model runs, and its output. Raise the first error if there is none."""
        errors = []
        device = next(model.parameters(), torch.empty(0)).device
        for layout in possible_layouts(self._small, inspect.signature(model.forward).parameters):
            inputs = copy_batch(Collated(in_float32(layout.model_inputs(self._small)), _SMALL))
            try:
                with wrap_user_errors("The model"):
                    placed = tree_map_only(Tensor, lambda values: values.to(device), dict(inputs))
                    return layout, _first_tensor(call_model(model.float().eval(), placed))
            except SwagError as error:
                errors.append(error)
        raise errors[0]

    def _tried_model(self, task: Task) -> tuple[BatchLayout, Tensor]:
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
        except UsageError:
            if not self._overrides("forward"):
                raise
            spec = self._with_inputs(everything_as_inputs(self._small))
            return spec.model_copy(update=self._target_without_model(spec))
        if layout.items and layout.target[0] != layout.items - 1 and not first.has_own_loss:
            raise UsageError(
                f"A batch has {layout.items} items, of which the model takes {layout.target[0]}, so it isn't clear "
                "which is the target. Leave the others out in data.collate, or name a task whose loss uses them."
            )
        spec = self._with_inputs(layout)
        if target is not None and layout.target != first.layout.target:
            target = self._target_without_model(spec)
        return spec.model_copy(update=self._target(spec, output) if target is None else target)


def describe_datasets(config: Config, scored: SeededDataset, train: SeededDataset) -> TorchData:
    """Return the spec of a config's Datasets. `scored` is one that evaluation reads."""
    return _Describing(config, scored, train).spec()
