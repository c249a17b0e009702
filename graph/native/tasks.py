"""Tasks: calls of compiled functions on fixed buffers, each for a part of a range.

No result depends on how a range is split into tasks.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...core.cpu.intrinsics import address_to, pointer
from ...core.cpu.jit import Array, compile_source, njit
from ..ir.types import DTYPES, name_dtype

#: The dtypes that compiled code handles, and the names by which generated source knows them.
SCALAR_CLASSES = {n: dtype.type for n, dtype in DTYPES.items() if n not in ("float16", "str")}
BASE_NAMESPACE = {**SCALAR_CLASSES, "address_to": address_to, "pointer": pointer}

#: Work is counted in simple operations on one element, of about a quarter of a nanosecond each.
_TASK_WORK = 1 << 14


@dataclass(frozen=True)
class ParallelFor:
    """A loop over `range(count)` whose iterations are independent, so threads can share it.

    A task calls the C function at `address` with the two ends of its part and then `args`. That
    returns 0, or 1 if its input is invalid. The NumPy kernel is then asked to say why.
    """

    address: int
    count: int
    args: Sequence[int]
    work: int
    #: The arrays whose addresses are among `args`.
    arrays: Sequence[Array]
    scratch_bytes: int = 0
    #: Tasks begin at multiples of this.
    align: int = 1
    #: Several tasks even out the threads' loads, but some work has a cost per task.
    tasks_per_thread: int = 4
    #: Whether subnormal numbers count as 0.
    flushes_subnormals: bool = False

    def split(self, threads: int) -> list[tuple[int, int]]:
        """Return each task's (start, stop). They are about equal, and none is too small to pay."""
        n_worthwhile = min(self.work // _TASK_WORK, self.count // self.align)
        n_tasks = max(1, min(n_worthwhile, threads * self.tasks_per_thread if threads > 1 else 1))
        n_tasks -= n_tasks % threads if n_tasks > threads else 0
        ends = [self.count * i // n_tasks // self.align * self.align for i in range(n_tasks)]
        return list(itertools.pairwise([*ends, self.count]))


#: What `Op.plan` returns: compiled loops and Python calls, or None to use the op's kernel.
Plan: TypeAlias = Sequence[ParallelFor | Callable[[], None]] | None


def plan_copy(target: Array, source: Array) -> Callable[[], None]:
    """Return a call that copies between two views, which are made once."""
    return functools.partial(np.copyto, target, source)


class Scratch(NamedTuple):
    """An argument that becomes a pointer to memory which only the running thread uses."""

    dtype: Any
    size: int


def point_to(address: str, dtype: str) -> str:
    """Return source for a typed pointer. Numba has no pointer to bool, so those are bytes."""
    assert dtype in SCALAR_CLASSES
    return f"address_to({address}, {'uint8' if dtype == 'bool' else dtype})"


class TaskKernel:
    """Decorates `body(start, stop, *arguments) -> status`, the body of a `ParallelFor`.

    It is compiled for each set of dtypes, and for each value of a bool argument. Arrays reach it as
    pointers, so nothing checks its indices.
    """

    def __init__(self, body: Callable[..., int]) -> None:
        self._body_name = f"{body.__module__}.{body.__name__}"
        self._namespace = {**BASE_NAMESPACE, "body": njit(inline="always")(body)}

    def plan(self, count: int, work: int, *arguments: Array | Scratch | int) -> Plan:
        """Like `bind`, as a whole plan. It is None if compiled code lacks one of the dtypes."""
        dtypes = {name_dtype(array.dtype) for array in arguments if isinstance(array, np.ndarray)}
        return [self.bind(count, work, *arguments)] if dtypes <= SCALAR_CLASSES.keys() else None

    def bind(self, count: int, work: int, *arguments: Array | Scratch | int) -> ParallelFor:
        """Return the loop over `range(count)` on these arguments. `work` is the cost of it all."""
        args: list[int] = []
        terms, scratch_bytes = ["args[0]", "args[1]"], 0
        for argument in arguments:
            slot = f"args[{len(args) + 2}]"
            if isinstance(argument, Scratch):
                terms.append(point_to(f"scratch + {slot}", name_dtype(argument.dtype)))
                args.append(scratch_bytes)
                scratch_bytes += -(-argument.size * np.dtype(argument.dtype).itemsize // 64) * 64
            elif isinstance(argument, np.ndarray):
                assert argument.flags.c_contiguous
                terms.append(point_to(slot, name_dtype(argument.dtype)))
                args.append(argument.ctypes.data)
            elif isinstance(argument, bool):
                terms.append(str(int(argument)))
            else:
                terms.append(slot)
                args.append(int(argument))
        call = f"body({', '.join(terms)})"
        source = f"# {self._body_name}\ndef run(args, scratch):\n    return {call}\n"
        arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
        address = compile_source(source, self._namespace)
        return ParallelFor(address, count, args, work, arrays, scratch_bytes)
