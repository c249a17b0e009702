"""A trained network: its graph, its weights and its scaling, and the checks on a saved one."""

import functools
import math
import queue
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from ... import graph
from ...core.cpu.jit import Array, Floats2
from ...core.cpu.threads import check_cancelled
from ...core.errors import DataError
from ...core.tensors import allocate
from ...graph import Executor, Symbol
from ...tables.schema.schema import Schema, non_null_schema
from .scaling import Scaling

WEIGHT_SCHEMA = non_null_schema(
    name=pa.string(), shape=pa.list_(pa.int64()), values=pa.list_(pa.float32())
)
_GRAPH_SCHEMA = non_null_schema(json=pa.large_string())
#: Rows are scored in blocks of this many, the last of which is padded.
SCORED_ROWS = 256
#: A few rows get a smaller block. A row's scores are the same in a block of any size.
_FEW_ROWS = 8


def fill_block(inputs: Mapping[str, Array], fields: Mapping[str, Array], start: int) -> None:
    """Copy a block of rows into a graph's inputs. A short one is padded with its first row."""
    for name, array in inputs.items():
        block = fields[name][start : start + len(array)]
        array[: len(block)], array[len(block) :] = block, block[0]


def weights_to_table(weights: Mapping[str, Array]) -> pa.Table:
    batches = [
        pa.record_batch(
            [[name], [array.shape], pa.ListArray.from_arrays([0, array.size], array.flatten())],
            schema=WEIGHT_SCHEMA,
        )
        for name, array in weights.items()
    ]
    return pa.Table.from_batches(batches, WEIGHT_SCHEMA)


def weights_from_table(table: pa.Table) -> dict[str, Array]:
    """Return the weights of such a table, as read-only copies."""
    weights = {}
    for name, shape, values in zip(*table.columns, strict=True):
        flat = values.values.to_numpy()
        if math.prod(shape.as_py()) != len(flat):
            raise ValueError(f"the weight {name} does not have its shape")
        array = weights[name.as_py()] = allocate(tuple(shape.as_py()), "float32")
        array.reshape(-1)[:] = flat
        array.flags.writeable = False
    return weights


@dataclass(frozen=True, eq=False)
class TrainedNetwork:
    """A network's `TrainedModel`."""

    #: From the inputs to the (rows, outputs) scores.
    symbol: Symbol
    weights: Mapping[str, Array]
    scaling: Scaling

    family = "network"
    needs_finite = True

    @classmethod
    def restore(cls, schema: Schema, tables: Mapping[str, pa.Table]) -> Self:
        """Undo `store`. Raises `ValueError` unless the parts fit together."""
        if (tables["weights"].schema, tables["graph"].schema) != (WEIGHT_SCHEMA, _GRAPH_SCHEMA):
            raise ValueError("its weights or its graph are not valid")
        symbol = graph.from_json(tables["graph"]["json"][0].as_py())
        scaling = Scaling(schema, tables["scaling"])
        scaling.validate()
        network = cls(symbol, weights_from_table(tables["weights"]), scaling)
        shapes = {n: (_FEW_ROWS, *kind.sizes) for n, kind in scaling.types.items()}
        shapes |= {name: array.shape for name, array in network.weights.items()}
        outputs = symbol.infer_shape(**{name: shapes[name] for name in symbol.list_inputs()})[1]
        if outputs != [(_FEW_ROWS, schema.target.n_outputs)]:
            raise ValueError("its graph does not fit its classes")
        return network

    def store(self) -> dict[str, pa.Table]:
        text = pa.table([[self.symbol.to_json()]], schema=_GRAPH_SCHEMA)
        weights = weights_to_table(self.weights)
        return {"graph": text, "scaling": self.scaling.table, "weights": weights}

    def list_learned(self) -> list[pa.Table]:
        return [self.scaling.table, weights_to_table(self.weights).drop_columns("name")]

    def summarize(self) -> dict[str, Any]:
        shapes = {name: list(array.shape) for name, array in self.weights.items()}
        return {"parameters": sum(array.size for array in self.weights.values()), "weights": shapes}

    def describe_features(self) -> list[dict[str, Any]]:
        rows = zip(self.scaling.schema.features, self.scaling.table.to_pylist(), strict=False)
        return [{} if feature.kind.is_categorical else row for feature, row in rows]

    def describe(self) -> str:
        return f"{self.summarize()['parameters']:,} parameters"

    def score(self, values: Floats2) -> Floats2:
        """Return (outputs, rows) scores for (features, rows) values. Any thread may call this."""
        n_rows, fields = values.shape[1], self.scaling.encode(values)
        size = _FEW_ROWS if n_rows <= _FEW_ROWS else SCORED_ROWS
        try:
            executor = self._idle_executors[size].get_nowait()
        except queue.Empty:
            executor = self._bind(size)
        inputs = {name: executor.arg_dict[name] for name in fields if name in executor.arg_dict}
        scores = np.empty((n_rows, self.scaling.schema.target.n_outputs), np.float32)
        for start in range(0, n_rows, size):
            check_cancelled()
            fill_block(inputs, fields, start)
            scores[start : start + size] = executor.forward()[0][: n_rows - start]
        self._idle_executors[size].put(executor)
        if not np.isfinite(scores).all():
            raise DataError("the network gives a score that is not finite for a row of this table")
        return self.scaling.unscale_scores(scores)

    @functools.cached_property
    def _idle_executors(self) -> dict[int, "queue.SimpleQueue[Executor]"]:
        return {size: queue.SimpleQueue() for size in (_FEW_ROWS, SCORED_ROWS)}

    def _bind(self, n_rows: int) -> Executor:
        arrays = {n: allocate((n_rows, *t.sizes), t.dtype) for n, t in self.scaling.types.items()}
        arrays |= self.weights
        args = {name: arrays[name] for name in self.symbol.list_arguments()}
        states = {name: arrays[name].copy() for name in self.symbol.list_auxiliary_states()}
        return self.symbol.bind(args, None, "null", states, threads=1)
