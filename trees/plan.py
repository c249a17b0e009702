"""The settings as they apply to one table. The driver checks them, and the workers get this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..core.cpu.jit import Array, Floats, Ints
from ..core.errors import DataError, SettingError, list_choices
from ..core.tensors import Parcel
from ..tables.schema.schema import ClassLabel, Schema
from ..tables.shards.batch import matrix_column_name
from .model.ensemble import Ensemble
from .model.forest import Forest
from .settings import BoostedTrees

#: A full hessian's histogram has a channel for each pair of classes.
MAX_FULL_CLASSES = 32


@dataclass(frozen=True, eq=False)
class TreePlan:
    """The settings of trees, with their columns and classes resolved to positions."""

    settings: BoostedTrees
    #: For each feature: 1, -1, or 0 if it is not monotone.
    directions: Ints
    #: (groups, features): which may meet above a leaf. No groups means no constraint.
    interactions: Array
    #: A factor for each class, unless there are none or they are to be balanced.
    class_weights: Floats | None
    #: The outputs that one tree adds to.
    tree_width: int
    #: The start and the nodes of a model to go on from.
    init_model: tuple[Parcel, Parcel] | None


def make_plan(settings: BoostedTrees, schema: Schema, init_model: Ensemble | None) -> TreePlan:
    """Check the settings against a table's schema, and resolve them."""
    for feature in schema.features:
        if feature.shape:
            raise DataError(
                f"column {feature.name!r} holds tensors, which only a network can read; leave it "
                f"out with ignore=[{feature.name!r}] (--ignore)"
            )
    if callable(settings.objective):
        settings.objective.check(len(schema.target.labels))  # type: ignore[attr-defined]
    if settings.class_weight is not None and schema.target.is_soft:
        raise SettingError("class_weight needs classes, not labels between 0 and 1; use weight")
    width = _find_tree_width(settings, schema)
    if init_model is not None and init_model.n_trees and init_model.tree_width != width:
        raise SettingError(
            f"init_model's leaves have {init_model.tree_width} value(s), and multiclass="
            f"{settings.multiclass!r} would give them {width}"
        )
    directions = _find_directions(settings, schema, width)
    interactions = _find_interactions(settings.interactions or (), schema)
    if init_model is not None and directions.any():
        _check_monotone(Forest.of(init_model), directions, schema)
    if init_model is not None and len(interactions):
        _check_interactions(Forest.of(init_model), interactions, schema)
    return TreePlan(
        settings,
        directions,
        interactions,
        _find_class_weights(settings.class_weight, schema.target.classes),
        width,
        None if init_model is None else (Parcel(init_model.start), Parcel(init_model.nodes)),
    )


def _find_tree_width(settings: BoostedTrees, schema: Schema) -> int:
    strategy, objective = settings.multiclass, schema.target.objective
    if (n_outputs := schema.target.n_outputs) == 1 or strategy == "tree_per_class":
        return 1
    if strategy == "full_hessian" and objective != "multiclass":
        raise SettingError(f'"full_hessian" is for classes; {objective} takes "diagonal_hessian"')
    if strategy == "full_hessian" and n_outputs > MAX_FULL_CLASSES:
        raise SettingError(
            f'"full_hessian" takes up to {MAX_FULL_CLASSES} classes, and there are {n_outputs}; '
            'use "diagonal_hessian"'
        )
    if settings.l1:
        raise SettingError(f"multiclass={strategy!r} has no l1; leave one of them out, or use l2")
    return n_outputs


def _find_feature(keyword: str, column: str | int, schema: Schema) -> int:
    """Return a column's position among the features. An array's own positions count too."""
    names = [feature.name for feature in schema.features]
    if isinstance(column, int) and schema.matrix_width is not None:
        column = matrix_column_name(column)
    if isinstance(column, int) and 0 <= column < len(names):
        if str(column) in names and names[column] != str(column):
            raise SettingError(
                f"{keyword} lists {column}, which is the position of feature {names[column]!r} and "
                "the name of another; give the name, as a string"
            )
        return column
    if column not in names:
        hint = list_choices(str(column), names)
        raise SettingError(f"{keyword} lists {column!r}, which is not a feature; {hint}")
    return names.index(str(column))


def _find_directions(settings: BoostedTrees, schema: Schema, tree_width: int) -> Ints:
    directions = np.zeros(len(schema.features), np.int64)
    for column, direction in (settings.monotone or {}).items():
        position = _find_feature("monotone", column, schema)
        if direction and schema.features[position].kind.is_categorical:
            raise SettingError(f"monotone lists {column!r}, whose categories have no order")
        directions[position] = direction
    if directions.any() and (schema.target.objective == "multiclass" or tree_width > 1):
        raise SettingError("monotone cannot be had with the multiclass objective or vector leaves")
    return directions


def _find_interactions(groups: Sequence[Sequence[str | int]], schema: Schema) -> Array:
    """Return (groups, features) memberships. Unlisted features are one more group."""
    members = np.zeros((len(groups), len(schema.features)), bool)
    for is_member, group in zip(members, groups, strict=True):
        is_member[[_find_feature("interactions", column, schema) for column in group]] = True
    return np.vstack([members, ~members.any(axis=0)]) if groups else members


def _check_monotone(forest: Forest, directions: Ints, schema: Schema) -> None:
    """Refuse trees in which a leaf on one side of a monotone split passes one on the other side."""
    lows, highs = forest.values[:, 0].copy(), forest.values[:, 0].copy()
    for splits, lefts in reversed(forest.list_layers()):
        lows[splits] = np.minimum(lows[lefts], lows[lefts + 1])
        highs[splits] = np.maximum(highs[lefts], highs[lefts + 1])
        # A threshold of infinity parts only the missing values, which have no order.
        signs = directions[forest.features[splits]] * (forest.thresholds[splits] < np.inf)
        is_broken = (signs != 0) & (highs[lefts + (signs < 0)] > lows[lefts + (signs > 0)])
        if is_broken.any():
            node = splits[is_broken.argmax()]
            raise SettingError(
                f"monotone lists {schema.features[forest.features[node]].name!r}, but tree "
                f"{forest.trees[node]} of init_model is not monotone in it, and new trees cannot "
                "undo that; train with monotone from the first round"
            )


def _check_interactions(forest: Forest, interactions: Array, schema: Schema) -> None:
    """Refuse trees in which the splits above a leaf are not all within one group."""
    groups = np.ones((len(forest), len(interactions)), bool)
    for splits, lefts in forest.list_layers():
        remaining = groups[splits] & interactions.T[forest.features[splits]]
        groups[lefts] = groups[lefts + 1] = remaining
        if (is_broken := ~remaining.any(axis=1)).any():
            node = splits[is_broken.argmax()]
            raise SettingError(
                f"tree {forest.trees[node]} of init_model splits on "
                f"{schema.features[forest.features[node]].name!r} below columns that interactions "
                "keeps apart from it; train with interactions from the first round"
            )


def _find_class_weights(
    class_weight: Mapping[ClassLabel, float] | str | None, classes: Sequence[ClassLabel]
) -> Floats | None:
    if class_weight is not None and not classes:
        raise SettingError("class_weight is for the binary and multiclass objectives")
    if not isinstance(class_weight, Mapping):
        return None
    spelled = {str(c).lower(): k for k, c in enumerate(classes) if not isinstance(c, str)}
    numbers, factors = spelled | {c: k for k, c in enumerate(classes)}, np.ones(len(classes))
    for label, factor in class_weight.items():
        if (number := numbers.get(label, spelled.get(str(label).lower()))) is None:
            hint = list_choices(str(label), list(map(str, classes)))
            raise SettingError(f"class_weight lists {label!r}, which is not a class; {hint}")
        factors[number] = factor
    return factors
