"""Tasks: compiled calls on fixed buffers. The shapes alone decide how work is cut into them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...core.intrinsics import pointer
from ...core.jit import Array, inline
from ..types import DTYPES, name_dtype
from .compiler import compile_task
from .intrinsics import address_to

#: The dtypes that compiled code handles, and the names by which generated source knows them.
SCALAR_CLASSES = {n: dtype.type for n, dtype in DTYPES.items() if n not in ("float16", "str")}
BASE_NAMES = {**SCALAR_CLASSES, "address_to": address_to, "pointer": pointer}

#: Work is counted in simple operations on one element, of about a quarter of a nanosecond each.
_TASK_WORK = 1 << 16
_MAX_TASKS = 32


@dataclass(frozen=True)
class Batch:
    """Calls of one function that are independent of each other, each on a range of the work.

    The function's arguments are a range's two ends and then `words`. It returns 0, or 1 if its
    input is invalid. The NumPy kernel is then asked to say why.
    """

    address: int
    ranges: Sequence[tuple[int, int]]
    words: Sequence[int]
    work: int
    #: The arrays whose addresses are among the words.
    arrays: Sequence[Array]
    scratch_bytes: int = 0


class Scratch(NamedTuple):
    """An argument that becomes a pointer to memory which only the running thread uses."""

    dtype: Any
    size: int


def cut(count: int, work: int, align: int = 1) -> list[tuple[int, int]]:
    """Cut `range(count)` into even parts that are worth a task each."""
    most = max(1, min(work // _TASK_WORK, _MAX_TASKS, count // align))
    parts = 1 << (most.bit_length() - 1)
    ends = [count * i // parts // align * align for i in range(parts)] + [count]
    return list(itertools.pairwise(ends))


def point_to(address: str, dtype: str) -> str:
    """Return source for a typed pointer. Numba has no pointer to bool, so those are bytes."""
    assert dtype in SCALAR_CLASSES
    return f"address_to({address}, {'uint8' if dtype == 'bool' else dtype})"


def is_native(*arrays: Array) -> bool:
    return all(name_dtype(array.dtype) in SCALAR_CLASSES for array in arrays)


class Routine:
    """Wraps `body(start, stop, *arguments) -> status`, which is compiled for each set of dtypes.

    Arrays reach it as pointers, so nothing checks its indices.
    """

    def __init__(self, body: Callable[..., int]) -> None:
        self._title = f"{body.__module__}.{body.__name__}"
        self._names = {**BASE_NAMES, "body": inline(body)}

    def batch(self, count: int, work: int, *arguments: Array | Scratch | int) -> Batch:
        """Return tasks that cover `range(count)`, given the `work` of it all."""
        words: list[int] = []
        terms, scratch_bytes = ["words[0]", "words[1]"], 0
        for argument in arguments:
            word = f"words[{len(words) + 2}]"
            if isinstance(argument, Scratch):
                terms.append(point_to("scratch", name_dtype(argument.dtype)))
                scratch_bytes = argument.size * np.dtype(argument.dtype).itemsize
            elif isinstance(argument, np.ndarray):
                assert argument.flags.c_contiguous
                terms.append(point_to(word, name_dtype(argument.dtype)))
                words.append(argument.ctypes.data)
            else:
                terms.append(word)
                words.append(int(argument))
        source = f"# {self._title}\ndef run(words, scratch):\n    return body({', '.join(terms)})\n"
        arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
        address = compile_task(source, self._names)
        return Batch(address, cut(count, work), words, work, arrays, scratch_bytes)
