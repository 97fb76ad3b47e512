"""Seeds the global generators of Python, NumPy and torch, from which a user's code draws."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.random import get_bit_generator, set_bit_generator  # type: ignore[attr-defined]

from swag_dist.core.posterior.noise import seed_global_generator

_STAND_INS: list[np.random.BitGenerator] = []  # that no context is using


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
    """Put the three generators back as they were, at the end of this context. Seed them before drawing in it."""
    python_state, torch_state = random.getstate(), torch.get_rng_state()
    # Copying NumPy's state would take longer than reading a small batch, so another generator stands in.
    numpy_generator = get_bit_generator()
    stand_in = _STAND_INS.pop() if _STAND_INS else np.random.MT19937(0)
    set_bit_generator(stand_in)
    try:
        yield
    finally:
        random.setstate(python_state)
        set_bit_generator(numpy_generator)
        torch.set_rng_state(torch_state)
        _STAND_INS.append(stand_in)
