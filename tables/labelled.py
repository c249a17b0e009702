"""Tables with labels, and the reading of any later table by a model's schema."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.errors import DataError, SettingError
from .batch import matrix_column_name
from .choice import RowChoice
from .chunks import Mapper, Source
from .index import TableIndex, index_table, list_columns, open_sources
from .memory import is_matrix
from .schema import Column, Schema
from .survey import Roles

_ROLES = "label", "weight", "offset", "query"
#: These can be several columns.
_PLURAL_ROLES = "label", "offset"


def is_array_name(name: str) -> bool:
    """Whether this is what an array was called, such as <label> or <offset 2>."""
    return name.startswith(tuple(f"<{role}" for role in _ROLES)) and name.endswith(">")


class ColumnNames(tuple[str, ...]):
    """Words that are known to name columns."""


@dataclass(frozen=True)
class Cast:
    """The names of the columns that play each role."""

    names: Mapping[str, tuple[str, ...]]
    #: Those that were given as arrays.
    arrays: Mapping[str, Any]

    @property
    def stored(self) -> list[str]:
        return [name for names in self.names.values() for name in names if name not in self.arrays]

    def to_roles(self, labels: Sequence[Column], objective: str) -> Roles:
        weight, query = (next(iter(self.names[role]), None) for role in ("weight", "query"))
        return Roles(tuple(labels), weight, self.names["offset"], query, objective)

    def index(
        self, sources: Sequence[Source], features: Sequence[str], mapper: Mapper, *, sight: bool
    ) -> TableIndex:
        """Index the features and these columns, and attach those that are arrays."""
        index = index_table(sources, [*self.stored, *features], mapper, sight=sight)
        for name, values in self.arrays.items():
            index = index.attach(name, values)
        return index


@dataclass(frozen=True, eq=False)
class Labelled:
    """A table, and for each role a column's name, an array or None."""

    data: Any
    label: Any = None
    weight: Any = None
    offset: Any = None
    query: Any = None
    #: The rows that count; by default, all. Prediction has no use for it.
    rows: RowChoice | None = None

    def __post_init__(self) -> None:
        for role in _ROLES:
            if (value := getattr(self, role)) is None or isinstance(value, str):
                continue
            if isinstance(value, Set | Mapping) or not hasattr(value, "__len__"):
                raise SettingError(
                    f"{role} must be a column's name or an array, not a {type(value).__name__}"
                )
            ours, theirs = (getattr(part, "index", None) for part in (self.data, value))
            if _is_reordered(ours, theirs):
                raise DataError(
                    f"the pandas index of {role} is in another order than the table's; reindex "
                    "it, or pass its .to_numpy() to pair them by position"
                )

    @property
    def has_arrays(self) -> bool:
        """Whether the order of a list of files must be kept. A list of names counts too."""
        return any(not isinstance(getattr(self, role), str | ColumnNames | None) for role in _ROLES)

    def differs_only_in_rows(self, other: "Labelled") -> bool:
        return all(getattr(self, name) is getattr(other, name) for name in ("data", *_ROLES))

    def cast(self, columns: Sequence[str]) -> Cast:
        names: dict[str, tuple[str, ...]] = {}
        arrays: dict[str, Any] = {}
        for role in _ROLES:
            value = getattr(self, role)
            if value is None or isinstance(value, str):
                names[role] = () if value is None else (value,)
            elif role in _PLURAL_ROLES and _lists_columns(value, columns):
                names[role] = tuple(value)
            else:
                own = _name_arrays(role, value)
                names[role] = tuple(own)
                arrays |= own
        cast = Cast(names, arrays)
        for name, count in Counter(cast.stored).items():
            if count > 1:
                roles = " and ".join(role for role in _ROLES if name in names[role])
                raise SettingError(f"the column {name!r} cannot be both {roles}")
        return cast


def _lists_columns(value: Any, columns: Sequence[str]) -> bool:
    """A list of words might also be the classes of the rows. But some of those would repeat."""
    if isinstance(value, ColumnNames):
        return True
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        return False
    return len(set(value)) == len(value) and not set(value).isdisjoint(columns)


def _name_arrays(role: str, value: Any) -> dict[str, Any]:
    shape: Sequence[int] = getattr(value, "shape", ())
    if role in _PLURAL_ROLES and len(shape) == 2 and shape[1] > 1:
        return {f"<{role} {i}>": column for i, column in enumerate(np.asarray(value).T)}
    return {f"<{role}>": value}


def _is_reordered(ours: Any, theirs: Any) -> bool:
    """Whether two pandas indexes name the same rows in different orders."""
    are_indexes = hasattr(ours, "equals") and hasattr(theirs, "equals")
    if not are_indexes or len(ours) != len(theirs) or ours.equals(theirs):
        return False
    return bool(ours.isin(theirs).all())


def open_for_schema(
    data: Any, schema: Schema, mapper: Mapper, name: str, *, keep_order: bool = True
) -> list[Source]:
    """Open a later table. Its columns are matched by name, and an array's by position."""
    columns = None
    if is_matrix(data):
        columns = [feature.name for feature in schema.features]
        if data.shape[1] == schema.matrix_width:
            columns = [matrix_column_name(position) for position in range(data.shape[1])]
        elif data.shape[1] != len(columns):
            raise DataError(
                f"{name} is an array of {data.shape[1]} columns, but the model has "
                f"{len(columns)} features: {', '.join(columns[:10])}{', ...' * (len(columns) > 10)}"
            )
    return open_sources(data, mapper, name=name, keep_order=keep_order, matrix_columns=columns)


def index_for_scoring(
    table: Labelled, schema: Schema, mapper: Mapper, carried: Sequence[str] = ()
) -> tuple[TableIndex, tuple[str, ...]]:
    """Index a table to predict, with the columns `carried`. Also return its offsets' names."""
    sources = open_for_schema(table.data, schema, mapper, "the table")
    cast = _recast(table, {"offset": schema.offsets}, list_columns(sources), "the table")
    names = dict.fromkeys([*(feature.name for feature in schema.features), *carried])
    others = [name for name in names if name not in cast.stored]
    return cast.index(sources, others, mapper, sight=False), cast.names["offset"]


def index_for_schema(
    table: Labelled, schema: Schema, mapper: Mapper, name: str
) -> tuple[TableIndex, Roles]:
    """Index a table to measure a model on.

    Unless they are given, each role is played by the columns that played it in training. Only the
    weight may be absent.
    """
    # Rows are chosen by position, so the files must be in the order that training takes them in.
    keep_order = table.rows is None or table.has_arrays
    sources = open_for_schema(table.data, schema, mapper, name, keep_order=keep_order)
    target, columns = schema.target, list_columns(sources)
    if table.weight is None and schema.weight in columns:
        table = replace(table, weight=schema.weight)
    trained = {
        "label": tuple(label.name for label in target.labels),
        "offset": schema.offsets,
        "query": () if schema.query is None else (schema.query,),
    }
    cast = _recast(table, trained, columns, name)
    index = cast.index(sources, [feature.name for feature in schema.features], mapper, sight=False)
    labels = map(Column, cast.names["label"], (label.kind for label in target.labels))
    roles = cast.to_roles(list(labels), target.objective)
    return index, replace(roles, target=target, rows=table.rows)


def _recast(
    table: Labelled, trained: Mapping[str, tuple[str, ...]], columns: Sequence[str], name: str
) -> Cast:
    cast = table.cast(columns)
    names = dict(cast.names)
    for role, before in trained.items():
        if not names[role] and any(map(is_array_name, before)):
            place = ", ".join(_ROLES[: _ROLES.index(role) + 1])
            raise SettingError(
                f"the training {role} was an array, so {name} needs its own: pass {role}=..., or "
                f"valid=(data, {place}) to train"
            )
        names[role] = names[role] or before
        if len(names[role]) != len(before):
            raise SettingError(
                f"the model was trained with {len(before)} {role} column(s), and {name} is given "
                f"{len(names[role])}"
            )
    return Cast(names, cast.arrays)
