"""`run_model`, which runs a function on a `Tape` or as a compiled `Trace`; `update_weights`."""

import functools
import math
import threading
from collections.abc import (
    Callable,
    Hashable,
    Iterable,
    Mapping,
    MutableMapping,
    MutableSequence,
    Sequence,
    Sized,
)
from numbers import Real
from typing import Any

import numpy as np

from ..accumulators import AccumulatorRegistry
from ..core.checks import check_integer
from ..core.cpu.jit import Array
from ..core.cpu.threads import STEP_DEADLINE_S
from ..core.errors import GraphError, ShapeError
from ..core.hashing import derive_key
from .build import constant, control_dependencies, group, variable
from .ir.evaluation import evaluate, read_only
from .ir.inference import infer_node
from .ir.leaves import Placeholder, RandomKey
from .ir.literals import read_value
from .ir.node import Operation, Output, walk
from .ir.op import GradientRule, check_instance, find_op
from .ir.scopes import isolated
from .ir.types import TensorType
from .ops.shaping import identity
from .passes.specialize import StateTracker
from .runtime.memory import allocate
from .symbol import Symbol, as_symbol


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
            nodes = [t and self._add_variable(name_input(i), t) for i, t in enumerate(types)]
            results = fn(*(node and Symbol(node) for node in nodes))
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


_find_trace = functools.lru_cache(maxsize=64)(Trace)


def run_model(
    fn: Callable[..., Any],
    inputs: Sequence[Any],
    use_function: bool = False,
    registry: Mapping[str, GradientRule] | None = None,
    *,
    is_train: bool = False,
    seed: int | None = None,
    accumulators: AccumulatorRegistry | None = None,
) -> list[Array | None]:
    """Call `fn` with a symbol per input, and return a new array per result. None stays None.

    `fn` may call `grad`. With `use_function` it is traced once for each signature of shapes and
    dtypes, so it sees no values, and later changes to its globals go unseen. `registry` maps op
    names to rules, `rule(op, g, y, *inputs)`, that replace their gradients in this call. An input
    that an op updates is overwritten when the call has succeeded.
    """
    if not isinstance(inputs, list | tuple):
        raise GraphError(f"inputs must be a list with an entry per argument, not {inputs!r:.80}")
    check_instance("registry", registry, Mapping | None, "a dict of gradient rules")
    for function in (fn, *(registry or {}).values()):
        check_instance("fn, and each rule,", function, Callable, "a function")
    rules = {find_op(name).name: rule for name, rule in (registry or {}).items()}
    seed = None if seed is None else check_integer("seed", seed, 0)
    named = {name_input(i): value for i, value in enumerate(inputs)}
    arrays = {name: read_value(name, x, None) for name, x in named.items() if x is not None}
    types = tuple(TensorType.of(arrays[name]) if name in arrays else None for name in named)
    accumulators = accumulators or AccumulatorRegistry()

    if use_function:
        key = fn if isinstance(fn, Hashable) else fn.__call__
        trace = _find_trace(key, types, bool(is_train), tuple(sorted(rules.items())))
        results, states = trace.run(arrays, seed, accumulators)
    else:
        tape = Tape(bool(is_train), rules, arrays, seed, accumulators)
        results = [None if y is None else tape.read(y).copy() for y in tape.record(fn, types)]
        states = tape.read_states()

    for name in states:
        if not isinstance(named[name], np.ndarray) or not named[name].flags.writeable:
            raise GraphError(f"an op updates {name}, which must be a writable NumPy array")
    for name, value in states.items():
        np.copyto(named[name], value)
    return results


def update_weights(grads: Any, weights: Any, learning_rate: Any) -> Any:
    """Rebind each weight to `w - learning_rate * g`, and return the weights.

    They are lists of arrays or symbols, or dicts such as an executor's, in which case `grads` names
    the weights to update. No array in a list or a plain dict is changed. If a gradient is None or
    misshapen, no weight is.
    """
    rate = learning_rate
    if isinstance(rate, np.ndarray | np.generic) and rate.size == 1:
        rate = rate.item()
    if not isinstance(rate, Symbol) and not (isinstance(rate, Real) and math.isfinite(rate)):
        raise GraphError(f"learning_rate must be a finite number, not {learning_rate!r}")
    are_sized = isinstance(grads, Sized) and isinstance(weights, Sized)
    if not are_sized or isinstance(grads, Mapping) != isinstance(weights, Mapping):
        raise GraphError("grads and weights must be both lists or both dicts")
    if not isinstance(grads, Mapping):
        if len(grads) != len(weights):
            raise GraphError(f"there are {len(weights)} weights, but {len(grads)} gradients")
        grads = dict(enumerate(grads))
    elif unknown := [name for name in grads if name not in weights]:
        raise GraphError(f"there are gradients for {unknown}, but no such weights")

    updated = {key: _step(key, weights[key], g, rate) for key, g in grads.items()}
    if not isinstance(weights, MutableMapping | MutableSequence):
        weights = dict(weights) if isinstance(weights, Mapping) else list(weights)
    for key, value in updated.items():
        weights[key] = value
    return weights


def _step(key: object, weight: Any, gradient: Any, rate: Any) -> Any:
    if gradient is None:
        raise GraphError(f"the gradient of weight {key!r} is None")
    if not isinstance(weight, Symbol):
        weight, gradient = np.asarray(weight), np.asarray(gradient)
    shapes = weight.shape, gradient.shape
    if None not in shapes and shapes[0] != shapes[1]:
        raise ShapeError(f"weight {key!r} has the shape {shapes[0]}, but its gradient {shapes[1]}")
    result = weight - rate * gradient
    if isinstance(result, Symbol):
        return result
    return np.asarray(result, weight.dtype if weight.dtype.kind == "f" else None)
