"""Reading XGBoost's model, from the document that its JSON and its UBJSON both hold."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...core.cpu.jit import Array, Floats
from ...core.cpu.portable import logs
from ...tables.limits import MAX_CLASSES, MAX_SPARSE_COLUMNS
from ..settings import BYTE_BINS
from .foreign import CategorySplit, ForeignModel, ForeignTree, refuse, stand_in

_OBJECTIVES = {
    "reg:squarederror": "squared_error",
    "reg:linear": "squared_error",
    "reg:absoluteerror": "absolute_error",
    "reg:pseudohubererror": "huber",
    "reg:quantileerror": "quantile",
    "count:poisson": "poisson",
    "reg:gamma": "gamma",
    "reg:tweedie": "tweedie",
    **dict.fromkeys(["binary:logistic", "binary:logitraw", "reg:logistic"], "binary"),
    **dict.fromkeys(["multi:softprob", "multi:softmax"], "multiclass"),
    **dict.fromkeys(["rank:ndcg", "rank:map", "rank:pairwise"], "lambdarank"),
}
#: An objective's parameter, and our setting for it.
_PARAMETERS = {
    "huber": ("huber_slope", "huber_delta"),
    "quantile": ("quantile_alpha", "quantiles"),
    "tweedie": ("tweedie_variance_power", "tweedie_power"),
}
#: XGBoost takes no greater code, since float32 skips whole numbers from here on.
_MOST_CODES = 2**24


def read_xgboost(document: Mapping[str, Any], rounds: int | None = None) -> ForeignModel:
    """Return the model, or that of its first `rounds`."""
    learner = document["learner"]
    booster, sizes = learner["gradient_booster"], learner["learner_model_param"]
    if booster["name"] not in ("gbtree", "dart"):
        raise refuse(f"the booster {booster['name']!r}", "it has no trees")
    settings, model = _read_objective(learner["objective"]), booster.get("gbtree", booster)["model"]
    n_outputs = max(int(sizes["num_class"]), int(sizes.get("num_target", 1)), 1)
    n_features = int(sizes["num_feature"])
    if n_outputs > MAX_CLASSES or not 0 < n_features <= MAX_SPARSE_COLUMNS:
        raise refuse(f"{n_features:,} features and {n_outputs:,} outputs", "they are out of range")
    outputs = list(map(int, model["tree_info"]))
    weights = _widen(booster.get("weight_drop", [1] * len(outputs)))
    trees = [_read_tree(*parts) for parts in zip(model["trees"], outputs, weights, strict=True)]
    if rounds is not None:
        trees = trees[: model["iteration_indptr"][rounds]]
    # A round of a forest has all the trees of one output, and then those of the next.
    turns: dict[int, Iterator[int]] = defaultdict(itertools.count)
    trees.sort(key=lambda tree: next(turns[tree.output]))
    names, types = learner.get("feature_names", []), learner.get("feature_types", [])
    if names and len(names) != n_features:
        raise ValueError("it has more or fewer names than features")
    categories, doubts = _read_categories(model, types, trees, has_names=bool(names))
    base_scores = _read_base_scores(sizes["base_score"], learner["objective"]["name"])
    return ForeignModel(
        "XGBoost",
        settings,
        n_features,
        names,
        categories,
        np.broadcast_to(base_scores, n_outputs),
        trees,
        booleans=[i for i, kind in enumerate(types) if kind == "i"],
        rounds_input=True,
        doubts=doubts,
    )


def _widen(values: Any) -> Floats:
    """Return the float32 that each number was printed from."""
    return np.asarray(values, np.float32).astype(np.float64)


def _parse_numbers(text: str) -> list[float]:
    return [float(word) for word in text.strip("[]()").split(",")]


def _read_objective(objective: Mapping[str, Any]) -> dict[str, Any]:
    if (name := objective["name"]) == "reg:squaredlogerror":
        return stand_in(repr(name))
    if name not in _OBJECTIVES:
        raise refuse(f"the objective {name!r}", f"those that can be are {', '.join(_OBJECTIVES)}")
    settings: dict[str, Any] = {"objective": _OBJECTIVES[name]}
    key, ours = _PARAMETERS.get(_OBJECTIVES[name], ("", ""))
    for group in objective.values():
        if isinstance(group, dict) and key in group:
            value, *more = _parse_numbers(group[key])
            if more:
                raise refuse("several quantiles", "XGBoost lets them cross, and we sort them")
            settings[ours] = float(str(np.float32(value)))
    return settings


def _read_base_scores(text: str, objective: str) -> Floats:
    """XGBoost stores them as predictions, but for those of softmax and of raw logits."""
    values = _widen(_parse_numbers(text))
    is_logit = objective in ("binary:logistic", "reg:logistic")
    if not is_logit and objective not in ("count:poisson", "reg:gamma", "reg:tweedie"):
        return values
    if not ((values > 0) & (values < (1 if is_logit else np.inf))).all():
        raise ValueError("its base score is not valid")
    if is_logit:  # In float32, as it does.
        return -logs(_widen(np.float32(1) / values.astype(np.float32) - np.float32(1)))
    return logs(values)


def _read_tree(tree: Mapping[str, Any], output: int, weight: float) -> ForeignTree:
    lefts, rights = (np.array(tree[f"{side}_children"], np.int64) for side in ("left", "right"))
    conditions = np.array(tree["split_conditions"], np.float32)
    values = _widen(conditions)[:, None]
    if (width := int(tree["tree_param"].get("size_leaf_vector", 1))) > 1:
        if "leaf_weights" in tree:  # A leaf's right child is then its number among the leaves.
            values = _widen(tree["leaf_weights"]).reshape(-1, width)[np.where(lefts < 0, rights, 0)]
        else:
            values = _widen(tree["base_weights"]).reshape(-1, width)
    codes = np.array(tree.get("categories", []), np.int64)
    spans = (tree.get(f"categories_{part}", []) for part in ("nodes", "segments", "sizes"))
    splits = {
        int(node): CategorySplit(codes[start : start + size], go_left=False)
        for node, start, size in zip(*spans, strict=True)
    }
    return ForeignTree(
        output,
        lefts,
        rights,
        np.array(tree["split_indices"], np.int64),
        _to_thresholds(conditions),
        np.array(tree["default_left"], bool),
        _widen(tree.get("loss_changes", np.zeros(len(lefts)))),
        _widen(tree.get("sum_hessian", np.ones(len(lefts)))),
        values * weight,
        splits,
    )


def _to_thresholds(conditions: Array) -> Floats:
    """Return the greatest float64 that, rounded to float32, is less than each condition."""
    with np.errstate(over="ignore"):
        middles = (_widen(np.nextafter(conditions, np.float32(-np.inf))) + _widen(conditions)) / 2
        is_below = middles.astype(np.float32) < conditions
    return np.where(is_below | np.isinf(middles), middles, np.nextafter(middles, -np.inf))


def _read_categories(
    model: Mapping[str, Any], types: Sequence[str], trees: Sequence[ForeignTree], *, has_names: bool
) -> tuple[dict[int, Sequence[Any]], dict[int, str]]:
    """Return `ForeignModel.categories` and `doubts`."""
    tops = {i: 0 for i, kind in enumerate(types) if kind == "c"}
    for tree in trees:
        for node, split in tree.category_splits.items():
            feature = int(tree.features[node])
            tops[feature] = max(tops.get(feature, 0), int(split.codes.max(initial=0)))
    if max(tops.values(), default=0) >= _MOST_CODES:
        raise ValueError("its categories are not valid")
    stored = dict(enumerate(model.get("cats", {}).get("enc", [])))
    categories: dict[int, Sequence[Any]] = {}
    doubts = {}
    for i, top in tops.items():
        # The file does not say how many codes there were, and those beyond the last listed go left.
        categories[i] = range(max(BYTE_BINS, 2 * top))
        if i not in stored or not len(stored[i]["values"]):
            if has_names and "cats" not in model:
                doubts[i] = "XGBoost stores the names of categories only from version 3.1 on"
        elif "offsets" not in stored[i]:
            categories[i] = np.asarray(stored[i]["values"]).tolist()
        elif (text := np.array(stored[i]["values"]).astype(np.uint8).tobytes()).isascii():
            spans = itertools.pairwise(stored[i]["offsets"])
            categories[i] = [text[start:stop].decode() for start, stop in spans]
        else:
            doubts[i] = "XGBoost garbles the names of categories that are not plain ASCII"
    return categories, doubts
