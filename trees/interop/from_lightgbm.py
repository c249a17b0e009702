"""Reading LightGBM's text model."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...core.cpu.jit import Array
from ...tables.limits import MAX_CLASSES
from .foreign import CategorySplit, ForeignModel, ForeignTree, refuse, stand_in

_OBJECTIVES = {
    "regression": "squared_error",
    "regression_l1": "absolute_error",
    "cross_entropy": "binary",
    "rank_xendcg": "lambdarank",
    **{name: name for name in ("huber", "quantile", "poisson", "gamma", "tweedie")},
    **{name: name for name in ("binary", "multiclass", "lambdarank")},
}
#: An objective's parameter, and our setting for it.
_PARAMETERS = {
    "huber": ("alpha", "huber_delta"),
    "quantile": ("alpha", "quantiles"),
    "tweedie": ("tweedie_variance_power", "tweedie_power"),
}
#: LightGBM reads a value that is no further from 0 as 0.
_ZERO = float(np.float32(1e-35))
#: A split's `decision_type` has these two flags, and above them what counts as missing.
_IS_CATEGORICAL, _DEFAULT_LEFT = 1, 2
_MISSING_ZERO, _MISSING_NAN = 1, 2
#: Codes with no names are each a category up to here.
_MOST_CODES = 2**24


def read_lightgbm(text: str) -> ForeignModel:
    body, has_end, tail = text.replace("\r\n", "\n").partition("\nend of trees\n")
    if not has_end:
        raise ValueError("it ends too soon")
    header, *blocks = map(_read_pairs, re.split(r"\nTree=\d+\n", body))
    parameters = dict(re.findall(r"(?m)^\[(\w+): (.*)\]$", tail))
    if not 0 < (n_outputs := int(header["num_tree_per_iteration"])) <= MAX_CLASSES:
        raise refuse(f"{n_outputs:,} outputs", f"the limit is {MAX_CLASSES:,}")
    name, *options = header.get("objective", "custom").split()
    settings = _read_objective(name, options, parameters, n_outputs)
    scale = next((float(x.removeprefix("sigmoid:")) for x in options if "sigmoid:" in x), 1.0)
    if "average_output" in header and blocks:  # A random forest.
        scale /= len(blocks) // n_outputs
    trees = [_read_tree(block, i % n_outputs, scale) for i, block in enumerate(blocks)]
    names, infos = header["feature_names"].split(" "), header["feature_infos"].split(" ")
    if not len(names) == len(infos) == int(header["max_feature_idx"]) + 1:
        raise ValueError("it has more or fewer names than features")
    stored = re.search(r"(?m)^pandas_categorical:(.*)$", tail)
    lists = (stored and json.loads(stored[1])) or []
    categories, doubts = _read_categories(infos, parameters.get("categorical_feature", ""), lists)
    if names == [f"Column_{i}" for i in range(len(names))]:
        names = []
    base_scores = np.zeros(n_outputs)
    return ForeignModel(
        "LightGBM", settings, len(infos), names, categories, base_scores, trees, doubts=doubts
    )


def _read_pairs(block: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in block.split("\n"))


def _read_objective(
    name: str, options: Sequence[str], parameters: Mapping[str, str], n_outputs: int
) -> dict[str, Any]:
    if "sqrt" in options:
        raise refuse("reg_sqrt", "no objective here squares its scores")
    if name in ("fair", "mape", "custom") and n_outputs == 1:
        return stand_in(repr(name))
    if name not in _OBJECTIVES:
        raise refuse(f"the objective {name!r}", f"those that can be are {', '.join(_OBJECTIVES)}")
    key, ours = _PARAMETERS.get(name, ("", ""))
    return {"objective": _OBJECTIVES[name]} | (
        {ours: float(parameters[key])} if key in parameters else {}
    )


def _read_tree(block: Mapping[str, str], output: int, scale: float) -> ForeignTree:
    """Its splits come first, and then its leaves. Covers are counts of rows, as in its SHAP."""

    def read(key: str, dtype: type = float) -> Array:
        return np.array(block.get(key, "").split(), dtype)

    if block.get("is_linear", "0") != "0":
        raise refuse("linear_tree", "a leaf here is a constant")
    leaves, kinds, thresholds = read("leaf_value"), read("decision_type", int), read("threshold")
    on_category, missing = kinds & _IS_CATEGORICAL > 0, kinds >> 2
    if (~on_category & (missing == _MISSING_ZERO)).any():
        raise refuse("zero_as_missing", "its splits send 0 apart from its neighbours")
    bounds, words = read("cat_boundaries", int), read("cat_threshold", np.uint32).astype("<u4")
    splits = {}
    for node in np.flatnonzero(on_category).tolist():
        start, stop = bounds[int(thresholds[node]) :][:2]
        bits = np.unpackbits(words[start:stop].view(np.uint8), bitorder="little")
        splits[node] = CategorySplit(np.flatnonzero(bits), go_left=True)
    # If training saw no NaN, one is read as 0.
    missing_left = np.where(missing == _MISSING_NAN, kinds & _DEFAULT_LEFT > 0, thresholds >= 0)
    past_zeros = np.where(thresholds < 0, np.nextafter(-_ZERO, -1), _ZERO)
    thresholds = np.where(np.abs(thresholds) <= _ZERO, past_zeros, thresholds)

    def pad(values: Array, fill: int = 0) -> Array:
        return np.concatenate([values, np.full(len(leaves), fill, values.dtype)])

    children = (read(f"{side}_child", int) for side in ("left", "right"))
    lefts, rights = (pad(np.where(c < 0, len(kinds) + ~c, c), -1) for c in children)
    counts = np.concatenate([read("internal_count"), read("leaf_count")])
    return ForeignTree(
        output,
        lefts,
        rights,
        pad(read("split_feature", int)),
        pad(thresholds),
        pad(missing_left & ~on_category),
        pad(read("split_gain")),
        counts if len(kinds) else np.ones(1),
        np.concatenate([np.zeros(len(kinds)), leaves * scale])[:, None],
        splits,
    )


def _read_categories(
    infos: Sequence[str], declared: str, lists: Sequence[Sequence[Any]]
) -> tuple[dict[int, Sequence[Any]], dict[int, str]]:
    """Return `ForeignModel.categories` and `doubts`.

    `lists` has the categories of each pandas column that had some, but not which columns they were.
    Ordered ones were split as numbers, and columns of integers may have been categorical too.
    """
    sizes = {int(i): 0 for i in declared.split(",") if i.isdecimal()}
    for i, info in enumerate(infos):
        if info != "none" and not info.startswith("["):
            sizes[i] = max(map(int, info.split(":"))) + 1
    if max(sizes.values(), default=0) > _MOST_CODES:
        raise refuse("its categories", f"a code is above {_MOST_CODES:,}")
    categories: dict[int, Sequence[Any]] = {i: range(size) for i, size in sizes.items()}
    may_be_ordered = len(lists) > len(sizes)

    def fits(i: int, values: Sequence[Any]) -> bool:
        if i in sizes:
            return sizes[i] <= len(values)
        return may_be_ordered and infos[i] == f"[0:{len(values) - 1}]"

    def assign(step: int) -> list[int]:
        """Give each list the first column that fits it, from one end."""
        columns = iter(range(len(infos))[::step])
        return [next((i for i in columns if fits(i, x)), -1) for x in lists[::step]][::step]

    if (columns := assign(1)) == assign(-1) and -1 not in columns:
        return categories | dict(zip(columns, lists, strict=True)), {}
    reason = "the file does not say which of its lists of categories, if any, is this column's"
    unsure = [i for i in range(len(infos)) if any(fits(i, values) for values in lists)]
    if len(unsure) < len(lists):
        unsure = [i for i, info in enumerate(infos) if i in sizes or re.match(r"\[\d+:\d+]", info)]
    return categories, dict.fromkeys(unsure, reason)
