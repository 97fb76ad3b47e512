"""Runs and loads a transformers network, for a text model and a backbone alike."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from swag_dist.core.posterior.layout import named_tensors
from swag_dist.core.posterior.state import load_tensors

_SHORTEST_GROUP = 16  # tokens. Below that, another pass costs more than the padding does.


def mean_token(
    network: Any,
    input_ids: Tensor,
    attention_mask: Tensor,
    *,
    grouped: bool = True,
    pooling: str = "mean",
) -> Tensor:
    """Each text's mean token, or its first: (texts, width).

    Texts go in groups whose lengths differ by at most a factor of two.
    """

    def pooled(ids: Tensor, mask: Tensor) -> Tensor:
        output = network.base_model(input_ids=ids, attention_mask=mask, return_dict=True)
        if pooling == "first":
            return cast(Tensor, output.last_hidden_state[:, 0])
        total: Tensor = (output.last_hidden_state * mask[..., None]).sum(1)
        return total / mask.sum(1, keepdim=True)

    if torch.compiler.is_exporting():  # a graph's shapes can't depend on its values
        return pooled(input_ids, attention_mask)
    lengths = attention_mask.sum(1).cpu()
    groups = lengths.clamp_min(_SHORTEST_GROUP).log2().ceil() * grouped
    order, parts = groups.argsort(stable=True), []
    for rows in order.split(groups.unique(return_counts=True)[1].tolist()):
        longest = int(lengths[rows].max())
        parts.append(
            pooled(
                *(
                    tensor[rows.to(tensor.device), :longest].long()
                    for tensor in (input_ids, attention_mask)
                )
            )
        )
    return torch.cat(parts)[order.argsort().to(input_ids.device)]


def load_under_adapters(network: nn.Module, read: Callable[[str], Tensor]) -> None:
    """Load pretrained weights, one at a time. peft has moved each adapted layer to its `base_layer`."""
    for name in (name for name in named_tensors(network) if ".lora_" not in name):
        load_tensors(network, {name: read(name.replace(".base_layer.", "."))})
