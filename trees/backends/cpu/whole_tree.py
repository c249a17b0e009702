"""Growing a whole tree in one kernel, where the calls between kernels would cost more than they do.

It serves a rank that has all the rows of a small table. It takes the steps of `TreeGrower` with the
same kernels, a depth at a time, and so gives the same tree.

The first thread to arrive leads: it keeps the books, and offers each step to the others through a
mailbox for each. It takes back an offer that is not taken up in time, so it needs none of them.
"""

from typing import Any

import numpy as np

from ....core.cpu.intrinsics import load_acquire, pointer, store_release, swap_if, yield_cpu
from ....core.cpu.jit import (
    Bytes,
    Bytes2,
    Floats,
    Floats2,
    Ints,
    Ints2,
    Ints3,
    Out,
    Shorts2,
    inline,
    is_compiled,
    kernel,
)
from ....core.cpu.spill import current_limit
from ....core.cpu.threads import ThreadPool
from ....core.tensors import allocate
from ...binning.bins import BinMapper
from ...growing.constraints import is_constrained
from ...growing.grower import add_children, put_smaller_first, store_splits
from ...growing.histogram_pool import IS_CACHED, NODE, assign_slots, list_channels
from ...plan import TreePlan
from ...structure import SPLIT_SIZE, TreeStructure, make_room
from ..base import MAX_PACKED_ROWS, HistogramLayout
from .histograms import HistogramBuilder, add_dense_rows, plan_tasks
from .partition import Ranges, RowPartition, count_pairs, split_rows
from .splitter import Splitter, search_pairs

#: With more cells, the kernel would be slow to notice Ctrl-C. It also does no paging.
_MOST_CELLS, _MOST_CELLS_IN_LIMIT = 1 << 25, 1 << 19
#: With fewer cells than these, a second thread gains less than it costs.
LEAST_CELLS_FOR_THREADS = 1 << 17
#: With fewer rows, a share of a node would cost more to flush than to sum.
_LEAST_TASK_ROWS = 1024
_MOST_HISTOGRAM_BYTES = 64 << 20
_MOST_DEPTH = 12
#: Compiling the kernel takes seconds, so a process does that only once it has met this many rounds.
_ROUNDS_BEFORE_COMPILING = 500
_n_rounds = 0
#: What a mailbox holds: nothing, the mark of a thread at work, or a step that is offered.
_IDLE, _WORKING, _BUILD, _SEARCH, _SPLIT, _END = range(6)
#: What the threads share: the lengths of a step's lists, the nodes so far, and whether one leads.
_N_PAIRS, _N_TASKS, _N_SPLITS, _N_NODES, _HAS_LEADER = range(5)


def fits_one_kernel(plan: TreePlan, bins: BinMapper, n_rows: int) -> bool:
    """Whether `WholeTreeGrower` can grow these trees, and is the quicker way."""
    settings, depth = plan.settings, plan.settings.depth_limit
    is_depthwise = not settings.max_leaves and not settings.layer_by_layer and depth <= _MOST_DEPTH
    if not is_depthwise or plan.tree_width > 1 or len(bins.wide) or is_constrained(plan):
        return False
    most_cells = _MOST_CELLS_IN_LIMIT if current_limit() else _MOST_CELLS
    n_bytes = 8 * int(bins.n_bins.sum()) * 3 << depth
    is_small = n_rows * len(bins.n_bins) <= most_cells and n_bytes <= _MOST_HISTOGRAM_BYTES
    return is_small and _is_worth_compiling(settings.rounds)


def _is_worth_compiling(rounds: int) -> bool:
    global _n_rounds
    _n_rounds += rounds
    return _n_rounds >= _ROUNDS_BEFORE_COMPILING or is_compiled(_grow)


class WholeTreeGrower:
    """Holds the buffers of that kernel, beside those of the parts whose kernels it calls."""

    def __init__(
        self,
        depth: int,
        rows: RowPartition,
        builder: HistogramBuilder,
        splitter: Splitter,
        pool: ThreadPool,
    ) -> None:
        self._depth, self._rows, self._builder, self._splitter = depth, rows, builder, splitter
        n_nodes, n_pairs = 2 << depth, 1 << max(depth - 1, 1)
        rows.ranges = make_room(rows.ranges, n_nodes)
        self._n_slots, self._pool = 3 * n_pairs, pool
        self._tree = np.zeros(n_nodes, np.int64), np.zeros((n_nodes, SPLIT_SIZE), np.int64)
        shapes = (
            (3, 4 * n_nodes), (n_nodes,), (n_nodes, 3), (n_pairs, 4), (n_pairs, 2), (2, n_nodes),
            (n_pairs, 4, 3), (n_pairs * (len(rows.order) + 1), 4), (1, 2 * n_pairs, SPLIT_SIZE),
        )  # fmt: skip
        self._scratch = [np.zeros(shape, np.int64) for shape in shapes]
        #: A cache line of what the threads share, and then one for each thread's mailbox.
        self._mail = allocate((1 + pool.threads, 8), "int64")
        self._histograms = np.empty(0, np.int64)

    def set_layout(self, layout: HistogramLayout) -> None:
        """Call this after the builder's and the splitter's."""
        rows, splitter, n_bins = self._rows, self._splitter, int(layout.offsets[-1])
        self._histograms = make_room(self._histograms, 2 * self._n_slots * n_bins)
        flat = self._histograms[: 2 * self._n_slots * n_bins]
        built, cache = flat.reshape(2, self._n_slots, n_bins)
        locks = np.empty((self._n_slots, self._builder.n_strips), np.int64)
        self._counts_rows = layout.counts_rows
        self._buffers: tuple[Any, ...] = (
            rows.columns, rows.high_rows, rows.order, rows.ranges, *rows.scratch,
            *self._builder.list_buffers(), locks, flat, built,
            splitter.features, cache, *splitter.scratch, *self._scratch, self._mail, *self._tree,
        )  # fmt: skip

    def grow(self, gradients: Ints2) -> TreeStructure:
        """Grow a tree from the rows in the root, which end in its leaves."""
        has_channel = list_channels(len(gradients), self._counts_rows)
        self._mail.fill(0)
        inputs = self._depth, MAX_PACKED_ROWS, has_channel, gradients, self._splitter.params
        self._pool.run(_grow, *inputs, *self._buffers)
        n_nodes = int(self._mail[0, _N_NODES])
        return TreeStructure(self._tree[0][:n_nodes].copy(), self._tree[1][:n_nodes].copy())


@inline
def _begin_step(thread: int, leads: bool, step: int, mailboxes: Ints2) -> int:
    """Return the step to work on: the leader offers its `step`, and the others wait for that."""
    if leads:
        for helper in range(len(mailboxes)):  # Its own offer is never taken up.
            store_release(pointer(mailboxes[helper], 0), step)
        return step
    mailbox = pointer(mailboxes[thread], 0)
    while True:
        step = int(load_acquire(mailbox))
        if step != _IDLE and swap_if(mailbox, step, _WORKING):
            return step
        yield_cpu()


@inline
def _end_step(thread: int, leads: bool, step: int, mailboxes: Ints2) -> None:
    """Say that this thread is through. The leader waits for those that have begun."""
    if not leads:
        store_release(pointer(mailboxes[thread], 0), _IDLE)
    for helper in range(len(mailboxes) if leads else 0):
        mailbox = pointer(mailboxes[helper], 0)
        while not swap_if(mailbox, step, _IDLE) and load_acquire(mailbox) != _IDLE:
            yield_cpu()


@kernel
def _grow(
    thread: int, tickets: Out[Ints],
    max_depth: int, max_packed: int, has_channel: Bytes2, gradients: Ints2, params: Floats,
    # Those of the partition.
    columns: Bytes2, high_rows: Ints, order: Out[Shorts2], ranges: Out[Ranges],
    rights: Out[Shorts2], sides: Out[Bytes2], spread: Out[Bytes2],
    # Those of the histograms. `built` is a view of `flat`.
    strips: Bytes, spans: Ints2, gathered: Out[Ints2], row_lists: Out[Ints2], sums: Out[Ints2],
    locks: Out[Ints2], flat: Out[Ints], built: Ints2,
    # Those of the search.
    features: Ints2, cache: Out[Ints2], floats: Out[Floats2], ints: Out[Ints2],
    # Those of the grower, and its result.
    lists: Out[Ints2], smaller: Out[Ints], node_slots: Out[Ints2], pairs: Out[Ints2],
    n_rows: Out[Ints2], sorted_nodes: Out[Ints2], slots: Out[Ints3], tasks: Out[Ints2],
    best: Out[Ints3], mail: Out[Ints2], lefts: Out[Ints], splits: Out[Ints2],
) -> None:  # fmt: skip
    """Fill `lefts` and `splits`. Each depth has three steps: build, search and split."""
    first_slots, depths, free, sizes = lists[0], lists[1], lists[2], mail[0]
    counts_rows, n_free, step = has_channel[0, 2] > 0, len(cache), _BUILD
    leads, mailboxes = swap_if(pointer(sizes, _HAS_LEADER), 0, 1), mail[1:]
    if leads:
        for slot in range(n_free):
            free[slot] = n_free - 1 - slot
        lefts[:], node_slots[:], splits[:], pairs[0], depths[0] = 0, -1, 0, -1, 0
        pairs[0, NODE], pairs[0, IS_CACHED] = 0, max_depth > 1
        sizes[_N_PAIRS] = sizes[_N_NODES] = 1
    while True:
        if leads:
            tickets[0], n_pairs = 0, sizes[_N_PAIRS]
            if step == _BUILD and n_pairs == 0:
                step = _END
            elif step == _BUILD:
                count_pairs(ranges, pairs[:n_pairs], n_rows)
                put_smaller_first(pairs[:n_pairs], n_rows, smaller)
                n_free = assign_slots(
                    pairs[:n_pairs], n_rows, has_channel, max_packed, 0, node_slots, free, n_free,
                    first_slots, slots,
                )  # fmt: skip
                nodes, threads, least = smaller[:n_pairs], len(mailboxes), _LEAST_TASK_ROWS
                sizes[_N_TASKS] = plan_tasks(ranges, nodes, 0, len(order), threads, least, tasks)
                locks[: first_slots[n_pairs]], best[0, : 2 * n_pairs] = 0, 0
            elif step == _SPLIT:
                n_splits = store_splits(pairs, best[0, : 2 * n_pairs], splits, sorted_nodes)[0]
                nodes, first = sorted_nodes[0, :n_splits], sizes[_N_NODES]
                n_pairs = add_children(nodes, first, max_depth, node_slots, lefts, depths, pairs)
                sizes[_N_PAIRS], sizes[_N_SPLITS] = n_pairs, n_splits
                sizes[_N_NODES] += 2 * n_splits
        step = _begin_step(thread, leads, step, mailboxes)
        if step == _END:
            return
        n_pairs = sizes[_N_PAIRS]
        if step == _BUILD:
            add_dense_rows(
                thread, tickets, strips, gathered, gradients, counts_rows, order, ranges, smaller,
                first_slots[: n_pairs + 1], tasks[: sizes[_N_TASKS]], spans, row_lists, sums, locks,
                flat,
            )  # fmt: skip
        elif step == _SEARCH:
            search_pairs(
                thread, tickets, built, slots[:n_pairs], n_rows, spread[:0], floats[:0], features,
                params, cache, floats, ints, best,
            )  # fmt: skip
        else:
            split_rows(
                thread, tickets, columns, high_rows, sorted_nodes[0, : sizes[_N_SPLITS]], lefts,
                splits, order, ranges, rights, sides, spread,
            )  # fmt: skip
        _end_step(thread, leads, step, mailboxes)
        step = _BUILD if step == _SPLIT else step + 1
