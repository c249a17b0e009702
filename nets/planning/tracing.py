"""Tracing: calling the user's functions to get a network's whole graph, and checking it."""

import enum
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ... import graph
from ...core.cpu.jit import Array
from ...core.errors import GraphError, SettingError, ShapeError, list_choices
from ...core.hashing import derive_key
from ...graph import Operation, Symbol
from ...graph.ir.inference import infer_types
from ...graph.ir.literals import read_value
from ...graph.ir.node import index_variables, split_variables, walk, walk_from
from ...graph.ir.op import Uniform as OpUniform
from ...graph.ir.scopes import fresh_name_scope
from ...graph.ir.types import TensorType
from ...graph.ops.indexing import Embedding
from ...graph.ops.normalization import Assign, BatchNorm
from ...graph.runtime.arrays import find_initializers
from ...objectives import find_objective
from ...objectives.base import LossInputs
from ...objectives.custom import TracedLoss
from ...tables.limits import MAX_CLASSES, ManyClassesError
from ...tables.schema.schema import OWN_LOSS
from .. import initializers
from ..inputs import Inputs
from ..model.network import OUTPUT, PREDICTION, TrainedNetwork, choose_block
from ..model.scaling import CODES, HELD_OUT, LABEL, OFFSET, WEIGHT, Scaling
from ..parameter_groups import Style, select_names
from ..settings import NetworkSettings, TabularNet
from ..tabular import build_members
from ..torch_module import TorchModule
from .holdout import Holdout
from .own_loss import (
    TRIAL_ROWS,
    are_classes,
    average_by_row,
    build_default_loss,
    find_type,
    name_outputs,
    read_labels,
)
from .profile import Profile
from .warm_start import match_embeddings


class _WideScoresError(ShapeError, ManyClassesError):
    """The scores do not fit the objective, and may be the logits of more classes than it takes."""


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
    style: Style = field(default_factory=Style)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def draw(self, seed: int) -> Array:
        if isinstance(self.init, np.ndarray):
            return self.init
        return self.init.draw(self.shape, derive_key(seed, "initial value", self.position))


@dataclass(frozen=True)
class TracedNetwork:
    """A network's graph with its loss, before it is differentiated or cut into stages."""

    #: The weighted sum of a micro-batch's losses, and its (rows, outputs) scores. Those of
    #: any members follow them, as more columns, or with `scores_loss` each row's loss does.
    symbol: Symbol
    #: The scores of the trained model, and then its named outputs.
    scores: Symbol
    #: The type of one row of each input.
    inputs: Mapping[str, TensorType]
    parameters: Sequence[Parameter]
    scaling: Scaling
    mean_weight: float | None
    holdout: Holdout | None
    #: The parameters that only a named output reads. They keep their first values.
    spare: Sequence[Parameter] = ()
    #: Whether it has an objective, but trains on a loss of the user's own.
    scores_loss: bool = False

    @functools.cached_property
    def scored_rows(self) -> int:
        return choose_block(self.symbol, self.inputs, {p.name: p.shape for p in self.parameters})

    def list_shapes(self, n_rows: int) -> dict[str, tuple[int, ...]]:
        """Return the shape of each input and parameter, for this many rows."""
        inputs = {name: (n_rows, *kind.sizes) for name, kind in self.inputs.items()}
        return inputs | {parameter.name: parameter.shape for parameter in self.parameters}

    def has_degenerate_norm(self, n_rows: int) -> bool:
        """Whether a batch norm would see one value per channel, and so erase its input."""
        nodes, shapes = walk_from(self.symbol.heads), self.list_shapes(n_rows)
        types = infer_types(nodes, shapes)
        norms = (
            n for n in nodes if isinstance(n.op, BatchNorm) and n.op.in_mode(True).updates_states()
        )
        return any(types[n][0].size == types[n.input(1).operation][0].size for n in norms)


def trace_network(
    settings: NetworkSettings,
    scaling: Scaling,
    mean_weight: float | None,
    holdout: Holdout | None = None,
    profile: Profile | None = None,
    initial: TrainedNetwork | None = None,
) -> TracedNetwork:
    """Build the graph of the scores and the loss, and find its parameters.

    `initial` is a model to go on from, whose scaling this is.
    """
    outputs: dict[str, Symbol] = {}
    own_losses = None
    module = fn if isinstance(fn := getattr(settings, "fn", None), TorchModule) else None
    has_own_loss = scaling.schema.target.objective == OWN_LOSS
    types, n_outputs = _list_input_types(scaling, holdout), scaling.schema.target.n_outputs

    def read(name: str) -> Symbol:
        return graph.variable(name, (None, *types[name].sizes), types[name].dtype)

    def build_losses(scores: Symbol, repeat: Callable[[Symbol], Symbol] = lambda x: x) -> Symbol:
        loss, labels = getattr(settings, "loss", None), repeat(read(LABEL))
        if not callable(loss):
            loss = functools.partial(_build_objective_loss, settings, scaling)
        return loss(scores + repeat(read(OFFSET)) if OFFSET in types else scores, labels)

    with fresh_name_scope():
        if isinstance(settings, TabularNet):
            if initial is None:
                assert profile is not None
                members = build_members(settings, scaling, profile)
            else:  # Its graph has the bins and the ranks that its first table gave.
                members = Symbol(initial.symbol[0].operation.input(0))
            scores = graph.mean(members, 1)

            def repeat(x: Symbol) -> Symbol:
                copies = graph.stack([x] * settings.members, 1)
                return graph.reshape(copies, (-1, *(x.shape or ())[1:]))

            losses = build_losses(graph.reshape(members, (-1, n_outputs)), repeat)
            losses = graph.reshape(graph.cast(losses, "float32"), (-1, settings.members))
            watched = graph.concat([scores, graph.flatten(members)], 1)
        elif has_own_loss:
            outputs, losses = _build_own_loss(settings, scaling)
            watched = scores = losses
        else:
            given, own = Inputs(scaling, getattr(settings, "shared", ())), None
            if module is None:
                outputs = name_outputs(settings.build(given))
            else:
                labels = [read(LABEL)] if module.loss else []
                outputs, own = module.build(
                    given, scaling.schema.features, labels, _is_plain(settings)
                )
            main = outputs[""] if module else outputs.pop("")
            watched = scores = _check_row_values("fn", main, types, n_outputs)
            losses = build_losses(scores) if own is None else average_by_row(own, types)
            losses = _check_row_values("loss", losses, types, 1)
            if own is not None or callable(getattr(settings, "loss", None)):
                own_losses = losses
        if holdout:
            losses = graph.mean(graph.where(read(HELD_OUT), 0, losses), 1) / holdout.trained_share
        else:
            losses = graph.reshape(losses, -1)
        if mean_weight is not None:
            losses = losses * graph.variable(WEIGHT, (None,))
        total = graph.sum(losses)
        named = [graph.identity(x, name=OUTPUT + name) for name, x in outputs.items()]
        watched = watched if own_losses is None else graph.concat([watched, own_losses], 1)
    whole = graph.group(total, watched, scores, *named)
    names = whole.list_inputs()
    learned = dict.fromkeys(
        [*(n for n in names if n not in types), *getattr(module, "weights", ())]
    )
    frozen = select_names("frozen", getattr(settings, "frozen", ()), learned)
    total, watched, scores, *named = whole = _hold_states(whole, frozen)
    symbol = graph.group(total, watched)
    nodes, used = walk_from(symbol.heads), set(symbol.list_inputs())
    inputs = {name: kind for name, kind in types.items() if name in used}
    if LABEL not in inputs and not has_own_loss:
        raise GraphError("the loss does not depend on the labels")
    for node in nodes:
        _check_node(node)
    weights = {n: x for n, x in module.weights.items() if n in names} if module else {}
    given_weights = getattr(settings, "weights", None) or {}
    weights |= initial.weights if initial else match_embeddings(given_weights, nodes, scaling)
    listed = _list_parameters(whole, {n: kind for n, kind in types.items() if n in names}, weights)
    listed = _apply_groups(settings, listed, learned, frozen.union(module.frozen if module else ()))
    parameters = [parameter for parameter in listed if parameter.name in used]
    if all(parameter.role in (Role.STATE, Role.FROZEN) for parameter in parameters):
        raise GraphError("the network has no variable to learn")
    spare, scores = [p for p in listed if p.name not in used], graph.group(scores, *named)
    parts = parameters, scaling, mean_weight, holdout, spare
    return TracedNetwork(symbol, scores, inputs, *parts, scores_loss=own_losses is not None)


def _hold_states(symbol: Symbol, frozen: Set[str]) -> Symbol:
    """Return the graph in which an op with a frozen state, such as a batch norm, only infers."""
    held = symbol.copy() if frozen else symbol
    for node in walk_from(held.heads):
        if any(state.name in frozen for state in node.list_states()):
            node.op = node.op.in_mode(False)
    return held


def _is_plain(settings: NetworkSettings) -> bool:
    """Whether the optimizer leaves alone a weight whose gradient is 0."""
    optimizer, groups = settings.optimizer, getattr(settings, "groups", ())
    return not optimizer.n_states and not any(vars(x)["weight_decay"] for x in (optimizer, *groups))


def _build_own_loss(
    settings: NetworkSettings, scaling: Scaling
) -> tuple[dict[str, Symbol], Symbol]:
    """Return the named outputs and the (rows, 1) losses of a network that has no objective."""
    schema, types, inputs = (
        scaling.schema,
        scaling.types,
        Inputs(scaling, getattr(settings, "shared", ())),
    )
    labels, loss = read_labels(inputs, schema), getattr(settings, "loss", None)
    if isinstance(fn := getattr(settings, "fn", None), TorchModule):
        outputs, losses = fn.build(inputs, schema.features, labels, _is_plain(settings))
    else:
        outputs = name_outputs(built := settings.build(inputs))
        losses = average_by_row(loss(built, *labels), types) if callable(loss) else None
    if losses is None:
        losses = build_default_loss(outputs[""], labels, inputs, schema, types)
    has_classes = are_classes(outputs[""], labels, types)
    outputs[PREDICTION] = graph.argmax(outputs[""]) if has_classes else outputs[""]
    return outputs, average_by_row(losses, types)


def _apply_groups(
    settings: NetworkSettings,
    parameters: Sequence[Parameter],
    names: Collection[str],
    frozen: Set[str],
) -> list[Parameter]:
    """Return the parameters with the frozen ones marked, and each in the style of its group."""
    styles: dict[str, Style] = {}
    for group in reversed(getattr(settings, "groups", ())):
        style = group.find_style(settings.optimizer.rate.rate)
        styles |= dict.fromkeys(select_names("groups", group.names, names), style)
    return [
        replace(p, role=Role.FROZEN)
        if p.name in frozen and p.role is not Role.STATE
        else replace(p, style=styles.get(p.name, Style()))
        for p in parameters
    ]


def _list_input_types(scaling: Scaling, holdout: Holdout | None) -> dict[str, TensorType]:
    """Return the type of one row of each input that a network or its loss may read."""
    schema, target = scaling.schema, scaling.schema.target
    # A label and its offset may be far larger than their difference.
    dtype = "float64" if schema.offsets else "float32"
    label_shape = (len(target.labels),) if target.more_labels else ()
    label_type = TensorType(label_shape, "int64" if target.objective == "multiclass" else dtype)
    types = scaling.types | {LABEL: label_type, WEIGHT: TensorType((), "float32")}
    if schema.offsets:
        types[OFFSET] = TensorType((max(len(schema.offsets), len(target.labels)),), dtype)
    if holdout:
        types[HELD_OUT] = TensorType((holdout.n_members,), "bool")
    return types


def check_rows_apart(traced: TracedNetwork) -> None:
    """Refuse a network in which a row's scores depend on the other rows, or on its position.

    It is tried on made-up rows: together, and then one of them among others, or alone. Noise is
    added to the first weights in a second trial, since a layer that starts at 0 would hide it all.
    """
    internals, rng = traced.scores[0].get_internals(), np.random.default_rng(0)
    scaling, used = traced.scaling, set(internals.list_inputs())
    n_ids = [len(scaling.schema.features[i].vocabulary or ()) + 1 for i in scaling.categories]
    rows = {
        name: rng.integers(0, n_ids, (16, len(n_ids)))
        if name == CODES
        else rng.normal(size=(16, *kind.sizes))
        if kind.dtype.startswith("float")
        else rng.integers(0, 2, (16, *kind.sizes))
        for name, kind in traced.inputs.items()
        if name in used
    }
    learned = [p for p in traced.parameters if p.name in used]
    weights = {p.name: np.array(p.draw(0), np.float32) for p in learned}

    def run(picks: list[int]) -> list[Array]:
        arrays = weights | {n: x[picks].astype(traced.inputs[n].dtype) for n, x in rows.items()}
        args = {name: arrays[name] for name in internals.list_arguments()}
        states = {name: arrays[name] for name in internals.list_auxiliary_states()}
        return internals.bind(args, None, "null", states, backend="numpy").forward()

    def differs(whole: Array, part: Array, picks: list[int]) -> bool:
        if (
            whole.dtype.kind != "f"
            or part.shape != (len(picks), *whole.shape[1:])
            or len(whole) != 16
        ):
            return False
        size = np.abs(whole[np.isfinite(whole)]).max(initial=0)
        return not np.allclose(whole[picks], part, 0, 1e-4 * size, equal_nan=True)

    scores = internals.heads.index(traced.scores.heads[0])
    for _ in range(2):
        whole = run(list(range(16)))
        for picks in ([*range(15, 4, -1)], [7, 7, 2], [0]):
            pairs = zip(whole, run(picks), strict=True)
            if (changes := [differs(*pair, picks) for pair in pairs])[scores]:
                raise GraphError(
                    f"{internals.heads[changes.index(True)].operation} makes a row's scores depend "
                    "on the other rows, so predictions would change with the table's order; check "
                    "the axis of each softmax, mean or sum, or use batch_norm"
                )
        for p in learned:
            if p.role in (Role.DENSE, Role.SPARSE) and not np.ptp(weights[p.name]):
                weights[p.name] += rng.uniform(-0.1, 0.1, p.shape)


def _build_objective_loss(
    settings: NetworkSettings, scaling: Scaling, scores: Symbol, labels: Symbol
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
    losses = objective.build_loss(LossInputs(scores, labels, settings, scaling.label_scales))
    if target.n_outputs == 1 or target.classes:
        return losses
    # A loss of the user's may have one value for each row already.
    return graph.mean(graph.flatten(graph.expand_dims(losses, 1)), axis=1)


def _check_row_values(
    keyword: str, symbol: Any, types: Mapping[str, TensorType], width: int
) -> Symbol:
    """Return what a user's function gave as float32 of shape (rows, width)."""
    if not isinstance(symbol, Symbol) or len(symbol) != 1:
        raise GraphError(f"{keyword} must return a Symbol with one output, not {symbol!r:.80}")
    node, kind = symbol.operation, find_type(symbol, types, TRIAL_ROWS)
    if kind.shape not in [(TRIAL_ROWS, width), *[(TRIAL_ROWS,)] * (width == 1)]:
        is_wide = keyword == "fn" and kind.is_static and kind.size > TRIAL_ROWS * MAX_CLASSES
        raise (_WideScoresError if is_wide else ShapeError)(
            f"{keyword} must give {width} value(s) for each row, but for {TRIAL_ROWS} rows {node} "
            f"gives {kind}"
        )
    symbol = symbol if kind.dtype == "float32" else graph.cast(symbol, "float32")
    return symbol if len(kind.sizes) == 2 else graph.expand_dims(symbol, 1)


def _check_node(node: Operation) -> None:
    """Refuse an op whose results would depend on the workers, or differ between predictions."""
    if node.op.stateful or (node.op.states and not node.op.differentiable):
        raise GraphError(f"{node} has effects of its own, which would depend on the workers")
    if getattr(node.op, "training", None) is True:
        raise GraphError(f"{node} has training=True, so no two predictions would be the same")


def _list_parameters(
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
