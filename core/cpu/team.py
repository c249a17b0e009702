"""Threads that stay in one kernel for many steps, where a call for each would cost too much.

The first thread to arrive leads: it keeps the books, and offers each step to the others through a
mailbox for each. It takes back an offer that is not taken up in time, so it needs none of them.
Within a step, the threads draw tasks from the kernel's counter, as in any kernel:

    leads = take_lead(mail)
    while (step := begin_step(thread, leads, step, is_shared, mail, tickets)) != STOP:
        ...  # All threads do the step.
        end_step(thread, leads, step, mail)
        ...  # The leader chooses the next.
"""

from ..tensors import allocate
from .intrinsics import load_acquire, pointer, store_release, swap_if, yield_cpu
from .jit import Ints, Ints2, inline

#: What a mailbox holds: nothing, the mark of a thread at work, or the step that is offered.
#: A kernel numbers its own steps from `FIRST_STEP` on.
_IDLE, _WORKING, STOP, FIRST_STEP = range(4)
#: After the first mailbox stands the mark that some thread leads. Each thread's row also has a
#: counter of its own, with which it can do all the tasks of another kernel.
_HAS_LEADER, OWN_TICKETS = 1, 8


def make_mail(threads: int) -> Ints2:
    """Return the mailboxes of that many threads. They must hold zeros when a kernel starts."""
    return allocate((threads, 2 * OWN_TICKETS), "int64")


@inline
def take_lead(mail: Ints2) -> bool:
    return bool(swap_if(pointer(mail, _HAS_LEADER), 0, 1))


@inline
def begin_step(
    thread: int, leads: bool, step: int, is_shared: bool, mail: Ints2, tickets: Ints
) -> int:
    """Return the step to work on: the leader offers its `step` if it `is_shared`, or is `STOP`."""
    if leads:
        tickets[0] = 0
        for helper in range(len(mail) if is_shared or step == STOP else 0):
            if helper != thread:
                store_release(pointer(mail[helper], 0), step)
        return step
    mailbox = pointer(mail[thread], 0)
    while True:
        step = int(load_acquire(mailbox))
        if step != _IDLE and swap_if(mailbox, step, _WORKING):
            return step
        yield_cpu()


@inline
def end_step(thread: int, leads: bool, step: int, mail: Ints2) -> None:
    """Say that this thread is through. The leader waits for those that have begun."""
    if not leads:
        store_release(pointer(mail[thread], 0), _IDLE)
    for helper in range(len(mail) if leads else 0):
        mailbox = pointer(mail[helper], 0)
        while load_acquire(mailbox) != _IDLE and not swap_if(mailbox, step, _IDLE):
            yield_cpu()
