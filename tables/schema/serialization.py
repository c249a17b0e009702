"""A schema as an archive holds it: JSON values, and a table of vocabularies."""

import operator
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import pyarrow as pa

from ..formats.read_options import ReadOptions
from ..limits import MAX_SPARSE_COLUMNS
from .column_format import PLAIN, ColumnFormat
from .kinds import Kind
from .schema import Column, Feature, Schema, Target

#: A row for each category, in the order of features and then of codes.
_VOCABULARIES = pa.schema(
    [pa.field("feature", pa.int32(), False), pa.field("value", pa.string(), False)]
)


def store_schema(schema: Schema) -> tuple[dict[str, Any], dict[str, pa.Table]]:
    """Return a schema as JSON values and tables."""
    target = schema.target
    info: dict[str, Any] = {
        "features": [
            {"name": f.name, "kind": str(f.kind)} | ({"shape": f.shape} if f.shape else {})
            for f in schema.features
        ],
        "label": {"name": target.label.name, "kind": str(target.label.kind)},
        "objective": target.objective,
        "classes": list(target.classes),
        "weight": schema.weight,
        "matrix_width": schema.matrix_width,
    }
    optional = {
        "more_labels": [{"name": c.name, "kind": str(c.kind)} for c in target.more_labels],
        "quantiles": list(target.quantiles),
        "offsets": list(schema.offsets),
        "query": schema.query,
        "spellings": {
            name: {
                key: value
                for key, value in asdict(column_format).items()
                if value != getattr(PLAIN, key)
            }
            for name, column_format in schema.column_formats.items()
        },
    }
    info |= {key: value for key, value in optional.items() if value}
    batches = [
        pa.record_batch([[position] * len(f.vocabulary), f.vocabulary], schema=_VOCABULARIES)
        for position, f in enumerate(schema.features)
        if f.vocabulary is not None
    ]
    return info, {"vocabularies": pa.Table.from_batches(batches, _VOCABULARIES).combine_chunks()}


def restore_schema(info: Mapping[str, Any], tables: Mapping[str, pa.Table]) -> Schema:
    """Undo `store_schema`. Raises `ValueError`, `LookupError` or `TypeError` for other input."""
    vocabularies = tables["vocabularies"]
    if vocabularies.schema != _VOCABULARIES or vocabularies["value"].null_count:
        raise ValueError("its vocabularies are not valid")
    owners, values = vocabularies["feature"].to_numpy(), vocabularies["value"].combine_chunks()
    features = []
    for position, column in enumerate(map(_restore_column, info["features"])):
        start, stop = owners.searchsorted([position, position + 1])
        vocabulary = values[start:stop] if column.kind.is_categorical else None
        shape = tuple(map(operator.index, info["features"][position].get("shape", ())))
        if bool(shape) != (column.kind is Kind.TENSOR) or min(shape, default=1) < 1:
            raise ValueError(f"the shape of {column.name!r} is not valid")
        features.append(Feature(column.name, column.kind, vocabulary, shape))
    objective, classes = info["objective"], tuple(info["classes"])
    if not features:
        raise ValueError("it has no features")
    is_text = info["label"]["kind"] == Kind.TEXT
    allowed = [{str}] if is_text else [{bool}, {int}, {float}]
    if classes and set(map(type, classes)) not in allowed:
        raise ValueError("its classes are not valid")
    more_labels = tuple(map(_restore_column, info.get("more_labels", ())))
    quantiles = tuple(map(float, info.get("quantiles", ())))
    target = Target(_restore_column(info["label"]), objective, classes, more_labels, quantiles)
    offsets, query = tuple(map(str, info.get("offsets", ()))), info.get("query")
    if len(offsets) not in (0, 1, target.n_outputs):
        raise ValueError("its offsets are not valid")
    column_formats = {
        name: _restore_format(stored) for name, stored in info.get("spellings", {}).items()
    }
    weight, width = info["weight"], info["matrix_width"]
    if not isinstance(weight, str | None) or not isinstance(query, str | None):
        raise ValueError("its weight or query is not a column's name")
    if width is not None and not (type(width) is int and 0 < width <= MAX_SPARSE_COLUMNS):
        raise ValueError("the width of its array is not valid")
    return Schema(tuple(features), target, weight, width, offsets, query, column_formats)


def _restore_format(info: Mapping[str, Any]) -> ColumnFormat:
    stored = ColumnFormat(**info)
    checked = ReadOptions(
        decimal=stored.decimal, date_order=stored.date_order, missing=stored.missing
    )
    missing = None if checked.missing is None else tuple(checked.missing)
    return replace(stored, missing=missing, is_grouped=bool(stored.is_grouped))


def _restore_column(info: Mapping[str, Any]) -> Column:
    return Column(str(info["name"]), Kind(info["kind"]))
