"""`GraphSchema`: how an exported graph is given its inputs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from swag_dist.training.data.examples import Examples
from swag_dist.training.data.schema.inputs import Inputs

if TYPE_CHECKING:
    import torch

    from swag_dist.training.data.batch import Batch


class GraphInput(NamedTuple):
    """One input of an exported graph."""

    dtype: str
    shape: tuple[int, ...] = ()  # of one example, with −1 for any length
    codes: Mapping[str, int] | None = (
        None  # if it takes strings: the number of each. Any other is −1.
    )


class GraphSchema(Inputs):
    """The inputs of an ONNX graph. By default they are the stored arrays."""

    def graph_inputs(self) -> dict[str, "GraphInput"]:
        """What an exported graph takes."""
        return {
            name: GraphInput(field.dtype, tuple(field.shape)) for name, field in self.inputs.items()
        }

    def from_graph(self, given: "Batch") -> tuple["Batch", "torch.Tensor | None"]:
        """The stored fields of those inputs, and which examples have a `NEW` value, if any can."""
        return given, None

    def made_up(self, count: int, generator: np.random.Generator) -> tuple[Examples, Examples]:
        """Random inputs to check a graph with: as it takes them, and as `read_memory` would give them."""
        examples = {}
        for name, field in self.inputs.items():
            shape, dtype = (count, *field.shape), np.dtype(field.dtype)
            if dtype.kind == "f":
                values: NDArray[Any] = generator.normal(size=shape)
                if len(field.shape) == 1 and self.mean:
                    values = values * self.std + self.mean
            else:  # other whole numbers may be indices, of which 0 and 1 are safe
                values = generator.integers(
                    256 if dtype == np.uint8 and self.mean else 2, size=shape
                )
            examples[name] = values.astype(dtype)
        return examples, examples
