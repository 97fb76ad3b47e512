"""`BatchLayout`: where the model's inputs and the target are, in a batch as a user's collate function makes it."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from swag_dist.errors import UsageError, listing

TARGET_KEYS = ("y", "labels", "label", "target", "targets")
Path = list[int | str]  # from the batch inwards: positions, keys and attributes
Parameters = Mapping[str, inspect.Parameter]  # of a model's `forward`
ONE_INPUT: Parameters = inspect.signature(lambda x: None).parameters


def is_array(value: object) -> bool:
    """Whether it is a tensor, or a NumPy array of numbers."""
    return isinstance(value, Tensor) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    )


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple) and not hasattr(value, "to")  # as a PackedSequence has


def _at(batch: Any, path: Path) -> Any:
    for step in path:
        batch = (
            batch[step]
            if isinstance(batch, Mapping) or isinstance(step, int)
            else getattr(batch, step)
        )
    return torch.as_tensor(batch) if is_array(batch) else batch


def form_of(batch: Any) -> str:
    """Describe a batch, for a message."""
    if isinstance(batch, Mapping):
        return f"a dict of {listing(batch)}"
    return f"a tuple of {len(batch)}" if _is_sequence(batch) else f"a {type(batch).__name__}"


class BatchLayout(BaseModel):
    """Names the parts of a user's batch, as a `Task` gets them."""

    inputs: dict[
        str, Path
    ]  # by the argument of the model that takes each. A single one may be `x`.
    target: Path
    items: int = 0  # of a batch that is a tuple

    def in_words(self) -> str:
        """Say how the model is called, and what the target is."""

        def written(path: Path) -> str:
            return "batch" + "".join(f"[{step!r}]" for step in path)

        arguments = [f"{name}={written(path)}" for name, path in self.inputs.items()]
        called = written(self.inputs["x"]) if list(self.inputs) == ["x"] else ", ".join(arguments)
        whole_object = not self.items and not any(self.inputs.values())
        target = f"its {self.target[0]}" if whole_object else written(self.target)
        return f"It calls model({called}), and the target is {target}."

    def model_inputs(self, batch: Any) -> dict[str, Any]:
        """Return what the model takes. The batch needs nothing else, and a single input may come bare."""
        is_tuple = _is_sequence(batch) and len(batch) <= self.items
        try:
            if len(self.inputs) == 1 and is_array(batch):
                return dict.fromkeys(self.inputs, torch.as_tensor(batch))
            whole = (batch,) if self.items and not is_tuple else batch
            return {name: _at(whole, path) for name, path in self.inputs.items()}
        except (LookupError, AttributeError, TypeError):
            raise UsageError(
                f"The model takes {listing(self.inputs)}, from a batch like those of its training. This one is "
                f"{form_of(batch)}."
            ) from None

    def targets(self, batch: Any) -> Tensor:
        try:
            y = _at(batch, self.target) if not self.items or _is_sequence(batch) else None
        except (LookupError, AttributeError, TypeError):
            y = None
        if not isinstance(y, Tensor):
            raise UsageError(
                f"A batch has no tensor of targets where training had one. It is {form_of(batch)}."
            )
        return y

    def others(self, batch: Any) -> dict[str, Any]:
        """Return the entries that only a loss can need. They keep their keys, and in a tuple are `y2`, `y3`, …."""
        holders = [[], self.target[:1]] if len(self.target) > 1 else [[]]
        used = [path[:depth] for path in (*self.inputs.values(), self.target) for depth in (1, 2)]
        found: dict[str, Any] = {}
        for path in reversed(holders):
            holder = _at(batch, path)
            if isinstance(holder, Mapping):
                free = [key for key in holder if [*path, key] not in used or key == "labels"]
                found |= {str(key): _at(holder, [key]) for key in free}
            for index in range(len(holder)) if _is_sequence(holder) else ():
                if [*path, index] not in used:
                    found[f"y{2 + sum(name[1:].isdigit() for name in found)}"] = _at(
                        holder, [index]
                    )
        return {name: value for name, value in found.items() if name not in (*self.inputs, "y")}


def _positional(parameters: Parameters) -> list[str]:
    return [name for name, given in parameters.items() if given.kind is given.POSITIONAL_OR_KEYWORD]


def _ways_to_pass(value: Any, path: Path, parameters: Parameters) -> Iterator[dict[str, Path]]:
    """Yield the ways in which a model may take a value: in parts, or whole."""
    if isinstance(value, Mapping):
        keys = [key for key in value if key not in TARGET_KEYS]
        arrays = [key for key in keys if is_array(value[key])]
        takes_any = any(given.kind is given.VAR_KEYWORD for given in parameters.values())
        if named := [key for key in keys if key in parameters or (takes_any and key in arrays)]:
            yield {key: [*path, key] for key in named}
        if len(arrays) == 1:
            yield {"x": [*path, arrays[0]]}
    elif _is_sequence(value) and 1 < len(value) <= len(_positional(parameters)):
        yield {
            name: [*path, index] for index, name in enumerate(_positional(parameters)[: len(value)])
        }
    yield {"x": path}


def _target_in(value: Any, path: Path) -> Path:
    """Of several targets, the one that is scored is the first, or the one with a usual name."""
    if isinstance(value, Mapping) and value:
        return [*path, next((key for key in TARGET_KEYS if key in value), next(iter(value)))]
    return [*path, 0] if _is_sequence(value) and value and is_array(value[0]) else path


def _named_target(batch: Any) -> Path:
    for key in TARGET_KEYS:
        value = batch.get(key) if isinstance(batch, Mapping) else getattr(batch, key, None)
        if value is not None:
            return _target_in(value, [key])
    raise UsageError(
        f"A batch is {form_of(batch)}, which has no target. It should be (x, y), or a dict or an object with "
        f"one of {listing(TARGET_KEYS)}. A function in data.collate can give it that form."
    )


def possible_layouts(batch: Any, parameters: Parameters) -> Iterator[BatchLayout]:
    """Yield the layouts that fit a batch and a model's `forward`, the likeliest first."""
    if not _is_sequence(batch) or len(batch) < 2:
        target = _named_target(batch)
        for inputs in _ways_to_pass(batch, [], parameters):
            yield BatchLayout(inputs=inputs, target=target)
        return
    names: Sequence[str] = _positional(parameters)[: len(batch) - 1]
    if "y" in names[1:]:
        raise UsageError(
            "The model's forward has an argument named y, which stands for the target. Rename it."
        )
    for index, name in enumerate(names[1:], 1):
        is_one_number = is_array(batch[index]) and math.prod(batch[index].shape[1:]) == 1
        if is_one_number and parameters[name].default is not inspect.Parameter.empty:
            raise UsageError(
                f"Item {index + 1} of a batch could be its target, or the model's optional argument `{name}`. In "
                "data.collate, make the batch a dict with the model's arguments by name, and the target under y."
            )
    count = max(1, len(names))
    target = _target_in(batch[count], [count])
    several: dict[str, Path] = {name: [index] for index, name in enumerate(names)}
    for inputs in _ways_to_pass(batch[0], [0], parameters) if count == 1 else [several]:
        yield BatchLayout(inputs=inputs, target=target, items=len(batch))


def everything_as_inputs(batch: Any) -> BatchLayout:
    """The layout for a task that calls the model itself. A tuple's items are `x`, `x2`, …, and lastly `y`."""
    if _is_sequence(batch) and len(batch) > 1:
        *first, last = range(len(batch))
        inputs: dict[str, Path] = {f"x{index + 1 if index else ''}": [index] for index in first}
        return BatchLayout(inputs=inputs, target=_target_in(batch[last], [last]), items=len(batch))
    target = _named_target(batch)
    if not isinstance(batch, Mapping):
        return BatchLayout(inputs={"x": []}, target=target)
    return BatchLayout(
        inputs={key: [key] for key in batch if key not in TARGET_KEYS}, target=target
    )
