"""Explaining trees: importances, dumps, SHAP values and leaf indices."""

import functools
from collections import Counter
from collections.abc import Callable

import numpy as np

from ...core.cpu.jit import Array, Floats2
from ...core.cpu.threads import ThreadPool
from ...core.errors import SettingError, list_choices
from ...tables.schema.schema import Schema
from ...tables.shards.shard import Shard
from .dump import dump_tree
from .ensemble import Ensemble
from .forest import Forest
from .shap import TreeShap

_IMPORTANCES = "gain", "split"
#: A thread's task. It is small, so that even a short table keeps several busy.
_TASK_ROWS = 256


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

    def dump(self, tree: int) -> str:
        return dump_tree(self._ensemble, self._forest, self._schema, tree)

    def explain(self, shard: Shard, pool: ThreadPool) -> tuple[Array, Counter[str]]:
        """Return (rows, outputs, features + 1) Shapley values, with the bias last."""
        sizes = self._schema.target.n_outputs, len(self._schema.features) + 1
        out = np.zeros((shard.n_rows, *sizes))
        return out, self._fill(out, self._tree_shap.explain, shard, pool)

    def find_leaves(self, shard: Shard, pool: ThreadPool) -> tuple[Array, Counter[str]]:
        out = np.empty((shard.n_rows, self._ensemble.n_trees), np.int32)
        return out, self._fill(out, self._forest.find_leaves, shard, pool)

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
