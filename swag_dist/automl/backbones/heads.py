"""The network on a backbone's features, and the two together for fine-tuning."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from swag_dist.automl.backbones.encoder import Encoder
from swag_dist.errors import UsageError
from swag_dist.training.data.spec import Spec

_LORA_RANK = 8


class Head(nn.Module):
    """A linear map, and one hidden layer beside it. It starts by predicting the `base_rate`."""

    def __init__(self, in_features: int, base_rate: Sequence[float], hidden: int = 128) -> None:
        super().__init__()
        self.dropout, self.hidden = nn.Dropout(0), nn.Linear(in_features, hidden)
        self.head = nn.Linear(in_features + hidden, len(base_rate))
        nn.init.zeros_(self.head.weight)
        self.head.bias.data = torch.tensor(base_rate)

    def forward(self, x: Tensor) -> Tensor:
        x = self.dropout(x.flatten(1))
        outputs: Tensor = self.head(torch.cat([x, self.hidden(x).relu()], 1))
        return outputs


class FineTuned(nn.Module):
    """A backbone under a `head`, which takes the same features as it does from the frozen one.

    The backbone's BatchNorm keeps its statistics, which a few small batches would only spoil.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, features: Spec, head: nn.Module, *, adapters: bool) -> None:
        super().__init__()
        assert features.raw.backbone is not None
        self.encoder, self.head = Encoder(features.raw.backbone), head
        self.register_buffer("mean", torch.tensor(features.mean), persistent=False)
        self.register_buffer("std", torch.tensor(features.std), persistent=False)
        if adapters:
            _add_adapters(self.encoder.network)

    def train(self, mode: bool = True) -> Self:
        for layer in super().train(mode).encoder.modules():
            if isinstance(layer, _BatchNorm):
                layer.eval()
        return self

    def forward(self, x: Tensor | None = None, **tokens: Tensor) -> Tensor:
        outputs: Tensor = self.head((self.encoder(x, **tokens) - self.mean) / self.std)
        return outputs


def _add_adapters(network: nn.Module) -> None:
    """To every linear layer, and every convolution that has no groups. All else is frozen."""
    try:
        import peft
    except ImportError:
        raise UsageError(
            "model.tune=adapters needs peft, from the extra `vision` or `text`."
        ) from None
    names = [
        name
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)
    ]
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=_LORA_RANK, lora_alpha=_LORA_RANK, target_modules=names), network
    )
