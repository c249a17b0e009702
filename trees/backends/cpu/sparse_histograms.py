"""The kernel that builds histograms from sparse bins."""

from ....core.cpu.intrinsics import pointer, prefetch, shared_range
from ....core.cpu.jit import Bytes, Indices, Ints, Ints2, Out, Shorts2, kernel
from ...binning.strips import STRIP
from .histogram_tasks import PREFETCH_ROWS, find_slot, flush, list_rows, lock, unlock
from .partition import Ranges


@kernel
def add_sparse_rows(
    thread: int,
    tickets: Out[Ints],
    row_starts: Ints,
    cells: Indices,
    offsets: Ints,
    zero_bins: Bytes,
    features: Ints,
    gradients: Ints2,
    counts_rows: bool,
    order: Shorts2,
    ranges: Ranges,
    nodes: Ints,
    first_slots: Ints,
    tasks: Ints2,
    spans: Ints2,
    row_scratch: Out[Ints2],
    sum_scratch: Out[Ints2],
    locks: Out[Ints2],
    out: Out[Ints],
) -> None:
    """`add_dense_rows` for sparse bins. The bin for 0 gets what the others leave of the total.

    A task that has all of a node's rows sums them right in the slot, if that is laid out as the
    cells are. That saves a flush of all the bins, most of which a small node does not touch.
    """
    rows, starts = pointer(row_scratch[thread], 0), pointer(row_starts, 0)
    n_channels, n_cells, entries = len(gradients) + counts_rows, offsets[-1], pointer(cells, 0)
    for ticket in shared_range(tickets, len(tasks), 1):
        index, task = tasks[ticket, 0], tasks[ticket]
        count = list_rows(order, ranges, nodes[index], task, rows)
        for channel in range(n_channels):
            slot, unpack = find_slot(first_slots, index, channel, n_channels)
            in_place = task[2] - task[1] == len(order) and spans[0, 1] == n_cells and not unpack
            sums = pointer(out, slot * n_cells) if in_place else pointer(sum_scratch[thread], 0)
            for b in range(n_cells if in_place else 0):
                sums[b] = 0
            values, total = pointer(gradients, channel * gradients.shape[1]), 0
            for i in range(count):
                near = rows[i + PREFETCH_ROWS // 4]
                prefetch(starts, rows[i + PREFETCH_ROWS // 2])
                prefetch(values, near)
                prefetch(entries, starts[near])
                prefetch(entries, starts[near] + 16)
                value = 1 if channel == len(gradients) else values[rows[i]]
                total += value
                for entry in range(starts[rows[i]], starts[rows[i] + 1]):
                    sums[entries[entry]] += value
            for strip in range(locks.shape[1]):
                keep = lock(locks, slot, strip)
                for j in range(strip * STRIP, min((strip + 1) * STRIP, len(spans))):
                    bins, rest = pointer(sums, offsets[features[j]]), total
                    for b in range(spans[j, 3]):
                        rest -= bins[b]
                    bins[zero_bins[features[j]]] = rest
                    if not in_place:
                        flush(bins, spans[j], slot, first_slots[-1], out, unpack, keep)
                unlock(locks, slot, strip)
            for b in range(n_cells if len(features) < len(zero_bins) else 0):
                sums[b] = 0
