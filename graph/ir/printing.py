"""Printing a graph: as lines of text, and in Graphviz's language."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...core.errors import GraphError
from .inference import Types, infer_types
from .node import Operation, Output, walk_from
from .op import BaseOp
from .shapes import check_shape


def to_text(heads: Sequence[Output], shapes: Mapping[str, Any]) -> str:
    """Return a line per node, with the types that follow from the variables' `shapes`."""
    nodes = walk_from(heads)
    types, labels = _try_types(nodes, shapes), _label(nodes)

    def refer(output: Output) -> str:
        node, index = output
        return labels[node] if node.num_outputs == 1 else f"{labels[node]}:{index}"

    lines = []
    for node in nodes:
        params = [] if node.is_variable else _list_params(node.op)
        line = f"{labels[node]} = {node.op.name}({', '.join([*map(refer, node.inputs), *params])})"
        if node in types:
            line += f" -> {', '.join(map(str, types[node][: node.num_outputs]))}"
        if node.control_inputs:
            line += f" after {', '.join(labels[earlier] for earlier in node.control_inputs)}"
        lines.append(f"{line} {dict(node.attrs)}" if node.attrs else line)
    return "\n".join([*lines, f"return {', '.join(map(refer, heads))}"])


def to_dot(heads: Sequence[Output], shapes: Mapping[str, Any]) -> str:
    """Return a Graphviz digraph, with a cluster per placement group."""
    nodes = walk_from(heads)
    types, numbers = _try_types(nodes, shapes), {node: i for i, node in enumerate(nodes)}
    results = {head.operation for head in heads}
    groups: dict[str | None, list[str]] = collections.defaultdict(list)
    edges = []
    for node, i in numbers.items():
        details = [] if node.is_variable else [node.op.name, *_list_params(node.op)]
        style = f"shape={'ellipse' if node.is_variable else 'box'}"
        style += ", peripheries=2" if node in results else ""
        groups[node.group].append(f"n{i} [label={_quote(node.name, *details)}, {style}];")
        for source, index in node.inputs:
            label = f" [label={_quote(str(types[source][index]))}]" if types else ""
            edges.append(f"n{numbers[source]} -> n{i}{label};")
        edges += [f"n{numbers[earlier]} -> n{i} [style=dashed];" for earlier in node.control_inputs]
    lines = groups.pop(None, [])
    for i, (name, members) in enumerate(groups.items()):
        inside = [f"  {line}" for line in (f"label={_quote(str(name))};", *members)]
        lines += [f"subgraph cluster_{i} {{", *inside, "}"]
    return "digraph {\n" + "".join(f"  {line}\n" for line in lines + edges) + "}\n"


def _quote(*lines: str) -> str:
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"') for line in lines)
    return '"' + "\\n".join(escaped) + '"'


def _try_types(nodes: Sequence[Operation], shapes: Mapping[str, Any]) -> dict[Operation, Types]:
    """A graph with an error is the one that people most want to see, so it is shown untyped."""
    try:
        return infer_types(nodes, {name: check_shape(name, s) for name, s in shapes.items()})
    except GraphError:
        if shapes:
            raise
        return {}


def _label(nodes: Sequence[Operation]) -> dict[Operation, str]:
    """Nodes may share a name, as the parts of one gradient do. The later ones get a number."""
    seen: collections.Counter[str] = collections.Counter()
    labels = {}
    for node in nodes:
        labels[node] = f"{node.name}#{seen[node.name]}" if seen[node.name] else node.name
        seen[node.name] += 1
    return labels


def _list_params(op: BaseOp) -> list[str]:
    return [f"{name}={_show(value)}" for name, value in op.params().items()]


def _show(value: Any) -> str:
    if isinstance(value, BaseOp):
        params = _list_params(value)
        return f"{value.name}({', '.join(params)})" if params else value.name
    if isinstance(value, np.ndarray):
        return repr(value.tolist()) if value.size <= 6 else f"<{value.size} values>"
    return f"({', '.join(map(_show, value))})" if isinstance(value, tuple) else repr(value)
