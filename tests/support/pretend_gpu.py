"""A GPU that is the CPU. Storages are tagged as `cuda:0`, and what CUDA would refuse raises.

It holds for the thread that enters it, and those that are started inside.
Streams, NCCL and CUDA's own kernels aren't imitated.
"""

import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

GPU, T = torch.device("cuda", 0), torch.Tensor
_WAITS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "bincount"}
_MAY_MIX = {"copy_", "index", "index_put", "index_put_", "_index_put_impl_"}
_PROPERTIES = {T.device: GPU, T.is_cuda: True, T.is_cpu: False}


def on_gpu(value):
    if not isinstance(value, T):
        return False
    value = torch.func.debug_unwrap(value)  # from under vmap
    return torch._C._has_storage(value) and hasattr(T.untyped_storage(value), "gpu")


def _tagged(values):
    for leaf in tree_leaves(values):
        if isinstance(leaf, T) and torch._C._has_storage(leaf):
            T.untyped_storage(leaf).gpu = True
    return values


def _is_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class _Calls(TorchFunctionMode):
    def __init__(self, counts):
        self.counts, self.allocates_on_gpu, self.moves = counts, False, False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name, inside = (
            kwargs or {},
            getattr(function, "__name__", ""),
            bool(args) and on_gpu(args[0]),
        )
        if inside and name == "__get__" and function.__self__ in _PROPERTIES:
            return _PROPERTIES[function.__self__]
        if inside and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "pin_memory":
            return args[0].clone()
        self.counts["waits"] += inside and name in ("tolist", "numpy")
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        devices = [
            leaf
            for leaf in leaves
            if isinstance(leaf, torch.device)
            or (leaf.__class__ is str and leaf.split(":")[0] in ("cpu", "cuda"))
        ]
        wanted = any(map(_is_cuda, devices)) if devices else any(map(on_gpu, leaves))
        if name in ("cuda", "cpu") or (name == "to" and isinstance(args[-1], T) and args[1:]):
            wanted, function = name == "cuda" or (on_gpu(args[-1]) and name == "to"), T.to
            args = args if name == "to" else (args[0], "cpu")
        args, kwargs = tree_map(lambda value: "cpu" if _is_cuda(value) else value, (args, kwargs))
        self.allocates_on_gpu, self.moves = wanted, function is T.to and wanted != inside
        if self.moves:
            kwargs["copy"] = True
            self.counts["uploads" if wanted else "downloads"] += 1
            self.counts["waits"] += not (kwargs.get("non_blocking") or True in args[1:])
        try:
            result = function(*args, **kwargs)
        finally:
            self.allocates_on_gpu = self.moves = False
        return (
            _tagged(result) if wanted and name in ("tensor", "new_tensor", "as_tensor") else result
        )


class _Kernels(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        calls, name = self._calls, function.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, T)]
            inside = any(map(on_gpu, tensors))
            if (
                inside
                and name not in _MAY_MIX
                and any(tensor.ndim and not on_gpu(tensor) for tensor in tensors)
            ):
                raise RuntimeError(
                    f"{name} expected all tensors on one device, but got cuda:0 and cpu"
                )
            if inside and name.startswith("index") and not on_gpu(args[0]):
                raise RuntimeError("indices should be either on cpu or on the same device")
            if (
                inside
                and (generator := (kwargs or {}).get("generator"))
                and not hasattr(generator, "gpu")
            ):
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
            calls.counts["waits"] += inside and name in _WAITS
            result = function(*args, **(kwargs or {}))
            is_new = calls.moves or not tensors or name == "lift_fresh"
            goes = calls.allocates_on_gpu if is_new else inside and name != "copy_"
            return _tagged(result) if goes else result


@contextmanager
def pretend_gpu():
    """Gives the counts of `waits` of the host, `uploads` and `downloads`."""
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "max_memory_allocated": 1,
    }
    answers |= {
        "is_current_stream_capturing": False,
        "cudart": mock.Mock(**{"cudaHostRegister.return_value": 0}),
        "get_device_properties": mock.Mock(total_memory=2**34),
    }
    cuda = {name: lambda *_, answer=value: answer for name, value in answers.items()}
    cuda |= dict.fromkeys(
        ["Stream", "Event", "current_stream", "reset_peak_memory_stats", "synchronize"], mock.Mock()
    )
    cuda |= dict.fromkeys(["stream", "device"], lambda _: nullcontext())
    calls, run = _Calls(Counter()), threading.Thread.run

    def run_pretending(thread):
        with (recorder := _Calls(calls.counts)), _Kernels(recorder):
            run(thread)

    with (
        mock.patch.object(threading.Thread, "run", run_pretending),
        mock.patch.multiple(torch.cuda, default_generators=[torch.default_generator], **cuda),
        mock.patch.object(T, "record_stream"),
        calls,
        _Kernels(calls),
    ):
        yield calls.counts
