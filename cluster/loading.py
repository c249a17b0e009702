"""The driver's side of loading: from the user's tables to a schema and surveyed shards.

The driver sees headers, row counts, vocabularies and classes. It never sees a file's rows.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..core.errors import DataError, SettingError, list_choices
from ..core.tensors import hash_table
from ..tables.digests import ROLES
from ..tables.index import TableIndex, list_columns, open_sources
from ..tables.kinds import Kind, decide_kind
from ..tables.labelled import Cast, Labelled, index_for_schema, is_array_name
from ..tables.memory import is_matrix
from ..tables.schema import Column, Schema
from ..tables.survey import Roles, Survey, choose_target, make_feature, merge_surveys
from .crew import JobCalls
from .report import Report

_TABLE_NAMES = {"train": "the training table", "valid": "the validation table"}


@dataclass(frozen=True)
class Inputs:
    train: Labelled
    valid: Labelled | None = None
    ignore: Sequence[str | int] = ()
    categorical: Sequence[str | int] = ()
    drop_missing_labels: bool = False
    #: That of a model to go on from. The training table is then read by it too.
    schema: Schema | None = None


@dataclass(frozen=True)
class Tables:
    """All that the driver knows of the data, which is enough to give any workers their shards."""

    schema: Schema
    #: The training table's.
    survey: Survey
    #: For "train" and any "valid": the index, the roles, and the number of rows that count.
    parts: Mapping[str, tuple[TableIndex, Roles, int]]

    def hand_out(self, job: JobCalls) -> None:
        """Give a shard to each rank that does not hold its own from an earlier attempt."""
        for part, (index, roles, n_rows) in self.parts.items():
            held, lighter = job.all("count_rows", part), replace(roles, categorical=())
            pieces = [index.shard(r, job.size) if n is None else None for r, n in enumerate(held)]
            job.each("survey", [(part, own, lighter) for own in pieces])
            if (found := sum(job.all("count_rows", part))) != n_rows:
                raise DataError(
                    f"{_TABLE_NAMES[part]} has changed while the job ran: it had {n_rows:,} rows, "
                    f"and has {found:,}"
                )

    def identify(self, job: JobCalls) -> dict[str, Any]:
        """Return what a checkpoint compares. It takes one more pass over the data."""
        schema, target = self.schema, self.schema.target
        identity: dict[str, Any] = {
            "the objective": target.objective,
            "the classes": target.classes,
        }
        names = [*(f"column {f.name!r}" for f in schema.features), *ROLES]
        words = [
            f.vocabulary and hash_table(pa.table([f.vocabulary], [""])) for f in schema.features
        ]
        for part, (_, _, n_rows) in self.parts.items():
            firsts = np.cumsum([0, *job.all("count_rows", part)])[:-1].tolist()
            sums = np.sum(job.each("digest", [(part, schema, first) for first in firsts]), axis=0)
            identity[f"the number of rows of {_TABLE_NAMES[part]}"] = n_rows
            for name, total, own in itertools.zip_longest(names, sums.tolist(), words):
                identity[f"{name} of {_TABLE_NAMES[part]}"] = {"hash": [total, own or None]}
        return identity | {"the order of the features": {"hash": names}}


def load_tables(
    job: JobCalls, inputs: Inputs, objective: str, quantiles: Sequence[float], report: Report
) -> Tables:
    """Leave a surveyed shard of each table on each rank."""
    tables = {"train": inputs.train, "valid": inputs.valid}
    parts: dict[str, tuple[TableIndex, Roles, int]] = {}
    surveys = {}
    if (schema := inputs.schema) is None:
        schema, index, roles, surveys["train"] = _learn_schema(job, inputs, objective, report)
        target = replace(schema.target, quantiles=tuple(quantiles) * (objective == "quantile"))
        schema = replace(schema, target=target)
        if len(schema.offsets) not in (0, 1, target.n_outputs):
            raise SettingError(
                f"there are {len(schema.offsets)} offsets for {target.n_outputs} output(s); give "
                "one for all, or one for each"
            )
        parts["train"] = index, roles, surveys["train"].n_rows
    for part, table in tables.items():
        if table is not None and part not in parts:
            if parts and table.differs_only_in_rows(inputs.train):
                index, roles, _ = parts["train"]
                roles = replace(roles, categorical=(), target=schema.target, rows=table.rows)
            else:
                index, roles = index_for_schema(table, schema, job.map, _TABLE_NAMES[part])
            roles = replace(roles, drop_missing_labels=inputs.drop_missing_labels)
            surveys[part] = _survey(job, part, index, roles, report)
            parts[part] = index, roles, surveys[part].n_rows
    return Tables(schema, surveys["train"], parts)


def _learn_schema(
    job: JobCalls, inputs: Inputs, objective: str, report: Report
) -> tuple[Schema, TableIndex, Roles, Survey]:
    train = inputs.train
    sources = open_sources(train.data, job.map, keep_order=train.has_arrays)
    for note in dict.fromkeys(note for source in sources for note in source.notes):
        report.warn(note)
    columns = list_columns(sources)
    if not columns:
        raise DataError(f"{sources[0].name} is empty")
    cast, ignored = train.cast(columns), _resolve("ignore", inputs.ignore, columns)
    categorical = _resolve("categorical", inputs.categorical, columns)
    others = {*ignored, *cast.stored}
    names = [name for name in columns if name not in others]
    index = cast.index(sources, names, job.map, sight=True)
    if not index.n_rows:
        raise DataError(f"{sources[0].name} has no rows")
    if not names:
        raise DataError("no column is left to be a feature")
    _warn_of_leaks(train, cast, names, report)

    labels, features = (
        [_decide_column(name, index, name in categorical, is_label, report) for name in listed]
        for listed, is_label in ((cast.names["label"], True), (names, False))
    )
    roles = replace(
        cast.to_roles(labels, objective),
        drop_missing_labels=inputs.drop_missing_labels,
        categorical=tuple(column for column in features if column.kind.is_categorical),
        rows=train.rows,
    )
    survey = _survey(job, "train", index, roles, report)
    floats = any(sighting.floats for sighting in index.sightings[labels[0].name])
    schema = Schema(
        tuple(make_feature(column, survey, index.sightings[column.name]) for column in features),
        choose_target(labels, objective, survey, floats=floats),
        None if roles.weight is None or is_array_name(roles.weight) else roles.weight,
        len(columns) if is_matrix(train.data) else None,
        roles.offsets,
        roles.query,
    )
    return schema, index, roles, survey


def _warn_of_leaks(train: Labelled, cast: Cast, features: Sequence[str], report: Report) -> None:
    """Labels that were cut out of a data frame may still be in it."""
    sources = getattr(train.label, "columns", [getattr(train.label, "name", None)])
    for source in sources if cast.arrays else ():
        if isinstance(source, str) and source in features:
            report.warn(
                f"the labels come from a column called {source!r}, which is also a feature; pass "
                f"label={source!r}, or ignore=[{source!r}]"
            )


def _decide_column(
    name: str, index: TableIndex, categorical: bool, is_label: bool, report: Report
) -> Column:
    sightings = index.sightings[name]
    kind = decide_kind(name, sightings, categorical=categorical, is_label=is_label)
    numbers = [sighting for sighting in sightings if sighting.kind is Kind.NUMBER]
    if kind is Kind.TEXT and numbers and not categorical:
        report.warn(
            f"column {name!r} is read as categories, since most of its values are words; but "
            f"{sum(sighting.count for sighting in numbers):,} are numbers, such as the "
            f"{numbers[0].describe()}. categorical=[{name!r}] confirms this"
        )
    return Column(name, kind)


def _resolve(keyword: str, listed: Sequence[Any], columns: Sequence[str]) -> set[str]:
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


def _survey(job: JobCalls, part: str, index: TableIndex, roles: Roles, report: Report) -> Survey:
    shards = [(part, index.shard(rank, job.size), roles) for rank in range(job.size)]
    survey = merge_surveys(job.each("survey", shards))
    chosen = " (the rows chosen for it)" * (roles.rows is not None)
    for warning in survey.review(_TABLE_NAMES[part] + chosen):
        report.warn(warning)
    return survey
