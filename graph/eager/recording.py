"""The graph that one call of a user's function builds, with the types of all its nodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError
from ...core.hashing import derive_key
from ..autodiff import GradientRule
from ..build import variable
from ..ir.inference import infer_node
from ..ir.node import Operation, Output, walk
from ..ir.scopes import isolated
from ..ir.sources import RandomKey
from ..ir.types import TensorType
from ..symbol import Symbol, as_symbol


def name_input(position: int) -> str:
    return f"input{position}"


class Recording:
    """It is the scope's recorder while the function runs, so it is called with each new node."""

    def __init__(self, is_train: bool, gradient_rules: Mapping[str, GradientRule]) -> None:
        self.is_train, self.gradient_rules = is_train, gradient_rules
        #: The function's inputs, and its random keys in the order in which they were made.
        self.variables: dict[str, Operation] = {}
        self.keys: dict[Operation, int] = {}
        #: The nodes that must run even if no output depends on them.
        self.effects: list[Operation] = []
        self._needs_seed = False
        self._seen: set[Operation] = set()

    def record(
        self, fn: Callable[..., Any], types: Sequence[TensorType | None]
    ) -> list[Output | None]:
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

    def __call__(self, made: Operation) -> Sequence[Output]:
        if isinstance(made.op, RandomKey):
            key = self._add_variable(f"key{len(self.keys)}", TensorType((), "int64"))
            self.keys[key] = len(self.keys)
            return key.outputs
        for node in walk([made], self._seen):
            if node.is_variable or isinstance(node.op, RandomKey):
                raise GraphError(f"{node} has no value; in run_model, pass it as one of the inputs")
            node.types = infer_node(node, tuple(source.type for source in node.inputs))[1]
            self._seen.add(node)
            if node.op.stateful or node.op.states:
                self.effects.append(node)
            if any(source.operation in self.keys for source in node.inputs):
                self._needs_seed |= getattr(node.op.in_mode(self.is_train), "training", True)
        return made.outputs[: made.num_outputs]

    def draw_key(self, key: Operation, seed: int | None) -> Array:
        """With a default seed every call would drop the same elements, and nothing would say so."""
        if self._needs_seed and seed is None:
            raise GraphError("the function draws random numbers; pass a new `seed` at each step")
        return np.array(derive_key(seed or 0, "random key", self.keys[key]))

    def _add_variable(self, name: str, kind: TensorType) -> Operation:
        node = self.variables[name] = variable(name, kind.shape, kind.dtype).operation
        node.types = (kind,)
        self._seen.add(node)
        return node
