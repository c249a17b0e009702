"""Tables with labels, and the reading of any later table by a model's schema."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.errors import DataError, SettingError, warn
from .formats.chunks import Mapper, Source
from .formats.csv import describe_blank_rows
from .formats.memory import is_matrix
from .formats.sources import list_columns, open_sources, rename
from .index import Scanner, TableIndex, index_table
from .schema.column_format import MISSING_WORDS, PLAIN, fold_name
from .schema.kinds import Kind
from .schema.label_stats import TargetColumns
from .schema.schema import Column, Schema
from .schema.type_inference import settle
from .shards.batch import matrix_column_name
from .shards.sparse import is_scipy_sparse

_ROLES = "label", "weight", "offset", "query"
#: These can be several columns.
_PLURAL_ROLES = "label", "offset"


def is_array_name(name: str) -> bool:
    """Whether this is what an array was called, such as <label> or <offset 2>."""
    return name.startswith(tuple(f"<{role}" for role in _ROLES)) and name.endswith(">")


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

    def to_roles(self, labels: Sequence[Column]) -> TargetColumns:
        weight, query = (next(iter(self.names[role]), None) for role in ("weight", "query"))
        return TargetColumns(tuple(labels), weight, self.names["offset"], query)

    def index(
        self,
        sources: Sequence[Source],
        features: Sequence[str],
        scanner: Scanner,
        sighted: Callable[[Source], Sequence[str]] | None = None,
    ) -> TableIndex:
        """Index the features and these columns, and attach those that are arrays."""
        index = index_table(sources, [*self.stored, *features], scanner, sighted)
        for name, values in self.arrays.items():
            index = index.attach(name, values)
        return index


@dataclass(frozen=True, eq=False)
class TableSpec:
    """A table as the user gave it. Each role is a column's name, an array or None."""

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
        for keyword in "ignore", "categorical":
            listed = getattr(self, keyword)
            try:
                columns = () if listed is None else (listed,) if isinstance(listed, str) else listed
                object.__setattr__(self, keyword, tuple(columns))
            except TypeError:
                raise SettingError(f"{keyword} must be a list of columns, not {listed!r}") from None
        if hasattr(self.label, "family") and not hasattr(self.label, "__len__"):
            raise SettingError("label is a model's settings; pass those as model=...")
        for role in _ROLES:
            if (value := getattr(self, role)) is None or isinstance(value, str):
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
        return any(not isinstance(getattr(self, role), str | ColumnNames | None) for role in _ROLES)

    def list_names(self) -> list[str]:
        """Return the roles' columns that are sure to be given by name."""
        values = [getattr(self, role) for role in _ROLES]
        lists = [
            [v] if isinstance(v, str) else v for v in values if isinstance(v, str | ColumnNames)
        ]
        return [name for names in lists for name in names]

    def cast(self, columns: Sequence[str]) -> ColumnRoles:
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
        cast = ColumnRoles(names, arrays)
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
    table: TableSpec,
    schema: Schema,
    mapper: Mapper,
    name: str,
    others: Sequence[str],
    keep_order: bool = True,
) -> list[Source]:
    """Open a later table. Its columns are matched by name, and an array's by position."""
    data, features = table.data, [feature.name for feature in schema.features]
    columns = (
        _name_positions(schema, data.shape[1], f"{name} is an array") if is_matrix(data) else None
    )
    sources = open_sources(
        data,
        mapper,
        name=name,
        keep_order=keep_order,
        matrix_columns=columns,
        wanted=[*features, *table.list_names(), *(n for n in others if not is_array_name(n))],
    )
    for i, source in enumerate(sources):
        if source.is_positional and source.chunks:
            own = [column for column in source.columns if column not in source.constants]
            names = _name_positions(schema, len(own), f"{source.name} is a file with no header")
            sources[i] = rename(source, dict(zip(own, names, strict=True)))
    return sources


def _name_positions(schema: Schema, width: int, what: str) -> list[str]:
    features = [feature.name for feature in schema.features]
    if width == schema.matrix_width:
        return [matrix_column_name(position) for position in range(width)]
    if width != len(features):
        raise DataError(
            f"{what} of {width} columns, but the model has {len(features)} features: "
            f"{', '.join(features[:10])}{', ...' * (len(features) > 10)}"
            + "; name its columns with Files(names=[...]) (--names)"
            * what.endswith("header")
        )
    return features


def _index_as_trained(
    sources: Sequence[Source],
    cast: ColumnRoles,
    others: Sequence[str],
    schema: Schema,
    scanner: Scanner,
    known: TableIndex | None = None,
) -> TableIndex:
    """Index a later table. Evidence is gathered only where training's spellings may not do.

    If an index of these columns is `known`, the evidence is taken from that.
    """
    target, trained = schema.target, dict(schema.spellings)
    kinds = dict.fromkeys(cast.stored, Kind.NUMBER) | {f.name: f.kind for f in schema.features}
    kinds |= dict.fromkeys(cast.names["query"], Kind.TEXT)
    for name, label in zip(cast.names["label"], target.labels, strict=False):
        if name not in cast.arrays:
            kinds[name], trained[name] = label.kind, trained.get(label.name, PLAIN)
            if trained[name].missing is None and not set(MISSING_WORDS).isdisjoint(target.classes):
                words = tuple(word for word in MISSING_WORDS if word not in target.classes)
                trained[name] = replace(trained[name], missing=words)
    has_commas = any(own.decimal == "," or own.is_grouped for own in trained.values())

    def choose(source: Source) -> list[str]:
        if source.is_plain and not has_commas:
            return []
        is_text = source.format in ("csv", "jsonl")
        doubtful = (Kind.NUMBER, Kind.TIME) if is_text else (Kind.TIME,)
        return [name for name, kind in kinds.items() if kind in doubtful]

    if known is None:
        index = cast.index(sources, others, scanner, choose)
        evidence = index.sightings
    else:
        index, chosen = known, {source.name: set(choose(source)) for source in sources}
        evidence = {
            name: [seen for seen in known.sightings[name] if name in chosen[seen.source]]
            for name in (*cast.stored, *others)
        }
    return index.spell(settle(index.sources, evidence, kinds, trained))


def index_for_scoring(
    table: TableSpec, schema: Schema, scanner: Scanner, carried: Sequence[str] = ()
) -> tuple[TableIndex, tuple[str, ...]]:
    """Index a table to predict, with the columns `carried`. Also return its offsets' names."""
    sources = open_for_schema(table, schema, scanner.map, "the table", [*schema.offsets, *carried])
    cast = _recast(table, {"offset": schema.offsets}, list_columns(sources), "the table")
    names, stored = dict.fromkeys([*(f.name for f in schema.features), *carried]), cast.stored
    index = _index_as_trained(sources, cast, [n for n in names if n not in stored], schema, scanner)
    for warning in index.list_guesses():
        warn(warning)
    if index.n_blank:  # They get no predictions, which shifts those of the later lines.
        warn(describe_blank_rows(index.n_blank))
    return index, cast.names["offset"]


def index_for_schema(
    table: TableSpec,
    schema: Schema,
    scanner: Scanner,
    name: str,
    *,
    keep_order: bool = True,
    known: TableIndex | None = None,
) -> tuple[TableIndex, TargetColumns]:
    """Index a table to measure a model on.

    Unless they are given, each role is played by the columns that played it in training. Only the
    weight may be absent. A `known` index, for which `covers_schema` holds, saves reading the table.
    """
    target = schema.target
    trained = {
        "label": tuple(label.name for label in target.labels),
        "offset": schema.offsets,
        "query": () if schema.query is None else (schema.query,),
    }
    others = [*itertools.chain(*trained.values()), *filter(None, [schema.weight])]
    sources = (
        known.sources
        if known
        else open_for_schema(table, schema, scanner.map, name, others, keep_order)
    )
    columns = list_columns(sources)
    if table.weight is None and schema.weight in columns:
        table = replace(table, weight=schema.weight)
    cast = _recast(table, trained, columns, name)
    index = _index_as_trained(
        sources, cast, [f.name for f in schema.features], schema, scanner, known
    )
    labels = map(Column, cast.names["label"], (label.kind for label in target.labels))
    return index, cast.to_roles(list(labels))


def covers_schema(index: TableIndex, table: TableSpec, schema: Schema) -> bool:
    """Whether a table's own index has, by the same names, all that this model reads of it."""
    if any(source.is_positional or source.format == "memory" for source in index.sources):
        return False  # Their columns may be matched by position.
    labels = [label.name for label in schema.target.labels] if table.label is None else []
    offsets = schema.offsets if table.offset is None else ()
    weight = schema.weight if table.weight is None else None
    query = schema.query if table.query is None else None
    # The weight may be absent, or be there under a name that differs in case.
    if weight and fold_name(weight) not in map(fold_name, list_columns(index.sources)):
        weight = None
    names = [*(f.name for f in schema.features), *labels, *offsets, *table.list_names()]
    return all(name in index.sightings for name in [*names, *filter(None, [weight, query])])


def _recast(
    table: TableSpec, trained: Mapping[str, tuple[str, ...]], columns: Sequence[str], name: str
) -> ColumnRoles:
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
    return ColumnRoles(names, cast.arrays)
