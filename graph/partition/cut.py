"""Cutting a placed graph into parts, with a transfer per value and destination.

The graph is cut after it has been differentiated and simplified, so the parts do the arithmetic of
the whole, bit for bit. Each part sends and receives in the order of one run through the whole
graph. So a pass cannot deadlock, however short the queues are.
"""

import collections
import itertools
from collections.abc import Container, Mapping

from ...core.errors import GraphError
from ..ir.leaves import LeafOp
from ..ir.node import Operation, Output
from ..ir.op import BaseOp
from ..ir.types import TensorType
from ..passes.specialize import BACKWARD, HIDDEN
from ..runtime.communication import Receive, Send
from ..runtime.lowered import LoweredGraph, PassOutputs
from .placement import propagate_parts

#: The type of the dummy output of a node that runs only for its effect.
NO_VALUE = TensorType((), "bool")


def cut_graph(
    graph: LoweredGraph,
    replicated: Container[str] = (),
    write_parts: Mapping[str, int] | None = None,
) -> dict[int, LoweredGraph]:
    """Return the parts that have something to do, by number.

    The variables in `replicated` are available in each part, as constants are. An array is written
    in the part that `write_parts` names, or else where its value is computed.
    """
    return _Cutter(graph, replicated, write_parts or {}).cut()


class _Cutter:
    """Copies each node into its part, and adds a send and a receive where an edge crosses parts."""

    def __init__(
        self, graph: LoweredGraph, replicated: Container[str], write_parts: Mapping[str, int]
    ) -> None:
        self._graph, self._replicated, self._nodes_by_pass = graph, replicated, graph.list_nodes()
        nodes = self._nodes_by_pass[0] + self._nodes_by_pass[1]
        assigned = {n: int(n.group) for n in nodes if n.group and not self._is_replicated(n)}
        self._parts = propagate_parts(nodes, assigned, min(assigned.values(), default=0))
        writes = graph.forward.writes | graph.backward.writes
        self._write_parts = {
            name: write_parts.get(name, self._parts[v.operation]) for name, v in writes.items()
        }
        self._readers: dict[Output, set[int]] = collections.defaultdict(set)
        for node in nodes:
            for source in node.inputs:
                self._readers[source].add(self._parts[node])
        for name, value in writes.items():
            self._readers[value].add(self._write_parts[name])
        self._copies: dict[tuple[int, Output], Output] = {}
        self._numbers = itertools.count()

    def cut(self) -> dict[int, LoweredGraph]:
        graph = self._graph
        forward = self._cut_pass(graph.forward, self._nodes_by_pass[0], {})
        backward = self._cut_pass(graph.backward, self._nodes_by_pass[1], {BACKWARD: ""})
        parts = {}
        for part in sorted({*forward, *backward}):
            used = LoweredGraph(forward[part], backward[part], {}, graph.backend).list_variables()
            keys = {name: stream for name, stream in graph.random_keys.items() if name in used}
            parts[part] = LoweredGraph(forward[part], backward[part], keys, graph.backend)
        return parts

    def _cut_pass(
        self, whole: PassOutputs, nodes: list[Operation], attrs: Mapping[str, str]
    ) -> dict[int, PassOutputs]:
        passes: dict[int, PassOutputs] = collections.defaultdict(lambda: PassOutputs([], {}))
        for node in (node for node in nodes if not self._is_replicated(node)):
            part = self._parts[node]
            copy = node.copy_with(tuple(self._find(part, source) for source in node.inputs))
            copy.attrs = attrs
            if node.op.stateful:
                passes[part].effects.append(copy.outputs[0])
            for value, copied in zip(node.outputs, copy.outputs, strict=True):
                self._copies[part, value] = copied
                for reader in sorted(self._readers[value] - {part}):
                    if value.type.dtype == "str":
                        raise GraphError(f"the strings of {node} cannot go to another place")
                    number = next(self._numbers)
                    sent = add_communication(Send(reader, number), (copied,), NO_VALUE, copy)
                    passes[part].effects.append(sent)
                    received = add_communication(Receive(part, number), (), value.type, copy)
                    self._copies[reader, value] = received
                    passes[reader].effects.append(received)
        for name, value in whole.writes.items():
            part = self._write_parts[name]
            passes[part].writes[name] = self._find(part, value)
        return passes

    def _is_replicated(self, node: Operation) -> bool:
        if node.is_variable:
            return node.name.startswith(HIDDEN) or node.name in self._replicated
        return isinstance(node.op, LeafOp)

    def _find(self, part: int, value: Output) -> Output:
        return value if self._is_replicated(value.operation) else self._copies[part, value]


def add_communication(
    op: BaseOp, inputs: tuple[Output, ...], value_type: TensorType, origin: Operation
) -> Output:
    """Return the output of a new communication node, with the name and line of `origin`."""
    return Output(origin.copy_with(inputs, op=op, types=(value_type,)), 0)
