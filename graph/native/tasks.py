"""Tasks: calls of compiled functions on fixed buffers, each for a part of a range.

No result depends on how a range is split into tasks.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...core.cpu.intrinsics import (
    Pointer,
    address_of,
    address_to,
    call_address,
    flush_subnormals,
    load_acquire,
    pointer,
    shared_range,
    store_release,
    yield_cpu,
)
from ...core.cpu.jit import Array, compile_function, compile_source, inline, njit
from ...core.cpu.threads import local_pool
from ..ir.types import DTYPES, name_dtype

#: The dtypes that compiled code handles, and the names by which generated source knows them.
SCALAR_CLASSES = {n: dtype.type for n, dtype in DTYPES.items() if n not in ("float16", "str")}
BASE_NAMESPACE = {**SCALAR_CLASSES, "address_to": address_to, "pointer": pointer}

#: Work is counted in simple operations on one element, of about a quarter of a nanosecond each.
_TASK_WORK = 1 << 14
#: Less work than this is not worth moving its data to another core.
_WORK_PER_THREAD = 1 << 18
#: About the most that a thread does before Python can notice Ctrl-C.
_WORK_PER_CALL = 1 << 28
_SPINS_BEFORE_YIELD = 2000
#: The header. The counter has a cache line to itself, and a call ends when it reaches `_STOP`.
#: `_FAILED` is a failed task's number plus 1.
_N_TASKS, _STOP, _FAILED, _COUNTER, _HEADER_SIZE = 0, 1, 2, 10, 18
#: A task's record. The function's arguments are the last, and begin with the ends of its range.
_FUNCTION, _N_AWAITED, _FLUSHES, _ARGS = range(4)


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
        """Return each task's (start, stop). They are about equal, and neither tiny nor long."""
        n_worthwhile = min(self.work // _TASK_WORK, self.count // self.align)
        n_wanted = threads * self.tasks_per_thread if threads > 1 else 1
        n_tasks = max(1, min(n_worthwhile, max(n_wanted, self.work // _WORK_PER_CALL)))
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


class TaskList:
    """The tasks of consecutive loops. `loops[i]` may start once the first `waits[i]` are done.

    Threads draw tasks in order from one counter, in one call from Python unless there is much work.
    A task waits only until the earlier ones that it conflicts with are done, and those are in the
    hands of running threads, so every wait ends. A helper that wakes late, or never, just leaves
    more to the caller.

    The list is one int64 table:

        header | a done flag per task | the offset of each task's record | the records
    """

    def __init__(
        self, loops: Sequence[ParallelFor], waits: Sequence[int], threads: int, first_update: int
    ) -> None:
        """The loops from `first_update` on are in one call, so that Ctrl-C cannot part them."""
        threads = min(threads, 1 + sum(loop.work for loop in loops) // _WORK_PER_THREAD)
        ranges_by_loop = [loop.split(threads) for loop in loops]
        self._first_tasks = np.cumsum([0, *map(len, ranges_by_loop)])
        n_tasks = int(self._first_tasks[-1])
        table = [0] * (_HEADER_SIZE + n_tasks)
        table[_N_TASKS] = n_tasks
        records: list[int] = []
        #: The first task of each call, and then the number of tasks.
        self._calls, work = [0], 0
        for loop, ranges, wait in zip(loops, ranges_by_loop, waits, strict=True):
            for task, (start, stop) in enumerate(ranges, len(table) - _HEADER_SIZE - n_tasks):
                is_full = (
                    work > threads * _WORK_PER_CALL and task <= self._first_tasks[first_update]
                )
                if is_full and (task - self._calls[-1]) % threads == 0:
                    self._calls, work = [*self._calls, task], 0
                work += loop.work // len(ranges)
                table.append(_HEADER_SIZE + 2 * n_tasks + len(records))
                records += [loop.address, self._first_tasks[wait], loop.flushes_subnormals]
                records += [start, stop, *loop.args]
        self._calls.append(n_tasks)
        self._table = np.array(table + records, np.int64)
        self._progress = self._table[_FAILED : _HEADER_SIZE + n_tasks]
        self._address, self._n_threads = self._table.ctypes.data, min(threads, n_tasks)
        self._scratch_bytes = max(loop.scratch_bytes for loop in loops)
        self._loops = loops  # They keep alive the arrays that the records point to.

    def run(self) -> None:
        self._progress.fill(0)
        pool, runner = local_pool(self._n_threads), _compile_runner()
        for first, stop in itertools.pairwise(self._calls):
            self._table[_COUNTER], self._table[_STOP] = first, stop
            pool.run_function(runner, self._address, self._n_threads, self._scratch_bytes)

    def find_failed(self) -> int | None:
        """Return the number of a loop that refused its input. Later ones were skipped."""
        failed = self._table[_FAILED]
        return int(np.searchsorted(self._first_tasks, failed)) - 1 if failed else None

    def as_one_task(self) -> ParallelFor:
        """Return a loop of one task, in which a single thread runs this whole list."""
        scratch, work = Scratch(np.uint8, self._scratch_bytes), sum(x.work for x in self._loops)
        return _run_list.bind(1, work, _compile_runner(), self._table, scratch)


@TaskKernel
def _run_list(_start: int, _stop: int, runner: int, table: Pointer, scratch: Pointer) -> int:
    for i in range(_FAILED, _HEADER_SIZE + table[_N_TASKS]):
        table[i] = 0
    table[_STOP] = table[_N_TASKS]
    call_address(runner, table, address_of(scratch))
    return 0


@functools.cache
def _compile_runner() -> int:
    return compile_function(_run_tasks)


def _run_tasks(table: Pointer, scratch: int) -> int:
    """What each thread does: run tasks while there are any."""
    n_tasks, is_done, n_done = table[_N_TASKS], pointer(table, _HEADER_SIZE), 0
    for task in shared_range(pointer(table, _COUNTER), table[_STOP], 1):
        record = pointer(table, table[_HEADER_SIZE + n_tasks + task])
        n_done = _wait(is_done, n_done, record[_N_AWAITED])
        if not load_acquire(pointer(table, _FAILED)):
            previous_mode = flush_subnormals(-record[_FLUSHES])
            if call_address(record[_FUNCTION], pointer(record, _ARGS), scratch):
                store_release(pointer(table, _FAILED), task + 1)
            flush_subnormals(previous_mode)
        store_release(pointer(is_done, task), 1)
    return 0


@inline
def _wait(is_done: Pointer, n_done: int, n_awaited: int) -> int:
    """Wait for the first `n_awaited` tasks. Return how many of the first are known to be done."""
    spins = 0
    while n_done < n_awaited:
        if load_acquire(pointer(is_done, n_done)):
            n_done += 1
        elif spins < _SPINS_BEFORE_YIELD:
            spins += 1
        else:
            yield_cpu()
    return n_done
