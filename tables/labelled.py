"""Tables with labels, and the reading of any later table by a model's schema."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.errors import DataError, SettingError
from .batch import matrix_column_name
from .chunks import Mapper, Source
from .index import TableIndex, index_table, list_columns, open_sources
from .schema import Column, Schema
from .survey import Roles

#: What a label or a weight is called when it is an array, not a column.
LABEL_ARRAY, WEIGHT_ARRAY = "<label>", "<weight>"


@dataclass(frozen=True, eq=False)
class Labelled:
    """A table, with a label and a weight that are each a column's name, an array or None."""

    data: Any
    label: Any = None
    weight: Any = None

    def __post_init__(self) -> None:
        for keyword, value in (("label", self.label), ("weight", self.weight)):
            if value is None or isinstance(value, str):
                continue
            if isinstance(value, Set | Mapping) or not hasattr(value, "__len__"):
                raise SettingError(
                    f"{keyword} must be a column's name or an array, not a {type(value).__name__}"
                )
            ours, theirs = (getattr(part, "index", None) for part in (self.data, value))
            if _is_reordered(ours, theirs):
                raise DataError(
                    f"the pandas index of {keyword} is in another order than the table's; reindex "
                    "it, or pass its .to_numpy() to pair them by position"
                )
        if len(set(self.stored_columns)) < len(self.stored_columns):
            raise SettingError(f"the column {self.label!r} cannot be both label and weight")

    @property
    def label_name(self) -> str:
        return self.label if isinstance(self.label, str) else LABEL_ARRAY

    @property
    def weight_name(self) -> str | None:
        return self.weight if self.weight is None or isinstance(self.weight, str) else WEIGHT_ARRAY

    @property
    def stored_columns(self) -> list[str]:
        return [value for value in (self.label, self.weight) if isinstance(value, str)]

    @property
    def has_arrays(self) -> bool:
        return any(not isinstance(value, str | None) for value in (self.label, self.weight))


def _is_reordered(ours: Any, theirs: Any) -> bool:
    """Whether two pandas indexes name the same rows in different orders."""
    are_indexes = hasattr(ours, "equals") and hasattr(theirs, "equals")
    if not are_indexes or len(ours) != len(theirs) or ours.equals(theirs):
        return False
    return bool(ours.isin(theirs).all())


def index_labelled(
    table: Labelled,
    sources: Sequence[Source],
    features: Sequence[str],
    mapper: Mapper,
    *,
    sight: bool = True,
) -> TableIndex:
    """Index the features, the label and the weight, and attach those that are arrays."""
    index = index_table(sources, [*table.stored_columns, *features], mapper, sight=sight)
    for name, values in ((LABEL_ARRAY, table.label), (WEIGHT_ARRAY, table.weight)):
        if not isinstance(values, str | None):
            index = index.attach(name, values)
    return index


def open_for_schema(data: Any, schema: Schema, mapper: Mapper, name: str) -> list[Source]:
    """Open a later table. Its columns are matched by name, and an array's by position."""
    columns = None
    if isinstance(data, np.ndarray) and data.ndim == 2:
        columns = [feature.name for feature in schema.features]
        if data.shape[1] == schema.matrix_width:
            columns = [matrix_column_name(position) for position in range(data.shape[1])]
        elif data.shape[1] != len(columns):
            raise DataError(
                f"{name} is an array of {data.shape[1]} columns, but the model has "
                f"{len(columns)} features: {', '.join(columns[:10])}{', ...' * (len(columns) > 10)}"
            )
    return open_sources(data, mapper, name=name, matrix_columns=columns)


def index_for_schema(
    table: Labelled, schema: Schema, mapper: Mapper, name: str
) -> tuple[TableIndex, Roles]:
    """Index a table to measure a model on.

    Unless they are given, its label is the training table's column of that name, and so is its
    weight if it has that column.
    """
    label = schema.target.label
    if table.label is None:
        if label.name == LABEL_ARRAY:
            raise SettingError(
                f"the training labels were an array, so {name} needs its own: pass "
                "valid=(data, labels) to train, or label=labels to evaluate"
            )
        table = replace(table, label=label.name)
    sources = open_for_schema(table.data, schema, mapper, name)
    if table.weight is None and schema.weight in list_columns(sources):
        table = replace(table, weight=schema.weight)
    features = [feature.name for feature in schema.features]
    index = index_labelled(table, sources, features, mapper, sight=False)
    return index, Roles(
        Column(table.label_name, label.kind), table.weight_name, target=schema.target
    )
