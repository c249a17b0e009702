"""Writing a model in another library's format: ONNX, or XGBoost's JSON."""

import json
import os

from .actors.families import Settings, find_family
from .core.checks import check_choice, check_number
from .core.errors import SettingError
from .core.files import as_archive_error, check_writable, write_atomically
from .objectives import find_objective
from .tables.schema.schema import Schema
from .tables.trained_model import TrainedModel


def export_model(
    schema: Schema,
    learned: TrainedModel,
    settings: Settings,
    fingerprint: str,
    path: str | os.PathLike[str],
    format: str,
    tolerance: float,
) -> None:
    """Do the work of `Model.export`."""
    check_choice("format", format, ("onnx", "xgboost"))
    tolerance = check_number("tolerance", tolerance, zero=True, high=1)
    check_writable(path)
    if os.fspath(path).lower().endswith(".ubj"):
        raise SettingError(f"XGBoost would read {path} as UBJSON; end the name in .json")
    attributes = {"stampflow_fingerprint": fingerprint}
    if schema.target.classes:
        attributes["stampflow_classes"] = json.dumps(schema.target.classes)
    if format == "xgboost":
        family = find_family(learned.family)
        parts = family.to_xgboost(learned, schema, settings, attributes, tolerance)
    else:
        parts = [_to_onnx(schema, learned, attributes)]
    with as_archive_error(f"write {path}"), write_atomically(path) as file:
        file.writelines(parts)


def _to_onnx(schema: Schema, learned: TrainedModel, attributes: dict[str, str]) -> bytes:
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
    return graph.encode(attributes)
