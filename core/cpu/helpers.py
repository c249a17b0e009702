"""Handing a kernel to helper threads, and taking it back, without the delay of waking them.

Kernels follow each other within a few hundred microseconds, which is about what it takes to wake a
thread and be woken by it. So a helper lingers between them, outside the GIL. It takes an offer only
once the caller has drawn a ticket, since the caller has let go of the GIL by then.

    ASLEEP -> OFFERED -> TAKEN -> IDLE -> OFFERED ...        IDLE or OFFERED -> ASLEEP
"""

import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import numpy as np

from .intrinsics import (
    atomic_swap,
    load_acquire,
    pointer,
    read_clock_ns,
    store_release,
    swap_if,
    yield_cpu,
)
from .jit import Ints, Out, kernel

_ASLEEP, _IDLE, _OFFERED, _TAKEN = range(4)
_LINGER_NS = 1_000_000
#: The words of a cache line. Each state has one to itself.
_LINE = 8


class Helpers:
    """Threads 1 and up. One caller uses it at a time."""

    def __init__(self, executor: Executor, threads: int, deadline_s: float) -> None:
        self._executor, self._deadline_s = executor, deadline_s
        self._words = np.zeros(_LINE * (threads + 1), np.int64)
        self._tickets = self._words[:1]
        self._sleepers = np.zeros(threads, np.int64)
        self._job: tuple[Callable[..., None], tuple[Any, ...]] | None = None
        self._errors: list[BaseException] = []

    def run(self, work: Callable[..., None], args: tuple[Any, ...]) -> None:
        self._job = work, args
        try:
            for index in range(_offer(self._words, self._sleepers)):
                self._executor.submit(self._linger, int(self._sleepers[index]))
            work(0, self._tickets, *args)
        finally:
            self._wait()
            self._job = None
        if self._errors:
            errors, self._errors = self._errors, []
            raise errors[0]

    def _wait(self) -> None:
        deadline = time.monotonic() + self._deadline_s
        while not _take_back(self._words):
            if time.monotonic() > deadline:
                raise TimeoutError(f"a kernel's thread has not ended in {self._deadline_s:g} s")
            time.sleep(1e-4)

    def _linger(self, thread: int) -> None:
        has_worked = False
        while _take_offer(self._words, thread, has_worked):
            assert self._job is not None
            try:
                self._job[0](thread, self._tickets, *self._job[1])
            except BaseException as error:
                self._errors.append(error)
            has_worked = True


@kernel
def _offer(words: Out[Ints], sleepers: Out[Ints]) -> int:
    """List the threads that need waking, and return their number."""
    words[0], count = 0, 0
    for thread in range(1, len(sleepers)):
        if atomic_swap(words, _LINE * (thread + 1), _OFFERED) == _ASLEEP:
            sleepers[count] = thread
            count += 1
    return count


@kernel
def _take_offer(words: Out[Ints], thread: int, has_worked: bool) -> bool:
    """Return False if none came, and this thread counts as asleep."""
    state, deadline = pointer(words, _LINE * (thread + 1)), read_clock_ns() + _LINGER_NS
    if has_worked:
        store_release(state, _IDLE)
    while True:
        seen = load_acquire(state)
        if seen == _OFFERED and load_acquire(pointer(words, 0)) and swap_if(state, seen, _TAKEN):
            return True
        if read_clock_ns() > deadline and swap_if(state, seen, _ASLEEP):
            return False
        yield_cpu()


@kernel
def _take_back(words: Out[Ints]) -> bool:
    """Withdraw the offers that still stand. Return whether the other threads are through."""
    deadline = read_clock_ns() + _LINGER_NS
    for place in range(2 * _LINE, len(words), _LINE):
        state = pointer(words, place)
        swap_if(state, _OFFERED, _IDLE)
        while load_acquire(state) == _TAKEN:
            if read_clock_ns() > deadline:
                return False
            yield_cpu()
    return True
