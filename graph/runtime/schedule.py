"""Scheduling: the order in which a lowered graph's nodes run, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..ir.node import Operation, Output
from ..ir.op import make_op
from .lowered import LoweredGraph


@dataclass
class Phase:
    """The forward or the backward pass: its body, then its updates, then its writes.

    Updates are loops whose results nothing else reads. They come last, so that they can overwrite
    variables: every reader is done by then, and nothing can fail any more.
    """

    body: list[Operation]
    #: The value that ends up in each array, by the array's name.
    writes: dict[str, Output]
    updates: list[Operation] = field(default_factory=list)

    @property
    def nodes(self) -> list[Operation]:
        return self.body + self.updates


@dataclass
class Schedule:
    """The two passes in running order, and which of their values are views of others."""

    forward: Phase
    backward: Phase
    is_planned: bool
    #: For each view, the value whose memory it is.
    view_bases: dict[Output, Output] = field(default_factory=dict)

    def has_buffer(self, value: Output) -> bool:
        """Return whether the value has one preallocated buffer, which every run reuses."""
        return self.is_planned and value.type.is_static and value.type.dtype != "str"

    def find_base(self, value: Output) -> Output:
        """Return the value that owns this one's memory: itself, unless it is a view."""
        return self.view_bases.get(value, value)


def is_loop(node: Operation) -> bool:
    """Return whether the node may write over its input, as a pure elementwise op may."""
    return (node.op.is_elementwise and not node.op.stateful) or node.op.name == "sf.put_rows"


def make_schedule(graph: LoweredGraph) -> Schedule:
    """Run the backend's last passes, and put the nodes in order."""
    graph = graph.transform(graph.backend.partition_passes)
    forward_nodes, backward_nodes = graph.list_nodes()
    forward = Phase(forward_nodes, graph.forward.writes)
    backward = Phase(backward_nodes, graph.backward.writes)
    schedule = Schedule(forward, backward, graph.backend.is_planned)
    _find_views(schedule, forward.body)
    _save_overwritten(schedule)
    variables = {node.name for node in forward.body + backward.body if node.is_variable}
    used = {source.operation for node in forward.body + backward.body for source in node.inputs}
    for phase in (forward, backward):
        _defer_updates(schedule, phase, variables, used)
    return schedule


def _find_views(schedule: Schedule, nodes: Sequence[Operation]) -> None:
    for node in nodes:
        if node.op.is_view and all(map(schedule.has_buffer, (*node.inputs, *node.outputs))):
            schedule.view_bases[node.outputs[0]] = schedule.find_base(node.inputs[0])


def _copy(phase: Phase, value: Output) -> Output:
    copy = value.operation.copy_with((value,), op=make_op("copy", {}), types=(value.type,))
    phase.body.append(copy)
    return copy.outputs[0]


def _save_overwritten(schedule: Schedule) -> None:
    """Copy the variables that the forward pass overwrites, for whoever needs them after that."""
    forward, backward = schedule.forward, schedule.backward
    forward_nodes, replacements = set(forward.body), dict[Output, Output]()

    def find(value: Output) -> Output:
        base = schedule.find_base(value).operation
        if value not in replacements and base.is_variable and base.name in forward.writes:
            if base not in forward_nodes:
                forward_nodes.add(base)
                forward.body.append(base)
            replacements[value] = _copy(forward, value)
        return replacements.get(value, value)

    forward.writes = {name: find(value) for name, value in forward.writes.items()}
    for i, node in enumerate(backward.body):
        if (inputs := tuple(map(find, node.inputs))) != node.inputs:
            backward.body[i] = node.copy_with(inputs)
            replacements.update(zip(node.outputs, backward.body[i].outputs, strict=True))
    backward.writes = {name: find(value) for name, value in backward.writes.items()}
    _find_views(schedule, backward.body)


def _defer_updates(
    schedule: Schedule, phase: Phase, variables: set[str], used: set[Operation]
) -> None:
    producers = {value.operation for name, value in phase.writes.items() if name in variables}
    updates = {
        node
        for node in producers - used
        if is_loop(node) and all(map(schedule.has_buffer, (*node.inputs, *node.outputs)))
    }
    phase.updates = [node for node in phase.body if node in updates]
    phase.body = [node for node in phase.body if node not in updates]
