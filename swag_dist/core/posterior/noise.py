"""Standard normal noise that is a pure function of (key, position).

torch's generators differ between devices, may change between versions, and on the CPU ignore half
of a seed. Here positions 2j and 2j + 1 are the low and high halves of output j of SplitMix64
(Steele, Lea and Flood 2014), passed through the inverse normal distribution function. So a draw
doesn't depend on the device, the version or how the vector is cut, up to rounding. Stored
BatchNorm statistics belong to these draws: the function must never change.
"""

import math

import numpy as np
import torch
from torch import Tensor

from swag_dist.keys import derive_seed

_GAMMA = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, None))
_TO_OPEN_INTERVAL = (1 - 2**-24) * 2**-31  # int32 → (−1, 1), which bounds |z| by 5.42


def _signed(value: int) -> int:
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)


def mix_numpy(words: Tensor, spare: Tensor) -> None:
    """SplitMix64's finaliser in place. On one thread, NumPy takes half torch's time."""
    x, shifted = words.numpy().view(np.uint64), spare.numpy().view(np.uint64)
    for shift, factor in _ROUNDS:
        np.right_shift(x, np.uint64(shift), out=shifted)
        x ^= shifted
        if factor:
            x *= np.uint64(factor)


def mix_torch(words: Tensor, spare: Tensor) -> None:
    """The same bits on any device."""
    for shift, factor in _ROUNDS:
        torch.bitwise_right_shift(words, shift, out=spare)
        words.bitwise_xor_(spare.bitwise_and_((1 << (64 - shift)) - 1))
        if factor:
            words.mul_(_signed(factor))


class Noise:
    """Makes up to `size` normal values at a time, in buffers of its own."""

    FACTOR = math.sqrt(2)

    def __init__(self, size: int, device: torch.device) -> None:
        self._steps = torch.arange(1, size // 2 + 3, device=device) * _signed(_GAMMA)
        self._words = torch.empty_like(self._steps)
        self._spare = torch.empty_like(self._steps)
        self._values = torch.empty(size, dtype=torch.float32, device=device)
        serial = device.type == "cpu" and torch.get_num_threads() <= 2
        self._mix = mix_numpy if serial else mix_torch

    def unscaled(self, key: int, start: int, stop: int) -> Tensor:
        """Return z[start:stop] / FACTOR, valid until the next call. Callers fold FACTOR in."""
        first, count = start // 2, (stop + 1) // 2 - start // 2
        words = self._words[:count]
        torch.add(self._steps[:count], _signed(key + first * _GAMMA), out=words)
        self._mix(words, self._spare[:count])
        halves = words.view(torch.int32)[start % 2 : start % 2 + stop - start]
        return self._values[: stop - start].copy_(halves).mul_(_TO_OPEN_INTERVAL).erfinv_()


def normal(key: int, start: int, stop: int) -> Tensor:
    """Return z[start:stop] of the stream `key`, as float64 on the CPU."""
    noise = Noise(stop - start, torch.device("cpu"))
    return noise.unscaled(key, start, stop).double() * Noise.FACTOR


def diagonal_key(seed: int, draw: int) -> int:
    """The stream of z₁, whose positions are those of the flat vector."""
    return derive_seed(seed, "diagonal", draw)


def column_key(seed: int, draw: int, chain: int) -> int:
    """The stream of a chain's z₂. Position i serves collection i, and 0 the chain's offset δ."""
    return derive_seed(seed, "columns", draw, chain)


def seed_global_generator(seed: int, device: torch.device) -> None:
    """Seed the one generator that dropout uses on the device. `torch.manual_seed` is far slower."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)
