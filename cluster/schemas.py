"""Deciding a model's schema: from the training table, or from a model that is continued."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.errors import DataError, SettingError, list_choices
from ..core.events import EventLogger
from ..core.settings import ObjectiveSettings
from ..objectives.registry import choose_target, find_objective
from ..tables.formats.memory import is_matrix
from ..tables.formats.sources import list_columns, open_sources, with_rows
from ..tables.index import Scanner, TableIndex, index_table
from ..tables.leaks import find_label_copies
from ..tables.schema.classes import are_text, describe_merged_numbers, merge_classes
from ..tables.schema.column_format import ColumnFormat
from ..tables.schema.kinds import Kind, infer_kind
from ..tables.schema.label_stats import LabelStats, TargetColumns
from ..tables.schema.schema import Column, Schema
from ..tables.schema.summary import SchemaSummary
from ..tables.schema.type_inference import SourceFormats, infer_formats, merge_formats
from ..tables.schema.vocabulary import make_feature, refuse_quantities
from ..tables.shards.sparse import is_scipy_sparse
from ..tables.table_spec import TableSpec, is_array_name


class OpenedTable:
    """A table that is indexed by its own columns, and from which a model's schema can be learned.

    Making one reads the table. The columns are typed when that is first needed, since a validation
    table takes its types from the training table.
    """

    def __init__(self, table: TableSpec, scanner: Scanner) -> None:
        listed = [name for name in (*table.ignore, *table.categorical) if isinstance(name, str)]
        wanted = [*table.list_names(), *listed]
        sources = open_sources(table.data, scanner.map, keep_order=table.has_arrays, wanted=wanted)
        columns = list_columns(sources)
        if not columns:
            raise DataError(f"{sources[0].name} is empty")
        self._table, self.roles = table, table.assign_roles(columns)
        ignored = resolve_columns("ignore", table.ignore, columns)
        self._categorical = categorical = resolve_columns("categorical", table.categorical, columns)
        non_features = {
            n: what for s in sources for n, what in s.non_features.items() if n not in categorical
        }
        unused, stored = non_features | dict.fromkeys(ignored, ""), set(self.roles.stored)
        #: The columns that are not read, each with the reason.
        self._unused = {n: unused[n] for n in columns if n in unused and n not in stored}
        self.feature_names = [n for n in columns if n not in unused and n not in stored]
        self.index = self.roles.index(sources, self.feature_names, scanner)
        if not self.index.n_rows:
            raise DataError(f"{sources[0].name} has no rows")
        evidence = (seen for name in self.roles.names["label"] for seen in self.index.stats[name])
        #: Whether a label is tensors or lists, which a network can read as its input too.
        self.has_nested_label = any(seen.kind in (Kind.TENSOR, Kind.OTHER) for seen in evidence)
        if not self.feature_names and not self.has_nested_label:
            raise DataError("no column is left to be a feature")
        is_positional = is_matrix(table.data) or all(s.is_positional for s in with_rows(sources))
        self._matrix_width = len(columns) - len(sources[0].constants) if is_positional else None
        self._label_copies = self._find_label_copies()
        self._unused |= dict.fromkeys(self._label_copies, "the labels")
        self.feature_names = [name for name in self.feature_names if name not in self._unused]

    def _find_label_copies(self) -> list[str]:
        """Of an array, only the last column is searched: that is where a label is kept."""
        arrays = [name for name in self.roles.names["label"] if name in self.roles.arrays]
        names = self.feature_names
        if not arrays or len(names) <= len(arrays) or is_scipy_sparse(self._table.data):
            return []
        candidates = names[-len(arrays) :] if is_matrix(self._table.data) else names
        copies = find_label_copies(self.index, self._table.label, arrays, candidates)
        return copies if len(copies) < len(names) else []

    @functools.cached_property
    def target_columns(self) -> TargetColumns:
        """The columns that `Shard.scan_labels` reads of a training table."""
        categorical = tuple(column for column in self._features if column.kind.is_categorical)
        return replace(self.roles.to_target_columns(self._labels), categorical=categorical)

    @functools.cached_property
    def typed_index(self) -> TableIndex:
        """The index whose pieces read each column in its inferred format."""
        return self.index.with_formats(self._formats)

    def list_warnings(self) -> Iterator[str]:
        """Yield what is doubtful about the columns of a training table."""
        for name in self._label_copies:
            yield f"the column {name!r} holds the labels, so it is left out of the features"
        categorical = self._categorical.intersection(self.feature_names)
        if categorical and any(piece.is_sparse for piece in self.index.pieces):
            yield (
                f"with a categorical column such as {min(categorical)!r}, a sparse table is binned "
                "as a dense one, which takes a byte or more for every cell"
            )

    def index_column(self, name: str, scanner: Scanner) -> tuple[TableIndex, Column]:
        """Return an index of one more column, of the same rows, and that column's kind."""
        sources = self.index.sources
        resolve_columns("by", [name], list_columns(sources))
        index = index_table(sources, [name], scanner)
        is_declared = name in self._categorical
        kind = infer_kind(name, index.stats[name], categorical=is_declared)
        formats = infer_formats(index.sources, index.stats, {name: kind}, {})
        return index.with_formats(formats), Column(name, kind)

    def find_column(self, name: str | None) -> Column | None:
        """Return a feature or a label of `typed_index`. None stands for the first label."""
        columns = *self._labels, *self._features
        return next((column for column in columns if name in (None, column.name)), None)

    def retype_label(self, label_stats: LabelStats, settings: ObjectiveSettings) -> Column | None:
        """Return the label as text, if it names classes that would be merged as numbers."""
        label, name = self._labels[0], settings.objective_name
        if name == "auto":
            classifies = label.kind is Kind.CODE or len(label_stats.labels or ()) <= 2
        else:
            classifies = find_objective(name).classifies
        is_text = classifies and len(self._labels) == 1 and are_text(label_stats)
        return replace(label, kind=Kind.TEXT) if is_text else None

    def learn_schema(
        self,
        columns: TargetColumns,
        label_stats: LabelStats,
        settings: ObjectiveSettings,
        logger: EventLogger,
    ) -> Schema:
        """Return the schema of a model that trains on rows with these stats, and report it."""
        label, evidence = columns.labels[0], self.index.stats
        is_declared = label.name in self._categorical
        classes = merge_classes(label, evidence[label.name], label_stats, is_declared, logger.warn)
        features = tuple(make_feature(f, label_stats, evidence[f.name]) for f in self._features)
        for feature in features:
            if feature.name not in self._categorical:
                refuse_quantities(feature, evidence[feature.name])
        is_float = any(stat.floats for stat in evidence[label.name])
        empty = [n for n in self.feature_names if not evidence[n] and n not in self._categorical]
        schema = Schema(
            features=features,
            target=choose_target(columns.labels, settings, classes, is_float=is_float),
            weight=_name_weight(columns),
            matrix_width=self._matrix_width,
            offsets=columns.offsets,
            query=columns.query,
            column_formats=merge_formats(self._formats)
            | dict.fromkeys(empty, ColumnFormat(is_empty=True)),
        )
        summary = SchemaSummary(schema, self.typed_index, label_stats, self._formats, self._unused)
        logger.event("columns", **summary.to_json())
        logger.say(summary.to_text())
        for warning in summary.list_warnings():
            logger.warn(warning)
        if schema.target.classes and (merged := describe_merged_numbers(label, label_stats)):
            logger.warn(merged)
        if len(schema.offsets) not in (0, 1, n_outputs := schema.target.n_outputs):
            raise SettingError(
                f"there are {len(schema.offsets)} offsets for {n_outputs} output(s); give one for "
                "all, or one for each"
            )
        return schema

    @functools.cached_property
    def _labels(self) -> list[Column]:
        return [self.infer_column(name, is_label=True) for name in self.roles.names["label"]]

    @functools.cached_property
    def _features(self) -> list[Column]:
        return [self.infer_column(name, is_label=False) for name in self.feature_names]

    @functools.cached_property
    def _formats(self) -> SourceFormats:
        roles, columns = self.roles, (*self._labels, *self._features)
        kinds = dict.fromkeys(roles.stored, Kind.NUMBER)
        kinds |= dict.fromkeys(roles.names["query"], Kind.TEXT)
        kinds |= {column.name: column.kind for column in columns if column.name not in roles.arrays}
        return infer_formats(self.index.sources, self.index.stats, kinds, {})

    def infer_column(self, name: str, *, is_label: bool) -> Column:
        evidence, is_declared = self.index.stats[name], name in self._categorical
        return Column(name, infer_kind(name, evidence, categorical=is_declared, is_label=is_label))


def resolve_columns(keyword: str, listed: Sequence[Any], columns: Sequence[str]) -> set[str]:
    """Return the columns that are listed by name or by position."""
    names = set()
    for entry in listed:
        if isinstance(entry, bool) or not isinstance(entry, str | int | np.integer):
            raise SettingError(f"{keyword} must list names or positions of columns, not {entry!r}")
        if not isinstance(entry, str) and 0 <= entry < len(columns):
            position, entry = str(entry), columns[int(entry)]
            if position in columns and position != entry:
                raise SettingError(
                    f"{keyword} lists {position}, which is the position of column {entry!r} and "
                    "the name of another; give the name, as a string"
                )
        if entry not in columns:
            hint = list_choices(str(entry), columns)
            raise SettingError(f"{keyword} lists {entry!r}, which is not a column; {hint}")
        names.add(entry)
    return names


def check_column_lists(table: TableSpec, schema: Schema, columns: Sequence[str]) -> None:
    """Refuse an `ignore` or `categorical` that disagrees with the features of `init_model`."""
    ignored = resolve_columns("ignore", table.ignore, columns)
    categorical = resolve_columns("categorical", table.categorical, columns)
    for feature in schema.features:
        if feature.name in ignored:
            raise SettingError(f"ignore lists {feature.name!r}, which is a feature of init_model")
        if feature.name in categorical and not feature.kind.is_categorical:
            raise SettingError(
                f"categorical lists {feature.name!r}, which init_model reads as a {feature.kind}"
            )


def adopt_roles(schema: Schema, roles: TargetColumns) -> Schema:
    """Return a continued model's schema, with the labels and so on that it is trained on now."""
    taken = {*(label.name for label in roles.labels), roles.weight, *roles.offsets, roles.query}
    if clash := next((f.name for f in schema.features if f.name in taken), None):
        raise SettingError(f"{clash!r} is a feature of init_model, so it can have no other role")
    column_formats = dict(schema.column_formats)
    for before, now in zip(schema.target.labels, roles.labels, strict=True):
        if before.name in column_formats:
            column_formats[now.name] = column_formats.pop(before.name)
    return replace(
        schema,
        target=replace(schema.target, label=roles.labels[0], more_labels=roles.labels[1:]),
        weight=_name_weight(roles),
        offsets=roles.offsets,
        query=roles.query,
        column_formats=column_formats,
    )


def _name_weight(roles: TargetColumns) -> str | None:
    return None if roles.weight is None or is_array_name(roles.weight) else roles.weight
