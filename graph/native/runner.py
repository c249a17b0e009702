"""Running a list of tasks on several threads, in one call from Python.

Threads draw tasks in order from one counter. A task waits only until the earlier ones that it
conflicts with are done, and those are in the hands of running threads, so every wait ends. A helper
that wakes late, or never, just leaves more to the caller.
"""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ...core.cpu.intrinsics import (
    Pointer,
    load_acquire,
    pointer,
    read_clock_ns,
    store_release,
    yield_cpu,
)
from ...core.cpu.jit import Array, Ints, Out, inline, kernel
from .intrinsics import address_of, address_to, call_task, fetch_increment, set_flushing
from .tasks import Batch

_MAX_THREADS = 1024
#: Less work than this is not worth moving its data to another core.
_WORK_PER_THREAD = 1 << 18
_SPINS_BEFORE_YIELD = 2000
#: A helper waits this long for the next run. Once asleep, it may be woken on its caller's own core.
_LINGER_NS = 2_000_000
# A team's board. The ticket counts up to 0 through the run's tasks, on a cache line of its own. The
# rest describes the run, and holds for as long as any of its tasks is not done.
_TICKET, _RUN, _N_HELPERS, _FAILED, _N_TASKS, _TABLE, _SCRATCH, _SCRATCH_STEP = 0, *range(8, 15)
_IS_AWAKE = 16


class TaskList:
    """`batches[i]` may start once the first `waits[i]` batches are done."""

    def __init__(self, batches: Sequence[Batch], waits: Sequence[int], threads: int) -> None:
        threads = min(threads, 1 + sum(batch.work for batch in batches) // _WORK_PER_THREAD)
        cuts = [batch.cut(threads) for batch in batches]
        self._firsts = np.cumsum([0, *map(len, cuts)])
        self._n_tasks = n_tasks = int(self._firsts[-1])
        # For each task whether it is done, then for each where its record is, then the records.
        table = [0] * n_tasks
        records: list[int] = []
        for batch, ranges, wait in zip(batches, cuts, waits, strict=True):
            for ends in ranges:
                table.append(2 * n_tasks + len(records))
                records += [batch.address, self._firsts[wait], batch.flushes, *ends, *batch.words]
        self._table = np.array(table + records, np.int64)
        self._n_helpers = min(threads, n_tasks) - 1
        self._scratch_bytes = max(batch.scratch_bytes for batch in batches)
        self._kept = batches

    def run(self) -> int | None:
        """Return None, or the number of a batch that refused its input. Later ones are skipped."""
        board = _TEAM.prepare(self._n_helpers, self._scratch_bytes)
        failed = _lead(board, self._table, self._n_tasks)
        return int(np.searchsorted(self._firsts, failed)) - 1 if failed else None


class _Team(threading.local):
    """The calling thread's helpers, and scratch memory for it and for each of them."""

    def __init__(self) -> None:
        self._board = np.zeros(_IS_AWAKE + _MAX_THREADS, np.int64)
        self._helpers = ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="stampflow-graph")
        self._n_helpers = self._scratch_bytes = 0

    def prepare(self, n_helpers: int, scratch_bytes: int) -> Array:
        board = self._board
        if n_helpers > self._n_helpers or scratch_bytes > self._scratch_bytes:
            most, step = max(n_helpers, self._n_helpers), max(scratch_bytes, self._scratch_bytes)
            self._scratch = np.zeros((most + 1) * step + 64, np.uint8)
            board[_SCRATCH], board[_SCRATCH_STEP] = -(-self._scratch.ctypes.data // 64) * 64, step
            self._n_helpers, self._scratch_bytes = most, step
        board[_N_HELPERS] = n_helpers
        board[_RUN] += 1
        for helper in range(1, n_helpers + 1):
            if not board[_IS_AWAKE + helper]:
                board[_IS_AWAKE + helper] = 1
                try:
                    self._helpers.submit(_help, board, helper)
                except RuntimeError:  # Python is shutting down, or there can be no more threads.
                    break
        return board


_TEAM = _Team()
os.register_at_fork(after_in_child=_TEAM.__init__)  # type: ignore[misc]


@kernel
def _lead(board: Out[Ints], table: Out[Ints], n_tasks: int) -> int:
    """Start a run, take part in it and wait for its end. Return a failed task plus 1, or 0."""
    table[:n_tasks] = 0
    board[_FAILED], board[_N_TASKS], board[_TABLE] = 0, n_tasks, address_of(pointer(table, 0))
    store_release(pointer(board, _TICKET), -n_tasks)
    _wait(pointer(table, 0), _take_tasks(pointer(board, 0), 0), n_tasks)
    return int(board[_FAILED])


@kernel
def _help(board: Out[Ints], helper: int) -> None:
    run, deadline = 0, 0
    while True:
        latest = load_acquire(pointer(board, _RUN))
        if helper <= load_acquire(pointer(board, _N_HELPERS)):
            has_tasks = load_acquire(pointer(board, _TICKET)) < 0
            if has_tasks:
                _take_tasks(pointer(board, 0), helper)
            if has_tasks or latest != run:
                run, deadline = latest, read_clock_ns() + _LINGER_NS
        if read_clock_ns() > deadline:
            break
        yield_cpu()
    store_release(pointer(board, _IS_AWAKE + helper), 0)


@inline
def _take_tasks(board: Pointer, thread: int) -> int:
    """Run tasks while there are any. Return how many of the first are known to be done."""
    run = n_done = 0
    while True:
        ticket = fetch_increment(pointer(board, _TICKET))
        if ticket >= 0:
            return n_done
        if board[_RUN] != run:  # A helper can find itself in a later run.
            run, n_done = board[_RUN], 0
        table, task = address_to(board[_TABLE], np.int64), board[_N_TASKS] + ticket
        record = pointer(table, table[board[_N_TASKS] + task])
        n_done = _wait(table, n_done, record[1])
        if not load_acquire(pointer(board, _FAILED)):
            before = set_flushing(-record[2])
            scratch = board[_SCRATCH] + thread * board[_SCRATCH_STEP]
            if call_task(record[0], pointer(record, 3), scratch):
                store_release(pointer(board, _FAILED), task + 1)
            set_flushing(before)
        store_release(pointer(table, task), 1)


@inline
def _wait(is_done: Pointer, n_done: int, n_needed: int) -> int:
    spins = 0
    while n_done < n_needed:
        if load_acquire(pointer(is_done, n_done)):
            n_done += 1
        elif spins < _SPINS_BEFORE_YIELD:
            spins += 1
        else:
            yield_cpu()
    return n_done
