"""The networks of the paper's experiments."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from torch import Tensor, nn


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1, bias: bool = False) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=bias)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return conv


def _classifier(body: Sequence[nn.Module], width: int, num_outputs: int) -> nn.Module:
    return nn.Sequential(OrderedDict(body=nn.Sequential(*body), head=nn.Linear(width, num_outputs)))


def vgg16(input_shape: Sequence[int], num_outputs: int) -> nn.Module:
    """Simonyan and Zisserman 2015, for 32 × 32 images: no BatchNorm, and layers of 512 on top."""
    body: list[nn.Module] = []
    depth = input_shape[0]
    for width, repeats in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(repeats):
            body += [_conv(depth, width, 3, bias=True), nn.ReLU()]
            depth = width
        body.append(nn.MaxPool2d(2, ceil_mode=True))
    body += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    for _ in range(2):
        body += [nn.Dropout(0.5), nn.Linear(512, 512), nn.ReLU()]
    return _classifier(body, 512, num_outputs)


class _PreActivation(nn.Module):
    """x + f(x), where each convolution of f follows BatchNorm and ReLU (He et al. 2016)."""

    def __init__(
        self, convs: Sequence[nn.Conv2d], stride: int, make: Callable[..., nn.Conv2d] = _conv
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for conv in convs:
            layers += [nn.BatchNorm2d(conv.in_channels), nn.ReLU(), nn.Dropout(0), conv]
        self.residual = nn.Sequential(*layers)
        inputs, outputs = convs[0].in_channels, convs[-1].out_channels
        same = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if same else make(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.shortcut(x) + self.residual(x)
        return total


def _pooled(width: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(width), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]


def preresnet164(input_shape: Sequence[int], num_outputs: int) -> nn.Module:
    """He et al. 2016: a ResNet of 164 layers with pre-activation, for 32 × 32 images."""
    body: list[nn.Module] = [_conv(input_shape[0], depth := 16, 3)]
    for width in (16, 32, 64):
        for block in range(18):
            stride = 2 if block == 0 and width > 16 else 1
            convs = [
                _conv(depth, width, 1),
                _conv(width, width, 3, stride),
                _conv(width, 4 * width, 1),
            ]
            body.append(_PreActivation(convs, stride))
            depth = 4 * width
    return _classifier(body + _pooled(depth), depth, num_outputs)


def _plain_conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    """With a bias, and PyTorch's own initialisation."""
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2)


def wideresnet28x10(
    input_shape: Sequence[int], num_outputs: int, as_paper: bool = False
) -> nn.Module:
    """Zagoruyko and Komodakis 2016.

    `as_paper` gives the variant behind SWAG's figures: its convolutions are plain ones, and a block
    strides in its second, not its first. It isn't the default, as stored runs have the other.
    """
    conv: Callable[..., nn.Conv2d] = _plain_conv if as_paper else _conv
    body: list[nn.Module] = [conv(input_shape[0], depth := 16, 3)]
    for width in (160, 320, 640):
        for block in range(4):
            stride = 2 if block == 0 and width > 160 else 1
            first, second = (1, stride) if as_paper else (stride, 1)
            convs = [conv(depth, width, 3, first), conv(width, width, 3, second)]
            body.append(_PreActivation(convs, stride, conv))
            depth = width
    return _classifier(body + _pooled(depth), depth, num_outputs)


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _conv(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = _conv(width, 4 * width, 1), nn.BatchNorm2d(4 * width)
        self.downsample = nn.Sequential()
        if inputs != 4 * width:
            self.downsample.extend([_conv(inputs, 4 * width, 1, stride), nn.BatchNorm2d(4 * width)])

    def forward(self, x: Tensor) -> Tensor:
        inner = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()
        total: Tensor = self.downsample(x) + self.bn3(self.conv3(inner))
        return total.relu()


def resnet152(input_shape: Sequence[int], num_outputs: int) -> nn.Module:
    """He et al. 2015, under torchvision's parameter names, so that its pretrained weights load."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=_conv(input_shape[0], depth := 64, 7, 2),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    for stage, blocks in enumerate((3, 8, 36, 3)):
        width = 64 << stage
        first = _Bottleneck(depth, width, 2 if stage else 1)
        rest = (_Bottleneck(4 * width, width, 1) for _ in range(blocks - 1))
        layers[f"layer{stage + 1}"], depth = nn.Sequential(first, *rest), 4 * width
    layers.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), dropout=nn.Dropout(0))
    layers["fc"] = nn.Linear(depth, num_outputs)
    return nn.Sequential(layers)
