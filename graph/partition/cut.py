"""Cutting a placed graph into parts, with a transfer per value and destination.

The graph is cut after it has been differentiated and simplified, so the parts do the arithmetic of
the whole, bit for bit. Each part sends and receives in the order of one run through the whole
graph. So a pass cannot deadlock, however short the queues are.
"""

import collections
import itertools
from collections.abc import Container, Mapping

from ...core.errors import GraphError
from ..ir.node import Operation, Output
from ..ir.op import Op
from ..ir.sources import Source
from ..ir.types import TensorType
from ..passes.specialize import BACKWARD, HIDDEN
from ..runtime.lowered import Lowered, Pass
from ..runtime.signals import Receive, Send
from .placement import spread

NOTHING = TensorType((), "bool")


def cut(
    graph: Lowered, everywhere: Container[str] = (), homes: Mapping[str, int] | None = None
) -> dict[int, Lowered]:
    """Return the parts that have something to do.

    The variables in `everywhere` are at hand in each part, as constants are. A write is made in its
    part in `homes`, or else where its value is computed.
    """
    return _Cutter(graph, everywhere, homes or {}).cut()


class _Cutter:
    def __init__(
        self, graph: Lowered, everywhere: Container[str], homes: Mapping[str, int]
    ) -> None:
        self._graph, self._everywhere, self._orders = graph, everywhere, graph.list_nodes()
        nodes = self._orders[0] + self._orders[1]
        known = {n: int(n.group) for n in nodes if n.group and not self._is_everywhere(n)}
        self._parts = spread(nodes, known, min(known.values(), default=0))
        writes = graph.forward.writes | graph.backward.writes
        self._homes = {
            name: homes.get(name, self._parts[v.operation]) for name, v in writes.items()
        }
        self._readers: dict[Output, set[int]] = collections.defaultdict(set)
        for node in nodes:
            for source in node.inputs:
                self._readers[source].add(self._parts[node])
        for name, value in writes.items():
            self._readers[value].add(self._homes[name])
        self._copies: dict[tuple[int, Output], Output] = {}
        self._numbers = itertools.count()

    def cut(self) -> dict[int, Lowered]:
        graph = self._graph
        forward = self._cut_pass(graph.forward, self._orders[0], {})
        backward = self._cut_pass(graph.backward, self._orders[1], {BACKWARD: ""})
        parts = {}
        for part in sorted({*forward, *backward}):
            used = Lowered(forward[part], backward[part], {}, graph.backend).list_variables()
            keys = {name: stream for name, stream in graph.keys.items() if name in used}
            parts[part] = Lowered(forward[part], backward[part], keys, graph.backend)
        return parts

    def _cut_pass(
        self, whole: Pass, nodes: list[Operation], attrs: Mapping[str, str]
    ) -> dict[int, Pass]:
        passes: dict[int, Pass] = collections.defaultdict(lambda: Pass([], {}))
        for node in (node for node in nodes if not self._is_everywhere(node)):
            part = self._parts[node]
            copy = node.derive(tuple(self._find(part, source) for source in node.inputs))
            copy.attrs = attrs
            if node.op.stateful:
                passes[part].effects.append(copy.outputs[0])
            for value, own in zip(node.outputs, copy.outputs, strict=True):
                self._copies[part, value] = own
                for reader in sorted(self._readers[value] - {part}):
                    if value.type.dtype == "str":
                        raise GraphError(f"the strings of {node} cannot go to another place")
                    number = next(self._numbers)
                    passes[part].effects.append(signal(Send(reader, number), (own,), NOTHING, copy))
                    received = signal(Receive(part, number), (), value.type, copy)
                    self._copies[reader, value] = received
                    passes[reader].effects.append(received)
        for name, value in whole.writes.items():
            passes[self._homes[name]].writes[name] = self._find(self._homes[name], value)
        return passes

    def _is_everywhere(self, node: Operation) -> bool:
        if node.is_variable:
            return node.name.startswith(HIDDEN) or node.name in self._everywhere
        return isinstance(node.op, Source)

    def _find(self, part: int, value: Output) -> Output:
        return value if self._is_everywhere(value.operation) else self._copies[part, value]


def signal(op: Op, inputs: tuple[Output, ...], kind: TensorType, like: Operation) -> Output:
    return Output(Operation.assemble(op, inputs, (kind,), like.name, like.location, like.attrs), 0)
