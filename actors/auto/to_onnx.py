"""A blend as ONNX: its formulas, its members, and their weighted sum."""

import functools
from collections.abc import Sequence

import numpy as np

from ...core.cpu.jit import Array, Ints
from ...core.onnx_graph import OnnxGraph
from ...tables.to_onnx import OnnxTable
from .features.formulas import Evaluator, Formula
from .fitting import find_member_family
from .model import AutoModel, derive_schema


def add_blend(graph: OnnxGraph, table: OnnxTable, model: AutoModel) -> str:
    """Return float64 (rows, outputs) scores."""

    def read(position: int) -> str:
        if (vocabulary := model.schema.features[position].vocabulary) is None:
            return table.read_columns([position])
        codes = graph.cast(table.read_ids(position, np.arange(len(vocabulary)), -1), "float64")
        return graph.add("Where", graph.add("Less", codes, 0.0), np.nan, codes)

    def look_up(formula: Formula, keys: str) -> str:
        known, values = model.statistics.tables[formula]
        found = graph.add(
            "LabelEncoder",
            graph.cast(keys, "int64"),
            keys_tensor=known.astype(np.int64),
            values_tensor=values[0],
            default_tensor=np.zeros(1, np.float32),
        )
        return graph.cast(found, "float64")

    evaluator, terms = Evaluator(graph.add, read, look_up), []
    for member in model.members:
        family = find_member_family(member.model.family)
        schema = derive_schema(model.schema, member.formulas)
        derived = _DerivedTable(graph, table, member.formulas, evaluator)
        scores = family.add_to_onnx(member.model, schema, graph, derived)
        terms.append(graph.add("Mul", scores, member.weight))
    return functools.reduce(functools.partial(graph.add, "Add"), terms)


class _DerivedTable(OnnxTable):
    """Gives a member its features, as if they were the inputs."""

    def __init__(
        self, graph: OnnxGraph, table: OnnxTable, formulas: Sequence[Formula], evaluator: Evaluator
    ) -> None:
        self._graph, self._table, self._formulas = graph, table, formulas
        self._evaluator = evaluator

    def read_columns(self, positions: Sequence[int]) -> str:
        columns = [self._evaluator.compute(self._formulas[i]) for i in positions]
        return self._graph.add("Concat", *columns, axis=1)

    def read_ids(self, position: int, ids: Ints, missing: int) -> str:
        return self._table.read_ids(int(self._formulas[position].number), ids, missing)

    def repeat(self, row: Array) -> str:
        return self._table.repeat(row)
