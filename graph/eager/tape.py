"""Eager execution. Each node is computed as it is made, so the graph is the gradient tape."""

from collections.abc import Iterable, Mapping, Sequence

from ...accumulators import AccumulatorRegistry
from ...core.cpu.jit import Array
from ..ir.evaluation import evaluate, read_only
from ..ir.leaves import Placeholder, RandomKey
from ..ir.node import Operation, Output, walk
from ..ir.op import GradientRule
from ..ir.states import StateTracker
from .recording import Recording


class Tape(Recording):
    """A recording that also computes each node, with its NumPy kernel."""

    def __init__(
        self,
        is_train: bool,
        gradient_rules: Mapping[str, GradientRule],
        inputs: Mapping[str, Array],
        seed: int | None,
        accumulators: AccumulatorRegistry,
    ) -> None:
        super().__init__(is_train, gradient_rules)
        self._inputs, self._seed, self._accumulators = inputs, seed, accumulators
        self._values: dict[Operation, list[Array]] = {}
        self._states = StateTracker(is_train)

    def __call__(self, new_node: Operation) -> Sequence[Output]:
        outputs = super().__call__(new_node)
        if not isinstance(new_node.op, RandomKey):
            for node in walk([new_node], self._values, _list_needed):
                self._values[node] = self._compute(node)
        return outputs

    def read(self, value: Output) -> Array:
        """Return a value, computing it first if need be."""
        self(value.operation)
        return self._values[value.operation][value.index]

    def read_states(self) -> dict[str, Array]:
        """Return the newest value of each input that an op has updated."""
        return {state.name: self.read(value) for state, value in self._states.latest.items()}

    def _compute(self, node: Operation) -> list[Array]:
        if node in self.random_keys:
            return [read_only(self.draw_key(node, self._seed))]
        if node.is_variable:
            return [read_only(self._inputs[node.name])]
        ready = node.copy_with(self._states.resolve_inputs(node), op=node.op.in_mode(self.is_train))
        results = evaluate(ready, list(map(self._find, ready.inputs)), self._accumulators)
        pairs = zip(node.types or (), results, strict=True)
        node.types = tuple(t._replace(shape=result.shape) for t, result in pairs)
        return results

    def _find(self, value: Output) -> Array:
        if value.operation in self._values:
            return self._values[value.operation][value.index]
        return Placeholder(value.type.sizes, value.type.dtype).kernel()


def _list_needed(node: Operation) -> Iterable[Operation]:
    n_read = node.op.count_read(node.num_inputs)
    sources = (s for i, s in enumerate(node.inputs) if i < n_read or not s.type.is_static)
    return [source.operation for source in sources] + list(node.control_inputs)
