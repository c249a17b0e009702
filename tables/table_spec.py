"""A table as the user gave it, and which of its columns are the label, the weight and so on."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from ..core.errors import DataError, SettingError
from .formats.chunks import Source
from .formats.memory import join_rows
from .index import Scanner, TableIndex, index_table
from .schema.label_stats import TargetColumns
from .schema.schema import Column
from .shards.sparse import is_scipy_sparse
from .totals import refuse_totals

ROLES = "label", "weight", "offset", "query"
#: These can be several columns.
_PLURAL_ROLES = "label", "offset"


def is_array_name(name: str) -> bool:
    """Whether this is what an array was called, such as <label> or <offset 2>."""
    return name.startswith(tuple(f"<{role}" for role in ROLES)) and name.endswith(">")


class ColumnNames(tuple[str, ...]):
    """Words that are known to name columns."""


@dataclass(frozen=True)
class ColumnRoles:
    """The names of the columns that play each role."""

    names: Mapping[str, tuple[str, ...]]
    #: Those that were given as arrays.
    arrays: Mapping[str, Any]

    @property
    def stored(self) -> list[str]:
        return [name for names in self.names.values() for name in names if name not in self.arrays]

    def to_target_columns(self, labels: Sequence[Column]) -> TargetColumns:
        weight, query = (next(iter(self.names[role]), None) for role in ("weight", "query"))
        return TargetColumns(tuple(labels), weight, self.names["offset"], query)

    def index(
        self,
        sources: Sequence[Source],
        features: Sequence[str],
        scanner: Scanner,
        profiled: Callable[[Source], Sequence[str]] | None = None,
    ) -> TableIndex:
        """Index the features and these columns, and attach those that are arrays."""
        index = index_table(sources, [*self.stored, *features], scanner, profiled)
        n_rows = Counter[str]()
        for piece in index.pieces:
            n_rows[piece.source] += piece.stop
        for source in index.sources if self.names["label"] else ():
            refuse_totals(source, n_rows[source.name], index.stats, self.names["label"])
        for name, values in self.arrays.items():
            index = index.attach(name, values)
        return index


@dataclass(frozen=True, eq=False)
class TableSpec:
    """A table as the user gave it. Each role is a column's name, an array or None.

    An offset can also be one number.
    """

    data: Any
    label: Any = None
    weight: Any = None
    offset: Any = None
    query: Any = None
    #: Columns, by name or by position. One name alone becomes a tuple.
    ignore: Sequence[str | int] = ()
    categorical: Sequence[str | int] = ()
    drop_missing_labels: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "data", join_rows(self.data))
        for keyword in "ignore", "categorical":
            listed = getattr(self, keyword)
            try:
                columns = () if listed is None else (listed,) if isinstance(listed, str) else listed
                object.__setattr__(self, keyword, tuple(columns))
            except TypeError:
                raise SettingError(f"{keyword} must be a list of columns, not {listed!r}") from None
        if hasattr(self.label, "family") and not hasattr(self.label, "__len__"):
            raise SettingError("label is a model's settings; pass those as model=...")
        for role in ROLES:
            if (value := getattr(self, role)) is None or isinstance(value, str):
                continue
            if role == "offset" and isinstance(value, Real):
                continue
            if isinstance(value, Set | Mapping) or not hasattr(value, "__len__"):
                raise SettingError(
                    f"{role} must be a column's name or an array, not a {type(value).__name__}"
                )
            if is_scipy_sparse(value):
                raise SettingError(f"{role} cannot be a sparse matrix; pass its .toarray()")
            ours, theirs = (getattr(part, "index", None) for part in (self.data, value))
            if _is_reordered(ours, theirs):
                raise DataError(
                    f"the pandas index of {role} is in another order than the table's; reindex "
                    "it, or pass its .to_numpy() to pair them by position"
                )

    @property
    def has_arrays(self) -> bool:
        """Whether the order of a list of files must be kept. A list of names counts too."""
        values = (getattr(self, role) for role in ROLES)
        return not all(isinstance(value, str | ColumnNames | Real | None) for value in values)

    def list_names(self) -> list[str]:
        """Return the roles' columns that are sure to be given by name."""
        values = [getattr(self, role) for role in ROLES]
        lists = (ColumnNames([value]) if isinstance(value, str) else value for value in values)
        return [name for names in lists if isinstance(names, ColumnNames) for name in names]

    def assign_roles(self, columns: Sequence[str]) -> ColumnRoles:
        """Return the names of each role's columns. An array is given a name such as <label>."""
        names: dict[str, tuple[str, ...]] = {}
        arrays: dict[str, Any] = {}
        for role in ROLES:
            value = getattr(self, role)
            if value is None or isinstance(value, str):
                names[role] = () if value is None else (value,)
            elif isinstance(value, Real) and value == 0:
                names[role] = ()
            elif role in _PLURAL_ROLES and _lists_columns(value, columns):
                names[role] = tuple(value)
            else:
                role_arrays = _name_arrays(role, value)
                names[role] = tuple(role_arrays)
                arrays |= role_arrays
        roles = ColumnRoles(names, arrays)
        for name, count in Counter(roles.stored).items():
            if count > 1:
                shown = " and ".join(role for role in ROLES if name in names[role])
                raise SettingError(f"the column {name!r} cannot be both {shown}")
        return roles


def _lists_columns(value: Any, columns: Sequence[str]) -> bool:
    """Whether a list names columns. If it held the rows' classes, some would repeat."""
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
