"""Exact Shapley values of trees, where an unknown feature sends a row both ways by the covers.

Take a leaf of value v. For each feature j on its path, let z_j be the product of the shares of
cover on that feature's edges, and o_j be 1 if the row follows all those edges, or else 0. Shapley's
weights are Beta integrals, so the leaf gives feature i

    v * integral from 0 to 1 of  P(t) * (o_i - z_i) / f_i(t)  dt,

where f_j(t) = z_j * (1 - t) + o_j * t, and P is the product of all the f_j. With d features on the
path that is a polynomial of degree d - 1, which Gauss-Legendre quadrature on d / 2 points gets
exactly. At each point, a pass down the tree finds P, and a pass up sums v * P under each edge. A
feature's later edge takes back what its earlier one gave to the leaves below.

The work is nodes * d / 2 per row. P only ever shrinks, by factors between 0 and 1, so deep paths
lose no precision, as they do when the polynomial's coefficients are kept and divided.
"""

import functools
import itertools

import numpy as np

from ...core.cpu.intrinsics import pointer
from ...core.cpu.jit import Array, Bytes2, Floats, Floats2, Ints, Ints2, Out, kernel
from ...core.cpu.threads import check_cancelled
from .forest import FEATURE, LEFT, Forest, goes_left

#: The rows that go through a tree together, in the lanes of the vector unit.
_ROWS = 64
#: The visits of a block to a node that one call of the kernel makes, so that Ctrl-C is prompt.
_VISITS_PER_CALL = 1 << 19
#: Of a row at a node: it left the path at an earlier edge of this feature, at this edge, or not.
_OFF, _LEAVING, _ON = range(3)
#: The columns of `links` and of `shares`. See `_trace_paths`.
_EARLIER, _USED_FEATURE = range(2)
_SHARE, _Z = range(2)


class TreeShap:
    """Computes the SHAP values of one forest, with its paths traced once."""

    def __init__(self, forest: Forest, base_scores: Floats) -> None:
        self._forest = forest
        self._used = np.unique(forest.features[forest.lefts > 0])
        self._max_nodes = int(np.diff(forest.bounds).max(initial=0))
        earlier, self._shares, reach, n_distinct = _trace_paths(forest)
        self._links = np.stack([earlier, np.searchsorted(self._used, forest.features)], axis=1)

        roots = forest.bounds[:-1]
        orders = (np.maximum.reduceat(n_distinct, roots) + 1) // 2
        distinct, which = np.unique(orders, return_inverse=True)
        self._points = np.concatenate([np.empty((0, 2)), *map(_find_points, distinct.tolist())])
        stops = np.cumsum(distinct)[which]
        self._trees = np.stack([forest.outputs[roots], stops - orders, stops], axis=1)
        visits = np.cumsum(np.diff(forest.bounds) * (1 + orders * forest.values.shape[1]))
        #: The first tree of each call of the kernel, and then the number of trees.
        self._calls = [*np.unique(visits // _VISITS_PER_CALL, return_index=True)[1], len(roots)]

        #: What each output is when no feature is known.
        self.bias = base_scores.copy()
        is_leaf = forest.lefts == 0
        for k, weighted in enumerate(forest.values[is_leaf].T * reach[is_leaf]):
            np.add.at(self.bias, forest.outputs[is_leaf] + k, weighted)

    def explain(self, values: Floats2, out: Array) -> None:
        """Fill zeroed (rows, outputs, features + 1) for (features, rows) levels."""
        forest, n_outputs, n_used = self._forest, len(self.bias), len(self._used)
        states = np.empty((self._max_nodes, _ROWS), np.uint8)
        products, sums = np.empty((2, self._max_nodes, _ROWS))
        model = *forest.routing, self._trees, self._links, self._shares, forest.values, self._points
        for start in range(0, len(out), _ROWS):
            block_out = out[start : start + _ROWS]
            contributions = np.zeros((n_used, n_outputs, _ROWS))
            block = np.ascontiguousarray(values[:, start : start + _ROWS])
            flat = contributions.reshape(n_used, n_outputs * _ROWS)
            for first, stop in itertools.pairwise(self._calls):
                check_cancelled()
                _add_shapley(first, stop, *model, block, states, products, sums, flat)
            block_out[:, :, self._used] = contributions[:, :, : len(block_out)].T
        out[:, :, -1] = self.bias


def _trace_paths(forest: Forest) -> tuple[Ints, Floats2, Floats, Ints]:
    """Describe the edge into each node.

    Return the node above whose edge last tested the same feature, or else the root; the edge's
    share of the cover, and its z; the product of the shares from the root; and the path's d.
    """
    roots = np.repeat(forest.bounds[:-1], np.diff(forest.bounds))
    covers = np.clip(np.nan_to_num(forest.covers), 0, 1e300)
    parents, earlier, tested = roots.copy(), roots.copy(), np.full(len(forest), -1)
    shares, z, reach = np.ones((3, len(forest)))
    n_distinct = np.zeros(len(forest), np.int64)
    for splits, lefts in forest.list_layers():
        above, pending = splits.copy(), np.arange(len(splits))
        while len(pending):
            features = tested[above[pending]]
            pending = pending[(features >= 0) & (features != forest.features[splits[pending]])]
            above[pending] = parents[above[pending]]
        total = covers[lefts] + covers[lefts + 1]
        for children in (lefts, lefts + 1):
            # A node that no weight reached is shared evenly.
            share = np.divide(covers[children], total, np.full(len(total), 0.5), where=total > 0)
            parents[children], tested[children] = splits, forest.features[splits]
            earlier[children], shares[children] = above, share
            z[children], reach[children] = z[above] * share, reach[splits] * share
            n_distinct[children] = n_distinct[splits] + (tested[above] < 0)
    return earlier - roots, np.stack([shares, z], axis=1), reach, n_distinct


@functools.cache
def _find_points(order: int) -> Floats2:
    """Return Gauss-Legendre (point, weight) rows for the interval from 0 to 1.

    NumPy's come from LAPACK, whose last bits may follow the CPU and the threads. These are the
    roots by Newton's method, from guesses that are rounded for the same reason.
    """
    x = np.cos(np.pi * (np.arange(order) + 0.75) / (order + 0.5)).round(8)
    for _ in range(6):
        before, value = np.ones(order), x
        for n in range(2, order + 1):
            before, value = value, ((2 * n - 1) * x * value - (n - 1) * before) / n
        slope = order * (before - x * value) / ((1 - x) * (1 + x))
        x = x - value / slope
    return np.stack([(1 + x) / 2, 1 / ((1 - x) * (1 + x) * slope * slope)], axis=1)


@kernel
def _add_shapley(
    first_tree: int,
    stop_tree: int,
    bounds: Ints,
    splits: Ints2,
    thresholds: Floats,
    masks: Bytes2,
    trees: Ints2,
    links: Ints2,
    shares: Floats2,
    leaves: Floats2,
    points: Floats2,
    values: Floats2,
    states: Out[Bytes2],
    products: Out[Floats2],
    sums: Out[Floats2],
    contributions: Out[Floats2],
) -> None:
    """Add a block's Shapley values to `contributions`: (used features, outputs * `_ROWS`).

    The three arrays before it are scratch. `trees` has the first output, and the range of the
    tree's `points`. Children follow their parents, so a pass down is a loop over the nodes, and a
    pass up is that loop reversed.
    """
    n_rows = values.shape[1]
    for tree in range(first_tree, stop_tree):
        root, n_nodes = bounds[tree], bounds[tree + 1] - bounds[tree]
        for i in range(n_rows):
            states[0, i], products[0, i] = _ON, 1.0
        for node in range(root, root + n_nodes):
            left = splits[node, LEFT]
            for i in range(n_rows if left else 0):
                x = values[splits[node, FEATURE], i]
                taken = 0 if goes_left(x, node, splits, thresholds, masks) else 1
                was_on = states[links[root + left, _EARLIER], i] == _ON
                states[left + taken, i] = _ON * was_on
                states[left + 1 - taken, i] = _LEAVING * was_on

        for point in range(trees[tree, 1], trees[tree, 2]):
            t, weight = points[point, 0], points[point, 1]
            for node in range(n_nodes):
                left, above = splits[root + node, LEFT], pointer(products, node * _ROWS)
                for child in range(left, left + 2 if left else 0):
                    z, off = shares[root + child, _Z], shares[root + child, _SHARE]
                    before = shares[root + links[root + child, _EARLIER], _Z] * (1 - t) + t
                    leaving, on = z * (1 - t) / before, (z * (1 - t) + t) / before
                    state = pointer(states, child * _ROWS)
                    at_node = pointer(products, child * _ROWS)
                    for i in range(n_rows):
                        factor = leaving if state[i] == _LEAVING else off
                        at_node[i] = above[i] * (on if state[i] == _ON else factor)

            for k in range(leaves.shape[1]):
                for node in range(n_nodes - 1, -1, -1):
                    left, total = splits[root + node, LEFT], pointer(sums, node * _ROWS)
                    if not left:
                        value, at_node = leaves[root + node, k], pointer(products, node * _ROWS)
                        for i in range(n_rows):
                            total[i] = value * at_node[i]
                        continue
                    row = links[root + node, _USED_FEATURE] * contributions.shape[1]
                    out = pointer(contributions, row + (trees[tree, 0] + k) * _ROWS)
                    z = shares[root + links[root + left, _EARLIER], _Z]
                    taken_back = (1 - z) / (z * (1 - t) + t)
                    leaving = weight * (-1 / (1 - t) - taken_back)
                    for child in range(left, left + 2):
                        z = shares[root + child, _Z]
                        on = weight * ((1 - z) / (z * (1 - t) + t) - taken_back)
                        state = pointer(states, child * _ROWS)
                        at_node = pointer(sums, child * _ROWS)
                        for i in range(n_rows):
                            factor = leaving if state[i] == _LEAVING else 0.0
                            out[i] += at_node[i] * (on if state[i] == _ON else factor)
                    first, second = pointer(sums, left * _ROWS), pointer(sums, (left + 1) * _ROWS)
                    for i in range(n_rows):
                        total[i] = first[i] + second[i]
