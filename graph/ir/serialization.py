"""Writing a graph as JSON, and reading it back."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...core.archive import FORMAT_VERSIONS
from ...core.errors import GraphError
from ...core.files import as_archive_error
from .literals import to_array
from .node import Operation, Output, walk_from
from .op import BaseOp, make_op
from .scopes import isolated, update_attrs
from .shapes import check_shape
from .types import FLOATS, TensorType, name_dtype

FORMAT = "stampflow.graph"
FORMAT_VERSION = FORMAT_VERSIONS["graph"]
MAX_BYTES = 1 << 30
MAX_NODES = 1_000_000
#: `read(document, source)` returns the heads of another library's graph, or None if the JSON is not
#: in its format. The packages of `interop/` add theirs.
FOREIGN_READERS: list[Callable[[Any, str], Sequence[Output] | None]] = []


def _check_size(source: str, *, n_bytes: int = 0, n_nodes: int = 0) -> None:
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
    _check_size("the graph", n_bytes=len(text), n_nodes=len(lines))  # It could not be read back.
    return text


def _encode_value(value: Any) -> Any:
    if isinstance(value, BaseOp):
        params = {name: _encode_value(param) for name, param in value.params().items()}
        return {"op": value.name, "params": params}
    if isinstance(value, np.ndarray):
        array_type, items = TensorType.of(value), value.ravel().tolist()
        if array_type.dtype in FLOATS:  # JSON has no words for NaN and the infinities.
            items = [item if math.isfinite(item) else repr(item) for item in items]
        return {"dtype": array_type.dtype, "shape": array_type.shape, "values": items}
    return list(map(_encode_value, value)) if isinstance(value, tuple) else value


def _decode_value(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode_value, value))
    if not isinstance(value, dict):
        return value
    if "op" in value:
        return _decode_op(value)
    dtype, items = name_dtype(value["dtype"]), get_field(value, "values", list)
    if dtype in FLOATS:
        items = [float(item) if item in ("nan", "inf", "-inf") else item for item in items]
    array = np.array(items, dtype) if dtype == "uint64" else to_array(items, dtype)
    return array.reshape(TensorType(check_shape("a constant", value["shape"]), dtype).sizes)


def _decode_op(record: Mapping[str, Any]) -> BaseOp:
    params = get_field(record, "params", dict)
    return make_op(record["op"], {key: _decode_value(value) for key, value in params.items()})


def get_field(record: Mapping[str, Any], key: str, json_type: type) -> Any:
    """Return a field of a JSON object, which must be of this type. An absent one is empty."""
    value = record.get(key, json_type())
    if not isinstance(value, json_type):
        raise GraphError(f"{key!r} must be a {json_type.__name__}, not {value!r:.60}")
    return value


def decode(text: str | bytes, source: str) -> tuple[Sequence[Output], str | None]:
    """Return the heads and the backend of a graph's JSON. `source` names the text in errors."""
    _check_size(source, n_bytes=len(text) if isinstance(text, str | bytes) else 0)
    try:
        document = json.loads(text)
    except (RecursionError, TypeError, ValueError) as error:
        raise GraphError(f"{source} is not a graph, or is truncated: {error}") from None
    if isinstance(document, dict) and isinstance(nodes := document.get("nodes"), list):
        _check_size(source, n_nodes=len(nodes))
    if isinstance(document, dict) and document.get("format") == FORMAT:
        return _decode_document(document, source)
    for read_foreign in FOREIGN_READERS:
        if heads := read_foreign(document, source):
            return heads, None
    raise GraphError(f"{source} is not a graph of Stampflow's or MXNet's")


def _decode_document(document: Mapping[str, Any], source: str) -> tuple[list[Output], str | None]:
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise GraphError(f"{source} has no valid format version")
    if version > FORMAT_VERSION:
        raise GraphError(
            f"{source} has graph format version {version}, and this Stampflow reads up to "
            f"{FORMAT_VERSION}; upgrade Stampflow"
        )
    nodes: list[Operation] = []
    location = source
    try:
        records = get_field(document, "nodes", list)
        for i, record in enumerate(records):
            location = f"{source}, node {i}"
            with isolated(location=location):
                nodes.append(_decode_node(record, nodes, len(records)))
            nodes[-1].attrs = update_attrs({}, get_field(record, "attrs", dict))
        location = f"{source}, heads"
        heads = [
            nodes[check_reference(number, len(nodes), len(nodes))].output(index)
            for number, index in get_field(document, "heads", list)
        ]
        if not heads:
            raise GraphError("there are none")
        return heads, document.get("backend") and get_field(document, "backend", str)
    except GraphError as error:
        raise type(error)(f"{location}: {error}") from None
    except Exception as error:  # A field of the wrong type or size can raise almost anything.
        raise GraphError(f"{location} is malformed: {error!r}") from error


def _decode_node(record: Mapping[str, Any], nodes: Sequence[Operation], count: int) -> Operation:
    def find(number: Any) -> Operation:
        return nodes[check_reference(number, len(nodes), count)]

    op = _decode_op(record)
    inputs = [find(n).output(i) for n, i in get_field(record, "inputs", list)]
    controls = [find(n) for n in get_field(record, "control_inputs", list)]
    return Operation(op, inputs, name=get_field(record, "name", str), control_inputs=controls)


def check_reference(number: Any, n_earlier: int, n_nodes: int) -> int:
    """Return the number by which a file refers to a node, which must be an earlier one."""
    if type(number) is not int or not 0 <= number < n_nodes:
        raise GraphError(f"a dangling input: there is no node {number!r:.30}, of {n_nodes}")
    if number >= n_earlier:
        raise GraphError(
            f"it depends on node {number}, which does not come before it: the graph has a cycle, "
            "or is out of order"
        )
    return number


def read(path: str | os.PathLike[str]) -> bytes:
    """Return the bytes of a graph's file. Of a pipe, no more is read than shows it too large."""
    with as_archive_error(f"read {path}"), open(path, "rb") as file:
        _check_size(os.fspath(path), n_bytes=os.fstat(file.fileno()).st_size)
        return file.read(None if os.path.isfile(path) else MAX_BYTES + 1)
