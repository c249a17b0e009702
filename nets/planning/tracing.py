"""A network's whole graph, checked: its scores, its loss, and the variables that it learns."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ... import graph
from ...core.cpu.jit import Array
from ...core.errors import GraphError, SettingError, ShapeError, list_choices
from ...core.hashing import derive_key
from ...graph import Operation, Symbol
from ...graph.ir.inference import infer_types
from ...graph.ir.literals import read_value
from ...graph.ir.node import index_variables, split_variables, walk_from
from ...graph.ir.op import Uniform as OpUniform
from ...graph.ir.scopes import fresh_name_scope
from ...graph.ir.types import TensorType
from ...graph.ops.indexing import Embedding
from ...graph.runtime.initializers import find_initializers
from ...objectives import find_objective
from ...objectives.custom import TracedLoss
from .. import initializers
from ..inputs import Inputs
from ..model.scaling import LABEL, WEIGHT, Scaling
from ..settings import Training

#: Rows with which the graph is tried. The size of a layer is unlikely to be this by chance.
_TRIAL_ROWS = 1009


class Role(enum.Enum):
    DENSE = enum.auto()
    #: A table that only embeddings read. Its gradient is rows.
    SPARSE = enum.auto()
    #: An op updates it. It becomes the mean of what the lanes made of it.
    STATE = enum.auto()
    #: Training does not reach it, or it is the state of an op that is held in inference mode.
    FROZEN = enum.auto()


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: tuple[int, ...]
    role: Role
    start: initializers.Initializer | Array = field(compare=False)
    #: Its place among all the parameters, which seeds its first values.
    position: int

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def draw(self, seed: int) -> Array:
        if isinstance(self.start, np.ndarray):
            return self.start
        return self.start.draw(self.shape, derive_key(seed, "initial value", self.position))


@dataclass(frozen=True)
class TracedNetwork:
    #: The weighted sum of a micro-batch's losses, and its (rows, outputs) scores.
    symbol: Symbol
    #: The type of one row of each input.
    inputs: Mapping[str, TensorType]
    parameters: Sequence[Parameter]

    def shape_inputs(self, n_rows: int) -> dict[str, tuple[int, ...]]:
        return {name: (n_rows, *kind.sizes) for name, kind in self.inputs.items()}


def draft(settings: Training, scaling: Scaling, is_weighted: bool) -> TracedNetwork:
    target, loss = scaling.schema.target, getattr(settings, "loss", None)
    label_shape = (len(target.labels),) if target.more_labels else ()
    label_type = TensorType(label_shape, "int64" if target.objective == "multiclass" else "float32")
    types = scaling.types | {LABEL: label_type, WEIGHT: TensorType((), "float32")}
    with fresh_name_scope():
        built = settings.build(Inputs(scaling))
        scores = _fit_rows("fn", built, types, target.n_outputs)
        labels = graph.variable(LABEL, (None, *label_shape), label_type.dtype)
        losses = (
            loss(scores, labels)
            if callable(loss)
            else _build_objective_loss(settings, scaling, scores, labels)
        )
        losses = graph.reshape(_fit_rows("loss", losses, types, 1), -1)
        total = graph.sum(losses * graph.variable(WEIGHT, (None,)) if is_weighted else losses)
    symbol = graph.group(total, scores)
    nodes, used = walk_from(symbol.heads), set(symbol.list_inputs())
    inputs = {name: kind for name, kind in types.items() if name in used}
    if LABEL not in inputs:
        raise GraphError("the loss does not depend on the labels")
    for node in nodes:
        _check_node(node)
    parameters = _list_parameters(symbol, inputs, getattr(settings, "weights", None) or {})
    if all(parameter.role in (Role.STATE, Role.FROZEN) for parameter in parameters):
        raise GraphError("the network has no variable to learn")
    return TracedNetwork(symbol, inputs, parameters)


def mixes_rows(blueprint: TracedNetwork) -> bool:
    """Whether the first row's scores change with the other rows, in a trial on made-up ones."""
    symbol = blueprint.symbol[1]
    used, rng = set(symbol.list_inputs()), np.random.default_rng(0)
    inputs = {
        name: (rng.normal(size=(3, *kind.sizes)) * (kind.dtype == "float32")).astype(kind.dtype)
        for name, kind in blueprint.inputs.items()
        if name in used
    }
    learned = (own for own in blueprint.parameters if own.name in used)
    arrays = inputs | {own.name: np.array(own.draw(0), np.float32) for own in learned}
    args = {name: arrays[name] for name in symbol.list_arguments()}
    states = {name: arrays[name] for name in symbol.list_auxiliary_states()}
    executor = symbol.bind(args, None, "null", states, backend="numpy")
    with np.errstate(all="ignore"):
        before = executor.forward()[0][0].copy()
        for name in inputs:
            executor.arg_dict[name][1:] *= -2
        return not np.allclose(before, executor.forward()[0][0], 1e-3, 1e-5, equal_nan=True)


def _build_objective_loss(
    settings: Training, scaling: Scaling, scores: Symbol, labels: Symbol
) -> Symbol:
    """Return the objective's loss for each row. With several outputs, it is their mean."""
    target = scaling.schema.target
    if target.n_outputs == 1:
        scores = graph.reshape(scores, -1)
    elif target.quantiles:
        labels = graph.expand_dims(labels, 1)
    if isinstance(settings.objective, TracedLoss):
        settings.objective.check(len(target.labels))
    objective = find_objective(target.objective)
    losses = objective.build_loss(scores, labels, settings, scaling.label_scales)
    if target.n_outputs == 1 or target.classes:
        return losses
    # A loss of the user's may have one value for each row already.
    return graph.mean(graph.flatten(graph.expand_dims(losses, 1)), axis=1)


def _try_shapes(symbol: Symbol, types: Mapping[str, TensorType], rows: int) -> dict[str, Any]:
    return {n: (rows, *types[n].sizes) for n in symbol.list_inputs() if n in types}


def _fit_rows(maker: str, symbol: Any, types: Mapping[str, TensorType], width: int) -> Symbol:
    """Return what a user's function gave as float32 of shape (rows, width)."""
    if not isinstance(symbol, Symbol) or len(symbol) != 1:
        raise GraphError(f"{maker} must return a Symbol with one output, not {symbol!r:.80}")
    nodes, (node, index) = walk_from(symbol.heads), symbol.as_output
    kind = infer_types(nodes, _try_shapes(symbol, types, _TRIAL_ROWS))[node][index]
    if kind.shape not in [(_TRIAL_ROWS, width), *[(_TRIAL_ROWS,)] * (width == 1)]:
        raise ShapeError(
            f"{maker} must give {width} value(s) for each row, but for {_TRIAL_ROWS} rows {node} "
            f"gives {kind}"
        )
    symbol = symbol if kind.dtype == "float32" else graph.cast(symbol, "float32")
    return symbol if len(kind.sizes) == 2 else graph.expand_dims(symbol, 1)


def _check_node(node: Operation) -> None:
    if node.op.stateful or (node.op.states and not node.op.differentiable):
        raise GraphError(f"{node} has effects of its own, which would depend on the workers")
    if getattr(node.op, "training", None) is True:
        raise GraphError(f"{node} has training=True, so no two predictions would be the same")


def _list_parameters(
    symbol: Symbol, inputs: Mapping[str, TensorType], weights: Mapping[str, Any]
) -> list[Parameter]:
    nodes = walk_from(symbol.heads)
    variables = {name: node for name, node in index_variables(nodes).items() if name not in inputs}
    for name in weights:
        if name not in variables:
            hint = list_choices(str(name), variables)
            raise SettingError(f"weights has {name!r}, which the network has not; {hint}")
    given = {name: read_value(name, value, "float32") for name, value in weights.items()}
    shapes = {name: array.shape for name, array in given.items()}
    first, second = (
        infer_types(nodes, shapes | {n: (rows, *kind.sizes) for n, kind in inputs.items()})
        for rows in (_TRIAL_ROWS, 1)
    )
    kinds = {node: first[node][0] for node in variables.values()}
    for node, kind in kinds.items():
        if not kind.is_static or kind.dtype != "float32" or kind != second[node][0]:
            raise ShapeError(
                f"{node} is to be learned, so it must be float32, with a known shape that does not "
                f"depend on the rows; for {_TRIAL_ROWS} rows it is {kind}"
            )
    roles = dict.fromkeys(kinds, Role.SPARSE)
    for node in nodes:
        for i, (source, _) in enumerate(node.inputs):
            if not (isinstance(node.op, Embedding) and i == 1):
                roles[source] = Role.DENSE
    trained = set(walk_from(symbol.heads[:1]))
    roles |= dict.fromkeys([*split_variables(nodes)[1], *kinds.keys() - trained], Role.FROZEN)
    for node in trained:
        if node.op.in_mode(True).updates_states():
            roles |= dict.fromkeys(node.list_states(), Role.STATE)
    starts = find_initializers(nodes, kinds)
    return [
        Parameter(
            name, kinds[node].sizes, roles[node], given.get(name, _choose(node, starts[node])), i
        )
        for i, (name, node) in enumerate(variables.items())
    ]


def _choose(variable: Operation, start: float | OpUniform | None) -> initializers.Initializer:
    if text := variable.attrs.get(initializers.ATTRIBUTE):
        return initializers.parse(text)
    if isinstance(start, OpUniform):
        return initializers.Uniform(start.limit)
    return initializers.Normal() if start is None else initializers.Constant(start)
