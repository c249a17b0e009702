"""Writing a model in another library's format."""

import json
import os
from collections.abc import Iterable

from .cluster.courses import Settings
from .core.errors import ArchiveError, SettingError, list_choices, warn
from .core.files import check_writable, write_atomically
from .tables.schema.schema import Schema
from .tables.trained_model import TrainedModel
from .trees import BoostedTrees
from .trees.model.ensemble import Ensemble

FORMATS = "onnx", "xgboost"


def export_model(
    path: str | os.PathLike[str],
    format: str,
    schema: Schema,
    learned: TrainedModel,
    settings: Settings,
    fingerprint: str,
) -> None:
    if format not in FORMATS:
        raise SettingError(f"there is no format {format!r}; {list_choices(str(format), FORMATS)}")
    check_writable(path)
    notes = {"stampflow_fingerprint": fingerprint}
    if classes := schema.target.classes:
        notes["stampflow_classes"] = json.dumps(classes)
    if format == "onnx":
        parts = _to_onnx(schema, learned, notes)
    else:
        parts = _to_xgboost(schema, learned, settings, notes)
    try:
        with write_atomically(path) as file:
            file.writelines(parts)
    except OSError as error:
        raise ArchiveError(f"cannot write {path}: {error.strerror or error}") from error


def _to_onnx(schema: Schema, learned: TrainedModel, notes: dict[str, str]) -> Iterable[bytes]:
    try:
        from .core.onnx_graph import OnnxGraph
    except ModuleNotFoundError as error:
        raise SettingError(
            f"the format 'onnx' needs the package {error.name}: pip install 'stampflow[onnx]'"
        ) from error
    from .tables.to_onnx import OnnxTable

    graph = OnnxGraph()
    table = OnnxTable(graph, schema)
    if isinstance(learned, Ensemble):
        from .trees.interop.to_onnx import add_trees

        scores = add_trees(graph, table, schema, learned)
    else:
        from .nets.model.network import TrainedNetwork
        from .nets.model.to_onnx import add_network

        assert isinstance(learned, TrainedNetwork)
        scores = add_network(graph, table, learned)
    table.add_outputs(scores)
    return [graph.encode(notes)]


def _to_xgboost(
    schema: Schema, learned: TrainedModel, settings: Settings, notes: dict[str, str]
) -> Iterable[bytes]:
    if not (isinstance(learned, Ensemble) and isinstance(settings, BoostedTrees)):
        raise SettingError("XGBoost's format cannot hold a network; the format 'onnx' can")
    from .trees.interop.to_xgboost import XGBoostModel

    model = XGBoostModel(learned, schema, settings)
    for warning in model.list_warnings():
        warn(warning)
    return model.encode(notes)
