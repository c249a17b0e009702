"""A trained network: its graph, its weights and its scaling, and the checks on a saved one."""

import functools
import math
import queue
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from ... import graph
from ...core.cpu.jit import Array, Floats2
from ...core.cpu.threads import check_cancelled
from ...core.errors import DataError, SettingError, list_choices
from ...core.tensors import allocate
from ...graph import Executor, Symbol
from ...graph.ir.inference import infer_types
from ...graph.ir.node import walk_from
from ...graph.ir.types import TensorType
from ...tables.schema.schema import Feature, Schema, non_null_schema
from ...tables.shards.shard import Shard
from .scaling import LENGTH, RAW, Scaling

WEIGHT_SCHEMA = non_null_schema(
    name=pa.string(), shape=pa.list_(pa.int64()), values=pa.list_(pa.float32())
)
_GRAPH_SCHEMA = non_null_schema(json=pa.large_string())
#: Rows are scored in blocks of this many, or fewer if one value would take more than these bytes.
_SCORED_ROWS, _SCORED_BYTES = 256, 1 << 24
#: A named output is a node with this before its name. Alone, it names the main one.
OUTPUT = "output:"
#: What `predict` gives, if the network has no objective.
PREDICTION = ".prediction"
#: A few rows get a smaller block. A row's scores are the same in a block of any size.
_FEW_ROWS = 8


def choose_block(
    symbol: Symbol, inputs: Mapping[str, TensorType], shapes: Mapping[str, tuple[int, ...]]
) -> int:
    """Return the rows to score at a time, given one row's inputs and the weights' shapes."""
    nodes, sizes = walk_from(symbol.heads), []
    for n_rows in 1, 2:
        known = {**shapes, **{name: (n_rows, *kind.sizes) for name, kind in inputs.items()}}
        types = infer_types(nodes, {name: known[name] for name in symbol.list_inputs()})
        sizes.append([t.nbytes if t.is_static else 0 for node in nodes for t in types[node]])
    fitting = _SCORED_BYTES // max(int(np.diff(sizes, axis=0).max()), 1)
    return min(_SCORED_ROWS, 1 << max(fitting.bit_length() - 1, 0))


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
    """A trained network, which scores rows and can be saved. It is a `TrainedModel`."""

    #: From the inputs to the (rows, outputs) scores, and then to any named outputs.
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
        if outputs[0] != (_FEW_ROWS, schema.target.n_outputs):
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
        scores = self._run(None, self.scaling.encode(values), values.shape[1], threads=1)
        if not np.isfinite(scores).all():
            raise DataError("the network gives a score that is not finite for a row of this table")
        return self.scaling.unscale_scores(scores)

    @functools.cached_property
    def outputs(self) -> dict[str, Symbol]:
        """The named outputs. "" is what the network gives, if that is not just its scores."""
        return {str(head.name).removeprefix(OUTPUT): head for head in list(self.symbol)[1:]}

    def list_features(self, output: str) -> list[Feature]:
        """Return the features to read for an output: all but the raw ones that it does not use."""
        used = set(self._find(output).list_inputs())
        features = self.scaling.schema.features
        return [
            feature
            for i, feature in enumerate(features)
            if not feature.dtype or used & {f"{RAW}{i}", f"{LENGTH}{i}"}
        ] or list(features)

    def compute(self, output: str, shard: Shard, threads: int) -> tuple[Array, Counter[str]]:
        """Return an output or an inner layer, and the counts of unseen categories.

        The shard must stream on one thread, so that its blocks come in order.
        """
        features, wanted = self.scaling.schema.features, self.list_features(output)
        names, blocks = {feature.name for feature in wanted}, list[Array]()
        is_read = np.repeat([f.name in names for f in features], [f.size for f in features])

        def compute_block(_start: int, values: Floats2) -> None:
            whole = np.zeros((len(is_read), values.shape[1]))
            whole[is_read] = values
            blocks.append(self._run(output, self.scaling.encode(whole), values.shape[1], threads))

        unseen = shard.stream(wanted, compute_block, finite=True)
        if not blocks:
            compute_block(0, np.empty((is_read.sum(), 0)))
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks), unseen

    def _find(self, output: str | None) -> Symbol:
        if output is None or output in self.outputs:
            return self.symbol[0] if output is None else self.outputs[output]
        layers = {node.name: node for node in walk_from(self.symbol.heads) if node.num_inputs}
        if output not in layers:
            names = [name for name in self.outputs if name not in ("", PREDICTION)] or layers
            raise SettingError(f"there is no output {output!r}; {list_choices(str(output), names)}")
        return Symbol(layers[output].output(0))

    def _run(
        self, output: str | None, fields: Mapping[str, Array], n_rows: int, threads: int
    ) -> Array:
        is_light = self._block == _SCORED_ROWS
        size = self._block if n_rows > _FEW_ROWS else _FEW_ROWS if is_light else 1
        idle = self._idle_executors.setdefault((output, size, threads), queue.SimpleQueue())
        try:
            executor = idle.get_nowait()
        except queue.Empty:
            executor = self._bind(self._find(output), size, threads)
        inputs = {name: executor.arg_dict[name] for name in fields if name in executor.arg_dict}
        (block,) = executor.outputs
        if block.shape[:1] != (size,):
            raise SettingError(f"the first axis of {output!r} is not the rows")
        results = np.empty((n_rows, *block.shape[1:]), block.dtype)
        for start in range(0, n_rows, size):
            check_cancelled()
            fill_block(inputs, fields, start)
            results[start : start + size] = executor.forward()[0][: n_rows - start]
        idle.put(executor)
        return results

    @functools.cached_property
    def _block(self) -> int:
        shapes = {name: array.shape for name, array in self.weights.items()}
        return choose_block(self.symbol, self.scaling.types, shapes)

    @functools.cached_property
    def _idle_executors(self) -> dict[Hashable, "queue.SimpleQueue[Executor]"]:
        return {}

    def _bind(self, symbol: Symbol, n_rows: int, threads: int) -> Executor:
        arrays = {n: allocate((n_rows, *t.sizes), t.dtype) for n, t in self.scaling.types.items()}
        arrays |= self.weights
        args = {name: arrays[name] for name in symbol.list_arguments()}
        states = {name: arrays[name].copy() for name in symbol.list_auxiliary_states()}
        return symbol.bind(args, None, "null", states, threads=threads)
