"""Building a graph from MXNet's JSON, node by node."""

from collections.abc import Sequence
from typing import Any

from ....core.errors import GraphError, GraphIndexError, warn
from ...build import variable
from ...ir.node import Operation, Output
from ...ir.scopes import check_name, isolated
from ...ir.serialization import FOREIGN_READERS
from ...symbol import Symbol, apply
from .attributes import DTYPE_CODES, Attributes
from .document import VARIABLE, Document, Entry, NodeRecord, is_mxnet, read_document
from .losses import find_blocked_heads
from .translations import TRANSLATIONS, Call


def read_graph(json: Any, source: str) -> Sequence[Output] | None:
    """Return the graph's outputs, or None if the JSON is not MXNet's. Errors name `source`."""
    if not is_mxnet(json):
        return None
    document = read_document(json, source)
    _check_supported(document, source)
    nodes: list[Operation] = []
    for position, record in enumerate(document.records):
        location = f"{source}, node {position}"
        try:
            # Where one node becomes several, only the last has its name.
            with isolated(location=location, name=f"{record.name}_part"):
                nodes.append(_build(record, nodes, document.omits_states))
        except GraphError as error:
            op = "variable" if record.op == VARIABLE else record.op
            raise type(error)(f"{op} {record.name!r:.200} ({location}): {error}") from None
    try:
        symbol = Symbol([_find_output(nodes, head) for head in document.heads])
    except GraphError as error:
        raise type(error)(f"{source}, heads: {error}") from None
    for node in find_blocked_heads(symbol):
        warn(
            f"no gradient reaches {node}, so unlike in MXNet it sends none back; to train on it, "
            "make it an output"
        )
    return symbol.heads


FOREIGN_READERS.append(read_graph)


def _check_supported(document: Document, source: str) -> None:
    """Name all the missing ops at once, so that nobody works around them one by one."""
    missing: dict[str, str] = {}
    for record in document.records:
        if record.op != VARIABLE and record.op not in TRANSLATIONS:
            missing.setdefault(record.op, f"{record.op!r:.80} (node {record.name!r:.80})")
    if missing:
        listed = ", ".join(list(missing.values())[:20]) + ", ..." * (len(missing) > 20)
        raise GraphError(f"{source} has MXNet ops that are unknown or not supported: {listed}")
    if document.uses_numpy_shapes:
        raise GraphError(f"{source} was saved in NumPy mode (is_np_shape), which is not supported")


def _find_output(nodes: Sequence[Operation], entry: Entry) -> Output:
    node, index = nodes[entry[0]], entry[1]
    if index >= node.num_outputs:
        raise GraphIndexError(
            f"node {entry[0]} ({node.name!r}) has {node.num_outputs} output(s), so it has no "
            f"output {index}"
        )
    return Output(node, index)


def _build(record: NodeRecord, nodes: Sequence[Operation], omits_states: bool) -> Operation:
    name = check_name(record.name)
    if record.op == VARIABLE:
        node, annotations = _build_variable(record), record.attrs
    else:
        inputs = [Symbol(_find_output(nodes, entry)) for entry in record.inputs]
        call = Call(record, inputs, omits_states)
        result = TRANSLATIONS[record.op](call)
        if any(result is source for source in inputs):
            result = apply("identity", result)
        node, annotations = result.operation, call.unread
        for key in annotations:
            if not (key.startswith("__") and key.endswith("__")) and key not in record.annotated:
                call.refuse(key)
    node.name, node.attrs = name, annotations
    for earlier in record.control_inputs:
        node.add_control_input(nodes[earlier])
    return node


def _build_variable(record: NodeRecord) -> Operation:
    if record.inputs:
        raise GraphError("a variable has no inputs")
    attrs = Attributes(record.attrs)
    sizes, code = attrs.integers("__shape__"), attrs.integer("__dtype__", -1)
    if not -1 <= code < len(DTYPE_CODES):
        attrs.refuse("__dtype__")
    shape = [None if size in (0, -1) else size for size in sizes] or None
    return variable(record.name, shape, None if code == -1 else DTYPE_CODES[code]).operation
