"""Seeded permutations in which any one element can be computed without the others."""

import numpy as np

from ...core.cpu.jit import Ints, Out, kernel
from ...core.hashing import hash64

_ROUNDS = 6


def permute(key: int, size: int, numbers: range) -> Ints:
    """Return where a permutation of `range(size)` sends each of these numbers."""
    out = np.empty(len(numbers), np.int64)
    _permute(key, size, max(1, (size - 1).bit_length() + 1 >> 1), numbers.start, out)
    return out


@kernel
def _permute(key: int, size: int, half_bits: int, start: int, out: Out[Ints]) -> None:
    """A Feistel network permutes a power of 4. It is applied again until it lands in range."""
    mask = (1 << half_bits) - 1
    for i in range(len(out)):
        number = start + i
        while True:
            left, right = number >> half_bits, number & mask
            for turn in range(_ROUNDS):
                noise = int(np.int64(hash64(key, right * _ROUNDS + turn))) & mask
                left, right = right, left ^ noise
            number = left << half_bits | right
            if number < size:
                break
        out[i] = number
