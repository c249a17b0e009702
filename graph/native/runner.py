"""Running a list of tasks on several threads, in one call from Python.

Threads draw tasks in order from one counter. A task waits only until the earlier ones that it
conflicts with are done, and those are in the hands of running threads, so every wait ends. A helper
that wakes late, or never, just leaves more to the caller.
"""

import functools
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ...core.intrinsics import pointer
from ...core.jit import Ints, Out, kernel
from .intrinsics import call_task, fetch_increment, load_acquire, store_release, yield_cpu
from .tasks import Batch

#: Less work than this is over before a helper has woken.
_WORK_PER_THREAD = 1 << 20
_SPINS_BEFORE_YIELD = 2000
# The shared state, with the busy counter on a cache line of its own. The ticket has the number of
# the run in its high half. A task's flag is the last run in which it was done.
_TICKET, _RUN, _FAILED, _FLAGS = 0, 8, 9, 16


class TaskList:
    """`batches[i]` may start once the first `waits[i]` batches are done."""

    def __init__(self, batches: Sequence[Batch], waits: Sequence[int], threads: int) -> None:
        words: list[int] = []
        starts: list[int] = []
        threads = min(threads, 1 + sum(batch.work for batch in batches) // _WORK_PER_THREAD)
        cuts = [batch.cut(threads) for batch in batches]
        self._firsts = np.cumsum([0, *map(len, cuts)])
        for batch, ranges, wait in zip(batches, cuts, waits, strict=True):
            for ends in ranges:
                starts.append(len(words))
                words += [batch.address, int(self._firsts[wait]), *ends, *batch.words]
        state = np.zeros(_FLAGS + len(starts), np.int64)
        self._tables = np.array(starts, np.int64), np.array(words, np.int64), state
        self._n_helpers = min(threads, len(starts)) - 1
        self._scratch_bytes = max(batch.scratch_bytes for batch in batches)
        self._kept = batches

    def run(self) -> int | None:
        """Return None, or the number of a batch that refused its input. Later ones are skipped."""
        for _ in range(self._n_helpers):
            try:
                _find_helpers(os.getpid()).submit(self._take_part, False)
            except RuntimeError:  # Python is shutting down, or there can be no more threads.
                break
        failed = self._take_part(True)
        return int(np.searchsorted(self._firsts, failed)) - 1 if failed else None

    def _take_part(self, is_caller: bool) -> int:
        return _work(is_caller, _SCRATCH.reserve(self._scratch_bytes), *self._tables)


class _Scratch(threading.local):
    """It belongs to a thread and not to a call, since a late helper can meet its successor."""

    _size = _address = 0

    def reserve(self, nbytes: int) -> int:
        if nbytes > self._size:
            self._memory = np.zeros(nbytes + 64, np.uint8)
            self._size, self._address = nbytes, -(-self._memory.ctypes.data // 64) * 64
        return self._address


_SCRATCH = _Scratch()


@functools.cache
def _find_helpers(_pid: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, so it gets a pool of its own."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="stampflow-graph")


@kernel
def _work(is_caller: bool, scratch: int, starts: Ints, words: Ints, state: Out[Ints]) -> int:
    """Run tasks while there are any. The caller waits for all, and returns a failed one plus 1."""
    n_tasks, flags, failed = len(starts), pointer(state, _FLAGS), pointer(state, _FAILED)
    if is_caller:
        state[_RUN] = state[_RUN] % (1 << 30) + 1
        failed[0] = 0
        store_release(pointer(state, _TICKET), state[_RUN] << 32)
    run, n_done = 0, 0
    while True:
        ticket = fetch_increment(pointer(state, _TICKET))
        task = ticket & 0xFFFFFFFF
        if ticket >> 32 != run:  # A helper can find itself in a later run than it was called for.
            run, n_done = ticket >> 32, 0
        if not run or (task >= n_tasks and not is_caller):
            return 0
        spins = 0
        while n_done < (words[starts[task] + 1] if task < n_tasks else n_tasks):
            if load_acquire(pointer(flags, n_done)) == run:
                n_done += 1
            elif spins < _SPINS_BEFORE_YIELD:
                spins += 1
            else:
                yield_cpu()
        if task >= n_tasks:
            return int(failed[0])
        record = pointer(words, starts[task])
        if not load_acquire(failed) and call_task(record[0], pointer(record, 2), scratch):
            store_release(failed, task + 1)
        store_release(pointer(flags, task), run)
