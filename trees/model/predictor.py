"""The compiled batch predictor.

Values are first binned by the thresholds that the model uses. A block of rows then takes a tree in
two stages, with no branch on the data.

1. The tree's *top* is its first 255 splits that have only splits on numbers above them. Each is
   applied to the whole block at once, as a few operations on vectors of bytes.
2. Any other split is one test of a bit, and a leaf is a node that leads to itself. So the rows walk
   what is left depth by depth, and their loads overlap.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from ...core.cpu.intrinsics import Pointer, pointer
from ...core.cpu.jit import Bytes2, Floats2, Indices, Indices2, Ints, Ints2, Out, inline, kernel
from ...core.cpu.simd import ROUTED_ROWS, route_rows
from ...core.cpu.threads import check_cancelled
from ...core.tensors import from_numpy, to_numpy
from ...tables.shards.sparse import SparseRows
from ..binning.bins import N_BINS, BinMapper, category_edges, count_copies

_BLOCK_ROWS = ROUTED_ROWS
#: A row leaves the top by an *exit*, whose number is a byte.
_MAX_TESTS = 255
#: The columns of the table of trees. The last is the depth that remains below the top.
_ROOT, _DEPTH, _OUTPUT, _FIRST_TEST, _N_TESTS, _REST = range(6)
#: Below this depth, few of a block's rows are still on their way. Each goes on alone.
_LOCKSTEP_DEPTH = 10
#: The most bins that a batch of sparse rows is spread over at a time.
_SPARSE_CELLS = 1 << 22
#: The steps of a row down a tree that one call of the kernel takes, so that Ctrl-C is prompt.
_STEPS_PER_CALL = 1 << 25


class TreePredictor:
    """Trees, laid out for the kernel. `levels` is `Ensemble.levels`."""

    def __init__(self, levels: Ints, nodes: pa.Table, depths: Ints) -> None:
        names = "tree", "output", "left", "feature", "threshold", "missing_left"
        arrays = (to_numpy(nodes[name]) for name in names)
        trees, outputs, lefts, features, thresholds, missing_left = arrays
        roots = np.searchsorted(trees, np.arange(len(depths)))
        tree_table = np.zeros((len(depths), 6), np.int64)
        tree_table[:, :3] = np.stack([roots, depths, outputs[roots]], axis=1)
        values = to_numpy(nodes["value"].combine_chunks().flatten()).reshape(len(nodes), -1)
        # Only the features that have splits are binned. A leaf reads the first.
        sources = np.maximum(features, 0).astype(int)
        used = np.unique(sources)

        goes_right = np.zeros((len(nodes), N_BINS // 8), np.uint8)
        tails = np.packbits(~np.tri(N_BINS, dtype=bool), axis=1, bitorder="little")
        by_feature = np.argsort(features, kind="stable")
        starts, stops = np.searchsorted(features[by_feature], [used, used + 1])
        edges, (last_bins, copies) = {}, np.zeros((2, len(nodes)), np.int64)
        # The mask of a split on a two-byte feature is longer, and follows those of all the nodes.
        all_masks, mask_starts = [goes_right], np.arange(len(nodes)) * (N_BINS // 32)
        for feature, start, stop in zip(used.tolist(), starts, stops, strict=True):
            splits, n_levels = by_feature[start:stop], levels[feature]
            if n_levels:
                edges[feature] = category_edges(n_levels)
                inverted = _invert_categories(
                    nodes["categories"].take(from_numpy(splits)), n_levels
                )
                inverted[:, 0] |= ~missing_left[splits]
                if n_levels < N_BINS:
                    goes_right[splits] = inverted
                    continue
                first = sum(part.size for part in all_masks)
                mask_starts[splits] = (first + np.arange(len(splits)) * inverted.shape[1]) // 4
                all_masks.append(inverted)
                continue
            # Nothing exceeds infinity, so that threshold needs no edge.
            edges[feature] = np.unique(thresholds[splits][thresholds[splits] < np.inf])
            positions = np.searchsorted(edges[feature], thresholds[splits])
            n_copies = count_copies(len(edges[feature]))
            last_bins[splits], copies[splits] = positions // n_copies + 1, positions % n_copies
            goes_right[splits] = tails[last_bins[splits]]
        goes_right[:, 0] |= (lefts > 0) & ~missing_left
        masks = np.concatenate(all_masks, axis=None).view("<u4").astype(np.uint32, copy=False)
        self._bins = BinMapper.from_edges(edges, levels > 0)
        used_ids = self._bins.first_copies[sources] + copies
        two_byte = np.stack([self._bins.high_rows[used_ids] * (lefts > 0), mask_starts], axis=1)
        two_byte = two_byte[: len(nodes) * bool(len(self._bins.two_byte_features))].astype(
            np.uint32
        )
        following = np.where(lefts > 0, roots[trees] + lefts, np.arange(len(nodes)))
        links = np.stack([used_ids, following], axis=1).astype(np.uint32)
        tests = np.empty((np.count_nonzero(last_bins), 5), np.uint32)
        ends = np.zeros(len(tests) + len(depths), np.uint32)
        scratch = np.empty((2, len(nodes)), np.int64)
        _compile_tops(links, masks, last_bins, scratch, tree_table, tests, ends)
        self._model = tree_table, tests, ends, links, two_byte, masks, values
        steps_per_block = _BLOCK_ROWS * int((depths + values.shape[1]).sum())
        self._rows_per_call = _BLOCK_ROWS * max(1, _STEPS_PER_CALL // steps_per_block)

    def add_scores(self, values: Floats2, scores: Floats2) -> None:
        """Add the trees' values to (outputs, rows) scores, for (features, rows) levels."""
        columns = self._bins.allocate(values.shape[1])
        self._bins.transform(values, 0, columns)
        self._add(columns, 0, scores)

    def add_sparse_scores(self, rows: SparseRows, scores: Floats2) -> None:
        zero_bins = self._bins.find_zero_bins()
        step = max(1, _SPARSE_CELLS // len(zero_bins))
        for start in range(0, len(rows), step):
            batch = self._bins.copy_entries(rows.select(slice(start, start + step)))
            columns = np.repeat(zero_bins[:, None], len(batch), axis=1)
            bins = self._bins.transform_entries(batch.columns, batch.values)
            columns[batch.columns, batch.list_rows()] = bins
            self._add(columns, start, scores)

    def _add(self, columns: Bytes2, first: int, scores: Floats2) -> None:
        block = np.empty((len(columns) + 1, _BLOCK_ROWS), np.uint8)
        at = np.empty(_BLOCK_ROWS, np.uint32)
        for start in range(0, columns.shape[1], self._rows_per_call):
            check_cancelled()
            stop = min(start + self._rows_per_call, columns.shape[1])
            _add_trees(columns, start, stop, *self._model, first, block, at, scores)


def _invert_categories(masks: pa.ChunkedArray, n_levels: int) -> Bytes2:
    """Turn masks of the levels that go left into masks of the bins that go right."""
    packed = np.frombuffer(b"".join(masks.to_pylist()), np.uint8).reshape(-1, (n_levels + 7) // 8)
    goes_left = np.unpackbits(packed, axis=1, count=n_levels, bitorder="little")
    goes_right = np.zeros((len(packed), max(N_BINS, (n_levels | 31) + 1)), np.uint8)
    goes_right[:, 1 : n_levels + 1] = 1 - goes_left
    return np.packbits(goes_right, axis=1, bitorder="little")


@kernel
def _compile_tops(
    links: Indices2,
    goes_right: Indices,
    last_bins: Ints,
    scratch: Out[Ints2],
    trees: Out[Ints2],
    tests: Out[Indices2],
    ends: Out[Indices],
) -> None:
    """Write `route_rows`'s tests for each tree's top, and to `ends` the node at each exit.

    A tree has one more exit than tests, and a left child keeps its parent's. `last_bins` is 0
    unless a node splits on a number.
    """
    exits, heights, n_tests = scratch[0], scratch[1], 0
    for node in range(len(links) - 1, -1, -1):
        left, exits[node] = np.int64(links[node, 1]), -1
        heights[node] = 0 if left == node else 1 + max(heights[left], heights[left + 1])
    for index in range(len(trees)):
        tree, exit_nodes = trees[index], ends[n_tests + index :]
        exits[tree[_ROOT]], tree[_FIRST_TEST] = 0, n_tests
        stop = trees[index + 1, _ROOT] if index + 1 < len(trees) else len(links)
        for node in range(tree[_ROOT], stop):
            if exits[node] < 0:
                continue
            if not last_bins[node] or tree[_N_TESTS] == _MAX_TESTS:
                exit_nodes[exits[node]], tree[_REST] = node, max(tree[_REST], heights[node])
                continue
            tree[_N_TESTS] += 1
            left, test, n_tests = np.int64(links[node, 1]), tests[n_tests], n_tests + 1
            exits[left], exits[left + 1] = exits[node], tree[_N_TESTS]
            # Less 1, the bin of missing values is the greatest. Less 128, a byte sorts as signed.
            shift = 128 + np.int64(goes_right[8 * node] & 1)
            test[0] = links[node, 0] * _BLOCK_ROWS
            for k, byte in enumerate((shift, last_bins[node] - shift, exits[node], tree[_N_TESTS])):
                test[k + 1] = (byte & 255) * 0x01010101


@inline
def _follow(node: Any, bins: Pointer, link: Pointer, two_byte: Indices2, masks: Pointer) -> Any:
    """Return the child that a row goes to, or the node itself if it is a leaf."""
    b, first = np.int64(bins[np.int64(link[2 * node]) * _BLOCK_ROWS]), 8 * node
    if len(two_byte):
        high_row, first = np.int64(two_byte[node, 0]), np.int64(two_byte[node, 1])
        b |= np.int64(bins[high_row * _BLOCK_ROWS]) * (high_row > 0) << 8
    return link[2 * node + 1] + ((np.int64(masks[first + (b >> 5)]) >> (b & 31)) & 1)


@kernel
def _add_trees(
    columns: Bytes2,
    begin: int,
    end: int,
    trees: Ints2,
    tests: Indices2,
    ends: Indices,
    links: Indices2,
    two_byte: Indices2,
    goes_right: Indices,
    values: Floats2,
    first: int,
    block: Out[Bytes2],
    at: Out[Indices],
    scores: Out[Floats2],
) -> None:
    """Add every tree's leaf values to `scores`, for rows `begin` to `end` of (features, rows) bins.

    Their row 0 is row `first` of `scores`. `links` has each node's feature and left child. If any
    feature has two bytes, `two_byte` has each node's row of high bytes and the start of its mask.
    `block` and `at` are scratch.
    """
    n_features = len(columns)
    bins, link, masks = pointer(block, 0), pointer(links, 0), pointer(goes_right, 0)
    exits, width = pointer(block[n_features], 0), values.shape[1]
    for start in range(begin, end, _BLOCK_ROWS):
        count = min(_BLOCK_ROWS, end - start)
        for feature in range(n_features):
            source = pointer(columns[feature], start)
            for i in range(count):
                bins[feature * _BLOCK_ROWS + i] = source[i]
        for index in range(len(trees)):
            tree, depth = trees[index], trees[index, _DEPTH]
            # A test of a block costs about as much as three steps of one row.
            if count * (depth - tree[_REST]) > 3 * tree[_N_TESTS]:
                route_rows(bins, pointer(tests, 5 * tree[_FIRST_TEST]), tree[_N_TESTS], exits)
                depth, nodes = tree[_REST], pointer(ends, tree[_FIRST_TEST] + index)
                for i in range(count):
                    at[i] = nodes[exits[i]]
            else:
                for i in range(count):
                    at[i] = tree[_ROOT]
            for _ in range(min(depth, _LOCKSTEP_DEPTH)):
                for i in range(count):
                    at[i] = _follow(np.int64(at[i]), pointer(bins, i), link, two_byte, masks)
            for i in range(count if depth > _LOCKSTEP_DEPTH else 0):
                while link[2 * np.int64(at[i]) + 1] != at[i]:
                    at[i] = _follow(np.int64(at[i]), pointer(bins, i), link, two_byte, masks)
            for k in range(width):
                out = pointer(scores[tree[_OUTPUT] + k], first + start)
                leaf_values = pointer(values, k)
                for i in range(count):
                    out[i] += leaf_values[np.int64(at[i]) * width]
