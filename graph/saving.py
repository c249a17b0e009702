"""Stampflow's own JSON form of a graph."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.errors import ArchiveError, GraphError
from ..core.files import write_atomically
from .ir.literals import to_array
from .ir.node import Operation, Output, walk_from
from .ir.op import Op, make_op
from .ir.scopes import isolated, update_attrs
from .ir.types import FLOATS, TensorType, check_shape, name_dtype

FORMAT = "stampflow.graph"
FORMAT_VERSION = 1
MAX_BYTES = 1 << 30
MAX_NODES = 1_000_000


def check_size(source: str, *, n_bytes: int = 0, n_nodes: int = 0) -> None:
    if n_bytes > MAX_BYTES:
        raise GraphError(f"{source} is larger than {MAX_BYTES:,} bytes, the limit for a graph")
    if n_nodes > MAX_NODES:
        raise GraphError(f"{source} has {n_nodes:,} nodes, and the limit is {MAX_NODES:,}")


def encode(heads: Sequence[Output], backend: str | None) -> str:
    """Return the nodes depth first, one per line. Equal graphs give equal text."""
    numbers = {node: i for i, node in enumerate(walk_from(heads))}

    def refer(outputs: Sequence[Output]) -> list[list[int]]:
        return [[numbers[node], index] for node, index in outputs]

    lines = []
    for node in numbers:
        record = {
            "name": node.name,
            **_encode_value(node.op),
            "inputs": refer(node.inputs),
            "control_inputs": [numbers[earlier] for earlier in node.control_inputs],
            "attrs": dict(sorted(node.attrs.items())),
        }
        lines.append(json.dumps({key: value for key, value in record.items() if value}))
    head = {"format": FORMAT, "version": FORMAT_VERSION, "backend": backend, "heads": refer(heads)}
    text = json.dumps(head)[:-1] + ', "nodes": [\n' + ",\n".join(lines) + "\n]}\n"
    check_size("the graph", n_bytes=len(text), n_nodes=len(lines))  # It could not be read back.
    return text


def _encode_value(value: Any) -> Any:
    if isinstance(value, Op):
        return {
            "op": value.name,
            "params": {k: _encode_value(v) for k, v in value.params().items()},
        }
    if isinstance(value, np.ndarray):
        kind, items = TensorType.of(value), value.ravel().tolist()
        if kind.dtype in FLOATS:  # JSON has no words for NaN and the infinities.
            items = [item if math.isfinite(item) else repr(item) for item in items]
        return {"dtype": kind.dtype, "shape": kind.shape, "values": items}
    return list(map(_encode_value, value)) if isinstance(value, tuple) else value


def _decode_value(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode_value, value))
    if not isinstance(value, dict):
        return value
    if "op" in value:
        return _decode_op(value)
    dtype, items = name_dtype(value["dtype"]), _expect(value, "values", list)
    if dtype in FLOATS:
        items = [float(item) if item in ("nan", "inf", "-inf") else item for item in items]
    array = np.array(items, dtype) if dtype == "uint64" else to_array(items, dtype)
    return array.reshape(TensorType(check_shape("a constant", value["shape"]), dtype).sizes)


def _decode_op(record: Mapping[str, Any]) -> Op:
    params = _expect(record, "params", dict)
    return make_op(record["op"], {key: _decode_value(value) for key, value in params.items()})


def _expect(record: Mapping[str, Any], key: str, kind: type) -> Any:
    value = record.get(key, kind())
    if not isinstance(value, kind):
        raise GraphError(f"{key!r} must be a {kind.__name__}, not {value!r:.60}")
    return value


def decode(document: Mapping[str, Any], source: str) -> tuple[list[Output], str | None]:
    """Return the heads and the backend. `source` names the text in errors."""
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise GraphError(f"{source} has no valid format version")
    if version > FORMAT_VERSION:
        raise GraphError(
            f"{source} has graph format version {version}, and this Stampflow reads up to "
            f"{FORMAT_VERSION}; upgrade Stampflow"
        )
    nodes: list[Operation] = []
    place = source
    try:
        records = _expect(document, "nodes", list)
        for i, record in enumerate(records):
            place = f"{source}, node {i}"
            with isolated(location=place):
                nodes.append(_decode_node(record, nodes, len(records)))
            nodes[-1].attrs = update_attrs({}, _expect(record, "attrs", dict))
        place = f"{source}, heads"
        heads = [_find(nodes, len(nodes), n).output(i) for n, i in _expect(document, "heads", list)]
        if not heads:
            raise GraphError("there are none")
        return heads, document.get("backend") and _expect(document, "backend", str)
    except GraphError as error:
        raise type(error)(f"{place}: {error}") from None
    except (
        AssertionError,
        AttributeError,
        LookupError,
        ArithmeticError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise GraphError(f"{place} is malformed: {error!r}") from error


def _decode_node(record: Mapping[str, Any], nodes: Sequence[Operation], count: int) -> Operation:
    op = _decode_op(record)
    inputs = [_find(nodes, count, n).output(i) for n, i in _expect(record, "inputs", list)]
    controls = [_find(nodes, count, n) for n in _expect(record, "control_inputs", list)]
    return Operation(op, inputs, name=_expect(record, "name", str), control_inputs=controls)


def _find(nodes: Sequence[Operation], count: int, number: Any) -> Operation:
    if type(number) is not int or not 0 <= number < count:
        raise GraphError(f"a dangling input: there is no node {number!r}, of {count}")
    if number >= len(nodes):
        raise GraphError(
            f"it depends on node {number}, which does not come before it: the graph has a cycle, "
            "or is out of order"
        )
    return nodes[number]


def write(path: str | os.PathLike[str], text: str) -> None:
    try:
        with write_atomically(path) as file:
            file.write(text.encode())
    except OSError as error:
        raise ArchiveError(f"cannot write {path}: {error.strerror or error}") from error
