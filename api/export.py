"""Writing a model in another library's format."""

import json
import os
from collections.abc import Iterable

from .actors.families import Settings, find_family
from .core.errors import ArchiveError, SettingError, list_choices
from .core.files import check_writable, write_atomically
from .objectives import find_objective
from .tables.schema.schema import Schema
from .tables.trained_model import TrainedModel

FORMATS = "onnx", "xgboost"


def export_model(
    path: str | os.PathLike[str],
    format: str,
    schema: Schema,
    learned: TrainedModel,
    settings: Settings,
    fingerprint: str,
) -> None:
    """Write a model in one of `FORMATS`. The file appears whole or not at all."""
    if format not in FORMATS:
        raise SettingError(f"there is no format {format!r}; {list_choices(str(format), FORMATS)}")
    check_writable(path)
    attributes = {"stampflow_fingerprint": fingerprint}
    if classes := schema.target.classes:
        attributes["stampflow_classes"] = json.dumps(classes)
    if format == "onnx":
        parts = _to_onnx(schema, learned, attributes)
    else:
        parts = find_family(learned.family).to_xgboost(learned, schema, settings, attributes)
    try:
        with write_atomically(path) as file:
            file.writelines(parts)
    except OSError as error:
        raise ArchiveError(f"cannot write {path}: {error.strerror or error}") from error


def _to_onnx(schema: Schema, learned: TrainedModel, attributes: dict[str, str]) -> Iterable[bytes]:
    try:
        from .core.onnx_graph import OnnxGraph
    except ModuleNotFoundError as error:
        raise SettingError(
            f"the format 'onnx' needs the package {error.name}: pip install 'stampflow[onnx]'"
        ) from error
    from .tables.to_onnx import OnnxTable

    graph = OnnxGraph()
    table = OnnxTable(graph, schema)
    scores = find_family(learned.family).add_to_onnx(learned, schema, graph, table)
    table.add_outputs(scores, find_objective(schema.target.objective).link_function.inverse_in_onnx)
    return [graph.encode(attributes)]
