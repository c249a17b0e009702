"""The kernels with which a `ThreadPool` hands a job to its helper threads, and takes it back.

Jobs follow each other within a few hundred microseconds, which is about what it takes to wake a
thread. So a helper spins between them, outside the GIL, and sleeps only if none comes. Its states:

    ASLEEP -> OFFERED -> WORKING -> IDLE -> OFFERED ...        IDLE or OFFERED -> ASLEEP

A job is a kernel, which a helper returns to Python to call, or the address of a C function, which
it calls without the GIL. The threads share one `control` array, in cache lines of 8 int64:

    line 0: the task counter     line 1: the job     line 1 + t: the state of thread t
"""

import numpy as np

from .intrinsics import (
    Pointer,
    address_to,
    atomic_swap,
    call_address,
    load_acquire,
    pointer,
    read_clock_ns,
    store_release,
    swap_if,
    yield_cpu,
)
from .jit import Ints, Out, inline, kernel

_ASLEEP, _IDLE, _OFFERED, _WORKING = range(4)
_LINE = 8
_COUNTER = 0
#: The job: a C function, or 0 for a kernel; its argument; and where each thread's scratch lies.
_FUNCTION, _ARGUMENT, SCRATCH_ADDRESS, SCRATCH_STRIDE = range(_LINE, _LINE + 4)
#: How long a helper spins after a kernel. After a C function it spins twice as long, since a
#: training loop runs Python between two of those.
_SPIN_NS = 1_000_000


def make_control(n_threads: int) -> Ints:
    """Return the control array of a pool whose helpers are all asleep."""
    return np.zeros(_LINE * (n_threads + 1), np.int64)


@inline
def _state(control: Ints, thread: int) -> Pointer:
    return pointer(control, _LINE * (thread + 1))


@inline
def _call_function(control: Ints, thread: int, function: int, argument: int) -> None:
    scratch = control[SCRATCH_ADDRESS] + thread * control[SCRATCH_STRIDE]
    call_address(function, address_to(argument, np.int64), scratch)


@inline
def _withdraw(control: Ints, n_threads: int, deadline_ns: int) -> bool:
    for thread in range(1, n_threads):
        state = _state(control, thread)
        swap_if(state, _OFFERED, _IDLE)
        while load_acquire(state) == _WORKING:
            if read_clock_ns() > deadline_ns:
                return False
            yield_cpu()
    return True


@kernel
def offer(
    control: Out[Ints], n_threads: int, function: int, argument: int, sleepers: Out[Ints]
) -> int:
    """Offer a job to threads 1 and up. List those that must be woken, and return their number."""
    control[_COUNTER], control[_FUNCTION], control[_ARGUMENT] = 0, function, argument
    n_sleepers = 0
    for thread in range(1, n_threads):
        if atomic_swap(_state(control, thread), 0, _OFFERED) == _ASLEEP:
            sleepers[n_sleepers] = thread
            n_sleepers += 1
    return n_sleepers


@kernel
def wait_for_kernel(control: Out[Ints], thread: int, has_worked: bool) -> bool:
    """A helper's loop. Return True when it has accepted a kernel, and False when it may sleep.

    It accepts a job only once the caller has moved the counter, and so has let go of the GIL.
    """
    state, counter = _state(control, thread), pointer(control, _COUNTER)
    deadline_ns = read_clock_ns() + (1 if has_worked else 2) * _SPIN_NS
    if has_worked:
        store_release(state, _IDLE)
    while True:
        current = load_acquire(state)
        if current == _OFFERED and load_acquire(counter) and swap_if(state, _OFFERED, _WORKING):
            if not control[_FUNCTION]:
                return True
            _call_function(control, thread, control[_FUNCTION], control[_ARGUMENT])
            store_release(state, _IDLE)
            deadline_ns = read_clock_ns() + 2 * _SPIN_NS
        elif read_clock_ns() > deadline_ns and swap_if(state, current, _ASLEEP):
            return False
        else:
            yield_cpu()


@kernel
def withdraw(control: Out[Ints], n_threads: int) -> bool:
    """Withdraw the offers that still stand. Return False if a helper works on for a millisecond."""
    return _withdraw(control, n_threads, read_clock_ns() + _SPIN_NS)


@kernel
def run_function(control: Out[Ints], n_threads: int, function: int, argument: int) -> None:
    """Start the C function that is on offer, call it as thread 0, and wait for the helpers."""
    store_release(pointer(control, _COUNTER), 1)
    _call_function(control, 0, function, argument)
    _withdraw(control, n_threads, 2**63 - 1)
