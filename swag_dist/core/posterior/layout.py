"""How a model's parameters map to the flat vector of d weights."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from swag_dist.core.posterior.packed import is_dense
from swag_dist.core.posterior.shards import Place, first_entry, local, place_of, reshard
from swag_dist.core.posterior.vector import Range, Vector, share
from swag_dist.errors import UsageError, listing

_WRAPPER_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module")  # torch.compile, checkpointing


def unwrap(module: nn.Module) -> nn.Module:
    """Strip DDP, `torch.compile` and activation-checkpoint wrappers."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(module.module)
    for name, child in module.named_children():
        if name in _WRAPPER_CHILDREN:
            return unwrap(child)
    return module


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Every module under its unwrapped name. The model's own is the empty one."""
    found: dict[str, nn.Module] = {}

    def visit(module: nn.Module, name: str) -> None:
        module = found[name] = unwrap(module)
        for leaf, child in module.named_children():
            visit(child, f"{name}.{leaf}" if name else leaf)

    visit(model, "")
    return found


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers under their unwrapped names. A tied one stands once."""
    reshard(model)
    found: dict[int, tuple[str, Tensor]] = {}
    for owner, module in named_modules(model).items():
        for leaf, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and leaf not in module._non_persistent_buffers_set:
                found.setdefault(id(tensor), (f"{owner}.{leaf}" if owner else leaf, tensor))
    return dict(found.values())


def trainable_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters that require a gradient, under their unwrapped names."""
    return {
        name: tensor
        for name, tensor in named_tensors(model).items()
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad
    }


def matches_pattern(name: str, pattern: str) -> bool:
    """A shell-style pattern also matches everything inside the module of that name."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


class Segment(NamedTuple):
    """A run of one parameter's entries, in row-major order."""

    parameter: str
    offset: int
    length: int


@dataclass(frozen=True)
class Layout:
    """The names and shapes of the parameters that SWAG covers, in the flat vector's order."""

    shapes: dict[str, tuple[int, ...]]

    @classmethod
    def of(cls, model: nn.Module, patterns: Sequence[str] | None = None) -> "Layout":
        """Cover the trainable parameters, or those of them that match a shell-style pattern."""
        trainable = trainable_parameters(model)
        chosen = set(trainable) if patterns is None else set()
        for pattern in [patterns] if isinstance(patterns, str) else patterns or ():
            matches = {name for name in trainable if matches_pattern(name, pattern)}
            if not matches:
                raise UsageError(
                    f"The pattern {pattern!r} matches no trainable parameter. "
                    f"From the last backwards, they are: {listing(reversed(trainable))}."
                )
            chosen |= matches
        for name in chosen:
            if nn.parameter.is_lazy(trainable[name]):
                raise UsageError(f"{name} has no shape yet: run the lazy model once first.")
            if not (trainable[name].is_floating_point() and is_dense(trainable[name])):
                raise UsageError(f"{name} is complex or sparse, which isn't supported.")
            place_of(trainable[name], name)
        layout = cls({name: tuple(p.shape) for name, p in trainable.items() if name in chosen})
        if not layout.size:
            raise UsageError("The model has no trainable parameters to collect.")
        return layout

    @property
    def size(self) -> int:
        """d, the length of the flat vector."""
        return sum(math.prod(shape) for shape in self.shapes.values())

    def segments(self, start: int, stop: int) -> list[Segment]:
        """Describe [start, stop) of the flat vector by parameter."""
        segments, first = [], 0
        for name, shape in self.shapes.items():
            end = first + math.prod(shape)
            low, high = max(start, first), min(stop, end)
            if low < high:
                segments.append(Segment(name, low - first, high - low))
            first = end
        return segments

    @cached_property
    def starts(self) -> dict[str, int]:
        """Each parameter's first position."""
        sizes = map(math.prod, self.shapes.values())
        return dict(zip(self.shapes, accumulate(sizes, initial=0), strict=False))

    def segments_of(self, place: Place) -> list[Segment]:
        """What the rank at this place owns: its shard of each parameter, or its share of that."""
        segments = []
        for name, shape in self.shapes.items():
            first, end = (
                row * math.prod(shape[1:]) for row in place.rows(shape[0] if shape else 1)
            )
            start, stop = share(first, end, place.copy, place.copies)
            if start < stop:
                segments.append(Segment(name, start, stop - start))
        return segments

    def ranges_of(self, place: Place) -> list[Range]:
        """The ranges of the flat vector that the rank at this place owns."""
        return [
            (self.starts[name] + offset, self.starts[name] + offset + length)
            for name, offset, length in self.segments_of(place)
        ]


class FlatWeights:
    """A live model's covered parameters, read and written as the flat vector.

    Of a sharded parameter, only this rank's rows can be reached.
    """

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        tensors = named_tensors(model)
        self.model = model
        self.layout = layout
        self.parameters = {name: tensors[name] for name in layout.shapes}

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters.values())).device

    @property
    def moments_dtype(self) -> torch.dtype:
        """float32, unless the model has float64 weights."""
        wide = any(parameter.dtype == torch.float64 for parameter in self.parameters.values())
        return torch.float64 if wide else torch.float32

    def rest(self) -> dict[str, Tensor]:
        """The model's other parameters, and its buffers."""
        return {n: t for n, t in named_tensors(self.model).items() if n not in self.parameters}

    @property
    def held(self) -> list[Range]:
        """The ranges that this rank has, with adjacent ones joined."""
        ranges: list[Range] = []
        for name, parameter in self.parameters.items():
            start = self.layout.starts[name] + first_entry(parameter)
            size = local(parameter).numel()
            if ranges and ranges[-1][1] == start:
                ranges[-1] = ranges[-1][0], start + size
            elif size:
                ranges.append((start, start + size))
        return ranges

    def read(self, start: int, stop: int) -> Iterator[Tensor]:
        """Yield [start, stop) piece by piece. Only a non-contiguous parameter is copied."""
        return self.read_segments(self.layout.segments(start, stop))

    def read_segments(self, segments: Iterable[Segment]) -> Iterator[Tensor]:
        for name, offset, length in segments:
            start = offset - first_entry(self.parameters[name])
            yield local(self.parameters[name]).reshape(-1)[start : start + length]

    @contextmanager
    def writable(self) -> Iterator[Vector]:
        """Give what is `held` for writing. Storage is never rebound, so ties, DDP and FSDP hold."""
        reshard(self.model)
        targets = [local(parameter) for parameter in self.parameters.values()]
        flats = [t.view(-1) if t.is_contiguous() else t.new_empty(t.numel()) for t in targets]
        starts = [self.layout.starts[name] + first_entry(p) for name, p in self.parameters.items()]
        yield Vector(0, flats, starts)
        for target, flat in zip(targets, flats, strict=True):
            if not target.is_contiguous():
                target.copy_(flat.view(target.shape))

    def write(self, flat: Tensor | Vector) -> None:
        """Copy `flat` (d,), or a vector that has what is `held`, into the model."""
        source = flat if isinstance(flat, Vector) else Vector(0, [flat])
        with self.writable() as vector:
            for at, view in (view for span in self.held for view in source.views(*span)):
                vector.write(at, view)
