"""A network for tables, whose numbers are often skewed, and act on the target in steps."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from swag_dist.training.data.spec import Spec
from swag_dist.training.models.small import mlp

_LINEAR_UP_TO = 2.0  # standard deviations, beyond which a number's effect grows with its logarithm


class Tabular(nn.Module):
    """An MLP on the inputs with their outliers drawn in.

    That holds within the range of the training rows. Beyond it an input goes on in a straight line, so
    that the draws disagree more the further out it is.

    With `bins`, each number also gives one ramp for each stretch between two of its quantiles: the
    piecewise linear encoding of Gorishniy, Rubachev and Babenko (2022). That lets the network find
    thresholds as trees do, but takes thousands of rows.
    """

    ranges: Tensor  # (2, inputs)
    sources: Tensor
    starts: Tensor
    widths: Tensor

    def __init__(
        self, spec: Spec, num_outputs: int, hidden: Sequence[int] = (128, 128), bins: bool = False
    ) -> None:
        super().__init__()
        size = torch.Size(spec.input_shape).numel()
        ranges = torch.tensor([[-torch.inf], [torch.inf]]).repeat(1, size)
        sources, starts, widths = [], [], []
        for position, knots in spec.quantiles().items():
            ranges[0, position], ranges[1, position] = knots[0], knots[-1]
            for low, high in pairwise(knots if bins else []):
                sources.append(position)
                starts.append(low)
                widths.append(max(high - low, 1e-6))
        self.register_buffer("ranges", ranges, persistent=False)
        self.register_buffer("sources", torch.tensor(sources, dtype=torch.long), persistent=False)
        self.register_buffer("starts", torch.tensor(starts), persistent=False)
        self.register_buffer("widths", torch.tensor(widths), persistent=False)
        inner = mlp([size + len(sources)], num_outputs, hidden)
        self.body, self.head = inner.get_submodule("body"), inner.get_submodule("head")

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        inside = x.clamp(self.ranges[0], self.ranges[1])
        scaled = inside / _LINEAR_UP_TO
        inputs = _LINEAR_UP_TO * scaled.asinh() + (x - inside) * (1 + scaled.square()).rsqrt()
        if len(self.sources):
            ramps = ((x.index_select(1, self.sources) - self.starts) / self.widths).clamp(0, 1)
            inputs = torch.cat([inputs, ramps - 0.5], 1)
        outputs: Tensor = self.head(self.body(inputs))
        return outputs
