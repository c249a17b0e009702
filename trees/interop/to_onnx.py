"""Trees as ONNX's `TreeEnsemble`, in float64, so that every threshold stays as it is."""

from collections import defaultdict
from typing import Any

import numpy as np

from ...core.cpu.jit import Array, Floats, Ints
from ...core.onnx_graph import OnnxGraph
from ...tables.schema.schema import Schema
from ...tables.to_onnx import OnnxTable
from ..model.ensemble import Ensemble
from ..model.forest import Forest, list_levels

_AT_MOST, _MEMBER = 0, 6
#: A category's id is its level plus `_FIRST_LEVEL`. Runtimes have differed on whether 0 and NaN
#: can be in a set, so missing has an id too.
_MISSING, _FIRST_LEVEL = 1, 2
#: Some versions of onnxruntime take a root for a leaf if its two children have one index, even if
#: one counts leaves and the other splits. With this many unused leaves first, they never have.
_SPARE_LEAVES = 2


def add_trees(graph: OnnxGraph, table: OnnxTable, schema: Schema, ensemble: Ensemble) -> str:
    """Return float64 (rows, outputs) scores."""
    forest, base_scores = Forest.of(ensemble), ensemble.base_scores.copy()
    trees = []
    for tree in forest.list_scalar_trees():
        if len(tree) > 1:
            trees.append(tree)
        else:
            base_scores[tree.outputs[0]] += tree.values[0, 0]
    if not trees:
        return table.repeat(base_scores)

    numeric = np.unique(forest.features[forest.on_number]).tolist()
    categorical = np.unique(forest.features[forest.on_category]).tolist()
    columns = [table.read_columns(numeric)] if numeric else []
    for i in categorical:
        ids = list_levels(ensemble, i, len(schema.features[i].vocabulary or ())) + _FIRST_LEVEL
        columns.append(graph.cast(table.read_ids(i, ids, _MISSING), "float64"))
    positions = np.zeros(len(schema.features), np.int64)
    positions[numeric + categorical] = np.arange(len(numeric) + len(categorical))
    inputs = graph.add("Concat", *columns, axis=1)
    attributes = _describe(trees, positions, ensemble.levels)
    sums = graph.add("TreeEnsemble", inputs, n_targets=len(base_scores), **attributes)
    return graph.add("Add", sums, base_scores)


def _describe(trees: list[Forest], positions: Ints, levels: Ints) -> dict[str, Any]:
    """Return the node's attributes. Splits and leaves are numbered apart, across all the trees."""
    parts: dict[str, list[Array]] = defaultdict(list)
    parts["leaf_weights"].append(np.zeros(_SPARE_LEAVES))
    parts["leaf_targetids"].append(np.zeros(_SPARE_LEAVES, np.int64))
    n_splits, n_leaves = 0, _SPARE_LEAVES
    for tree in trees:
        is_leaf, splits = tree.lefts == 0, np.flatnonzero(tree.lefts)
        ids = np.where(is_leaf, n_leaves + np.cumsum(is_leaf), n_splits + np.cumsum(~is_leaf)) - 1
        true_side = np.zeros(len(tree), np.int64)
        for node in np.flatnonzero(tree.on_category).tolist():
            true_side[node], members = _list_members(tree, node, levels[tree.features[node]])
            parts["membership_values"].append(members)
        yes, no = (tree.lefts + true_side)[splits], (tree.lefts + 1 - true_side)[splits]
        attributes = {
            "tree_roots": ids[:1],
            "nodes_featureids": positions[tree.features[splits]],
            "nodes_modes": np.where(tree.on_category[splits], _MEMBER, _AT_MOST).astype(np.uint8),
            "nodes_splits": tree.thresholds[splits],
            "nodes_missing_value_tracks_true": (tree.missing_left & tree.on_number)[splits],
            "nodes_truenodeids": ids[yes],
            "nodes_trueleafs": is_leaf[yes],
            "nodes_falsenodeids": ids[no],
            "nodes_falseleafs": is_leaf[no],
            "leaf_targetids": tree.outputs[is_leaf],
            "leaf_weights": tree.values[is_leaf, 0],
        }
        for name, values in attributes.items():
            parts[name].append(values)
        n_splits, n_leaves = n_splits + len(splits), n_leaves + len(splits) + 1
    joined = {name: np.concatenate(arrays) for name, arrays in parts.items()}
    # Modes and floats are tensors, and the rest are lists of integers.
    return {n: v if v.dtype.kind in "uf" else v.astype(int).tolist() for n, v in joined.items()}


def _list_members(tree: Forest, node: int, n_levels: int) -> tuple[int, Floats]:
    """Return the side with the smaller set that is not empty, and its ids, ended by NaN."""
    is_left = np.append(tree.missing_left[node], tree.find_left_levels(node)[:n_levels])
    sets = [np.flatnonzero(is_left), np.flatnonzero(~is_left)]
    side = int(np.argmin([len(members) or np.inf for members in sets]))
    return side, np.append(sets[side] + _MISSING, np.nan)
