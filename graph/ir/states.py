"""Which value of a variable each node sees, when ops update it.

A node reads a variable as it was when the pass began, so no order of nodes can change a gradient.
There are two exceptions. An op that updates it goes on from the update before, and a node with an
update among its control inputs reads what that update made.
"""

from .node import Operation, Output


class StateTracker:
    """Follows the updates of variables through one pass over a graph."""

    def __init__(self, is_train: bool) -> None:
        self._is_train = is_train
        #: Each updated variable's newest value. It is an extra output of the node that made it.
        self.latest: dict[Operation, Output] = {}
        self._positions: dict[Operation, int] = {}

    def resolve_inputs(self, node: Operation) -> tuple[Output, ...]:
        """Return what the node reads, and note what it writes. Call it once per node, in order."""
        if not node.op.states and not node.control_inputs:
            return node.inputs
        updated: dict[Operation, Output] = {}
        for earlier in sorted(node.control_inputs, key=lambda n: self._positions.get(n, -1)):
            updated |= self._list_updates(earlier)
        inputs = tuple(
            (self.latest if name in node.op.states else updated).get(source.operation, source)
            for name, source in zip(node.input_names, node.inputs, strict=True)
        )
        self._positions[node] = len(self._positions)
        self.latest |= self._list_updates(node)
        return inputs

    def _list_updates(self, node: Operation) -> dict[Operation, Output]:
        if not node.op.in_mode(self._is_train).updates_states():
            return {}
        return {s: Output(node, i) for i, s in enumerate(node.list_states(), node.num_outputs)}
