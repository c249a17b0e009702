"""Running a list of tasks on several threads, in one call from Python.

Threads draw tasks in order from one counter. A task waits only until the earlier ones that it
conflicts with are done, and those are in the hands of running threads, so every wait ends. A helper
thread that wakes late, or never, just leaves more to the caller.

The list is one int64 table:

    header | a done flag per task | the offset of each task's record | the records
"""

import functools
from collections.abc import Sequence

import numpy as np

from ...core.cpu.intrinsics import (
    Pointer,
    call_address,
    flush_subnormals,
    load_acquire,
    pointer,
    shared_range,
    store_release,
    yield_cpu,
)
from ...core.cpu.jit import compile_function, inline
from ...core.cpu.threads import local_pool
from .tasks import ParallelFor

#: Less work than this is not worth moving its data to another core.
_WORK_PER_THREAD = 1 << 18
_SPINS_BEFORE_YIELD = 2000
#: The header. The counter has a cache line to itself. `_FAILED` is a failed task's number plus 1.
_N_TASKS, _FAILED, _COUNTER, _HEADER_SIZE = 0, 1, 9, 17
#: A task's record. The function's arguments are the last, and begin with the ends of its range.
_FUNCTION, _N_AWAITED, _FLUSHES, _ARGS = range(4)


class TaskList:
    """The tasks of consecutive loops. `loops[i]` may start once the first `waits[i]` are done."""

    def __init__(self, loops: Sequence[ParallelFor], waits: Sequence[int], threads: int) -> None:
        threads = min(threads, 1 + sum(loop.work for loop in loops) // _WORK_PER_THREAD)
        ranges_by_loop = [loop.split(threads) for loop in loops]
        self._first_tasks = np.cumsum([0, *map(len, ranges_by_loop)])
        n_tasks = int(self._first_tasks[-1])
        table = [0] * (_HEADER_SIZE + n_tasks)
        table[_N_TASKS] = n_tasks
        records: list[int] = []
        for loop, ranges, wait in zip(loops, ranges_by_loop, waits, strict=True):
            for start, stop in ranges:
                table.append(_HEADER_SIZE + 2 * n_tasks + len(records))
                records += [loop.address, self._first_tasks[wait], loop.flushes_subnormals]
                records += [start, stop, *loop.args]
        self._table = np.array(table + records, np.int64)
        self._progress = self._table[_FAILED : _HEADER_SIZE + n_tasks]
        self._address, self._n_threads = self._table.ctypes.data, min(threads, n_tasks)
        self._scratch_bytes = max(loop.scratch_bytes for loop in loops)
        self._loops = loops  # They keep alive the arrays that the records point to.

    def run(self) -> int | None:
        """Return None, or the number of a loop that refused its input. Later ones are skipped."""
        self._progress.fill(0)
        pool = local_pool(self._n_threads)
        pool.run_function(_compile_runner(), self._address, self._n_threads, self._scratch_bytes)
        failed = self._table[_FAILED]
        return int(np.searchsorted(self._first_tasks, failed)) - 1 if failed else None


@functools.cache
def _compile_runner() -> int:
    return compile_function(_run_tasks)


def _run_tasks(table: Pointer, scratch: int) -> int:
    """What each thread does: run tasks while there are any."""
    n_tasks, is_done, n_done = table[_N_TASKS], pointer(table, _HEADER_SIZE), 0
    for task in shared_range(pointer(table, _COUNTER), n_tasks, 1):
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
