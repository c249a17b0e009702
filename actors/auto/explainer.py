"""Explaining a blend of trees by the table's own columns.

What a derived feature is credited with is shared equally among the columns that it is made from.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from ...core.checks import check_integer
from ...core.cpu.jit import Array
from ...core.cpu.threads import ThreadPool
from ...core.errors import SettingError
from ...tables.shards.shard import Shard
from ...trees.model.ensemble import Ensemble
from ...trees.model.explainer import Explainer
from .features.shards import DerivedShard
from .model import AutoModel, Member, derive_schema


class AutoExplainer(Explainer):
    """Joins what an `Explainer` of each member says. Trees are numbered through the members."""

    def __init__(self, model: AutoModel) -> None:
        self._model, self._columns = model, model.schema.features
        trees = [m.model for m in model.members if isinstance(m.model, Ensemble)]
        self._ends = np.cumsum([ensemble.n_trees for ensemble in trees])
        self._parts = [
            (member, Explainer(ensemble, derive_schema(model.schema, member.formulas)))
            for member, ensemble in zip(model.members, trees, strict=True)
        ]

    def measure_importance(self, kind: str) -> dict[str, float]:
        totals = dict.fromkeys((column.name for column in self._columns), 0.0)
        for member, explainer in self._parts:
            found = list(explainer.measure_importance(kind).values())
            for feature, column, share in _list_shares(member):
                factor = share if kind == "gain" else 1
                totals[self._columns[column].name] += factor * found[feature]
        return totals

    def dump(self, number: int) -> str:
        if not self._ends[-1]:
            raise SettingError("the model has no trees")
        number = check_integer("tree", number, 0, int(self._ends[-1]) - 1)
        index = int(self._ends.searchsorted(number, "right"))
        member, explainer = self._parts[index]
        text = explainer.dump(number - (int(self._ends[index - 1]) if index else 0))
        return f"member {index}, with the weight {member.weight:.6g}\n{text}"

    def explain(self, shard: Shard, pool: ThreadPool) -> tuple[Array, Counter[str]]:
        unseen, out = Counter[str](), None
        for member, explainer in self._parts:
            values, counts = explainer.explain(self._derive(shard, member), pool)
            if out is None:
                out = np.zeros((*values.shape[:2], len(self._columns) + 1))
            for feature, column, share in [*_list_shares(member), (-1, -1, member.weight)]:
                out[:, :, column] += share * values[:, :, feature]
            unseen |= counts
        assert out is not None
        return out, unseen

    def find_leaves(self, shard: Shard, pool: ThreadPool) -> tuple[Array, Counter[str]]:
        found = [part.find_leaves(self._derive(shard, m), pool) for m, part in self._parts]
        return np.hstack([leaves for leaves, _ in found]), found[0][1]

    def _derive(self, shard: Shard, member: Member) -> DerivedShard:
        mask, statistics = np.ones(shard.n_rows, bool), self._model.statistics
        return DerivedShard(shard, self._columns, member.formulas, statistics, mask)


def _list_shares(member: Member) -> Iterator[tuple[int, int, float]]:
    """Yield each feature, a column that it is made from, and that column's share in the blend."""
    for feature, formula in enumerate(member.formulas):
        columns = formula.list_columns()
        yield from ((feature, column, member.weight / len(columns)) for column in columns)
