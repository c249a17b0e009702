"""Building a graph from an MXNet `-symbol.json`, whichever version wrote it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ....core.errors import GraphError, GraphIndexError
from ...build import variable
from ...ir.node import Operation, Output
from ...ir.scopes import check_name, isolated
from ...ir.serialization import FOREIGN_READERS, check_reference, get_field
from ...symbol import Symbol, apply
from .losses import mark_blocked_heads
from .translations import BARE_ANNOTATIONS, DTYPE_CODES, TRANSLATIONS, Call

#: A node's position, and which of its outputs.
Entry: TypeAlias = tuple[int, int]

VARIABLE = "null"
_UNVERSIONED, _FIRST_WITH_STATES, _FIRST_UNREAD = 800, 900, 20000


class NodeRecord(NamedTuple):
    """One node of MXNet's JSON, with its structure checked."""

    op: str
    name: str
    inputs: list[Entry]
    control_inputs: list[int]
    attrs: dict[str, str]
    #: The keys in `attrs` that the file sets apart from the op's parameters.
    annotated: frozenset[str]


def read_graph(json: Any, source: str) -> Sequence[Output] | None:
    """Return the graph's outputs, or None if the JSON is not MXNet's. Errors name `source`."""
    is_plain = isinstance(json, dict) and "format" not in json
    if not (is_plain and "nodes" in json and ("heads" in json or "arg_nodes" in json)):
        return None
    records, heads, version = _read_document(json, source)
    nodes: list[Operation] = []
    for position, record in enumerate(records):
        location = f"{source}, node {position}"
        try:
            # Where one node becomes several, only the last has its name.
            with isolated(location=location, name=f"{record.name}_part"):
                nodes.append(_build(record, nodes, omits_states=version < _FIRST_WITH_STATES))
        except GraphError as error:
            op = "variable" if record.op == VARIABLE else record.op
            raise type(error)(f"{op} {record.name!r:.200} ({location}): {error}") from None
    try:
        symbol = Symbol([_find_output(nodes, head) for head in heads])
    except GraphError as error:
        raise type(error)(f"{source}, heads: {error}") from None
    mark_blocked_heads(symbol)
    return symbol.heads


FOREIGN_READERS.append(read_graph)


def _read_document(
    document: Mapping[str, Any], source: str
) -> tuple[list[NodeRecord], list[Entry], int]:
    """Check the structure of parsed JSON, and return its nodes, its outputs and its version."""
    location = source
    try:
        version = _read_setting(document, "mxnet_version", _UNVERSIONED)
        if version >= _FIRST_UNREAD:
            raise GraphError(
                f"MXNet {version // 10000}.{version // 100 % 100} wrote it, and that format is "
                "newer than those of MXNet 0 and 1, which Stampflow reads"
            )
        uses_numpy_shapes = _read_setting(document, "is_np_shape", 0)
        nodes, records = get_field(document, "nodes", list), []
        for position, node in enumerate(nodes):
            location = f"{source}, node {position}"
            records.append(_read_record(node, position, len(nodes)))
        location = f"{source}, heads"
        heads = [_read_entry(e, len(nodes), len(nodes)) for e in get_field(document, "heads", list)]
        if not heads:
            raise GraphError("there are none")
    except GraphError as error:
        raise type(error)(f"{location}: {error}") from None
    # All the missing ops are named at once, so that nobody works around them one by one.
    missing: dict[str, str] = {}
    for record in records:
        if record.op != VARIABLE and record.op not in TRANSLATIONS:
            missing.setdefault(record.op, f"{record.op!r:.80} (node {record.name!r:.80})")
    if missing:
        listed = ", ".join(list(missing.values())[:20]) + ", ..." * (len(missing) > 20)
        raise GraphError(f"{source} has MXNet ops that are unknown or not supported: {listed}")
    if uses_numpy_shapes:
        raise GraphError(f"{source} was saved in NumPy mode (is_np_shape), which is not supported")
    return records, heads, version


def _read_setting(document: Mapping[str, Any], key: str, default: int) -> int:
    match get_field(document, "attrs", dict).get(key, ["int", default]):
        case ["int", int(value)]:
            return value
        case other:
            raise GraphError(f'{key!r} must be like ["int", 1], not {other!r:.60}')


def _read_record(node: Any, position: int, count: int) -> NodeRecord:
    if not isinstance(node, dict) or not get_field(node, "op", str):
        raise GraphError(f"a node is an object with an op, unlike {node!r:.60}")
    annotations = get_field(node, "attr", dict)
    attrs = {**get_field(node, "param", dict), **annotations, **get_field(node, "attrs", dict)}
    for key, value in attrs.items():
        if not isinstance(value, str):
            raise GraphError(f"the attribute {key:.60} must be a string, not {value!r:.60}")
    return NodeRecord(
        node["op"],
        # MXNet's C++ interface leaves some nodes without a name.
        get_field(node, "name", str) or ("" if node["op"] == VARIABLE else f"node{position}"),
        [_read_entry(entry, position, count) for entry in get_field(node, "inputs", list)],
        [check_reference(n, position, count) for n in get_field(node, "control_deps", list)],
        {f"__{key}__" if key in BARE_ANNOTATIONS else key: text for key, text in attrs.items()},
        frozenset(annotations if "param" in node else ()),
    )


def _read_entry(entry: Any, position: int, count: int) -> Entry:
    """A third number counts the updates of a variable, which follow from the ops anyway."""
    if not isinstance(entry, list) or len(entry) not in (2, 3):
        raise GraphError(
            f"an entry is [node, output] or [node, output, version], not {entry!r:.60}"
        )
    if type(entry[1]) is not int or entry[1] < 0:
        raise GraphIndexError(f"node {entry[0]!r:.30} has no output {entry[1]!r:.30}")
    return check_reference(entry[0], position, count), entry[1]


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
        call = Call(name, record.attrs, inputs, omits_states)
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
    attrs = Call(record.name, record.attrs, [], omits_states=False)
    sizes, code = attrs.integers("__shape__"), attrs.integer("__dtype__", -1)
    if not -1 <= code < len(DTYPE_CODES):
        attrs.refuse("__dtype__")
    shape = [None if size in (0, -1) else size for size in sizes] or None
    return variable(record.name, shape, None if code == -1 else DTYPE_CODES[code]).operation
