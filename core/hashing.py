"""Seeded hashing. Every random choice is a hash of what is chosen, so no generator has state."""

import hashlib
from typing import Any

import numpy as np

from .cpu.jit import Floats, Ints, Out, inline, kernel

_GOLDEN_64 = 0x9E3779B97F4A7C15


def derive_key(seed: int, purpose: str, *counters: int) -> int:
    """Return the 63-bit key of one stream of choices, such as (seed, "subsample", round)."""
    text = ":".join(map(str, (seed, purpose, *counters)))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little") >> 1


@inline
def hash64(key: Any, index: Any) -> Any:
    """Return output number `index` of the SplitMix64 generator started at `key`, as a uint64."""
    state = np.uint64(key) + np.uint64(index) * np.uint64(_GOLDEN_64)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@inline
def hash32(key: int, index: int) -> Any:
    """Return 32 hashed bits, by MurmurHash3's finaliser. Unlike `hash64`, it vectorises."""
    state = np.uint32(index * 0x9E3779B9 + key)
    state = np.uint32((state ^ (state >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    state = np.uint32((state ^ (state >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(state ^ (state >> np.uint32(16)))


@inline
def uniform(key: int, index: int) -> float:
    """Return a number in [0, 1) that depends on `key` and `index` alone."""
    return float(np.int64(hash64(key, index) >> np.uint64(11))) * 2.0**-53


def uniforms(key: int, start: int, count: int) -> Floats:
    """Return `uniform(key, index)` for `count` indices from `start`."""
    out = np.empty(count)
    _fill_uniforms(key, start, out)
    return out


def uniforms_at(key: int, indices: Ints) -> Floats:
    """Return `uniform(key, index)` for each of these indices."""
    out = np.empty(len(indices))
    _fill_uniforms_at(key, indices, out)
    return out


@kernel
def _fill_uniforms_at(key: int, indices: Ints, out: Out[Floats]) -> None:
    for i in range(len(indices)):
        out[i] = uniform(key, indices[i])


@kernel
def _fill_uniforms(key: int, start: int, out: Out[Floats]) -> None:
    for i in range(len(out)):
        out[i] = uniform(key, start + i)
