"""Boosting many rounds in one kernel, since Python would take half of a small table's time.

It serves the plainest jobs of those that `WholeTreeGrower` does. It takes the steps of
`BoostingLoop` with the same kernels, and so gives the same trees. It stops before a round whose
gradients cannot be packed, and leaves that to the loop.
"""

from typing import Any, TypeAlias

import numpy as np

from ....core.cpu.intrinsics import bits_to_float, pointer
from ....core.cpu.jit import (
    Array,
    Bytes2,
    Floats,
    Floats2,
    Indices2,
    Ints,
    Ints2,
    Ints3,
    Out,
    inline,
    kernel,
)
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
from ....objectives.base import LOG_LOSS, Derivatives, Objective
from ....objectives.classification import differentiate_log_loss
from ....objectives.regression import differentiate_formula
from ...growing.histogram_pool import list_channels
from ...leaf_values import (
    MAX_GRADIENT,
    MAX_LEAF_VALUE,
    check_divergence,
    find_scalar_steps,
    scale_gains,
    scale_steps,
)
from ...plan import TreePlan
from ...structure import SPLIT_SIZE, Tree, TreeStructure, list_nodes, sum_ints
from ..precision import PACKED_BITS, Precision, derive_rounding_key, find_scale, is_crowded
from .leaves import add_values, round_and_sum
from .partition import END, RowPartition
from .quantize import N_BUCKETS, count_gradients, pack_gradients
from .sampling import fill_root
from .splitter import Splitter, scale_params
from .whole_tree import N_NODES, TreeBuffers, WholeTreeGrower, grow_tree, is_worth_compiling

#: A call takes at most this many cells, so that Ctrl-C is noticed. A node counts as some rows.
_MOST_CELLS, _ROWS_FOR_NODE = 1 << 25, 64
#: Beside a tree of more cells, Python takes no time.
_MOST_TREE_CELLS = 1 << 23
#: After a round that could not be packed, the loop takes this many before the kernel tries again.
_PAUSE_ROUNDS = 32
_DIFFERENTIATE, _PACK, _COUNT, _GROW, _SUM, _ADD = range(FIRST_STEP, FIRST_STEP + 6)
#: What the threads share: the trees that are done, and the leaves of the one that is not.
_N_TREES, _N_LEAVES = range(2)

#: The formula's kind, parameters and kink widths; labels; weights; and whether there are outliers.
_Loss: TypeAlias = tuple[int, Floats, Floats, Floats2, Floats, bool]
#: The depth, the bits of a precise sum, `l1`, `l2`, the rate, and the largest step.
_Settings: TypeAlias = tuple[int, int, float, float, float, float]
#: Scores, gradients, hessians, packed gradients, and each thread's leaf ids.
_Rows: TypeAlias = tuple[Out[Floats2], Out[Floats2], Out[Floats2], Out[Ints2], Out[Indices2]]
#: Each thread's peaks, counts and leaf sums; a tree's lists, sums, and leaves' values; the peaks.
_Scratch: TypeAlias = tuple[
    Out[Ints3], Out[Ints2], Out[Ints3], Out[Ints2], Out[Ints2], Out[Floats2], Out[Floats2]
]
#: Where each tree's nodes start; and by node its left child, split, gain, cover and value.
_Nodes: TypeAlias = tuple[Out[Ints], Out[Ints], Out[Ints2], Out[Floats], Out[Floats], Out[Floats2]]


def count_rounds_per_call(plan: TreePlan, objective: Objective, rows: RowPartition) -> int:
    """Return how many rounds `WholeRoundBooster` takes at once, or 0 if it cannot take these."""
    settings, (n_features, n_rows) = plan.settings, rows.columns.shape
    is_sampled = min(settings.subsample, settings.colsample) < 1
    is_plain = objective.has_formula and not objective.refits and objective.rows.offsets is None
    may_stop_within = objective.has_outliers and objective.n_outputs > 1
    n_cells = int(max(n_features, 8) * (n_rows + (_ROWS_FOR_NODE << settings.depth_limit)))
    if is_sampled or not is_plain or may_stop_within or n_cells > _MOST_TREE_CELLS:
        return 0
    return _MOST_CELLS // (objective.n_outputs * n_cells) if is_worth_compiling(_boost) else 0


class WholeRoundBooster:
    """Holds the buffers of `_boost`, beside those of the parts whose kernels it calls."""

    def __init__(
        self,
        plan: TreePlan,
        objective: Objective,
        precision: Precision,
        rows: RowPartition,
        splitter: Splitter,
        grower: WholeTreeGrower,
        pool: ThreadPool,
    ) -> None:
        settings, weights = plan.settings, objective.rows.weights
        self._seed, self._rows, self._splitter, self._grower = settings.seed, rows, splitter, grower
        self._pool, self._most_rounds = pool, count_rounds_per_call(plan, objective, rows)
        self._next_try, threads, n_nodes = 0, len(grower.mail), 2 << grower.depth
        self._mail, self._sizes = make_mail(threads), np.zeros(2, np.int64)
        targets = objective.rows.labels, np.empty(0) if weights is None else weights
        self._loss = *objective.find_formula(), *targets, objective.has_outliers
        steps = settings.l1, settings.l2, settings.learning_rate, objective.largest_step
        self._settings = grower.depth, precision.precise_bits, *map(float, steps)
        self._scratch: Any = (
            np.zeros((threads, objective.n_outputs, 2), np.int64),
            np.zeros((threads, N_BUCKETS), np.int64),
            np.zeros((threads, n_nodes, 2), np.int64),
            np.zeros((3, n_nodes), np.int64),
            np.zeros((n_nodes, 2), np.int64),
            np.zeros((1, n_nodes)),
            np.zeros((objective.n_outputs, 2)),
        )

    def boost(
        self, rounds: range, scores: Floats2, derivatives: Derivatives, packed: Ints2
    ) -> list[list[Tree]]:
        """`Backend.boost_whole`. It overwrites the arrays that an earlier round has filled."""
        if rounds.start < self._next_try:
            return []
        rounds, outputs, grower = rounds[: self._most_rounds], range(len(scores)), self._grower
        keys = np.array([derive_rounding_key(self._seed, r, k) for r in rounds for k in outputs])
        size = len(keys) * 2 << grower.depth
        starts, lefts = np.zeros(len(keys) + 1, np.int64), np.empty(size, np.int64)
        splits, values = np.empty((size, SPLIT_SIZE), np.int64), np.empty((size, 1))
        gains, covers = np.empty((2, size))
        by_row = scores, derivatives.gradients, derivatives.hessians, packed, self._rows.leaf_ids
        self._mail.fill(0)
        self._sizes.fill(0)
        self._pool.run(
            _boost, keys, self._loss, self._settings, list_channels(1, grower.counts_rows),
            self._splitter.unscaled, self._splitter.params, by_row, grower.buffers, grower.mail,
            grower.sizes, self._scratch, (starts, lefts, splits, gains, covers, values), self._mail,
            self._sizes, limit=grower.count_threads(len(keys)),
        )  # fmt: skip
        n_trees, first = int(self._sizes[_N_TREES]), rounds.start * len(outputs)
        if n_trees < len(keys):
            self._next_try = rounds.start + _PAUSE_ROUNDS
            peak = np.abs(values[starts[n_trees] : starts[n_trees + 1]]).max(initial=0.0)
            check_divergence(peak, MAX_LEAF_VALUE, (first + n_trees) // len(outputs))
        trees = []
        for i, nodes in enumerate(map(slice, starts[:n_trees].tolist(), starts[1:].tolist())):
            structure = TreeStructure(lefts[nodes], splits[nodes])
            parts = structure, gains[nodes], covers[nodes], values[nodes]
            trees.append(Tree(first + i, i % len(outputs), *parts))
        return [trees[at : at + len(outputs)] for at in range(0, n_trees, len(outputs))]


@inline
def _merge_peaks(by_thread: Ints3, peaks: Floats2) -> bool:
    """Move the threads' peaks, the bits of floats, to `peaks`. Return whether all are in bounds."""
    is_bounded = True
    for k in range(len(peaks)):
        for j in range(2):
            bits = 0
            for thread in range(len(by_thread)):
                bits, by_thread[thread, k, j] = max(bits, by_thread[thread, k, j]), 0
            peaks[k, j] = bits_to_float(bits)
            is_bounded &= peaks[k, j] < MAX_GRADIENT
    return is_bounded


@inline
def _add_up(by_thread: Array, length: int) -> None:
    """Add the first numbers of each other thread's part to those of the first thread's."""
    totals = pointer(by_thread, 0)
    for thread in range(1, len(by_thread)):
        part = pointer(by_thread[thread], 0)
        for i in range(length):
            totals[i] += part[i]


@kernel
def _boost(
    thread: int,
    tickets: Out[Ints],
    keys: Ints,
    loss: _Loss,
    settings: _Settings,
    has_channel: Bytes2,
    unscaled: Floats,
    params: Out[Floats],
    by_row: _Rows,
    buffers: TreeBuffers,
    tree_mail: Out[Ints2],
    tree_sizes: Out[Ints],
    scratch: _Scratch,
    nodes: _Nodes,
    mail: Out[Ints2],
    sizes: Out[Ints],
) -> None:
    """Grow a tree for each key into `nodes`, and add it to the scores."""
    kind, parameters, kink_widths, labels, weights, has_outliers = loss
    depth, precise_bits, l1, l2, rate, largest_step = settings
    (scores, gradients, hessians, packed, leaf_ids), (order, ranges) = by_row, buffers[0][2:4]
    thread_peaks, counts, leaf_sums, lists, sums, leaf_values, peaks = scratch
    starts, lefts, splits, gains, covers, values = nodes
    leads, step, own = take_lead(mail), _DIFFERENTIATE, mail[thread, OWN_TICKETS:]
    while True:
        is_shared = len(order) > 1 or step == _GROW or (step == _DIFFERENTIATE and len(scores) > 1)
        step = begin_step(thread, leads, step, is_shared, mail, tickets)
        if step == STOP:
            return
        tree, leaves = sizes[_N_TREES], lists[2, : sizes[_N_LEAVES]]
        k, start = tree % len(scores), starts[tree]
        g, h, key, at = gradients[k], hessians[k], keys[tree], slice(start, start + (2 << depth))
        coarse = find_scale(peaks[k : k + 1], PACKED_BITS)
        precise = find_scale(peaks[k : k + 1], precise_bits)
        if step == _DIFFERENTIATE and kind == LOG_LOSS:
            differentiate_log_loss(
                thread, tickets, scores, labels[0], weights, parameters[0], gradients, hessians,
                thread_peaks,
            )  # fmt: skip
        elif step == _DIFFERENTIATE:
            differentiate_formula(
                thread, tickets, kind, parameters, kink_widths, scores, labels, weights, gradients,
                hessians, thread_peaks,
            )  # fmt: skip
        elif step == _PACK:
            pack_gradients(thread, tickets, g, h, coarse[0], coarse[1], key, 0, packed[0])
        elif step == _COUNT:
            count_gradients(thread, tickets, packed[0], counts)
        elif step == _GROW:
            grow_tree(
                thread, tickets, depth, has_channel, packed, params, buffers, tree_mail, tree_sizes,
                lefts[at], splits[at],
            )  # fmt: skip
        elif step == _SUM:
            round_and_sum(
                thread, tickets, order, ranges, leaves, leaf_ids, g, h, precise[0], precise[1],
                leaf_sums,
            )  # fmt: skip
        else:
            add_values(
                thread, tickets, order, ranges, leaves, leaf_ids, leaf_values, scores[k : k + 1]
            )
        end_step(thread, leads, step, mail)
        if not leads:
            continue
        # The leader finishes that step, and prepares the next.
        if step == _DIFFERENTIATE:
            step = _PACK if _merge_peaks(thread_peaks, peaks) else STOP
        elif step == _PACK:
            ends, counts[:], tree_mail[:], own[0] = ranges[0, END], 0, 0, 0
            fill_root(thread, own, len(g), 0, 0, 1.0, g[:0], True, order, ends)
            scale_params(unscaled, coarse[0], coarse[1], 1, key, params)
            step = _COUNT if has_outliers else _GROW
        elif step == _COUNT:
            _add_up(counts, N_BUCKETS)
            step = STOP if is_crowded(counts[0], len(g)) else _GROW
        elif step == _GROW:
            starts[tree + 1] = start + tree_sizes[N_NODES]
            sizes[_N_LEAVES] = list_nodes(lefts[at], lists) + 1
            leaf_sums[:, : sizes[_N_LEAVES]], step = 0, _SUM
        elif step == _SUM:
            at, n_nodes = slice(start, starts[tree + 1]), tree_sizes[N_NODES]
            _add_up(leaf_sums, 2 * len(leaves))
            sum_ints(lists[0, :n_nodes], lefts[at], leaf_sums[0, : len(leaves)], sums)
            find_scalar_steps(
                sums[:n_nodes], precise[0], precise[1], l1, l2, covers[at], values[at]
            )
            scale_gains(splits[at], coarse[0], coarse[1], gains[at])
            step = _ADD if scale_steps(rate, largest_step, values[at]) < MAX_LEAF_VALUE else STOP
            for node in range(start, at.stop):
                values[node, 0] += 0.0  # So that zero has one sign.
            for i, leaf in enumerate(leaves):
                leaf_values[0, i] = values[start + leaf, 0]
        else:
            sizes[_N_TREES] += 1
            step = _PACK if k + 1 < len(scores) else _DIFFERENTIATE
            step = step if tree + 1 < len(keys) else STOP
