"""A network as ONNX: `Scaling.encode`, the graph, and `Scaling.unscale_scores`."""

import numpy as np

from ...core.errors import SettingError
from ...core.onnx_graph import OnnxGraph
from ...graph.interop.to_onnx import add_symbol
from ...tables.schema.schema import OWN_LOSS
from ...tables.to_onnx import OnnxTable
from .network import TrainedNetwork
from .scaling import CODES, MAX_DEVIATIONS, NUMBERS, TENSOR, TIMES, Scaling


def add_network(graph: OnnxGraph, table: OnnxTable, network: TrainedNetwork) -> str:
    """Add a network to an ONNX graph, and return its float64 (rows, outputs) scores."""
    scaling, symbol = network.scaling, network.symbol[0]
    if scaling.raw or scaling.schema.target.objective == OWN_LOSS:
        raise SettingError(
            "ONNX export is for networks with no raw column and an objective; for one from "
            "PyTorch, export the module that to_torch gives"
        )
    used = set(symbol.list_inputs())
    types = {name: kind for name, kind in scaling.types.items() if name in used}
    inputs = {name: _add_input(graph, table, scaling, name) for name in types}
    output = add_symbol(graph, symbol, inputs, types, network.weights)
    scores = graph.cast(output, "float64")
    return graph.add("Add", graph.add("Mul", scores, scaling.label_scales), scaling.label_centers)


def _add_input(graph: OnnxGraph, table: OnnxTable, scaling: Scaling, name: str) -> str:
    """Add the nodes that compute one of the network's inputs from the table's columns."""
    features = scaling.schema.features
    if name == NUMBERS:
        parts = []
        if scaling.numbers:
            values = table.read_columns(scaling.numbers)
            parts.append(_scale(graph, scaling, values, scaling.numbers))
        if scaling.flagged:
            is_missing = graph.add("IsNaN", table.read_columns(scaling.flagged))
            parts.append(graph.cast(is_missing, "float32"))
        return _join(graph, table, parts, "float32")
    if name == CODES:
        ids = {i: 1 + np.arange(len(features[i].vocabulary or ())) for i in scaling.categories}
        parts = [graph.cast(table.read_ids(i, ids[i], 0), "int32") for i in ids]
        return _join(graph, table, parts, "int32")
    if name == TIMES:
        seconds = table.read_columns(scaling.times)
        return graph.add("Where", graph.add("IsNaN", seconds), 0.0, seconds)
    position = int(name.removeprefix(TENSOR))
    return _scale(graph, scaling, features[position].name, [position])


def _scale(graph: OnnxGraph, scaling: Scaling, values: str, positions: list[int]) -> str:
    centers, scales = scaling.centers[positions], scaling.scales[positions]
    scaled = graph.add("Div", graph.add("Sub", values, centers), scales)
    clipped = graph.cast(graph.add("Clip", scaled, -MAX_DEVIATIONS, MAX_DEVIATIONS), "float32")
    return graph.add("Where", graph.add("IsNaN", values), np.float32(0), clipped)


def _join(graph: OnnxGraph, table: OnnxTable, parts: list[str], dtype: str) -> str:
    return graph.add("Concat", *parts, axis=1) if parts else table.repeat(np.empty(0, dtype))
