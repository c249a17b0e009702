"""A network's parameters: finding them in its graph, and how each starts and is updated."""

import enum
import math
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import SettingError, ShapeError, list_choices
from ...core.hashing import derive_key
from ...graph import Operation, Symbol
from ...graph.ir.inference import infer_types
from ...graph.ir.literals import read_value
from ...graph.ir.node import index_variables, split_variables, walk, walk_from
from ...graph.ir.op import Uniform as OpUniform
from ...graph.ir.types import TensorType
from ...graph.ops.indexing import Embedding
from ...graph.ops.normalization import Assign
from ...graph.runtime.arrays import find_initializers
from .. import initializers
from ..parameter_groups import ParameterOptions, select_names
from ..settings import NetworkSettings
from .losses import (
    TRIAL_ROWS,
)


class Role(enum.Enum):
    """How training changes a parameter."""

    DENSE = enum.auto()
    #: A table that only embeddings read. Its gradient is rows.
    SPARSE = enum.auto()
    #: An op updates it. It becomes the mean of its new values in the micro-batches.
    STATE = enum.auto()
    #: No gradient reaches it, or the user froze it, or it is a state that training leaves alone.
    FROZEN = enum.auto()


@dataclass(frozen=True)
class Parameter:
    """A variable of the graph that is not an input."""

    name: str
    shape: tuple[int, ...]
    role: Role
    #: What its first values are drawn from, or those values.
    init: initializers.Initializer | Array = field(compare=False)
    #: Its index among all the parameters, which seeds its first values.
    position: int
    options: ParameterOptions = field(default_factory=ParameterOptions)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def draw(self, seed: int) -> Array:
        if isinstance(self.init, np.ndarray):
            return self.init
        return self.init.draw(self.shape, derive_key(seed, "initial value", self.position))


def list_parameters(
    symbol: Symbol, inputs: Mapping[str, TensorType], weights: Mapping[str, Any]
) -> list[Parameter]:
    """Return the variables that are not inputs, each with its shape, role and initializer."""
    nodes = walk_from(symbol.heads)
    variables = {name: node for name, node in index_variables(nodes).items() if name not in inputs}
    for name in weights:
        if name not in variables:
            hint = list_choices(str(name), variables)
            raise SettingError(f"weights has {name!r}, which the network has not; {hint}")
    arrays = {name: read_value(name, value, "float32") for name, value in weights.items()}
    shapes = {name: array.shape for name, array in arrays.items()}
    first, second = (
        infer_types(nodes, shapes | {n: (rows, *kind.sizes) for n, kind in inputs.items()})
        for rows in (TRIAL_ROWS, 1)
    )
    kinds = {node: first[node][0] for node in variables.values()}
    for node, kind in kinds.items():
        if not kind.is_static or kind.dtype != "float32" or kind != second[node][0]:
            raise ShapeError(
                f"{node} is to be learned, so it must be float32, with a known shape that does not "
                f"depend on the rows; for {TRIAL_ROWS} rows it is {kind}"
            )
    roles = dict.fromkeys(kinds, Role.SPARSE)
    for node in nodes:
        for i, (source, _) in enumerate(node.inputs):
            if not (isinstance(node.op, Embedding) and i == 1):
                roles[source] = Role.DENSE
    trained = set(walk_from(symbol.heads[:1]))
    roots = [symbol.heads[0].operation, *(node for node in trained if node.op.starts_gradient())]
    reached = set(walk(roots, edges=_list_differentiated))
    roles |= dict.fromkeys([*split_variables(nodes)[1], *kinds.keys() - reached], Role.FROZEN)
    for node in trained:
        if node.op.in_mode(True).updates_states():
            roles |= dict.fromkeys(node.list_states(), Role.STATE)
    starts = find_initializers(nodes, kinds)
    inits = {name: _choose_initializer(node, starts[node]) for name, node in variables.items()}
    return [
        Parameter(name, kinds[node].sizes, roles[node], arrays.get(name, inits[name]), position=i)
        for i, (name, node) in enumerate(variables.items())
    ]


def _list_differentiated(node: Operation) -> list[Operation]:
    """Return the sources to which a node can send a gradient."""
    count = 1 if isinstance(node.op, Assign) else node.op.count_read(node.num_inputs)
    return [source.operation for source in node.inputs[: count * node.op.differentiable]]


def _choose_initializer(
    variable: Operation, start: float | OpUniform | None
) -> initializers.Initializer:
    """Return a variable's own initializer, or else the one that its first op suggests."""
    if text := variable.attrs.get(initializers.ATTRIBUTE):
        return initializers.restore_initializer(text)
    if isinstance(start, OpUniform):
        return initializers.Uniform(start.limit)
    return initializers.Normal() if start is None else initializers.Constant(start)


def apply_groups(
    settings: NetworkSettings,
    parameters: Sequence[Parameter],
    names: Collection[str],
    frozen: Set[str],
) -> list[Parameter]:
    """Return the parameters with the frozen ones marked, and each with the options of its group."""
    by_name: dict[str, ParameterOptions] = {}
    for group in reversed(getattr(settings, "groups", ())):
        options = group.find_options(settings.optimizer.rate.rate)
        by_name |= dict.fromkeys(select_names("groups", group.names, names), options)
    return [
        replace(p, role=Role.FROZEN)
        if p.name in frozen and p.role is not Role.STATE
        else replace(p, options=by_name.get(p.name, ParameterOptions()))
        for p in parameters
    ]
