"""Sorts what a worker raised by its type and origin, which decides whether the job tries again."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FrameType

import torch.distributed as dist

from swag_dist.core.distributed.mesh import Axis
from swag_dist.core.store.documents import write_json
from swag_dist.core.store.run import RunFolder
from swag_dist.errors import LostWorkerError, SwagError, hardware_fault, is_out_of_memory
from swag_dist.redaction import redact
from swag_dist.training.data_parallel import DataParallel
from swag_dist.user_code import describe

_COLLECTIVE_MODULES = (
    "torch.distributed.",
    "torch.nn.parallel.",
    "torch.cuda.streams",
    Axis.__module__,
)


def passes_through(frames: Sequence[FrameType], function: Callable[..., object]) -> bool:
    """Whether any frame of a stack is a call of this function."""
    return any(frame.f_code is function.__code__ for frame in frames)


def is_in_collective(frames: Sequence[FrameType]) -> bool:
    """Whether a stack, from the outside in, ends in a collective. DDP's are inside autograd."""
    module = str(frames[-1].f_globals.get("__name__"))
    in_ddp = module.startswith("torch.autograd") and passes_through(frames, DataParallel.reduce)
    return in_ddp or module.startswith(_COLLECTIVE_MODULES)


def _is_lost_peer(error: Exception) -> bool:
    if isinstance(error, dist.DistError):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return type(error) is RuntimeError and is_in_collective(frames)  # gloo has no type of its own


def _lost_touch(error: Exception, world: Axis) -> LostWorkerError:
    reason = redact(describe(error).splitlines()[0])
    return LostWorkerError(f"Rank {world.rank} lost touch with another worker. {reason}")


def classified(error: Exception, run: RunFolder, world: Axis) -> SwagError:
    """The error to report for an exception, in words for the user. `world` is as the job began."""
    # Once a worker has failed, Ray destroys the others' process groups while they still run.
    # Whatever they raise after that is only a consequence.
    if world.size > 1 and not dist.is_initialized():
        return _lost_touch(error, world)
    if isinstance(error, SwagError):
        return type(error)(redact(str(error)))
    if "find_unused_parameters" in str(error):  # DDP's advice, which has no type of its own
        return SwagError(
            "Some parameters got no gradient in a step. Set train.find_unused_parameters=true."
        )
    if is_out_of_memory(error):
        return SwagError(
            f"Rank {world.rank} ran out of memory: {describe(error).splitlines()[0]}\nIn training, set "
            "train.accumulate=auto, with which the same command resumes. In validation or evaluation, lower "
            "evaluate.batch_size."
        )
    if fault := hardware_fault(error):
        return fault
    if world.size > 1 and _is_lost_peer(error):
        return _lost_touch(error, world)
    where = f" on rank {world.rank}" if world.size > 1 else ""
    return SwagError(
        redact(f"The job failed{where} with {describe(error)}\nTraceback: {run.error}")
    )


def record(failure: SwagError, run: RunFolder) -> None:
    """Leave the first cause for the driver. Call while handling the exception."""
    with suppress(SwagError):
        if not isinstance(failure, LostWorkerError) and not run.error.exists():
            details = redact(traceback.format_exc()).splitlines()
            kind = type(failure).__name__
            write_json(run.error, {"kind": kind, "message": str(failure), "traceback": details})
