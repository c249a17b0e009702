"""Recording a call of a function: on a `Tape`, which runs each node, or as a compiled `Trace`."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...accumulators import AccumulatorRegistry
from ...core.cpu.jit import Array
from ...core.cpu.threads import STEP_DEADLINE_S
from ...core.errors import GraphError
from ...core.hashing import derive_key
from ..build import constant, control_dependencies, group, variable
from ..ir.evaluation import evaluate, read_only
from ..ir.inference import infer_node
from ..ir.leaves import Placeholder, RandomKey
from ..ir.node import Operation, Output, walk
from ..ir.op import GradientRule
from ..ir.scopes import isolated
from ..ir.types import TensorType
from ..ops.shaping import identity
from ..passes.specialize import StateTracker
from ..runtime.workspace import allocate
from ..symbol import Symbol, as_symbol


def name_input(position: int) -> str:
    return f"input{position}"


class Recorder:
    """Records the nodes that a function makes, and infers their types.

    It is the scope's recorder while the function runs, so it is called with each new node.
    """

    def __init__(self, is_train: bool, gradient_rules: Mapping[str, GradientRule]) -> None:
        self.is_train, self.gradient_rules = is_train, gradient_rules
        #: The function's inputs, and its random keys in the order in which they were made.
        self.variables: dict[str, Operation] = {}
        self.random_keys: dict[Operation, int] = {}
        #: The nodes that must run even if no output depends on them.
        self.effects: list[Operation] = []
        self._needs_seed = False
        self._seen: set[Operation] = set()

    def record(
        self, fn: Callable[..., Any], types: Sequence[TensorType | None]
    ) -> list[Output | None]:
        """Call `fn` with a variable of each type, and return its results."""
        with isolated(recorder=self):
            inputs = [
                t and Symbol(self._add_variable(name_input(i), t)) for i, t in enumerate(types)
            ]
            results = fn(*inputs)
            items = results if isinstance(results, list | tuple | Symbol) else [results]
            outputs = [None if item is None else as_symbol(item).as_output for item in items]
            for output in filter(None, outputs):
                self(output.operation)
        return outputs

    def __call__(self, new_node: Operation) -> Sequence[Output]:
        if isinstance(new_node.op, RandomKey):
            key = self._add_variable(f"key{len(self.random_keys)}", TensorType((), "int64"))
            self.random_keys[key] = len(self.random_keys)
            return key.outputs
        for node in walk([new_node], self._seen):
            if node.is_variable or isinstance(node.op, RandomKey):
                raise GraphError(f"{node} has no value; in run_model, pass it as one of the inputs")
            node.types = infer_node(node, tuple(source.type for source in node.inputs))[1]
            self._seen.add(node)
            if node.op.stateful or node.op.states:
                self.effects.append(node)
            if any(source.operation in self.random_keys for source in node.inputs):
                self._needs_seed |= getattr(node.op.in_mode(self.is_train), "training", True)
        return new_node.outputs[: new_node.num_outputs]

    def draw_key(self, key: Operation, seed: int | None) -> Array:
        """Return the value of a random key. A function that draws random numbers needs a seed.

        With a default seed every call would drop the same elements, and nothing would say so.
        """
        if self._needs_seed and seed is None:
            raise GraphError("the function draws random numbers; pass a new `seed` at each step")
        return np.array(derive_key(seed or 0, "random key", self.random_keys[key]))

    def _add_variable(self, name: str, value_type: TensorType) -> Operation:
        node = self.variables[name] = variable(name, value_type.shape, value_type.dtype).operation
        node.types = (value_type,)
        self._seen.add(node)
        return node


class Tape(Recorder):
    """A recorder that also computes each node as it is made, with its NumPy kernel."""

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


class Trace(Recorder):
    """A recording of one call of a function, bound to an executor that repeats it."""

    def __init__(
        self,
        fn: Callable[..., Any],
        types: Sequence[TensorType | None],
        is_train: bool,
        gradient_rules: Sequence[tuple[str, GradientRule]],
    ) -> None:
        super().__init__(is_train, dict(gradient_rules))
        self._outputs = self.record(fn, types)
        with isolated():
            # This output puts the effects in the order in which the function made them.
            with control_dependencies([Symbol(node) for node in self.effects]):
                first = identity(constant(False))
            symbol = group(first, [Symbol(output) for output in self._outputs if output])
        input_types = {name: self.variables[name].outputs[0].type for name in symbol.list_inputs()}
        self._arrays = {name: allocate(t.sizes, t.dtype) for name, t in input_types.items()}
        args = dict(self._arrays)
        aux = {name: args.pop(name) for name in symbol.list_auxiliary_states()}
        self._executor = symbol.bind(args, None, "null", aux)
        updates = [node for node in self.effects if node.op.in_mode(is_train).updates_states()]
        self._updated = {state.name for node in updates for state in node.list_states()}
        self._lock = threading.Lock()

    def run(
        self, inputs: Mapping[str, Array], seed: int | None, accumulators: AccumulatorRegistry
    ) -> tuple[list[Array | None], dict[str, Array]]:
        """Return copies of the results, and of the inputs that were updated."""
        values = {**inputs, **{key.name: self.draw_key(key, seed) for key in self.random_keys}}
        if not self._lock.acquire(timeout=STEP_DEADLINE_S):
            raise GraphError("another thread has been running this function for too long")
        try:
            self._executor.accumulators = accumulators
            used = {name: values[name] for name in self._arrays}
            outputs = iter(self._executor.forward(self.is_train, **used)[1:])
            results = [None if output is None else next(outputs).copy() for output in self._outputs]
            return results, {name: self._arrays[name].copy() for name in self._updated}
        finally:
            self._lock.release()
