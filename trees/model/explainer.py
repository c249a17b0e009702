"""Explaining trees: importances, dumps, SHAP values and leaf indices."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable

import numpy as np

from ...core.checks import check_integer
from ...core.cpu.jit import Array, Bytes2, Floats, Floats2, Indices2, Ints, Ints2, Out, kernel
from ...core.cpu.memory import check_memory
from ...core.cpu.threads import ThreadPool
from ...core.errors import SettingError, list_choices
from ...tables.schema.kinds import Kind
from ...tables.schema.schema import Schema
from ...tables.shards.shard import Shard
from .ensemble import Ensemble
from .forest import FEATURE, LEFT, Forest, goes_left, list_levels
from .shap import TreeShap

_IMPORTANCES = "gain", "split"
#: A thread's task. It is small, so that even a short table keeps several busy.
_TASK_ROWS = 256
_SHOWN_CATEGORIES = 20


class Explainer:
    """Explains one ensemble. A method that reads a shard also counts its unseen categories."""

    def __init__(self, ensemble: Ensemble, schema: Schema) -> None:
        self._ensemble, self._schema, self._forest = ensemble, schema, Forest.of(ensemble)

    def measure_importance(self, kind: str) -> dict[str, float]:
        if kind not in _IMPORTANCES:
            hint = list_choices(str(kind), _IMPORTANCES)
            raise SettingError(f"there is no kind of importance {kind!r}; {hint}")
        names, is_split = [f.name for f in self._schema.features], self._forest.lefts > 0
        terms = self._forest.gains if kind == "gain" else is_split.astype(np.int64)
        totals = np.zeros(len(names), terms.dtype)
        np.add.at(totals, self._forest.features[is_split], terms[is_split])
        return dict(zip(names, totals.tolist(), strict=True))

    def dump(self, number: int) -> str:
        """Return a line per node: the test that leads to it, its gain or values, and its cover."""
        if not self._ensemble.n_trees:
            raise SettingError("the model has no trees")
        number = check_integer("tree", number, 0, self._ensemble.n_trees - 1)
        tree = next(itertools.islice(self._forest.list_trees(), number, None))
        names = self._schema.target.output_names[tree.outputs[0] :][: self._ensemble.tree_width]
        purpose = f", for {', '.join(names)}" if self._schema.target.n_outputs > 1 else ""
        lines, pending = [], [(0, 0, f"tree {number}{purpose}")]
        while pending:
            node, depth, test = pending.pop()
            if left := int(tree.lefts[node]):
                yes, no = self._describe_sides(tree, node)
                pending += [(left + 1, depth + 1, no), (left, depth + 1, yes)]
                outcome = f"gain {tree.gains[node]:.6g}"
            else:
                outcome = "leaf " + " ".join(f"{value:+.6g}" for value in tree.values[node])
            lines.append(f"{'  ' * depth}[{node}] {test}: {outcome}, cover {tree.covers[node]:.6g}")
        return "\n".join(lines)

    def explain(self, shard: Shard, pool: ThreadPool) -> tuple[Array, Counter[str]]:
        """Return (rows, outputs, features + 1) Shapley values, with the bias last."""
        sizes = self._schema.target.n_outputs, len(self._schema.features) + 1
        what = f"the SHAP values of {shard.n_rows:,} rows"
        check_memory(8 * shard.n_rows * sizes[0] * sizes[1], what, "explain the table in parts")
        out = np.zeros((shard.n_rows, *sizes))
        return out, self._fill(out, self._tree_shap.explain, shard, pool)

    def find_leaves(self, shard: Shard, pool: ThreadPool) -> tuple[Array, Counter[str]]:
        what = f"the leaves of {shard.n_rows:,} rows"
        check_memory(4 * shard.n_rows * self._ensemble.n_trees, what, "pass the table in parts")
        out = np.empty((shard.n_rows, self._ensemble.n_trees), np.int32)
        fill = functools.partial(_find_leaves, *self._forest.routing)
        return out, self._fill(out.view(np.uint32), fill, shard, pool)

    def _describe_sides(self, tree: Forest, node: int) -> list[str]:
        """Return the tests that lead to a split's left child and to its right one."""
        position, threshold = int(tree.features[node]), float(tree.thresholds[node])
        feature = self._schema.features[position]
        # A side that only missing values reach has no test.
        tests: list[str | None]
        if feature.vocabulary is not None:
            levels = list_levels(self._ensemble, position, len(feature.vocabulary))
            is_left, tests = tree.find_left_levels(node)[levels], []
            for codes in map(np.flatnonzero, (is_left, ~is_left)):
                names = feature.vocabulary.take(codes[:_SHOWN_CATEGORIES]).to_pylist()
                more = f" and {len(codes) - len(names):,} more" * (len(codes) > len(names))
                shown = ", ".join(names if feature.kind is Kind.CODE else map(repr, names))
                tests.append(f"in {{{shown}{more}}}" if names else None)
        elif threshold == np.inf:
            tests = ["is present", None]
        elif feature.kind is Kind.BOOLEAN and 0 <= threshold < 1:
            tests = ["is false", "is true"]
        else:
            unit = " s" if feature.kind is Kind.TIME else ""
            tests = [f"<= {threshold!r}{unit}", f"> {threshold!r}{unit}"]
        side = 0 if tree.missing_left[node] else 1
        tests[side] = f"{tests[side]} or missing" if tests[side] else "is missing"
        return [f"{feature.name} {test or 'has no value that leads here'}" for test in tests]

    @functools.cached_property
    def _tree_shap(self) -> TreeShap:
        return TreeShap(self._forest, self._ensemble.base_scores)

    def _fill(
        self, out: Array, fill: Callable[[Floats2, Array], None], shard: Shard, pool: ThreadPool
    ) -> Counter[str]:
        """Call `fill(levels, rows of out)` for each block of the shard, on the pool's threads."""

        def fill_block(first: int, values: Floats2) -> None:
            levels = self._ensemble.to_levels(values)

            def fill_task(start: int) -> None:
                block = np.ascontiguousarray(levels[:, start : start + _TASK_ROWS])
                fill(block, out[first + start :][: block.shape[1]])

            pool.map(fill_task, range(0, levels.shape[1], _TASK_ROWS))

        return shard.stream(self._schema.features, fill_block)


@kernel
def _find_leaves(
    bounds: Ints,
    splits: Ints2,
    thresholds: Floats,
    masks: Bytes2,
    values: Floats2,
    out: Out[Indices2],
) -> None:
    """Fill (rows, trees) with each row's leaf, for (features, rows) levels."""
    for tree in range(len(bounds) - 1):
        root = bounds[tree]
        for row in range(values.shape[1]):
            node = root
            while splits[node, LEFT]:
                x = values[splits[node, FEATURE], row]
                is_left = goes_left(x, node, splits, thresholds, masks)
                node = root + splits[node, LEFT] + (0 if is_left else 1)
            out[row, tree] = node - root
