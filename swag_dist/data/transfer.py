"""Copies arrays to a device without making the host, or the GPU's other work, wait."""

from functools import cache
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def to_device(values: NDArray[Any], device: torch.device) -> Tensor:
    """On the CPU the result shares the array's memory where it can.

    The host runs ahead of a GPU. So a copy on a stream of its own overlaps the steps that are
    still being computed.
    """
    tensor = torch.from_numpy(values if values.flags.carray else values.copy())
    if device.type != "cuda":
        return tensor.to(device)
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        moved = tensor.pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    moved.record_stream(computing)  # or its memory could be reused while it is still being read
    return moved
