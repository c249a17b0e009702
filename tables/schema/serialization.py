"""A schema as an archive holds it: JSON values, and a table of vocabularies."""

import operator
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ...core.tensors import from_numpy, to_numpy
from ..formats.read_options import ReadOptions
from ..limits import MAX_SPARSE_COLUMNS
from .column_format import PLAIN, ColumnFormat
from .kinds import Kind
from .schema import RAW_DTYPES, Column, Feature, Schema, Target, non_null_schema

#: A row for each category, in the order of features and then of codes.
_VOCABULARIES = non_null_schema(feature=pa.int32(), value=pa.string())


def store_schema(schema: Schema) -> tuple[dict[str, Any], dict[str, pa.Table]]:
    """Return a schema as JSON values and tables."""
    target = schema.target
    stored: dict[str, Any] = {
        "features": list(map(_store_column, schema.features)),
        "label": _store_column(target.label),
        "objective": target.objective,
        "classes": list(target.classes),
        "weight": schema.weight,
        "matrix_width": schema.matrix_width,
    }
    optional = {
        "more_labels": list(map(_store_column, target.more_labels)),
        "quantiles": list(target.quantiles),
        "class_names": list(target.class_names),
        "is_soft": target.is_soft,
        "offsets": list(schema.offsets),
        "query": schema.query,
        "raw_labels": list(schema.raw_labels),
        "n_raw_classes": schema.n_raw_classes,
        "spellings": {name: _store_format(used) for name, used in schema.column_formats.items()},
    }
    stored |= {key: value for key, value in optional.items() if value}
    batches = [
        pa.record_batch(
            [from_numpy(np.full(len(f.vocabulary), position, np.int32)), f.vocabulary],
            schema=_VOCABULARIES,
        )
        for position, f in enumerate(schema.features)
        if f.vocabulary is not None
    ]
    return stored, {"vocabularies": pa.Table.from_batches(batches, _VOCABULARIES).combine_chunks()}


def restore_schema(stored: Mapping[str, Any], tables: Mapping[str, pa.Table]) -> Schema:
    """Undo `store_schema`. Raises `ValueError`, `LookupError` or `TypeError` for other input."""
    vocabularies = tables["vocabularies"]
    if vocabularies.schema != _VOCABULARIES or vocabularies["value"].null_count:
        raise ValueError("its vocabularies are not valid")
    owners, values = to_numpy(vocabularies["feature"]), vocabularies["value"].combine_chunks()
    features = []
    for position, column in enumerate(map(_restore_column, stored["features"])):
        start, stop = owners.searchsorted([position, position + 1])
        vocabulary = values[start:stop] if column.kind.is_categorical else None
        shape = tuple(map(operator.index, stored["features"][position].get("shape", ())))
        if bool(shape) != (column.kind is Kind.TENSOR) or min(shape, default=1) < 1:
            raise ValueError(f"the shape of {column.name!r} is not valid")
        spellings = dict(stored["features"][position].get("spellings", {}))
        if not all(type(code) is int and 0 <= code < stop - start for code in spellings.values()):
            raise ValueError(f"the spellings of {column.name!r} are not valid")
        dtype, is_ragged = (stored["features"][position].get(key) for key in ("dtype", "is_ragged"))
        if dtype not in (None, *RAW_DTYPES) or (is_ragged and not (dtype and len(shape) == 1)):
            raise ValueError(f"the dtype of {column.name!r} is not valid")
        layout = shape, spellings, dtype, bool(is_ragged)
        features.append(Feature(column.name, column.kind, vocabulary, *layout))
    objective, classes = stored["objective"], tuple(stored["classes"])
    if not features:
        raise ValueError("it has no features")
    is_text = stored["label"]["kind"] == Kind.TEXT
    allowed = [{str}] if is_text else [{bool}, {int}, {float}]
    is_too_large = any(type(c) is int and not -(2**63) <= c < 2**63 for c in classes)
    if is_too_large or (classes and set(map(type, classes)) not in allowed):
        raise ValueError("its classes are not valid")
    more_labels = tuple(map(_restore_column, stored.get("more_labels", ())))
    quantiles = tuple(map(float, stored.get("quantiles", ())))
    label, class_names = _restore_column(stored["label"]), tuple(stored.get("class_names", ()))
    if class_names and class_names != tuple(name.strip() for name in classes):
        raise ValueError("its classes are not valid")
    is_soft = "is_soft" in stored
    target = Target(label, objective, classes, more_labels, quantiles, class_names, is_soft)
    offsets, query = tuple(map(str, stored.get("offsets", ()))), stored.get("query")
    if len(offsets) not in (0, 1, target.n_outputs):
        raise ValueError("its offsets are not valid")
    column_formats = {name: _restore_format(x) for name, x in stored.get("spellings", {}).items()}
    weight, width = stored["weight"], stored["matrix_width"]
    if not isinstance(weight, str | None) or not isinstance(query, str | None):
        raise ValueError("its weight or query is not a column's name")
    if width is not None and not (type(width) is int and 0 < width <= MAX_SPARSE_COLUMNS):
        raise ValueError("the width of its array is not valid")
    raw_labels = tuple(map(str, stored.get("raw_labels", ())))
    raw = raw_labels, operator.index(stored.get("n_raw_classes", 0))
    return Schema(tuple(features), target, weight, width, offsets, query, column_formats, *raw)


def _store_format(used: ColumnFormat) -> dict[str, Any]:
    return {key: value for key, value in asdict(used).items() if value != getattr(PLAIN, key)}


def _restore_format(stored: Mapping[str, Any]) -> ColumnFormat:
    used = ColumnFormat(**stored)
    checked = ReadOptions(decimal=used.decimal, date_order=used.date_order, missing=used.missing)
    missing = None if checked.missing is None else tuple(checked.missing)
    return replace(used, missing=missing, is_grouped=bool(used.is_grouped))


def _store_column(column: Column) -> dict[str, Any]:
    optional = {
        key: getattr(column, key, None) for key in ("shape", "spellings", "dtype", "is_ragged")
    }
    return {"name": column.name, "kind": str(column.kind)} | {
        k: v for k, v in optional.items() if v
    }


def _restore_column(stored: Mapping[str, Any]) -> Column:
    return Column(str(stored["name"]), Kind(stored["kind"]))
