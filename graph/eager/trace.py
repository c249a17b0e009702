"""A function that is traced once for a signature, and then runs compiled."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...accumulators import AccumulatorRegistry
from ...core.cpu.jit import Array
from ...core.cpu.threads import STEP_DEADLINE_S
from ...core.errors import GraphError
from ..build import constant, control_dependencies, group
from ..ir.op import GradientRule
from ..ir.scopes import isolated
from ..ir.types import TensorType
from ..ops.shaping import identity
from ..runtime.workspace import allocate
from ..symbol import Symbol
from .recording import Recording


class Trace(Recording):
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
