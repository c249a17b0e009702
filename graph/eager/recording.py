"""The graph that one call of a user's function builds, with the types of all its nodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError
from ...core.hashing import derive_key
from ..build import variable
from ..ir.inference import infer_node
from ..ir.leaves import RandomKey
from ..ir.node import Operation, Output, walk
from ..ir.op import GradientRule
from ..ir.scopes import isolated
from ..ir.types import TensorType
from ..symbol import Symbol, as_symbol


def name_input(position: int) -> str:
    return f"input{position}"


class Recording:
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
