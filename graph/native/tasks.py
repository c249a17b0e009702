"""Tasks: compiled calls on fixed buffers. No result depends on how work is cut into them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numba
import numpy as np

from ...core.cpu.intrinsics import pointer
from ...core.cpu.jit import OPTIONS, Array
from ..ir.types import DTYPES, name_dtype
from .compiler import compile_task
from .intrinsics import address_to

#: The dtypes that compiled code handles, and the names by which generated source knows them.
SCALAR_CLASSES = {n: dtype.type for n, dtype in DTYPES.items() if n not in ("float16", "str")}
BASE_NAMES = {**SCALAR_CLASSES, "address_to": address_to, "pointer": pointer}

#: Work is counted in simple operations on one element, of about a quarter of a nanosecond each.
_TASK_WORK = 1 << 14


@dataclass(frozen=True)
class Batch:
    """Calls of one function that are independent of each other, each on a part of `range(count)`.

    The function's arguments are a range's two ends and then `words`. It returns 0, or 1 if its
    input is invalid. The NumPy kernel is then asked to say why.
    """

    address: int
    count: int
    words: Sequence[int]
    work: int
    #: The arrays whose addresses are among the words.
    arrays: Sequence[Array]
    scratch_bytes: int = 0
    #: Parts begin at multiples of this.
    align: int = 1
    #: Several parts even out the threads' loads, but some work has a cost per part.
    parts_per_thread: int = 4
    #: Whether subnormal numbers count as 0.
    flushes: bool = False

    def cut(self, threads: int) -> list[tuple[int, int]]:
        """Return even parts that are worth a task each."""
        worth = min(self.work // _TASK_WORK, self.count // self.align)
        parts = max(1, min(worth, threads * self.parts_per_thread if threads > 1 else 1))
        parts -= parts % threads if parts > threads else 0
        ends = [self.count * i // parts // self.align * self.align for i in range(parts)]
        return list(itertools.pairwise([*ends, self.count]))


class Scratch(NamedTuple):
    """An argument that becomes a pointer to memory which only the running thread uses."""

    dtype: Any
    size: int


def point_to(address: str, dtype: str) -> str:
    """Return source for a typed pointer. Numba has no pointer to bool, so those are bytes."""
    assert dtype in SCALAR_CLASSES
    return f"address_to({address}, {'uint8' if dtype == 'bool' else dtype})"


def is_native(*arrays: Array) -> bool:
    return all(name_dtype(array.dtype) in SCALAR_CLASSES for array in arrays)


class Routine:
    """Wraps `body(start, stop, *arguments) -> status`, which is compiled for each set of dtypes.

    Arrays reach it as pointers, so nothing checks its indices. It is also compiled for each value
    of a bool argument.
    """

    def __init__(self, body: Callable[..., int]) -> None:
        self._title = f"{body.__module__}.{body.__name__}"
        self._names = {**BASE_NAMES, "body": numba.njit(inline="always", **OPTIONS)(body)}

    def batch(self, count: int, work: int, *arguments: Array | Scratch | int) -> Batch:
        """Return tasks that cover `range(count)`, given the `work` of it all."""
        words: list[int] = []
        terms, scratch_bytes = ["words[0]", "words[1]"], 0
        for argument in arguments:
            word = f"words[{len(words) + 2}]"
            if isinstance(argument, Scratch):
                terms.append(point_to(f"scratch + {word}", name_dtype(argument.dtype)))
                words.append(scratch_bytes)
                scratch_bytes += -(-argument.size * np.dtype(argument.dtype).itemsize // 64) * 64
            elif isinstance(argument, np.ndarray):
                assert argument.flags.c_contiguous
                terms.append(point_to(word, name_dtype(argument.dtype)))
                words.append(argument.ctypes.data)
            elif isinstance(argument, bool):
                terms.append(str(int(argument)))
            else:
                terms.append(word)
                words.append(int(argument))
        source = f"# {self._title}\ndef run(words, scratch):\n    return body({', '.join(terms)})\n"
        arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
        address = compile_task(source, self._names)
        return Batch(address, count, words, work, arrays, scratch_bytes)
