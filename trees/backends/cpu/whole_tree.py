"""Growing a whole tree in one kernel, where calling each step would cost more than its work.

It serves a rank that has all the rows of a small table. It takes the steps of `TreeGrower` with the
same kernels, a depth at a time, and so gives the same tree.
"""

from typing import Any, TypeAlias

import numpy as np

from ....core.cpu.intrinsics import atomic_add, shared_range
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
    is_compiled,
    kernel,
)
from ....core.cpu.spill import current_limit
from ....core.cpu.team import (
    FIRST_STEP,
    OWN_TICKETS,
    STOP,
    begin_step,
    end_step,
    make_mail,
    take_lead,
)
from ....core.cpu.threads import ThreadPool
from ....core.tensors import allocate
from ...binning.bins import BinMapper
from ...growing.constraints import is_constrained
from ...growing.grower import add_children, put_smaller_first, store_splits
from ...growing.histogram_pool import IS_CACHED, NODE, assign_slots, list_channels
from ...plan import TreePlan
from ...structure import SPLIT_SIZE, TreeStructure, make_room
from ..base import MAX_PACKED_ROWS, HistogramLayout
from .dense_histograms import add_dense_rows
from .histogram_tasks import plan_tasks
from .histograms import HistogramBuilder
from .partition import Ranges, RowPartition, count_pairs, split_rows
from .splitter import Splitter, search_pairs

#: With more cells, the kernel would be slow to notice Ctrl-C. It also does no paging.
_MOST_CELLS, _MOST_CELLS_IN_LIMIT = 1 << 25, 1 << 19
#: A thread is worth starting for this many cells. A feature's bins count as some more rows.
_CELLS_PER_THREAD, _ROWS_FOR_BINS = 50_000, 2048
#: With fewer rows, a share of a node would cost more to flush than to sum.
_LEAST_TASK_ROWS = 1024
_MOST_HISTOGRAM_BYTES = 64 << 20
_MOST_DEPTH = 12
#: Compiling the kernel takes seconds, so a process does that only once it has met this many rounds.
_ROUNDS_BEFORE_COMPILING = 500
_n_rounds = 0
_SEARCH, _SPLIT = FIRST_STEP, FIRST_STEP + 1
#: What the threads share: the lengths of a step's lists, and the nodes so far.
_N_PAIRS, _N_TASKS, _N_SPLITS, N_NODES = range(4)

#: The arguments of `grow_tree` that stay the same from tree to tree: the partition's, the
#: builder's, the splitter's and its own.
TreeBuffers: TypeAlias = tuple[
    tuple[Bytes2, Ints, Out[Shorts2], Out[Ranges], Out[Shorts2], Out[Bytes2], Out[Bytes2]],
    tuple[Bytes, Ints2, Out[Ints2], Out[Ints2], Out[Ints2], Out[Ints2], Out[Ints], Ints2],
    tuple[Ints2, Out[Ints2], Out[Floats2], Out[Ints2]],
    tuple[
        Out[Ints2],
        Out[Ints2],
        Out[Ints2],
        Out[Ints2],
        Out[Ints2],
        Out[Ints3],
        Out[Ints2],
        Out[Ints3],
        Ints2,
    ],
]


def fits_one_kernel(plan: TreePlan, bins: BinMapper, n_rows: int) -> bool:
    """Whether `WholeTreeGrower` can grow these trees, and is the quicker way."""
    settings, depth = plan.settings, plan.settings.depth_limit
    is_depthwise = not settings.max_leaves and not settings.layer_by_layer and depth <= _MOST_DEPTH
    if (
        not is_depthwise
        or plan.tree_width > 1
        or len(bins.two_byte_features)
        or is_constrained(plan)
    ):
        return False
    most_cells = _MOST_CELLS_IN_LIMIT if current_limit() else _MOST_CELLS
    n_bytes = 8 * int(bins.n_bins.sum()) * 3 << depth
    is_small = n_rows * len(bins.n_bins) <= most_cells and n_bytes <= _MOST_HISTOGRAM_BYTES
    global _n_rounds
    _n_rounds += settings.rounds * is_small
    return is_small and is_worth_compiling(grow_tree)


def is_worth_compiling(slow_kernel: object) -> bool:
    """Whether it is cached already, or this process has met enough rounds to repay compiling it."""
    return _n_rounds >= _ROUNDS_BEFORE_COMPILING or is_compiled(slow_kernel)


class WholeTreeGrower:
    """Holds the buffers of `grow_tree`, beside those of the parts whose kernels it calls."""

    def __init__(
        self,
        depth: int,
        rows: RowPartition,
        builder: HistogramBuilder,
        splitter: Splitter,
        pool: ThreadPool,
    ) -> None:
        self.depth, self._rows, self._builder, self._splitter = depth, rows, builder, splitter
        n_nodes, n_pairs = 2 << depth, 1 << max(depth - 1, 1)
        rows.ranges = make_room(rows.ranges, n_nodes)
        self._n_slots, self._pool, (n_features, n_rows) = 3 * n_pairs, pool, rows.columns.shape
        self._n_cells = n_features * (n_rows + _ROWS_FOR_BINS)
        self.mail = make_mail(self.count_threads(n_trees=2))
        self.sizes = allocate((8,), "int64")
        self._tree = np.zeros(n_nodes, np.int64), np.zeros((n_nodes, SPLIT_SIZE), np.int64)
        shapes = (
            (5, 4 * n_nodes), (n_nodes, 3), (n_pairs, 4), (n_pairs, 2), (2, n_nodes),
            (n_pairs, 4, 3), (n_pairs * (len(rows.order) + 1), 4), (n_pairs, 2, SPLIT_SIZE),
        )  # fmt: skip
        scratch = [np.zeros(shape, np.int64) for shape in shapes]
        self._scratch = *scratch, scratch[-1].reshape(-1, SPLIT_SIZE)
        self._histograms = np.empty(0, np.int64)

    def count_threads(self, n_trees: int) -> int:
        """Return the threads for a call that grows that many trees, and pays once to start."""
        cells = self._n_cells * (1.5 if n_trees > 1 else 1)
        return max(1, min(self._pool.threads, int(cells // _CELLS_PER_THREAD)))

    def set_layout(self, layout: HistogramLayout) -> None:
        """Call this after the builder's and the splitter's."""
        rows, splitter, n_bins = self._rows, self._splitter, int(layout.offsets[-1])
        self._histograms = make_room(self._histograms, 2 * self._n_slots * n_bins)
        flat = self._histograms[: 2 * self._n_slots * n_bins]
        built, cache = flat.reshape(2, self._n_slots, n_bins)
        locks = np.empty((self._n_slots, self._builder.n_strips), np.int64)
        self.counts_rows = layout.counts_rows
        self.buffers: Any = (
            (rows.columns, rows.high_rows, rows.order, rows.ranges, *rows.scratch),
            (*self._builder.list_buffers(), locks, flat, built),
            (splitter.features, cache, *splitter.scratch),
            self._scratch,
        )

    def grow(self, gradients: Ints2) -> TreeStructure:
        """Grow a tree from the rows in the root, which end in its leaves."""
        has_channel = list_channels(len(gradients), self.counts_rows)
        inputs = self.depth, has_channel, gradients, self._splitter.params, self.buffers
        self.mail.fill(0)
        self._pool.run(
            grow_tree, *inputs, self.mail, self.sizes, *self._tree, limit=self.count_threads(1)
        )
        n_nodes = int(self.sizes[N_NODES])
        return TreeStructure(self._tree[0][:n_nodes].copy(), self._tree[1][:n_nodes].copy())


@kernel
def grow_tree(
    thread: int,
    tickets: Out[Ints],
    max_depth: int,
    has_channel: Bytes2,
    gradients: Ints2,
    params: Floats,
    buffers: TreeBuffers,
    mail: Out[Ints2],
    sizes: Out[Ints],
    lefts: Out[Ints],
    splits: Out[Ints2],
) -> None:
    """Fill `lefts` and `splits`. Each depth has two steps: to build and search, and to split."""
    columns, high_rows, order, ranges, rights, sides, spread = buffers[0]
    strips, spans, gathered, row_lists, sums, locks, flat, built = buffers[1]
    features, cache, floats, ints = buffers[2]
    lists, node_slots, pairs, n_rows, sorted_nodes, slots, tasks, best, best_by_node = buffers[3]
    first_slots, depths, free, smaller, n_unbuilt = lists[0], lists[1], lists[2], lists[3], lists[4]
    counts_rows, n_free, step, is_shared = has_channel[0, 2] > 0, len(cache), _SEARCH, False
    leads, own = take_lead(mail), mail[thread, OWN_TICKETS:]
    if leads:
        for slot in range(n_free):
            free[slot] = n_free - 1 - slot
        lefts[:], node_slots[:], splits[:], pairs[0], depths[0] = 0, -1, 0, -1, 0
        pairs[0, NODE], pairs[0, IS_CACHED] = 0, max_depth > 1
        sizes[_N_PAIRS] = sizes[N_NODES] = 1
    while True:
        n_pairs = sizes[_N_PAIRS]
        if leads and step == _SPLIT:
            n_splits = store_splits(pairs, best_by_node[: 2 * n_pairs], splits, sorted_nodes)[0]
            nodes, first = sorted_nodes[0, :n_splits], sizes[N_NODES]
            sizes[_N_PAIRS] = add_children(
                nodes, first, max_depth, node_slots, lefts, depths, pairs
            )
            sizes[_N_SPLITS], sizes[N_NODES] = n_splits, first + 2 * n_splits
            is_shared = len(order) > 1
        elif leads and n_pairs:
            count_pairs(ranges, pairs[:n_pairs], n_rows)
            put_smaller_first(pairs[:n_pairs], n_rows, smaller)
            n_free = assign_slots(
                pairs[:n_pairs], n_rows, has_channel, MAX_PACKED_ROWS, 0, node_slots, free, n_free,
                first_slots, slots,
            )  # fmt: skip
            nodes = smaller[:n_pairs]
            n_tasks = plan_tasks(ranges, nodes, 0, len(order), len(mail), _LEAST_TASK_ROWS, tasks)
            locks[: first_slots[n_pairs]], best[:n_pairs], n_unbuilt[:n_pairs] = 0, 0, 0
            for task in range(n_tasks):
                n_unbuilt[tasks[task, 0]] += 1
            sizes[_N_TASKS], is_shared = n_tasks, n_tasks > 1
        elif leads:
            step = STOP
        step = begin_step(thread, leads, step, is_shared, mail, tickets)
        if step == STOP:
            return
        if step == _SEARCH:
            for task in shared_range(tickets, sizes[_N_TASKS], 1):
                own[0] = 0
                add_dense_rows(
                    thread, own, strips, gathered, gradients, counts_rows,
                    order, ranges, smaller, first_slots[: sizes[_N_PAIRS] + 1],
                    tasks[task : task + 1], spans, row_lists, sums, locks, flat,
                )  # fmt: skip
                pair = slice(tasks[task, 0], tasks[task, 0] + 1)
                if atomic_add(n_unbuilt, pair.start, -1) == 1:  # It is still in this core's cache.
                    own[0] = 0
                    search_pairs(
                        thread, own, built, slots[pair], n_rows[pair],
                        spread[:0], floats[:0], features, params, cache, floats, ints, best[pair],
                    )  # fmt: skip
        else:
            split_rows(
                thread, tickets, columns, high_rows, sorted_nodes[0, : sizes[_N_SPLITS]], lefts,
                splits, order, ranges, rights, sides, spread,
            )  # fmt: skip
        end_step(thread, leads, step, mail)
        step = _SEARCH if step == _SPLIT else _SPLIT
