"""The settings of a boosted-tree model. It imports little, since `--help` reads it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from ..core.checks import check_flag, check_integer, integer, number, one_of, to_python
from ..core.errors import SettingError
from ..core.public import public
from ..core.settings import ModelSettings, list_types, setting, to_keywords

#: The bins for values that a byte can number, beside the one for missing values.
BYTE_BINS = 255
MAX_BINS = 4095
#: The most categories, or groups of them, that trees tell apart in one column.
MAX_LEVELS = (1 << 14) - 1
MAX_DEPTH = 1024
#: A large table's bins are held twice only if a tree needs at most this share of them.
MOST_SHARE_COPIED = 0.75
_SHARE, _PENALTY, _COUNT = number(high=1), number(zero=True), integer(1, 2**62)


class _Unset(int):
    """The depth when none was asked for. It follows `max_leaves`, through `replace` too."""


_DEFAULT_DEPTH = _Unset(6)


def _choose_depth(max_leaves: int | None) -> int:
    return _Unset(MAX_DEPTH) if max_leaves else _DEFAULT_DEPTH


def _check_depth(name: str, value: Any) -> int:
    if isinstance(value, int) and value in (0, -1):
        raise SettingError(f"{name} cannot be {value}; for no limit, give None")
    return value if isinstance(value, _Unset) else check_integer(name, value, 1, MAX_DEPTH)


def _check_column(name: str, column: Any) -> str | int:
    if isinstance(column := to_python(column), bool) or not isinstance(column, str | int):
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


def _check_class_weight(name: str, value: Any) -> dict[Any, float] | str:
    if isinstance(value, str) and value == "balanced":
        return value
    if not isinstance(value, Mapping):
        raise SettingError(f'{name} must be "balanced" or such as {{"late": 3}}, not {value!r}')
    check = number(high=1e20)
    return {to_python(label): check(f"{name}[{label!r}]", x) for label, x in value.items()}


@public
@dataclass(frozen=True, kw_only=True)
class BoostedTrees(ModelSettings):
    """Gradient-boosted trees, grown on histograms.

    With G and H the sums of a node's gradients and hessians, and T(G) being G shrunk towards 0 by
    `l1`, a leaf's value is `-learning_rate * T(G) / (H + l2)`. A split's gain is the sum of
    `T(G)**2 / (H + l2)` over its children, less that of the node. Each round grows a tree per
    output, or one tree with vector leaves. `max_depth=None` is no limit.
    """

    family: ClassVar[str] = "trees"

    rounds: int = setting(100, integer(0), "Boosting rounds.")
    learning_rate: float = setting(0.1, number(), "Scales each leaf's value.")
    max_depth: int | None = setting(
        _DEFAULT_DEPTH, _check_depth, "The most splits to a leaf. max_leaves lifts the default."
    )
    max_leaves: int | None = setting(None, integer(2), "Grow best first, to this many leaves.")
    max_bins: int = setting(
        BYTE_BINS, integer(2, MAX_BINS), "The most bins for a feature. Missing values get one more."
    )
    l2: float = setting(1.0, _PENALTY, "The L2 penalty on leaf values.")
    l1: float = setting(0.0, _PENALTY, "The L1 penalty on leaf values.")
    min_child_weight: float = setting(1.0, _PENALTY, "The least hessian sum of a child.")
    min_leaf_rows: int = setting(1, _COUNT, "The fewest rows of a child.")
    min_split_gain: float = setting(0.0, _PENALTY, "A split's gain must exceed this.")
    subsample: float = setting(1.0, _SHARE, "The share of rows that each round trains on.")
    sampling: str = setting(
        "uniform", one_of("uniform", "gradient"), "uniform, or gradient to prefer large gradients."
    )
    colsample: float = setting(1.0, _SHARE, "The share of features that each tree may split on.")
    colsample_level: float = setting(1.0, _SHARE, "The share of a tree's features for each depth.")
    colsample_node: float = setting(1.0, _SHARE, "The share of a depth's features for each node.")
    random_cuts: int | None = setting(
        None, integer(1, BYTE_BINS), "Try only this many random cuts of each number at each node."
    )
    monotone: Mapping[Any, int] | None = setting(
        None, _check_monotone, "1 if predictions may only rise with a column, -1 if only fall."
    )
    interactions: Sequence[Sequence[str | int]] | None = setting(
        None, _check_interactions, "Groups of columns. A leaf's splits all lie within one."
    )
    multiclass: str = setting(
        "tree_per_class",
        one_of("tree_per_class", "diagonal_hessian", "full_hessian"),
        "tree_per_class, or for vector leaves diagonal_hessian or full_hessian.",
    )
    layer_by_layer: bool = setting(False, check_flag, "Update the gradients after each depth.")
    class_weight: Mapping[Any, float] | str | None = setting(
        None, _check_class_weight, "Factors for the weights of classes' rows, or balanced."
    )

    def __post_init__(self) -> None:
        from ..objectives.registry import check_objective

        super().__post_init__()
        check_objective(self)
        if isinstance(self.max_depth, _Unset):
            object.__setattr__(self, "max_depth", _choose_depth(self.max_leaves))
        if self.sampling == "gradient" and self.subsample == 1:
            raise SettingError('sampling="gradient" needs a subsample below 1, such as 0.3')
        if self.random_cuts and self.multiclass != "tree_per_class":
            raise SettingError("random_cuts cannot be had with vector leaves")
        if self.random_cuts and self.max_bins > BYTE_BINS:
            raise SettingError(f"random_cuts cannot be had with max_bins over {BYTE_BINS}")
        if self.layer_by_layer and self.max_leaves:
            raise SettingError("layer_by_layer grows whole depths, so it cannot have max_leaves")

    def __getstate__(self) -> dict[str, Any]:
        """Return its keywords, as values that name no inner class."""
        return {k: v for k, v in store_settings(self).items() if not isinstance(v, _Unset)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        BoostedTrees.__init__(self, **_restore_keywords(state))

    def count_row_bytes(self, n_features: int, *, spills: bool) -> int:
        """Its bins, any copy of those that a tree samples, and its label, score and gradients."""
        has_copy = spills or self.colsample <= MOST_SHARE_COPIED
        return n_features + has_copy * int(self.colsample * n_features) + 42

    @property
    def category_bins(self) -> int:
        """The most categories that a column may have before its rare ones are grouped."""
        return min(self.max_bins, BYTE_BINS)

    @property
    def depth_limit(self) -> int:
        return int(self.max_depth or MAX_DEPTH)


def store_settings(settings: BoostedTrees) -> dict[str, Any]:
    """Return the settings as JSON values. Mappings become pairs, since JSON's keys are text."""
    from ..objectives.registry import store_objective

    stored = to_keywords(settings)
    pairs = {name: list(v.items()) for name, v in stored.items() if isinstance(v, Mapping)}
    return stored | pairs | {"objective": store_objective(settings.objective)}


def restore_settings(stored: Mapping[str, Any]) -> BoostedTrees:
    """Undo `store_settings`. A depth that equals the default counts as not given."""
    keywords = _restore_keywords(stored)
    if keywords["max_depth"] == _choose_depth(keywords.get("max_leaves")):
        del keywords["max_depth"]
    return BoostedTrees(**keywords)


def _restore_keywords(stored: Mapping[str, Any]) -> dict[str, Any]:
    from ..objectives.registry import restore_objective

    names = [declared.name for declared in fields(BoostedTrees) if Mapping in list_types(declared)]
    mappings = {name: dict(stored[name]) for name in names if isinstance(stored.get(name), list)}
    return {**stored, **mappings, "objective": restore_objective(stored["objective"])}
