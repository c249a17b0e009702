"""What `Auto` learns: a blend of models, each on features that are derived from the table."""

import functools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from ...core.cpu.jit import Floats2, Ints
from ...tables.schema.schema import Schema, non_null_schema
from ...tables.shards.sparse import SparseRows
from ...tables.trained_model import TrainedModel
from ...trees.model.ensemble import Ensemble
from .features.formulas import Evaluator, Formula, list_features
from .features.statistics import Statistics
from .fitting import find_member_family

_JSON_SCHEMA = non_null_schema(json=pa.string())


class Member(NamedTuple):
    """One model of a blend."""

    name: str
    weight: float
    #: Its features.
    formulas: tuple[Formula, ...]
    model: TrainedModel


def derive_schema(schema: Schema, formulas: Sequence[Formula]) -> Schema:
    """Return the schema of a model with these features."""
    return replace(schema, features=list_features(formulas, schema.features))


@dataclass(frozen=True, eq=False)
class AutoModel:
    """`Auto`'s `TrainedModel`. A row's scores are the weighted sum of its members'."""

    schema: Schema
    members: Sequence[Member]
    statistics: Statistics
    #: What was tried, as JSON values. It is no part of the fingerprint.
    search: Mapping[str, Any] = field(default_factory=dict)

    family = "auto"

    @classmethod
    def restore(cls, schema: Schema, tables: Mapping[str, pa.Table]) -> Self:
        """Undo `store`. Raises `ValueError` unless the parts fit together."""
        members, about = [], _read_json(tables["search"])
        listed = zip(about.pop("names"), _read_json(tables["members"]), strict=True)
        for number, (name, (family, weight, stored)) in enumerate(listed):
            formulas, prefix = tuple(map(Formula.restore, stored)), f"member-{number}-"
            columns = [i for formula in formulas for i in formula.list_columns()]
            if not 0 <= min(columns) <= max(columns) < len(schema.features):
                raise ValueError("its formulas are not valid")
            own = {k.removeprefix(prefix): t for k, t in tables.items() if k.startswith(prefix)}
            model = find_member_family(family).restore_model(derive_schema(schema, formulas), own)
            members.append(Member(str(name), weight, formulas, model))
        if not members or not all(0 < member.weight < math.inf for member in members):
            raise ValueError("its weights are not valid")
        formulas = tuple(formula for member in members for formula in member.formulas)
        return cls(schema, members, Statistics.restore(formulas, tables["statistics"]), about)

    def store(self) -> dict[str, pa.Table]:
        names = [member.name for member in self.members]
        tables = self._store_blend() | {"search": _to_json({"names": names, **self.search})}
        for number, member in enumerate(self.members):
            tables |= {f"member-{number}-{k}": t for k, t in member.model.store().items()}
        return tables

    def list_learned(self) -> list[pa.Table]:
        own = [table for member in self.members for table in member.model.list_learned()]
        return [*self._store_blend().values(), *own]

    def _store_blend(self) -> dict[str, pa.Table]:
        members = [(m.model.family, m.weight, m.formulas) for m in self.members]
        return {"members": _to_json(members), "statistics": self.statistics.store(self.formulas)}

    @functools.cached_property
    def formulas(self) -> list[Formula]:
        """The features of all the members, each once."""
        return list(dict.fromkeys(f for member in self.members for f in member.formulas))

    @property
    def needs_finite(self) -> bool:
        return any(member.model.needs_finite for member in self.members)

    def score(self, values: Floats2) -> Floats2:
        evaluator = Evaluator.on_arrays(values, self.statistics.look_up)
        derived = np.array(evaluator.compute_all(self.formulas), np.float64)
        return self._blend([model.score(derived[rows]) for model, rows in self._inputs])

    @functools.cached_property
    def _inputs(self) -> list[tuple[TrainedModel, Ints | slice]]:
        """Each member's model, and the positions of its features among `formulas`."""
        positions = {formula: i for i, formula in enumerate(self.formulas)}
        inputs: list[tuple[TrainedModel, Ints | slice]] = []
        for member in self.members:
            rows = [positions[formula] for formula in member.formulas]
            is_prefix = rows == list(range(len(rows)))  # A slice needs no copy.
            inputs.append((member.model, slice(len(rows)) if is_prefix else np.array(rows)))
        return inputs

    def score_sparse(self, rows: SparseRows) -> Floats2:
        plain = tuple(map(Formula.column, range(len(self.schema.features))))
        models = [m.model for m in self.members if m.formulas == plain]
        trees = [model for model in models if isinstance(model, Ensemble)]
        if len(trees) < len(self.members):  # It was trained on a dense table.
            return self.score(rows.to_block(len(plain)))
        return self._blend([model.score_sparse(rows) for model in trees])

    def _blend(self, scores: Sequence[Floats2]) -> Floats2:
        weighted = (member.weight * own for member, own in zip(self.members, scores, strict=True))
        return functools.reduce(np.add, weighted)

    def describe(self) -> str:
        return f"a blend of {len(self.members)} model(s)"

    def summarize(self) -> dict[str, Any]:
        derived = [formula for formula in self.formulas if formula.op != "column"]
        members = [
            {"name": m.name, "weight": m.weight, "size": m.model.describe()} for m in self.members
        ]
        names = [formula.describe(self.schema.features) for formula in derived]
        return {**self.search, "derived_features": names, "members": members}

    def describe_features(self) -> list[dict[str, Any]]:
        uses = [i for f in self.formulas if f.op != "column" for i in f.list_columns()]
        counts = np.bincount(np.array(uses, int), minlength=len(self.schema.features))
        return [{"derived": count} for count in counts.tolist()]


def _to_json(value: Any) -> pa.Table:
    return pa.table([[json.dumps(value)]], schema=_JSON_SCHEMA)


def _read_json(table: pa.Table) -> Any:
    return json.loads(table["json"][0].as_py())
