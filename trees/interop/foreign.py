"""Another library's model in one neutral form, and its conversion to a schema and an ensemble."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ...core.cpu.jit import Array, Floats, Floats2, Ints
from ...core.errors import SettingError, warn
from ...objectives import find_objective
from ...tables.schema.column_format import ColumnFormat
from ...tables.schema.identity import spell
from ...tables.schema.kinds import Kind, kind_of_type
from ...tables.schema.schema import ClassLabel, Column, Feature, Schema, Target
from ...tables.shards.batch import matrix_column_name
from ..binning.categories import CategoryGroups
from ..model.ensemble import NODE_SCHEMA, Ensemble, pack_start
from ..settings import MAX_DEPTH, MAX_LEVELS, BoostedTrees


def refuse(what: str, reason: str) -> SettingError:
    return SettingError(f"cannot import {what}: {reason}")


def stand_in(objective: str) -> dict[str, Any]:
    """Return the settings for a loss that we lack, whose scores are its predictions."""
    warn(
        f"there is no objective like {objective}, so the model is imported as squared_error. It "
        "predicts the same, but further rounds would minimise that loss"
    )
    return {"objective": "squared_error"}


class CategorySplit(NamedTuple):
    """The codes that go one way. All others go the other way."""

    codes: Ints
    go_left: bool


@dataclass(frozen=True, eq=False)
class ForeignTree:
    """A row per node, in any order after the root, with the meanings of `NODE_SCHEMA`."""

    output: int
    #: Each node's children, or -1 for a leaf.
    lefts: Ints
    rights: Ints
    features: Ints
    thresholds: Floats
    missing_left: Array
    gains: Floats
    covers: Floats
    values: Floats2
    #: By node.
    category_splits: Mapping[int, CategorySplit]

    def list_nodes(self) -> Ints:
        """Return the nodes that the root leads to, in breadth-first order."""
        layers = [np.zeros(1, np.int64)]
        while len(parents := layers[-1][self.lefts[layers[-1]] >= 0]):
            layers.append(np.stack([self.lefts[parents], self.rights[parents]], 1).reshape(-1))
            if layers[-1].min() < 1 or sum(map(len, layers)) > len(self.lefts):
                raise ValueError("its nodes do not form a tree")
            if len(layers) > MAX_DEPTH + 1:
                raise refuse("its trees", f"one is deeper than {MAX_DEPTH}")
        return np.concatenate(layers)


@dataclass(frozen=True, eq=False)
class ForeignModel:
    """What a reader of another library's format returns."""

    library: str
    #: Keywords of `BoostedTrees`.
    settings: Mapping[str, Any]
    n_features: int
    #: Empty if it was trained on an array.
    names: Sequence[str]
    #: For each categorical feature, the value that each code stands for.
    categories: Mapping[int, Sequence[Any]]
    base_scores: Floats
    #: Round by round, and within one by output.
    trees: Sequence[ForeignTree]
    #: The features that were booleans.
    booleans: Sequence[int] = ()
    #: Whether the library rounds its input to float32, as the thresholds then do too.
    rounds_input: bool = False
    #: The features whose `categories` the file leaves in doubt, each with the reason.
    doubts: Mapping[int, str] = field(default_factory=dict)

    def list_names(self) -> list[str]:
        return list(self.names) or list(map(matrix_column_name, range(self.n_features)))


def convert(
    model: ForeignModel, classes: Sequence[ClassLabel] | None, missing: float | None
) -> tuple[Schema, Ensemble, BoostedTrees]:
    """Return the same model in our terms. `missing` is a number that stands for no value."""
    names = model.list_names()
    for i, reason in model.doubts.items():
        remedy = f"pass categories={{{names[i]!r}: [...]}}, in the order of their codes"
        raise refuse(f"the column {names[i]!r}", f"{reason}; {remedy}")
    features = tuple(_make_feature(model, i, name) for i, name in enumerate(names))
    is_vector = bool(model.trees) and model.trees[0].values.shape[1] > 1
    strategy = "diagonal_hessian" if is_vector else "tree_per_class"
    settings = BoostedTrees(**model.settings, multiclass=strategy)
    words = () if missing is None else (np.format_float_positional(missing, trim="-"),)
    numeric = [f.name for f in features if f.vocabulary is None and words]
    schema = Schema(
        features,
        _make_target(settings, len(model.base_scores), classes),
        matrix_width=None if model.names else model.n_features,
        query="query" if find_objective(settings.objective_name).ranks_queries else None,
        column_formats=dict.fromkeys(numeric, ColumnFormat(missing=words)),
    )
    groups, first_codes = _group_categories(model, features)
    start = pack_start(model.base_scores, groups.count_levels(features), groups)
    tables = [_list_nodes(number, tree, first_codes) for number, tree in enumerate(model.trees)]
    nodes = pa.concat_tables([NODE_SCHEMA.empty_table(), *tables]).combine_chunks()
    rerouted = np.zeros(len(features)) if model.rounds_input else None
    return schema, Ensemble.restore(schema, Ensemble(start, nodes, rerouted).store()), settings


def _make_feature(model: ForeignModel, position: int, name: str) -> Feature:
    if position not in model.categories:
        return Feature(name, Kind.BOOLEAN if position in model.booleans else Kind.NUMBER)
    values = pa.array(list(model.categories[position]))
    vocabulary = spell(values)
    if vocabulary.null_count or len(vocabulary.unique()) < len(vocabulary):
        raise refuse(f"the column {name!r}", "its categories are not distinct values")
    if "" in vocabulary.to_pylist():
        warn(f"the column {name!r} has the empty text as a category, which is missing here")
    is_code = kind_of_type(values.type) is Kind.NUMBER
    return Feature(name, Kind.CODE if is_code else Kind.TEXT, vocabulary)


def _make_target(
    settings: BoostedTrees, n_outputs: int, classes: Sequence[ClassLabel] | None
) -> Target:
    name = settings.objective_name
    objective = find_objective(name)
    if n_outputs > 1 and name != "multiclass" and not objective.takes_several_labels:
        raise refuse(f"{n_outputs} labels", f"the objective {name!r} takes one")
    if not objective.classifies:
        if classes is not None:
            raise SettingError(f"classes is for a classifier, and the objective is {name!r}")
        names = [f"label_{k}" for k in range(n_outputs)] if n_outputs > 1 else ["label"]
        first, *more = (Column(label, Kind.NUMBER) for label in names)
        return Target(first, name, (), tuple(more), settings.output_quantiles)
    n_classes = max(n_outputs, 2)
    classes = tuple(range(n_classes) if classes is None else classes)
    kinds = {str: Kind.TEXT, bool: Kind.BOOLEAN, int: Kind.NUMBER, float: Kind.NUMBER}
    kind, *others = set(map(type, classes)) or {object}
    if not n_classes == len(classes) == len(set(classes)) or others or kind not in kinds:
        raise SettingError(
            f"classes must be {n_classes} distinct texts, numbers or booleans, not {classes!r}"
        )
    return Target(Column("label", kinds[kind]), name, classes)


def _group_categories(
    model: ForeignModel, features: Sequence[Feature]
) -> tuple[CategoryGroups, dict[int, Ints]]:
    """Return the groups, and for each categorical feature a code of each of its levels.

    If a feature has too many categories for a level each, those that no split lists share one.
    """
    sizes, levels, first_codes = np.zeros(len(features), np.int64), [np.empty(0, np.int64)], {}
    for i, values in model.categories.items():
        first_codes[i] = np.arange(max(len(values), 1))
    for i in sorted(i for i, codes in first_codes.items() if len(codes) > MAX_LEVELS):
        splits = (
            s for t in model.trees for n, s in t.category_splits.items() if t.features[n] == i
        )
        listed = np.concatenate([levels[0], *(split.codes for split in splits)])
        keys = np.where(np.isin(first_codes[i], listed), first_codes[i], -1)
        _, first_codes[i], own = np.unique(keys, return_index=True, return_inverse=True)
        if len(first_codes[i]) > MAX_LEVELS:
            reason = f"its splits tell over {MAX_LEVELS:,} categories apart"
            raise refuse(f"the column {features[i].name!r}", reason)
        sizes[i] = len(own)
        levels.append(own)
    return CategoryGroups(sizes, np.concatenate(levels).astype(np.uint16)[None]), first_codes


def _list_nodes(number: int, tree: ForeignTree, first_codes: Mapping[int, Ints]) -> pa.Table:
    nodes = tree.list_nodes()
    is_split = tree.lefts[nodes] >= 0
    features, masks = np.where(is_split, tree.features[nodes], -1), [b""] * len(nodes)
    on_category = np.isin(features, list(first_codes))
    if np.isin(nodes[is_split & ~on_category], list(tree.category_splits)).any():
        raise ValueError("it splits a column of numbers by categories")
    for row in np.flatnonzero(on_category).tolist():
        codes, split = first_codes[features[row]], tree.category_splits.get(nodes[row])
        if split is None:  # Ordered categories are split as numbers are.
            goes_left = codes <= tree.thresholds[nodes[row]]
        else:
            goes_left = np.isin(codes, split.codes, invert=not split.go_left)
        masks[row] = np.packbits(goes_left, bitorder="little").tobytes()
    values = np.where(is_split[:, None], 0.0, tree.values[nodes])
    columns = [
        np.full(len(nodes), number),
        np.full(len(nodes), tree.output),
        np.where(is_split, 2 * np.cumsum(is_split) - 1, 0),
        features,
        np.where(is_split & ~on_category, tree.thresholds[nodes], 0.0),
        is_split & tree.missing_left[nodes],
        masks,
        np.where(is_split, tree.gains[nodes], 0.0),
        tree.covers[nodes],
        pa.ListArray.from_arrays(np.arange(len(nodes) + 1) * values.shape[1], values.reshape(-1)),
    ]
    return pa.table(columns, schema=NODE_SCHEMA)
