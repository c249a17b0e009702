"""Lowering: from a graph and its gradients to typed, simplified forward and backward passes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from ..ir.inference import Types
from ..ir.node import Operation, Output, walk, walk_from
from ..ir.scopes import isolated
from ..passes.backends import Backend, GraphPass, run_passes
from ..passes.specialize import specialize


class PassOutputs(NamedTuple):
    """What a forward or backward pass must compute."""

    #: An output of each node that must run, in order.
    effects: list[Output]
    #: The value that ends up in each array, by the array's name.
    writes: dict[str, Output]

    @property
    def heads(self) -> list[Output]:
        return [*self.effects, *self.writes.values()]


@dataclass(frozen=True)
class LoweredGraph:
    """A graph that is ready to be scheduled, or to be cut into parts.

    It can be pickled and sent to a worker, and takes the classes of its ops along.
    """

    forward: PassOutputs
    backward: PassOutputs
    #: The variables that stand for random keys, and their streams.
    random_keys: dict[str, int]
    backend: Backend

    def list_nodes(self) -> tuple[list[Operation], list[Operation]]:
        """Return the nodes of the forward pass, and the others, each in running order."""
        forward_nodes = walk_from(self.forward.heads)
        backward_roots = (head.operation for head in self.backward.heads)
        return forward_nodes, walk(backward_roots, skip=set(forward_nodes))

    def list_variables(self) -> dict[str, Output]:
        forward_nodes, backward_nodes = self.list_nodes()
        nodes = forward_nodes + backward_nodes
        return {node.name: node.outputs[0] for node in nodes if node.is_variable}

    def transform(self, passes: Sequence[GraphPass]) -> Self:
        heads = iter(run_passes(self.forward.heads + self.backward.heads, passes))
        forward, backward = (
            PassOutputs([next(heads) for _ in effects], {name: next(heads) for name in writes})
            for effects, writes in (self.forward, self.backward)
        )
        return replace(self, forward=forward, backward=backward)

    def __reduce__(self) -> tuple[Any, ...]:
        """The nodes go first, each after its inputs, or pickle would recurse along a chain."""
        return _restore, (self.list_nodes(), vars(self))


def _restore(_nodes: object, fields: dict[str, Any]) -> LoweredGraph:
    return LoweredGraph(**fields)


def lower(
    forward: Mapping[str, Output],
    backward: Mapping[str, Output],
    types: Mapping[Operation, Types],
    *,
    is_train: bool,
    backend: Backend,
) -> LoweredGraph:
    """Specialise and simplify a graph, given the value that each pass writes to each array.

    `types` are those of all the nodes that these values depend on.
    """
    forward_nodes = walk_from(forward.values())
    nodes = walk_from([*forward.values(), *backward.values()])
    with isolated():
        graph = specialize(nodes, len(forward_nodes), types, is_train)
    forward = {name: graph.find(value) for name, value in forward.items()} | graph.states
    backward = {name: graph.find(value) for name, value in backward.items()}
    return LoweredGraph(
        forward=PassOutputs(graph.effects, _order_by_depth(forward)),
        backward=PassOutputs([], _order_by_depth(backward)),
        random_keys=graph.random_keys,
        backend=backend,
    ).transform(backend.graph_passes)


def _order_by_depth(writes: Mapping[str, Output]) -> dict[str, Output]:
    """A weight's gradient is then computed as soon as it can be, which frees what it reads."""
    depths: dict[Operation, int] = {}
    for node in walk_from(writes.values()) if len(writes) > 1 else ():
        depths[node] = 1 + max([depths[source] for source, _ in node.inputs], default=0)
    return dict(sorted(writes.items(), key=lambda write: depths.get(write[1].operation, 0)))
