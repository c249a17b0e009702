"""Adding a node to a graph, with its literal and omitted inputs turned into nodes too."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from .leaves import Constant, Variable
from .literals import to_array
from .node import Operation, Output, check_op, name_node, to_output
from .op import BaseOp
from .scopes import SCOPE

#: A symbol with one output, an `Output`, or a literal such as `constant` takes.
Operand: TypeAlias = Any


def add_node(op: BaseOp | str, /, *inputs: Operand, name: str | None = None) -> Sequence[Output]:
    """Add a node and return its outputs, or those that the scope's recorder puts in their place.

    An input that is None or left off becomes a variable, `<node>_<input>`.
    """
    op = check_op(op, {})
    name = name_node(op, name)
    input_names = op.input_names(len(inputs))
    sources = [None if value is None else _as_input(value) for value in inputs]
    sources += [None] * (len(input_names) - len(inputs))
    for i, input_name in enumerate(input_names):
        if sources[i] is None and (default := op.default_input(input_name)) is not None:
            sources[i] = add_node(default, name=f"{name}_{input_name}")[0]
        elif sources[i] is None:
            variable = Variable(type=op.variable_dtype(input_name))
            sources[i] = Operation(variable, name=f"{name}_{input_name}").output(0)
    node = Operation(op, sources, name=name)
    recorder = SCOPE.get().recorder
    return recorder(node) if recorder else node.outputs


def _as_input(value: Operand) -> Output:
    """A Python number becomes a weak constant, which takes the dtype of the other inputs."""
    if type(value) in (bool, int, float):
        number = np.array(value if type(value) is not int or abs(value) < 2**63 else float(value))
        return add_node(Constant(number, weak=True))[0]
    return as_output(value)


def as_output(value: Operand) -> Output:
    """Return a symbol's one output, or add a constant for a literal."""
    if isinstance(value, Output):
        return to_output(value)
    return getattr(value, "as_output", None) or add_node(Constant(to_array(value)))[0]
