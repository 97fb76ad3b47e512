"""A small U-Net (Ronneberger, Fischer and Brox 2015), for images of any size."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


def _convolutions(inputs: int, outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        layers += [
            nn.Conv2d(channels, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers, nn.Dropout2d(0))


class UNet(nn.Module):
    """One level for each of `channels`, each at half the size of the one before."""

    def __init__(
        self,
        input_shape: Sequence[int],
        num_outputs: int,
        channels: Sequence[int] = (16, 32, 64, 128),
    ) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            _convolutions(*pair) for pair in pairwise([input_shape[0], *channels])
        )
        self.up = nn.ModuleList(
            _convolutions(deep + own, own) for deep, own in pairwise(channels[::-1])
        )
        self.head = nn.Conv2d(channels[0], num_outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels: list[Tensor] = []
        for block in self.down:
            levels.append(
                block(functional.max_pool2d(levels[-1], 2, ceil_mode=True) if levels else x)
            )
        x = levels.pop()
        for block in self.up:
            own = levels.pop()
            x = block(torch.cat([functional.interpolate(x, own.shape[2:]), own], 1))
        logits: Tensor = self.head(x)
        return logits
