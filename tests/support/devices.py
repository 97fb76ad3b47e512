"""Where the distributed tests compute: `SWAG_DIST_TEST_DEVICE`, and `SWAG_DIST_TEST_BACKEND`."""

import os

import torch
import torch.distributed as dist

from swag_dist.core.distributed.mesh import GPU_BACKENDS

DEVICE = os.environ.get("SWAG_DIST_TEST_DEVICE", "cpu")


def join(rank, size, **options):
    """By default it is NCCL if each rank can have a GPU of its own, and else gloo."""
    backend = "gloo" if torch.cuda.is_available() else None  # unnamed, as users often leave it
    if DEVICE == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.backends.cudnn.allow_tf32 = False  # results are compared with the CPU's
        backend = GPU_BACKENDS if size <= torch.cuda.device_count() else "gloo"
    backend = os.environ.get("SWAG_DIST_TEST_BACKEND", backend)
    dist.init_process_group(backend, rank=rank, world_size=size, **options)


def own_device():
    """That of this rank. The test's own process, which computes what is expected, uses the CPU."""
    on_gpu = DEVICE == "cuda" and dist.is_initialized()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def assert_same(actual, expected):
    """Bit for bit on the CPU. A GPU rounds differently."""
    tolerance = 0 if DEVICE == "cpu" else 1e-5
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=tolerance, atol=tolerance)
