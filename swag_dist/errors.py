"""Errors that name their cause. The command line prints them without a traceback."""

import difflib
import socket
from collections.abc import Iterable
from importlib.util import find_spec

QUANTISED = "has quantised weights, such as FP8 or 4-bit ones, which can't be trained. Use a version in bf16."


class SwagError(Exception):
    """The base of every error that swag_dist raises on purpose."""


class UsageError(SwagError, ValueError):
    """An argument, a setting or an input that can't be used."""


class BusyError(UsageError):
    """Another job is writing the same folder."""


class FormatError(SwagError, ValueError):
    """A stored file is missing, damaged or of another format."""


class DivergedError(SwagError, ValueError):
    """The loss or the weights are no longer finite."""


class StorageError(SwagError):
    """The storage can't be reached or written."""


class StorageRefusedError(StorageError):
    """The storage is full or read-only, so trying again won't help."""


class LostWorkerError(SwagError):
    """A worker died, stalled or was cut off."""


class HardwareError(SwagError):
    """A GPU failed. Another start may get a sound one."""


class SmallerPassesError(SwagError):
    """A step ran out of memory under `train.accumulate=auto`. The next start makes smaller passes."""


class ConnectError(SwagError):
    """The workers couldn't set up their communication."""

    @classmethod
    def because(cls, reason: str) -> "ConnectError":
        return cls(
            f"The workers can't connect to one another: {reason}\nCheck that the nodes reach each "
            "other on all ports, and that NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME name the right "
            "interface. NCCL_DEBUG=INFO with --verbose shows more."
        )


# The `cudaError_t` values that blame the device and not the program: devices unavailable, no
# device, uncorrectable ECC and NVLink errors, launch failure, system not ready, and unknown.
_CUDA_HARDWARE_CODES = (46, 100, 214, 220, 719, 802, 999)


def hardware_fault(error: BaseException) -> HardwareError | None:
    """Return a HardwareError if the error comes from a failed GPU.

    It recognises `torch.AcceleratorError` by its name, as this module mustn't import torch.
    """
    is_cuda = type(error).__name__ == "AcceleratorError"
    if is_cuda and getattr(error, "error_code", None) in _CUDA_HARDWARE_CODES:
        return HardwareError(
            f"A GPU on {socket.gethostname()} failed: {str(error).splitlines()[0]}."
        )
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed, on a GPU or on the host. torch's CPU allocator raises a plain RuntimeError."""
    is_typed = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_typed or (isinstance(error, RuntimeError) and "can't allocate memory" in str(error))


def is_transient(error: SwagError) -> bool:
    """Whether starting the workers again could help."""
    passing = isinstance(error, LostWorkerError | HardwareError | StorageError | SmallerPassesError)
    return passing and not isinstance(error, StorageRefusedError)


def error_named(kind: str, message: str) -> SwagError:
    """Make an error again from the name of its class, as it travels between processes."""
    found = globals().get(kind)
    is_ours = isinstance(found, type) and issubclass(found, SwagError)
    error: SwagError = found(message) if found and is_ours else SwagError(message)
    return error


def require_extra(extra: str, *modules: str) -> None:
    """Raise unless these modules, which the extra installs, are there."""
    if not all(map(find_spec, modules)):
        raise UsageError(
            f"This needs the extra `{extra}`. In the clone, run: pip install '.[{extra}]'"
        )


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the nearest choice, or nothing if none is near."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join the first few items for a message."""
    names = [str(item) for item in items]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
