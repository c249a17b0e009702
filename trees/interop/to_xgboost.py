"""Trees as the JSON model of XGBoost 3.0 or later, which computes in float32."""

import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...core.cpu.jit import Array, Floats, Ints
from ...core.errors import SettingError
from ...objectives import find_objective
from ...tables.schema.column_format import MISSING_WORDS, PLAIN
from ...tables.schema.kinds import Kind
from ...tables.schema.schema import Feature, Schema
from ..model.ensemble import Ensemble
from ..model.forest import Forest, list_levels
from ..settings import BoostedTrees

_SMALLEST, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
#: The share of its parent's cover that stands for none.
_NO_SHARE = 1e-8
#: From here on, float32 skips whole numbers. From half of it on, it has none between them.
_WHOLE = 2**24
#: The most of a column's cut range that may lie within a rounding of a cut, if no row was counted.
_BLURRED_SHARE = 1e-3
#: Each split lists its categories. This many take about half a gigabyte.
_MOST_LISTED = 1 << 26
_NO_PARENT = 2**31 - 1
_INT64_CATEGORIES = 15
#: Stands for the trees in the document, since they are written one at a time.
_TREES = '"trees":[]'


class XGBoostModel:
    """Making one refuses what the format cannot hold."""

    def __init__(
        self, ensemble: Ensemble, schema: Schema, settings: BoostedTrees, tolerance: float
    ) -> None:
        """`tolerance` is the share of the training rows that may take another path in float32."""
        self._schema, self._forest = schema, Forest.of(ensemble)
        self._is_sparse = ensemble.is_sparse
        if self._is_sparse:  # XGBoost takes an absent entry for missing, so that must go as 0 does.
            self._forest = replace(self._forest, missing_left=self._forest.thresholds >= 0)
        self._objective = find_objective(schema.target.objective)
        if (objective := self._objective.xgboost) is None:
            raise _refuse(f"the objective {self._objective.name!r}", "it has none like it")
        parameter = {objective.key: objective.value.format(settings=settings, target=schema.target)}
        if objective.name == "survival:aft":
            parameter["aft_loss_distribution_scale"] = str(settings.aft_scale)
        self._xgboost_objective = {"name": objective.name, objective.group: parameter}
        self._base_scores = ensemble.base_scores
        #: For each categorical feature: its values as XGBoost will be given them, with our codes.
        self._keys = {
            i: _list_keys(feature)
            for i, feature in enumerate(schema.features)
            if feature.vocabulary is not None
        }
        self._levels = {
            i: list_levels(ensemble, i, len(schema.features[i].vocabulary or ()))[list(k.values())]
            for i, k in self._keys.items()
        }
        # A model that was trained on an array takes that array: all its columns, as they are.
        self._width = schema.matrix_width or len(schema.features)
        self._positions = np.array(schema.matrix_positions or range(self._width))
        self._codes = {
            i: _read_codes(schema.features[i], k) if schema.matrix_width else np.arange(len(k))
            for i, k in self._keys.items()
        }
        self._check_target()
        self._check_columns()
        self._check_rounding(ensemble.rerouted, tolerance)

    def encode(self, attributes: Mapping[str, str]) -> Iterator[bytes]:
        before, _, after = _to_json(self._describe(attributes)).partition(_TREES)
        yield (before + _TREES[:-1]).encode()
        for number, tree in enumerate(self._list_trees()):
            yield ("," * (number > 0) + _to_json(self._describe_tree(number, tree))).encode()
        yield f"]{after}".encode()

    def _check_target(self) -> None:
        if offsets := self._schema.offsets:
            raise _refuse(f"the offset {offsets[0]!r}", "it has no place for one")
        if len(self._schema.target.quantiles) > 1:
            raise _refuse("the objective 'quantile' with several quantiles", "it lets them cross")
        values = self._forest.values[self._forest.lefts == 0]
        if np.abs(self._base_scores).max() + np.abs(values).max(initial=0) > _LARGEST:
            label = self._schema.target.label.name
            raise _refuse(f"the scores for {label!r}", "they are beyond the range of float32")

    def _check_columns(self) -> None:
        forest = self._forest
        for i, feature in enumerate(self._schema.features):
            if not feature.name.isprintable() or set(feature.name) & set("[]<"):
                reason = "a name cannot have [, ], < or a control character"
                raise _refuse(f"the column {feature.name!r}", reason)
            for word in map(str, self._keys.get(i, ())):
                if not word.isascii() or "\0" in word:
                    reason = "it mistakes those that are not plain ASCII for others"
                    raise _refuse(f"the category {word!r} of the column {feature.name!r}", reason)
        for i, levels in self._levels.items():
            counts = np.zeros(8 * forest.masks.shape[1], np.int64)
            for node in np.flatnonzero(forest.features == i).tolist():
                counts += forest.find_left_levels(node) != forest.missing_left[node]
            if (n_listed := int(counts[levels].sum())) > _MOST_LISTED or len(levels) >= _WHOLE:
                reason = f"its splits would list {n_listed:,} of {len(levels):,} categories in all"
                raise _refuse(f"the column {self._schema.features[i].name!r}", reason)

    def _check_rounding(self, rerouted: Floats | None, tolerance: float) -> None:
        """Refuse trees in which too many training rows take another path once they are float32."""
        # If the rows were not counted, a column that is cut too finely may move any of them.
        too_fine = np.isin(np.arange(len(self._schema.features)), self._check_cuts())
        shares: Array = 1.0 * too_fine if rerouted is None else rerouted
        if (total := min(float(shares.sum()), 1.0)) > tolerance:
            worst = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)]
            names = _list_names([self._schema.features[i].name for i in worst])
            counted = f"{100 * total:.3g}% of the training rows would"
            rows = "rows could" if rerouted is None else counted
            merges = "reads a sparse matrix's NaN as it does 0, and " * self._is_sparse
            raise SettingError(
                f"XGBoost {merges}rounds its input to float32, which is too coarse for the splits "
                f"on {names}: {rows} be predicted otherwise. Use the format 'onnx'; or shift such "
                "a column towards 0, or round it to float32, before training; or accept a share of "
                "such rows with tolerance (--tolerance)"
            )

    def _check_cuts(self) -> list[int]:
        """Return the features whose cuts look finer than float32."""
        forest, blurred = self._forest, []
        is_cut = forest.on_number & np.isfinite(forest.thresholds)
        pairs = np.unique(np.stack([forest.features[is_cut], forest.thresholds[is_cut]], 1), axis=0)
        positions, starts = np.unique(pairs[:, 0].astype(int), return_index=True)
        for i, cuts in zip(positions, np.split(pairs[:, 1], starts)[1:], strict=True):
            name, furthest = self._schema.features[i].name, cuts[np.abs(cuts).argmax()]
            if abs(furthest) >= _LARGEST:
                reason = f"it is cut at {furthest:g}, beyond the range of float32"
                raise _refuse(f"the column {name!r}", reason)
            conditions = _to_conditions(cuts)
            steps = conditions.astype(np.float64) - np.nextafter(conditions, -np.inf)
            is_narrow = len(cuts) > 1 and steps.sum() > _BLURRED_SHARE * np.ptp(cuts)
            is_tiny = (cuts != 0) & (np.abs(cuts) < _SMALLEST)
            is_merged = (conditions[1:] == conditions[:-1]).any()
            if abs(furthest) > _WHOLE / 2 or is_narrow or is_merged or is_tiny.any():
                blurred.append(i)
        return blurred

    def _list_trees(self) -> Iterator[Forest]:
        """Yield scalar trees, of which the first round's leaves include the base scores.

        XGBoost keeps its own as a prediction in float32, so a probability near 1 would lose most
        of its digits.
        """
        n_outputs = len(self._base_scores)
        trees = self._forest.list_scalar_trees() if len(self._forest) else _list_stumps(n_outputs)
        for tree in itertools.islice(trees, n_outputs):
            yield replace(tree, values=tree.values + self._base_scores[tree.outputs[0]])
        yield from trees

    def _describe(self, attributes: Mapping[str, str]) -> dict[str, Any]:
        features, target = self._schema.features, self._schema.target
        outputs = [int(tree.outputs[0]) for tree in self._list_trees()]
        is_multiclass = target.objective == "multiclass"
        neutral = 0.0 if is_multiclass else self._objective.link_function.neutral
        # With names, XGBoost would refuse a bare array.
        named = () if self._schema.matrix_width else features
        ordered = {f.name: self._list_categories(i) for i, f in enumerate(named) if i in self._keys}
        listed = json.dumps(ordered)
        types = np.full(self._width, "float")
        types[self._positions[list(self._levels)]] = "c"
        trees = {
            "trees": [],
            "cats": _describe_categories([ordered.get(f.name, []) for f in named if ordered]),
            "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(outputs))},
            "iteration_indptr": list(range(0, len(outputs) + 1, target.n_outputs)),
            "tree_info": outputs,
        }
        learner = {
            "gradient_booster": {"name": "gbtree", "model": trees},
            "attributes": {**attributes, **({"stampflow_categories": listed} if ordered else {})},
            "feature_names": [feature.name for feature in named],
            "feature_types": types.tolist(),
            "learner_model_param": {
                "base_score": str(neutral),  # XGBoost 3.0 would read a list as 0.5.
                "boost_from_average": "0",
                "num_class": str(target.n_outputs if is_multiclass else 0),
                "num_feature": str(self._width),
                "num_target": str(1 if is_multiclass else target.n_outputs),
            },
            "objective": self._xgboost_objective,
        }
        return {"learner": learner, "version": [3, 1, 0]}

    def _list_categories(self, position: int) -> list[Any]:
        """Return a column's categories, and then words for a missing value, which no split lists.

        XGBoost 3.2 takes text that it does not know for the next category in sorted order.
        """
        keys, name = self._keys[position], self._schema.features[position].name
        if not any(isinstance(key, str) for key in keys):
            return list(keys)
        own_words = self._schema.column_formats.get(name, PLAIN).missing
        words = dict.fromkeys(("", " ", *(MISSING_WORDS if own_words is None else own_words)))
        return [*keys, *(word for word in words if word.isascii() and word not in keys)]

    def _describe_tree(self, number: int, tree: Forest) -> dict[str, Any]:
        is_split, n_nodes = tree.lefts > 0, len(tree)
        # No `x < c` holds for all numbers. But `x < -inf` holds for none, so such children swap.
        # A category that is not listed goes left, so that is made the side of missing values.
        swaps = np.where(tree.on_category, ~tree.missing_left, tree.thresholds == np.inf) & is_split
        order, firsts = np.arange(n_nodes), tree.lefts[swaps]
        order[firsts], order[firsts + 1] = firsts + 1, firsts
        conditions = np.where(swaps & tree.on_number, -np.inf, _to_conditions(tree.thresholds))
        lefts = np.where(is_split, tree.lefts, -1)[order]
        parents = np.full(n_nodes, _NO_PARENT)
        parents[lefts[lefts > 0]] = parents[lefts[lefts > 0] + 1] = np.flatnonzero(lefts > 0)
        on_category = np.flatnonzero(tree.on_category[order])
        listed = [self._list_right_codes(tree, node) for node in order[on_category]]
        sizes = np.array(list(map(len, listed)), np.int64)
        columns = {
            "base_weights": _shorten(tree.values[order, 0]),
            "categories": np.concatenate([np.empty(0, np.int64), *listed]),
            "categories_nodes": on_category,
            "categories_segments": np.cumsum(sizes) - sizes,
            "categories_sizes": sizes,
            "default_left": (tree.missing_left ^ swaps)[order].astype(int),
            "left_children": lefts,
            "right_children": lefts + (lefts > 0),
            "parents": parents,
            "loss_changes": _shorten(np.minimum(tree.gains[order], _LARGEST)),
            "split_conditions": _shorten(np.where(is_split, conditions, tree.values[:, 0])[order]),
            "split_indices": np.where(is_split, self._positions[tree.features], 0)[order],
            "split_type": tree.on_category[order].astype(int),
            "sum_hessian": _shorten(_find_positive_covers(tree)[order]),
        }
        counts = {"num_deleted": "0", "num_feature": str(self._width), "num_nodes": str(n_nodes)}
        header = {"id": number, "tree_param": counts | {"size_leaf_vector": "1"}}
        return header | {name: column.tolist() for name, column in columns.items()}

    def _list_right_codes(self, tree: Forest, node: int) -> Ints:
        """Return the categories that go right.

        XGBoost refuses an empty list, so that one gets a code that no category has.
        """
        levels, codes = self._levels[tree.features[node]], self._codes[tree.features[node]]
        listed = np.sort(codes[tree.find_left_levels(node)[levels] != tree.missing_left[node]])
        return listed if len(listed) else np.array([codes.max(initial=0) + 1])


def _to_conditions(thresholds: Floats) -> Array:
    """Return the least float32 above each. For a float32, `x < condition` is `x <= threshold`."""
    with np.errstate(over="ignore"):
        nearest = thresholds.astype(np.float32)
        return np.where(nearest > thresholds, nearest, np.nextafter(nearest, np.inf))


def _find_positive_covers(tree: Forest) -> Floats:
    """Return covers above 0, by which XGBoost's SHAP divides, in the ratios of ours."""
    covers = tree.covers.copy()
    if not (covers > 0).all():
        covers[0] = covers[0] or 1.0
        for node in np.flatnonzero(tree.lefts).tolist():
            pair = covers[tree.lefts[node] :][:2]
            shares = np.maximum(pair / pair.sum(), _NO_SHARE) if pair.sum() > 0 else 0.5
            pair[:] = covers[node] * shares
    return np.clip(covers, _SMALLEST, _LARGEST)


def _shorten(values: Array) -> Floats:
    """Return floats that print with just the digits of the nearest float32."""
    return values.astype(np.float32).astype(str).astype(np.float64)


def _list_stumps(n_outputs: int) -> Iterator[Forest]:
    zero, no, masks = np.zeros(1, np.int64), np.zeros(1, bool), np.zeros((1, 0), np.uint8)
    stats = np.zeros(1), np.ones(1), np.zeros((1, 1))
    for output in range(n_outputs):
        yield Forest(zero, zero + output, zero, zero - 1, np.zeros(1), no, zero, *stats, masks)


def _list_keys(feature: Feature) -> dict[Any, int]:
    """Return our code for each category as a data frame has it: an integer, or each spelling.

    They are sorted, as pandas sorts them. XGBoost 3.0 takes a frame's codes as they are, where
    later versions match the categories by value.
    """
    assert feature.vocabulary is not None
    words = feature.vocabulary.to_pylist()
    if feature.kind is Kind.CODE and all(map(_is_int64, words)):
        return dict(sorted((int(word), code) for code, word in enumerate(words)))
    written = {word: code for code, word in enumerate(feature.list_as_written())}
    return dict(sorted({**written, **feature.spellings}.items()))


def _describe_categories(columns: list[list[Any]]) -> dict[str, Any]:
    """Return the tables by which XGBoost finds codes, given each column's categories."""
    tables: list[dict[str, Any]] = []
    for keys in columns:
        if keys and isinstance(keys[0], int):
            tables.append({"type": _INT64_CATEGORIES, "values": keys})
        else:
            offsets = [0, *itertools.accumulate(map(len, keys))] if keys else []
            tables.append({"offsets": offsets, "values": list("".join(keys).encode())})
    segments = [0, *itertools.accumulate(map(len, columns))] if columns else []
    ranked = [code for keys in columns for code in sorted(range(len(keys)), key=keys.__getitem__)]
    return {"enc": tables, "feature_segments": segments, "sorted_idx": ranked}


def _read_codes(feature: Feature, keys: Mapping[Any, int]) -> Ints:
    """Return the categories of an array's column, which XGBoost takes for codes."""
    for key in keys:
        if not isinstance(key, int) or not 0 <= key < _WHOLE - 1:
            shown = next((k for k in map(str, keys) if not k.isdecimal()), str(key))
            reason = f"an array's categories must be whole, from 0 to 2**24 - 2, unlike {shown!r}"
            raise _refuse(f"the column {feature.name!r}", reason)
    return np.array(list(keys), np.int64)


def _is_int64(word: str) -> bool:
    return word.removeprefix("-").isdecimal() and abs(int(word)) < 2**63


def _to_json(value: Any) -> str:
    """Return JSON as XGBoost reads it: with `Infinity`, and with no escaped characters."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _list_names(names: list[str]) -> str:
    return ", ".join(map(repr, names[:10])) + f" and {len(names) - 10:,} more" * (len(names) > 10)


def _refuse(what: str, reason: str) -> SettingError:
    return SettingError(f"XGBoost's format cannot hold {what}: {reason}; the format 'onnx' can")
