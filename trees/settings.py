"""The settings of a boosted-tree model."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from ..core.checks import check_fields, check_flag, check_integer, check_number
from ..core.errors import SettingError, list_choices
from ..core.public import public
from ..objectives.registry import check_objective, restore_objective, store_objective
from ..objectives.settings import ObjectiveSettings
from ..tables.schema.schema import ClassLabel

MAX_BINS = 255
MAX_DEPTH = 1024
STRATEGIES = "tree_per_class", "diagonal_hessian", "full_hessian"


class _Unset(int):
    """The depth when none was asked for. It follows `max_leaves`, through `replace` too."""


def _choose_depth(max_leaves: int | None) -> int:
    return _Unset(MAX_DEPTH if max_leaves else 6)


@public
@dataclass(frozen=True, kw_only=True)
class BoostedTrees(ObjectiveSettings):
    """Gradient-boosted trees, grown on histograms.

    With G and H the sums of a node's gradients and hessians, and T(G) being G shrunk towards 0 by
    `l1`, a leaf's value is `-learning_rate * T(G) / (H + l2)`. A split's gain is the sum of
    `T(G)**2 / (H + l2)` over its children, less that of the node.

    Attributes:
        rounds: Boosting rounds. Each grows a tree per output, or one tree with vector leaves.
        max_depth: The most splits above a leaf. `max_leaves` lifts the default; None is no limit.
        max_leaves: Grow the leaf with the best split first, until there are this many.
        max_bins: The most bins for one feature's values. Missing values have one more.
        min_child_weight: The least H of a child.
        min_leaf_rows: The fewest rows of a child.
        min_split_gain: A split's gain must exceed this.
        subsample: The share of rows that each round trains on.
        sampling: "uniform", or "gradient" to prefer the rows with large gradients.
        colsample: The share of features that each tree may split on.
        colsample_level: The share of those for each depth.
        colsample_node: The share of those for each node.
        monotone: For some columns, 1 if predictions may only rise with them, or -1 if only fall.
        interactions: Groups of columns. The splits above a leaf are all within one group.
        multiclass: "tree_per_class", or for vector leaves "diagonal_hessian" or "full_hessian".
        layer_by_layer: Update the scores and the gradients after each depth of a tree.
        class_weight: A factor for the weights of some classes' rows, or "balanced".
        ndcg_at: For "lambdarank": how many of a query's top rows NDCG counts.
        seed: Seeds all sampling, and the rounding of gradients.
        early_stopping: Stop once the validation loss has not improved for this many rounds, and
            keep the rounds up to the best one.
    """

    family: ClassVar[str] = "trees"

    rounds: int = 100
    learning_rate: float = 0.1
    max_depth: int | None = _choose_depth(None)
    max_leaves: int | None = None
    max_bins: int = MAX_BINS
    l2: float = 1.0
    l1: float = 0.0
    min_child_weight: float = 1.0
    min_leaf_rows: int = 1
    min_split_gain: float = 0.0
    subsample: float = 1.0
    sampling: str = "uniform"
    colsample: float = 1.0
    colsample_level: float = 1.0
    colsample_node: float = 1.0
    monotone: Mapping[Any, int] | None = field(default=None, hash=False)
    interactions: Sequence[Sequence[str | int]] | None = None
    multiclass: str = "tree_per_class"
    layer_by_layer: bool = False
    class_weight: Mapping[Any, float] | str | None = field(default=None, hash=False)
    ndcg_at: int = 10
    seed: int = 0
    early_stopping: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fields(self, check_integer, "rounds", "seed", low=0)
        check_fields(self, check_integer, "max_leaves", or_none=True, low=2)
        if isinstance(self.max_depth, _Unset):
            object.__setattr__(self, "max_depth", _choose_depth(self.max_leaves))
        elif isinstance(self.max_depth, int) and self.max_depth in (0, -1):
            raise SettingError(f"max_depth cannot be {self.max_depth}; for no limit, give None")
        else:
            check_fields(self, check_integer, "max_depth", or_none=True, low=1, high=MAX_DEPTH)
        check_fields(self, check_integer, "max_bins", low=2, high=MAX_BINS)
        check_fields(self, check_integer, "min_leaf_rows", "ndcg_at", low=1, high=2**62)
        check_fields(self, check_integer, "early_stopping", or_none=True, low=1)
        check_fields(self, check_number, "learning_rate", zero=False)
        penalties = "l2", "l1", "min_child_weight", "min_split_gain"
        check_fields(self, check_number, *penalties, zero=True)
        shares = "subsample", "colsample", "colsample_level", "colsample_node"
        check_fields(self, check_number, *shares, zero=False, high=1)
        check_fields(self, _check_choice, "sampling", choices=("uniform", "gradient"))
        check_fields(self, _check_choice, "multiclass", choices=STRATEGIES)
        check_fields(self, check_flag, "layer_by_layer")
        check_fields(self, _check_monotone, "monotone", or_none=True)
        check_fields(self, _check_interactions, "interactions", or_none=True)
        check_fields(self, _check_class_weight, "class_weight", or_none=True)
        check_objective(self)
        if self.sampling == "gradient" and self.subsample == 1:
            raise SettingError('sampling="gradient" needs a subsample below 1, such as 0.3')
        if self.layer_by_layer and self.max_leaves:
            raise SettingError("layer_by_layer grows whole depths, so it cannot have max_leaves")

    def __getstate__(self) -> dict[str, Any]:
        """Return its keywords, as values that name no inner class."""
        keywords = {k: v for k, v in vars(self).items() if not isinstance(v, _Unset)}
        return keywords | {"objective": store_objective(self.objective)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        BoostedTrees.__init__(self, **state | {"objective": restore_objective(state["objective"])})

    @property
    def depth_limit(self) -> int:
        return int(self.max_depth or MAX_DEPTH)


def store_settings(settings: BoostedTrees) -> dict[str, Any]:
    """Return JSON values. Mappings become pairs, since JSON's keys could only be text."""
    stored = {own.name: getattr(settings, own.name) for own in dataclasses.fields(settings)}
    for name, value in stored.items():
        if isinstance(value, Mapping):
            stored[name] = list(value.items())
    return stored | {"objective": store_objective(settings.objective)}


def restore_settings(stored: Mapping[str, Any]) -> BoostedTrees:
    given = dict(stored)
    for name in ("monotone", "class_weight"):
        if isinstance(given.get(name), list):
            given[name] = dict(given[name])
    if given["max_depth"] == _choose_depth(given.get("max_leaves")):
        del given["max_depth"]
    return BoostedTrees(**given | {"objective": restore_objective(given["objective"])})


def _check_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise SettingError(f"there is no {name} {value!r}; {list_choices(str(value), choices)}")
    return value


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _check_column(name: str, column: Any) -> str | int:
    if isinstance(column := _plain(column), bool) or not isinstance(column, str | int):
        raise SettingError(f"{name} takes the names or positions of columns, not {column!r}")
    return column


def _check_monotone(name: str, value: Any) -> dict[str | int, int]:
    if not isinstance(value, Mapping):
        raise SettingError(f'{name} must be such as {{"price": -1}}, not {value!r}')
    return {
        _check_column(name, column): check_integer(f"{name}[{column!r}]", direction, -1, 1)
        for column, direction in value.items()
    }


def _check_interactions(name: str, value: Any) -> tuple[tuple[str | int, ...], ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(g, list | tuple) for g in value):
        raise SettingError(f'{name} must be such as [["a", "b"], ["c"]], not {value!r}')
    return tuple(tuple(_check_column(name, column) for column in group) for group in value)


def _check_class_weight(name: str, value: Any) -> dict[ClassLabel, float] | str:
    if isinstance(value, str) and value == "balanced":
        return value
    if not isinstance(value, Mapping):
        raise SettingError(f'{name} must be "balanced" or such as {{"late": 3}}, not {value!r}')
    return {
        _plain(label): check_number(f"{name}[{label!r}]", factor, zero=False, high=1e20)
        for label, factor in value.items()
    }
