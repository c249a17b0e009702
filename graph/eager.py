"""Running one Python function either op by op, or traced and compiled.

Both ways build the same graph. Eagerly each node is also computed as it is made, so the graph is the
gradient tape, and `grad` works on it unchanged.
"""

import functools
import threading
from collections.abc import (
    Callable,
    Hashable,
    Iterable,
    Mapping,
    Sequence,
)
from typing import Any

import numpy as np

from ..accumulators import AccumulatorRegistry
from ..core.checks import check_integer
from ..core.errors import GraphError
from ..core.hashing import derive_key
from ..core.jit import Array
from ..core.threads import STEP_DEADLINE_S
from .autodiff import GradientRule
from .build import constant, control_dependencies, group, variable
from .evaluation import evaluate, read_only
from .inference import infer_node
from .node import Operation, Output, walk
from .op import find_op
from .ops.shaping import identity
from .runtime.arrays import read_value
from .runtime.workspace import allocate
from .scopes import isolated
from .sources import Blank, RandomKey
from .states import StateTracker
from .symbol import Symbol, as_symbol
from .types import TensorType


class _Recording:
    """One call of the user's function: its graph, with every node's types."""

    def __init__(self, is_train: bool, gradient_rules: Mapping[str, GradientRule]) -> None:
        self.is_train, self.gradient_rules = is_train, gradient_rules
        #: The function's inputs by position, and the random keys in the order that they were made.
        self.inputs: dict[int, Operation] = {}
        self.keys: list[Operation] = []
        self.needs_seed = False
        #: The nodes that must run even if no output depends on them.
        self.effects: list[Operation] = []
        self._seen: set[Operation] = set()

    def record(
        self, fn: Callable[..., Any], types: Sequence[TensorType | None]
    ) -> list[Symbol | None]:
        with isolated(recorder=self):
            for i, kind in enumerate(types):
                if kind is not None:
                    self.inputs[i] = self._add_variable(f"input{i}", kind)
            results = fn(
                *(Symbol(self.inputs[i]) if kind else None for i, kind in enumerate(types))
            )
            outputs = []
            for item in results if isinstance(results, list | tuple | Symbol) else [results]:
                outputs.append(None if item is None else as_symbol(item))
                if outputs[-1] is not None:
                    self(outputs[-1].as_output.operation)
        return outputs

    def __call__(self, made: Operation) -> Sequence[Output]:
        if isinstance(made.op, RandomKey):
            self.keys.append(self._add_variable(f"key{len(self.keys)}", TensorType((), "int64")))
            return self.keys[-1].outputs
        for node in walk([made], self._seen):
            if node.is_variable or isinstance(node.op, RandomKey):
                raise GraphError(f"{node} has no value; in run_model, pass it as one of the inputs")
            node.types = infer_node(node, tuple(source.type for source in node.inputs))[1]
            self._seen.add(node)
            if node.op.stateful or node.op.states:
                self.effects.append(node)
            if any(source.operation in self.keys for source in node.inputs):
                self.needs_seed |= getattr(node.op.in_mode(self.is_train), "training", True)
        return made.outputs[: made.num_outputs]

    def _add_variable(self, name: str, kind: TensorType) -> Operation:
        node = variable(name, kind.shape, kind.dtype).operation
        node.types = (kind,)
        self._seen.add(node)
        return node


def _draw_key(recording: _Recording, seed: int | None, number: int) -> Array:
    if recording.needs_seed and seed is None:
        raise GraphError("the function draws random numbers; pass `seed`, a new one at each step")
    return np.array(derive_key(seed or 0, "random key", number))


class _Tape(_Recording):
    def __init__(
        self,
        is_train: bool,
        gradient_rules: Mapping[str, GradientRule],
        arrays: Sequence[Array | None],
        seed: int | None,
        accumulators: AccumulatorRegistry,
    ) -> None:
        super().__init__(is_train, gradient_rules)
        self._arrays, self._seed, self._accumulators = arrays, seed, accumulators
        self._values: dict[Operation, list[Array]] = {}
        self.states = StateTracker(is_train)

    def __call__(self, made: Operation) -> Sequence[Output]:
        outputs = super().__call__(made)
        if not isinstance(made.op, RandomKey):
            for node in walk([made], self._values, _needed):
                self._values[node] = self._compute(node)
        return outputs

    def read(self, value: Output) -> Array:
        self(value.operation)
        return self._values[value.operation][value.index]

    def _compute(self, node: Operation) -> list[Array]:
        if node in self.keys:
            return [read_only(_draw_key(self, self._seed, self.keys.index(node)))]
        if node.is_variable:
            array = next(self._arrays[i] for i, own in self.inputs.items() if own is node)
            assert array is not None
            return [read_only(array)]
        if self.needs_seed:
            _draw_key(self, self._seed, 0)
        inputs = self.states.resolve_inputs(node)
        arrays = [
            self._values[source][index]
            if source in self._values
            else Blank(kind.sizes, kind.dtype).kernel()
            for (source, index), kind in ((value, value.type) for value in inputs)
        ]
        results = evaluate(
            node.derive(inputs, op=node.op.in_mode(self.is_train)), arrays, self._accumulators
        )
        pairs = zip(node.types or (), results, strict=True)
        node.types = tuple(kind._replace(shape=result.shape) for kind, result in pairs)
        return results


def _needed(node: Operation) -> Iterable[Operation]:
    n_read = node.op.count_read(node.num_inputs)
    sources = (s for i, s in enumerate(node.inputs) if i < n_read or not s.type.is_static)
    return [source.operation for source in sources] + list(node.control_inputs)


class _Trace(_Recording):
    def compile(self, outputs: Sequence[Symbol | None]) -> None:
        self.places = [output is not None for output in outputs]
        self.lock = threading.Lock()
        with isolated():
            # The first output puts the effects in the order in which the function made them.
            with control_dependencies([Symbol(node) for node in self.effects]):
                first = identity(constant(False))
            symbol = group(first, [output for output in outputs if output is not None])
        types = {node.name: node.outputs[0].type for node in (*self.inputs.values(), *self.keys)}
        arrays = {n: allocate(types[n].sizes, types[n].dtype) for n in symbol.list_inputs()}
        aux = {name: arrays.pop(name) for name in symbol.list_auxiliary_states()}
        self.forwarding = _Forwarding()
        self.executor = symbol.bind(arrays, None, "null", aux, accumulators=self.forwarding)


class _Forwarding(AccumulatorRegistry):
    """A compiled trace keeps one registry, so this one takes on that of each call."""

    def point_at(self, other: AccumulatorRegistry) -> None:
        vars(self).update(vars(other))


@functools.lru_cache(maxsize=64)
def _trace(
    fn: Callable[..., Any],
    types: tuple[TensorType | None, ...],
    is_train: bool,
    rules: tuple[tuple[str, GradientRule], ...],
) -> _Trace:
    trace = _Trace(is_train, dict(rules))
    trace.compile(trace.record(fn, types))
    return trace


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
    rules = dict(registry or {})
    for name in rules:
        find_op(name)
    seed = None if seed is None else check_integer("seed", seed, 0)
    arrays = [None if x is None else read_value(f"input{i}", x, None) for i, x in enumerate(inputs)]
    types = tuple(None if array is None else TensorType.of(array) for array in arrays)
    accumulators = accumulators or AccumulatorRegistry()

    recording: _Recording
    if use_function:
        key = fn if isinstance(fn, Hashable) else fn.__call__  # type: ignore[operator]
        recording = _trace(key, types, bool(is_train), tuple(sorted(rules.items())))
        results, states = _run_trace(recording, arrays, seed, accumulators)
    else:
        recording = tape = _Tape(bool(is_train), rules, arrays, seed, accumulators)
        outputs = tape.record(fn, types)
        results = [None if y is None else tape.read(y.as_output).copy() for y in outputs]
        states = {state.name: tape.read(value) for state, value in tape.states.latest.items()}

    updated = {i: states[node.name] for i, node in recording.inputs.items() if node.name in states}
    for i in updated:
        if not isinstance(inputs[i], np.ndarray) or not inputs[i].flags.writeable:
            raise GraphError(f"an op updates input {i}, which must be a writable NumPy array")
    for i, value in updated.items():
        np.copyto(inputs[i], value)
    return results


def _run_trace(
    trace: _Trace, arrays: Sequence[Array | None], seed: int | None, registry: AccumulatorRegistry
) -> tuple[list[Array | None], dict[str, Array]]:
    given = {node.name: arrays[i] for i, node in trace.inputs.items()}
    given |= {node.name: _draw_key(trace, seed, i) for i, node in enumerate(trace.keys)}
    executor = trace.executor
    given = {n: a for n, a in given.items() if n in executor.arg_dict or n in executor.aux_dict}
    if not trace.lock.acquire(timeout=STEP_DEADLINE_S):
        raise GraphError("another thread has been running this function for too long")
    try:
        trace.forwarding.point_at(registry)
        outputs = iter(executor.forward(trace.is_train, **given)[1:])
        results = [next(outputs).copy() if is_there else None for is_there in trace.places]
        updates = [n for n in trace.effects if n.op.in_mode(trace.is_train).updates_states()]
        names = {state.name for node in updates for state in node.list_states()}
        return results, {name: executor.aux_dict[name].copy() for name in names}
    finally:
        trace.lock.release()
