"""Building a network's loss, and checking the shapes that the user's functions return."""

from collections.abc import Mapping, Sequence
from typing import Any

from ... import graph
from ...core.errors import GraphError, ShapeError
from ...graph import Symbol
from ...graph.ir.inference import infer_types
from ...graph.ir.node import walk_from
from ...graph.ir.types import FLOATS, TensorType
from ...objectives import find_objective
from ...objectives.base import LossInputs
from ...objectives.custom import TracedLoss
from ...tables.limits import MAX_CLASSES, ManyClassesError
from ...tables.schema.schema import Schema
from ..inputs import Inputs
from ..model.scaling import Scaling
from ..settings import NetworkSettings

#: Rows with which the graph is tried. The size of a layer is unlikely to be this by chance.
TRIAL_ROWS = 1009
#: The class that has no loss, as in PyTorch. It pads lists of labels.
IGNORED = -100


class _WideScoresError(ShapeError, ManyClassesError):
    """The scores do not fit the objective, and may be the logits of more classes than it takes."""


def find_type(symbol: Symbol, types: Mapping[str, TensorType], n_rows: int) -> TensorType:
    """Return a symbol's type for this many rows, given the type of one row of each input."""
    node, index = symbol.as_output
    shapes = {name: (n_rows, *types[name].sizes) for name in symbol.list_inputs() if name in types}
    return infer_types(walk_from(symbol.heads), shapes)[node][index]


def name_outputs(built: Any) -> dict[str, Symbol]:
    """Return what a user's function gave as named outputs. The main one has the name "" too."""
    named = dict(built) if isinstance(built, Mapping) and built else {"": built}
    for name, symbol in named.items():
        if not isinstance(symbol, Symbol) or len(symbol) != 1 or not isinstance(name, str):
            raise GraphError(
                f"fn must return a Symbol with one output, or a dict of those, not {symbol!r:.80}"
            )
    return {"": next(iter(named.values()))} | named


def read_labels(inputs: Inputs, schema: Schema) -> list[Symbol]:
    """Return the labels that no objective takes. Lists of classes are padded with `IGNORED`."""
    padded = {f.name for f in schema.features if f.is_ragged and f.dtype != "float32"}
    return [
        graph.where(inputs.mask(name), inputs[name], IGNORED) if name in padded else inputs[name]
        for name in schema.raw_labels
    ]


def average_by_row(losses: Any, types: Mapping[str, TensorType]) -> Symbol:
    """Return float32 of shape (rows, 1): the mean of the losses that each row has."""
    if not isinstance(losses, Symbol) or len(losses) != 1:
        raise GraphError(f"loss must return a Symbol with one output, not {losses!r:.80}")
    one, many = (find_type(losses, types, n_rows) for n_rows in (1, TRIAL_ROWS))
    if not many.is_static or many.sizes[1:] != one.sizes[1:] or many.size != TRIAL_ROWS * one.size:
        raise ShapeError(
            f"the loss must have values for each row, but for {TRIAL_ROWS} rows it is {many}"
        )
    return graph.mean(graph.reshape(graph.cast(losses, "float32"), (-1, one.size)), 1, True)


def are_classes(output: Symbol, labels: Sequence[Symbol], types: Mapping[str, TensorType]) -> bool:
    """Whether there is one label, of whole numbers, and the output has logits for each."""
    scores, *kinds = (find_type(symbol, types, TRIAL_ROWS) for symbol in (output, *labels))
    if len(kinds) != 1 or kinds[0].dtype in FLOATS or not scores.shape:
        return False
    return kinds[0].shape == scores.shape[:-1] and scores.shape[-1] != 1


def build_default_loss(
    output: Symbol,
    labels: Sequence[Symbol],
    inputs: Inputs,
    schema: Schema,
    types: Mapping[str, TensorType],
) -> Symbol:
    """Return the output itself without a label, cross-entropy for classes, or squared errors."""
    if not labels:
        return output
    if are_classes(output, labels, types):
        losses = graph.softmax_cross_entropy(output, labels[0], ignore_index=IGNORED)
        counted = labels[0] != IGNORED
    else:
        kinds = [find_type(symbol, types, TRIAL_ROWS) for symbol in (output, *labels)]
        if len(labels) > 1 or kinds[0].shape != kinds[1].shape:
            raise ShapeError(
                f"for {TRIAL_ROWS} rows the output is {kinds[0]}, and the labels are "
                f"{', '.join(map(str, kinds[1:]))}; no loss follows from that, so pass one"
            )
        name, losses = schema.raw_labels[0], (output - labels[0]) ** 2
        if not any(feature.is_ragged for feature in schema.features if feature.name == name):
            return losses
        losses = graph.where(counted := inputs.mask(name), losses, 0)
    shares = average_by_row(counted, types)
    return average_by_row(losses, types) / graph.where(shares > 0, shares, 1)


def build_objective_loss(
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


def check_row_values(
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
