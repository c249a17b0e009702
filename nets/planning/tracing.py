"""Tracing: calling the user's functions to get a network's whole graph, and checking it."""

import functools
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass

from ... import graph
from ...core.errors import GraphError
from ...graph import Operation, Symbol
from ...graph.ir.inference import infer_types
from ...graph.ir.node import walk_from
from ...graph.ir.scopes import fresh_name_scope
from ...graph.ir.types import TensorType
from ...graph.ops.normalization import BatchNorm
from ...tables.schema.schema import OWN_LOSS
from ..inputs import Inputs
from ..model.network import OUTPUT, PREDICTION, TrainedNetwork, choose_block
from ..model.scaling import HELD_OUT, LABEL, OFFSET, WEIGHT, Scaling
from ..parameter_groups import select_names
from ..settings import NetworkSettings, TabularNet
from ..tabular import build_members
from ..torch_module import find_torch_module
from .holdout import Holdout
from .losses import (
    are_classes,
    average_by_row,
    build_default_loss,
    build_objective_loss,
    check_row_values,
    name_outputs,
    read_labels,
)
from .parameters import Parameter, Role, apply_groups, list_parameters
from .profile import Profile
from .warm_start import match_embeddings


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
    untrained: Sequence[Parameter] = ()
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
    module = find_torch_module(settings)
    has_own_loss = scaling.schema.target.objective == OWN_LOSS
    types, n_outputs = _list_input_types(scaling, holdout), scaling.schema.target.n_outputs

    def read(name: str) -> Symbol:
        return graph.variable(name, (None, *types[name].sizes), types[name].dtype)

    def build_losses(scores: Symbol, repeat: Callable[[Symbol], Symbol] = lambda x: x) -> Symbol:
        loss, labels = getattr(settings, "loss", None), repeat(read(LABEL))
        if not callable(loss):
            loss = functools.partial(build_objective_loss, settings, scaling)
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
                    given, scaling.schema.features, labels, _ignores_zero_gradients(settings)
                )
            main = outputs[""] if module else outputs.pop("")
            watched = scores = check_row_values("fn", main, types, n_outputs)
            losses = build_losses(scores) if own is None else average_by_row(own, types)
            losses = check_row_values("loss", losses, types, 1)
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
    total, watched, scores, *named = whole = _freeze_states(whole, frozen)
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
    listed = list_parameters(whole, {n: kind for n, kind in types.items() if n in names}, weights)
    listed = apply_groups(settings, listed, learned, frozen.union(module.frozen if module else ()))
    parameters = [parameter for parameter in listed if parameter.name in used]
    if all(parameter.role in (Role.STATE, Role.FROZEN) for parameter in parameters):
        raise GraphError("the network has no variable to learn")
    untrained, scores = [p for p in listed if p.name not in used], graph.group(scores, *named)
    parts = parameters, scaling, mean_weight, holdout, untrained
    return TracedNetwork(symbol, scores, inputs, *parts, scores_loss=own_losses is not None)


def _build_own_loss(
    settings: NetworkSettings, scaling: Scaling
) -> tuple[dict[str, Symbol], Symbol]:
    """Return the named outputs and the (rows, 1) losses of a network that has no objective."""
    schema, types = scaling.schema, scaling.types
    inputs = Inputs(scaling, getattr(settings, "shared", ()))
    labels, loss = read_labels(inputs, schema), getattr(settings, "loss", None)
    if module := find_torch_module(settings):
        outputs, losses = module.build(
            inputs, schema.features, labels, _ignores_zero_gradients(settings)
        )
    else:
        outputs = name_outputs(built := settings.build(inputs))
        losses = average_by_row(loss(built, *labels), types) if callable(loss) else None
    if losses is None:
        losses = build_default_loss(outputs[""], labels, inputs, schema, types)
    has_classes = are_classes(outputs[""], labels, types)
    outputs[PREDICTION] = graph.argmax(outputs[""]) if has_classes else outputs[""]
    return outputs, average_by_row(losses, types)


def _freeze_states(symbol: Symbol, frozen: Set[str]) -> Symbol:
    """Return the graph in which an op with a frozen state, such as a batch norm, only infers."""
    held = symbol.copy() if frozen else symbol
    for node in walk_from(held.heads):
        if any(state.name in frozen for state in node.list_states()):
            node.op = node.op.in_mode(False)
    return held


def _ignores_zero_gradients(settings: NetworkSettings) -> bool:
    """Whether the optimizer leaves alone a weight whose gradient is 0."""
    optimizer, groups = settings.optimizer, getattr(settings, "groups", ())
    return not optimizer.n_states and not any(vars(x)["weight_decay"] for x in (optimizer, *groups))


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


def _check_node(node: Operation) -> None:
    """Refuse an op whose results would depend on the workers, or differ between predictions."""
    if node.op.stateful or (node.op.states and not node.op.differentiable):
        raise GraphError(f"{node} has effects of its own, which would depend on the workers")
    if getattr(node.op, "training", None) is True:
        raise GraphError(f"{node} has training=True, so no two predictions would be the same")
