"""Model state that isn't a dense tensor, packed into one: a sparse buffer, or extra state.

The packed form is JSON text in a uint8 tensor, so it travels and is stored like any other tensor,
and reading it can't run code.
"""

import base64
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def is_dense(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor: not sparse, quantised or nested."""
    return tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested


def pack(value: Any) -> Tensor:
    """Pack a value into one tensor.

    It raises TypeError for anything but tensors, numbers, text, bytes and containers of them.
    """
    return torch.frombuffer(bytearray(json.dumps(_encode(value)).encode()), dtype=torch.uint8)


def unpack(packed: Tensor) -> Any:
    """Return the value that `pack` was given."""
    return _decode(json.loads(packed.cpu().numpy().tobytes()))


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, Mapping):
        return ["dict", [[_encode(key), _encode(item)] for key, item in value.items()]]
    if type(value) in (list, tuple, set):
        return [type(value).__name__, [_encode(item) for item in value]]
    if not isinstance(value, Tensor):
        raise TypeError(f"a value of type {type(value).__name__}")
    tensor = value.detach().cpu()
    if is_dense(tensor):
        flat = tensor.resolve_conj().contiguous().view(-1)
        content = flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
        return [
            "tensor",
            [str(tensor.dtype).removeprefix("torch."), tensor.shape, _encode(content)],
        ]
    if tensor.layout not in _SPARSE_LAYOUTS.values():
        raise TypeError("a quantised, nested or block-sparse tensor")
    entries = tensor.to_sparse_coo().coalesce()
    parts = [str(tensor.layout), list(tensor.shape), entries.indices(), entries.values()]
    return ["sparse", _encode(parts)]


_SPARSE_LAYOUTS = {
    str(layout): layout for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
}
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


def _decode(encoded: Any) -> Any:
    if not isinstance(encoded, list):
        return encoded
    kind, content = encoded
    if kind == "bytes":
        return base64.b64decode(content)
    if kind == "dict":
        return {_decode(key): _decode(item) for key, item in content}
    if kind == "tensor":
        dtype, shape, raw = vars(torch)[content[0]], content[1], bytearray(_decode(content[2]))
        flat = torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)
        return flat.view(shape)
    if kind == "sparse":
        layout, shape, indices, values = _decode(content)
        entries = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        return entries.coalesce().to_sparse(layout=_SPARSE_LAYOUTS[layout])
    return _SEQUENCES[kind](map(_decode, content))
