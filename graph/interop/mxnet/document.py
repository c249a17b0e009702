"""The structure of a `-symbol.json`: checked, and in one form whichever version wrote it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from ....core.errors import GraphError, GraphIndexError
from ...ir.serialization import check_reference, get_field

#: A node's position, and which of its outputs.
Entry: TypeAlias = tuple[int, int]

VARIABLE = "null"
#: Annotations that old files spell bare, and newer ones in double underscores.
BARE_ANNOTATIONS = ("ctx_group", "lr_mult", "wd_mult", "force_mirroring", "mirror_stage")
_UNVERSIONED, _FIRST_WITH_STATES, _FIRST_UNREAD = 800, 900, 20000


@dataclass(frozen=True)
class NodeRecord:
    """One node, as the file describes it."""

    op: str
    name: str
    inputs: list[Entry]
    control_inputs: list[int]
    attrs: dict[str, str]
    #: The keys in `attrs` that the file sets apart from the op's parameters.
    annotated: frozenset[str]


@dataclass(frozen=True)
class Document:
    """The nodes and the outputs of a file, and the conventions of its version."""

    records: list[NodeRecord]
    heads: list[Entry]
    #: Whether nodes leave out their auxiliary inputs.
    omits_states: bool
    uses_numpy_shapes: bool


def is_mxnet(document: Any) -> bool:
    """Return whether parsed JSON looks like MXNet's."""
    is_plain = isinstance(document, dict) and "format" not in document
    return is_plain and "nodes" in document and ("heads" in document or "arg_nodes" in document)


def read_document(document: Mapping[str, Any], source: str) -> Document:
    """Check the structure of parsed JSON. `source` names the text in errors."""
    location = source
    try:
        version = _read_setting(document, "mxnet_version", _UNVERSIONED)
        if version >= _FIRST_UNREAD:
            raise GraphError(
                f"MXNet {version // 10000}.{version // 100 % 100} wrote it, and that format is "
                "newer than those of MXNet 0 and 1, which Stampflow reads"
            )
        uses_numpy_shapes = bool(_read_setting(document, "is_np_shape", 0))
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
    return Document(records, heads, version < _FIRST_WITH_STATES, uses_numpy_shapes)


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
        [
            check_reference(number, position, count)
            for number in get_field(node, "control_deps", list)
        ],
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
