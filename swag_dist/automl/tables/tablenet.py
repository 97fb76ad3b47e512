"""The network of the table recipes."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from swag_dist.training.data.spec import Spec
from swag_dist.training.tasks.members import joined

_LINEAR_UP_TO = 3.0  # interquartile ranges, beyond which a number's effect grows with its logarithm
_COSINES, _NUMBER_VALUES = 8, 4
_FEW_CATEGORIES, _CATEGORY_VALUES = 16, 12  # a column with more gets an embedding of so many values
_GAIN_RATE = 4.0  # the gains learn this many times as fast as the other weights


class NumberEmbeddings(nn.Module):
    """A few learned values for each number (Gorishniy, Rubachev and Babenko 2022).

    They mix ramps between its quantiles, which find thresholds as trees do, with smooth cosines.
    `edges` is (numbers, bins + 1).
    """

    starts: Tensor
    slopes: Tensor

    def __init__(self, edges: Tensor) -> None:
        super().__init__()
        count, bins = len(edges), edges.shape[1] - 1
        self.register_buffer("starts", edges[:, :-1].clone(), persistent=False)
        self.register_buffer("slopes", 1 / edges.diff().clamp_min(1e-6), persistent=False)
        self.frequencies = nn.Parameter(torch.randn(count, _COSINES))
        self.phases = nn.Parameter(math.pi * (2 * torch.rand(count, _COSINES) - 1))
        mixing = torch.randn(count, _COSINES, _NUMBER_VALUES) / _COSINES**0.5
        self.mixing = nn.Parameter(functional.pad(mixing, (0, 0, 0, bins)))

    def forward(self, x: Tensor, scaled: Tensor) -> Tensor:
        """Map the numbers, (batch, numbers) each, to their embeddings (batch, numbers · values)."""
        x, scaled = x.T[..., None], scaled.T[..., None]  # each number's rows then lie together
        waves = torch.addcmul(self.phases[:, None], scaled, self.frequencies[:, None]).cos()
        ramps = (x.contiguous() - self.starts[:, None]).mul_(self.slopes[:, None]).clamp(0, 1)
        of_waves, of_ramps = self.mixing[:, :_COSINES], self.mixing[:, _COSINES:]
        values = waves @ of_waves + ramps.sub_(0.5) @ of_ramps
        return values.transpose(0, 1).flatten(1)


class TableNet(nn.Module):
    """An MLP on learned embeddings, which starts by predicting the `base_rate`.

    A number is scaled by its median and interquartile range, with its outliers drawn in. Beyond the
    training range it goes on in a straight line, so that draws disagree more the further out it is.
    A learned gain on each input (Holzmüller, Grinsztajn and Steinwart 2024) mutes useless ones.
    Its dropout is on the inputs. `category_dropout` hides a column with many categories in that share of the
    training rows. A new category looks the same, so the network learns what to predict for one, and how unsure to be.

    Several `members` share all layers but the head, and differ in a learned factor on each input, which starts as a
    random sign (TabM-mini: Gorishniy, Kotelnikov and Babenko 2025). `mix` joins their outputs.
    """

    limits: Tensor  # (4, inputs): the least, the greatest, the median and the interquartile range
    numbers: Tensor  # the positions of the inputs that get embeddings
    direct: Tensor  # and of those that go in as they are
    base_rate: Tensor

    def __init__(
        self,
        spec: Spec,
        base_rate: Sequence[float],
        mix: Callable[[Tensor], Tensor],
        hidden: Sequence[int] = (128, 128, 128),
        bins: int = 24,
        members: int = 1,
        embedding_scale: float = 1.0,
        category_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self._mix, self._embedding_scale = mix, embedding_scale
        self._category_dropout = category_dropout
        size, shares = math.prod(spec.input_shape), np.linspace(0, 1, bins + 1)
        knots = {
            position: quantiles
            for position, quantiles in spec.quantiles().items()
            if len(quantiles) > 2
        }
        limits = np.array([[-np.inf], [np.inf], [0], [1.35]]).repeat(size, 1)
        for position, input_knots in knots.items():
            low, median, high = np.quantile(input_knots, [0.25, 0.5, 0.75])
            limits[:, position] = input_knots[0], input_knots[-1], median, high - low
        edges = np.array([np.quantile(quantiles, shares) for quantiles in knots.values()]).reshape(
            -1, bins + 1
        )
        self._large = [
            category.span for category in spec.categories() if len(category.span) > _FEW_CATEGORIES
        ]
        direct = sorted(set(range(size)).difference(*self._large))
        for name, values in (
            ("limits", torch.tensor(limits, dtype=torch.float32)),
            ("numbers", torch.tensor(list(knots), dtype=torch.long)),
            ("direct", torch.tensor(direct, dtype=torch.long)),
            ("base_rate", torch.tensor(base_rate)),
        ):
            self.register_buffer(name, values, persistent=False)
        self.embeddings = (
            NumberEmbeddings(torch.tensor(edges, dtype=torch.float32)) if knots else None
        )
        self.categories = nn.ModuleList(
            nn.Linear(len(span), _CATEGORY_VALUES, bias=False) for span in self._large
        )
        widths = [
            len(direct) + len(knots) * _NUMBER_VALUES + len(self._large) * _CATEGORY_VALUES,
            *hidden,
        ]
        self.gains, self.body = nn.Parameter(torch.zeros(widths[0])), nn.Sequential(nn.Dropout(0))
        for inputs, outputs in pairwise(widths):
            self.body.extend([nn.Linear(inputs, outputs), nn.SiLU()])
        self.factors = nn.Parameter(torch.randn(members, widths[0]).sign()) if members > 1 else None
        self.head = nn.Linear(widths[-1], members * len(base_rate))
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, x: Tensor) -> Tensor:
        (low, high, median, spread), x = self.limits, x.flatten(1)
        inside = x.clamp(low, high)
        scaled = _LINEAR_UP_TO * ((inside - median) / (spread * _LINEAR_UP_TO)).asinh()
        parts = [(scaled + (x - inside) / spread).index_select(1, self.direct)]
        if self.embeddings:
            numbers = (values.index_select(1, self.numbers) for values in (x, scaled))
            parts.append(self._embedding_scale * self.embeddings(*numbers))
        for span, embedding in zip(self._large, self.categories, strict=True):
            parts.append(embedding(x[:, span.start : span.stop]))
            if self.training and self._category_dropout:
                parts[-1] = parts[-1] * (torch.rand_like(x[:, :1]) >= self._category_dropout)
        inputs = torch.cat(parts, 1) * (1 + _GAIN_RATE * self.gains)
        if self.factors is None:
            outputs: Tensor = self.head(self.body(inputs)) + self.base_rate
            return outputs
        members = len(self.factors)
        hidden = self.body(inputs[:, None] * self.factors)
        outputs = torch.einsum("nkh,koh->nko", hidden, self.head.weight.unflatten(0, (members, -1)))
        outputs = outputs + (self.head.bias.view(members, -1) + self.base_rate)
        return joined(outputs, self._mix)
