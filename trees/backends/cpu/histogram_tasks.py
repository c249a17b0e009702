"""Sharing out the building of histograms among threads.

A *task* is the rows of one node in a run of chunks. A thread sums them into its scratch, and then
flushes that into the node's slot, under a lock for each strip.
"""

from ....core.cpu.intrinsics import Pointer, atomic_swap, pointer
from ....core.cpu.jit import Ints, Ints2, Out, Shorts2, inline, kernel
from .partition import BEGIN, MAX_CHUNK_ROWS, Ranges, count_rows

#: How far ahead a row's data is asked for from memory.
PREFETCH_ROWS = 48
#: The states of a lock.
_UNTOUCHED, _BUSY, _WRITTEN = range(3)


@kernel
def plan_tasks(
    ranges: Ranges, nodes: Ints, start: int, stop: int, threads: int, least: int, tasks: Out[Ints2]
) -> int:
    """Write tasks (index of the node, first chunk, stop chunk, rows), and return their number.

    They cover the chunks `start` to `stop`. A large node is shared among threads by rows, and one
    of up to `least` rows is a single task. None has so many rows that packed sums could overflow.
    """
    total = 0
    for node in nodes:
        for chunk in range(start, stop):
            total += count_rows(ranges, node, chunk)
    limit = min(MAX_CHUNK_ROWS, total if threads == 1 else max(least, total // (4 * threads)))
    n_tasks = 0
    for index in range(len(nodes)):
        first, n_rows = start, 0
        for chunk in range(start, stop + 1):
            more = count_rows(ranges, nodes[index], chunk) if chunk < stop else 0
            if chunk == stop or (n_rows and n_rows + more > limit):
                task = tasks[n_tasks]
                task[0], task[1], task[2], task[3] = index, first, chunk, n_rows
                n_tasks, first, n_rows = n_tasks + 1, chunk, 0
            n_rows += more
    n_large = 0  # These go first, so that the threads end together.
    for i in range(n_tasks):
        if 16 * threads * tasks[i, 3] > total:
            for k in range(4):
                tasks[i, k], tasks[n_large, k] = tasks[n_large, k], tasks[i, k]
            n_large += 1
    return n_tasks


@inline
def list_rows(order: Shorts2, ranges: Ranges, node: int, task: Ints, rows: Pointer) -> int:
    """Write the shard's numbers of a node's rows in a task's chunks, and return their count."""
    count = 0
    for chunk in range(task[1], task[2]):
        first, size = chunk * order.shape[1], count_rows(ranges, node, chunk)
        local, out = pointer(order, first + ranges[node, BEGIN, chunk]), pointer(rows, count)
        for i in range(size):
            out[i] = first + local[i]
        count += size
    return count


@inline
def find_slot(first_slots: Ints, index: int, channel: int, n_channels: int) -> tuple[int, bool]:
    """Return the slot for a channel of the gradients, and whether it is unpacked into two."""
    is_unpacked = first_slots[index + 1] - first_slots[index] > n_channels
    slot = first_slots[index] + channel + (is_unpacked and channel > 0)
    return slot, is_unpacked and channel == 0


@inline
def lock(locks: Ints2, slot: int, strip: int) -> int:
    """Take a strip's lock, in a few microseconds at most. Return `keep` for `flush`."""
    state = _BUSY
    while state == _BUSY:
        state = atomic_swap(locks, slot * locks.shape[1] + strip, _BUSY)
    return 0 if state == _UNTOUCHED else -1


@inline
def unlock(locks: Ints2, slot: int, strip: int) -> None:
    atomic_swap(locks, slot * locks.shape[1] + strip, _WRITTEN)


@inline
def flush(
    sums: Pointer, span: Ints, slot: int, n_slots: int, histograms: Ints, unpack: bool, keep: int
) -> None:
    """Move one feature's sums to a slot, and leave zeros. `keep` is -1 to add, 0 to overwrite."""
    stride, n_bins = span[1], span[3]
    out = pointer(histograms, span[0] * n_slots + slot * stride + span[2])
    if unpack:
        for b in range(n_bins):
            out[b] = (out[b] & keep) + (sums[b] >> 32)
        for b in range(n_bins):
            out[stride + b] = (out[stride + b] & keep) + (sums[b] & 0xFFFFFFFF)
    elif keep:
        for b in range(n_bins):
            out[b] += sums[b]
    else:
        for b in range(n_bins):
            out[b] = sums[b]
    for b in range(n_bins):
        sums[b] = 0
