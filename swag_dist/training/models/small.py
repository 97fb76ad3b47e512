"""Small networks for arrays, images and masks.

Like all built-in networks, they have dropout layers that are off until `model.dropout` sets a rate.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


def mlp(
    input_shape: Sequence[int], num_outputs: int, hidden: Sequence[int] = (256, 256)
) -> nn.Module:
    """A multilayer perceptron, with a layer for each width in `hidden`."""
    body: list[nn.Module] = [nn.Flatten()]
    width = math.prod(input_shape)
    for size in hidden:
        body += [nn.Linear(width, size), nn.ReLU(), nn.Dropout(0)]
        width = size
    return nn.Sequential(OrderedDict(body=nn.Sequential(*body), head=nn.Linear(width, num_outputs)))


def cnn(
    input_shape: Sequence[int],
    num_outputs: int,
    channels: Sequence[int] = (16, 32),
    hidden: int = 128,
) -> nn.Module:
    """A convolution, BatchNorm and pooling for each of `channels`, then one hidden layer."""
    depth, height, width = input_shape
    body: list[nn.Module] = []
    for size in channels:
        body += [nn.Conv2d(depth, size, 3, padding=1, bias=False), nn.BatchNorm2d(size)]
        body += [nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
        depth, height, width = size, -(-height // 2), -(-width // 2)
    body += [nn.Flatten(), nn.Dropout(0), nn.Linear(depth * height * width, hidden)]
    body += [nn.ReLU(), nn.Dropout(0)]
    return nn.Sequential(
        OrderedDict(body=nn.Sequential(*body), head=nn.Linear(hidden, num_outputs))
    )


def convnet(
    input_shape: Sequence[int], num_outputs: int, channels: Sequence[int] = (32, 64, 128, 128)
) -> nn.Module:
    """A convolution and BatchNorm for each of `channels`, then the average over the image.

    Each convolution but the last is pooled at once, which leaves BatchNorm a quarter of the work.
    """
    depth = input_shape[0]
    body: list[nn.Module] = []
    for index, size in enumerate(channels, 1):
        body.append(nn.Conv2d(depth, size, 3, padding=1, bias=False))
        if index < len(channels):
            body.append(nn.MaxPool2d(2, ceil_mode=True))
        body += [nn.BatchNorm2d(size), nn.ReLU()]
        depth = size
    body += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0)]
    return nn.Sequential(OrderedDict(body=nn.Sequential(*body), head=nn.Linear(depth, num_outputs)))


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
    """Ronneberger, Fischer and Brox 2015, for any size of image. Each of `channels` is a level of half the size."""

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
            _convolutions(deep + shallow, shallow) for deep, shallow in pairwise(channels[::-1])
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
            skipped = levels.pop()
            x = block(torch.cat([functional.interpolate(x, skipped.shape[2:]), skipped], 1))
        logits: Tensor = self.head(x)
        return logits
