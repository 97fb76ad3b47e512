"""Seeds the global generators of Python, NumPy and torch, from which a user's code draws."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from swag_dist.core.posterior.noise import seed_global_generator


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    """Seed all three from a 63-bit seed, and also the generator of a GPU `device`."""
    random.seed(seed)
    # NumPy's generator is the same as torch's, so it gets other bits, or they would draw alike.
    np.random.seed((seed >> 31) % 2**32)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        seed_global_generator(seed, device)


@contextmanager
def generators_kept() -> Iterator[None]:
    """Put the three generators back as they were, at the end of this context."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
