"""The driver's side of loading: from the user's tables to a schema and surveyed shards.

The driver sees headers, row counts, vocabularies and classes. It never sees a file's rows.
"""

import itertools
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..core.errors import DataError, SettingError, list_choices
from ..core.tensors import hash_table
from ..tables.account import Account
from ..tables.digests import ROLES
from ..tables.index import TableIndex
from ..tables.kinds import Kind, decide_kind
from ..tables.labelled import Cast, Labelled, index_for_schema, is_array_name
from ..tables.memory import is_matrix
from ..tables.schema import Column, Schema
from ..tables.settling import settle, summarize
from ..tables.sources import list_columns, open_sources, with_rows
from ..tables.spellings import Spelling
from ..tables.survey import (
    Roles,
    Survey,
    choose_target,
    group_spellings,
    make_feature,
    merge_surveys,
)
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
    else:  # New rounds can learn from a column that was empty.
        kept = {name: own for name, own in schema.spellings.items() if not own.is_empty}
        schema = replace(schema, spellings=kept)
    for part, table in tables.items():
        if table is not None and part not in parts:
            if parts and table.differs_only_in_rows(inputs.train):
                index, roles, _ = parts["train"]
                roles = replace(roles, categorical=(), target=schema.target, rows=table.rows)
            else:
                index, roles = index_for_schema(table, schema, job.map, _TABLE_NAMES[part])
            if part == "train":
                _check_lists(inputs, schema, list_columns(index.sources))
                schema = _adopt_roles(schema, roles)
            roles = replace(roles, drop_missing_labels=inputs.drop_missing_labels)
            surveys[part] = _survey(job, part, index, roles, report)
            parts[part] = index, roles, surveys[part].n_rows
    return Tables(schema, surveys["train"], parts)


def _check_lists(inputs: Inputs, schema: Schema, columns: Sequence[str]) -> None:
    """A model that is continued keeps its features, so `ignore` and `categorical` must agree."""
    ignored = _resolve("ignore", inputs.ignore, columns)
    categorical = _resolve("categorical", inputs.categorical, columns)
    for feature in schema.features:
        if feature.name in ignored:
            raise SettingError(f"ignore lists {feature.name!r}, which is a feature of init_model")
        if feature.name in categorical and not feature.kind.is_categorical:
            raise SettingError(
                f"categorical lists {feature.name!r}, which init_model reads as a {feature.kind}"
            )


def _adopt_roles(schema: Schema, roles: Roles) -> Schema:
    """Return a continued model's schema, with the labels and so on that it is trained on now."""
    taken = {*(label.name for label in roles.labels), roles.weight, *roles.offsets, roles.query}
    if clash := next((own.name for own in schema.features if own.name in taken), None):
        raise SettingError(f"{clash!r} is a feature of init_model, so it can have no other role")
    spellings = dict(schema.spellings)
    for before, now in zip(schema.target.labels, roles.labels, strict=True):
        if before.name in spellings:
            spellings[now.name] = spellings.pop(before.name)
    return replace(
        schema,
        target=replace(schema.target, label=roles.labels[0], more_labels=roles.labels[1:]),
        weight=_name_weight(roles),
        offsets=roles.offsets,
        query=roles.query,
        spellings=spellings,
    )


def _name_weight(roles: Roles) -> str | None:
    return None if roles.weight is None or is_array_name(roles.weight) else roles.weight


def _learn_schema(
    job: JobCalls, inputs: Inputs, objective: str, report: Report
) -> tuple[Schema, TableIndex, Roles, Survey]:
    train = inputs.train
    listed = [name for name in (*inputs.ignore, *inputs.categorical) if isinstance(name, str)]
    wanted = [*train.list_names(), *listed]
    sources = open_sources(train.data, job.map, keep_order=train.has_arrays, wanted=wanted)
    columns = list_columns(sources)
    if not columns:
        raise DataError(f"{sources[0].name} is empty")
    cast, ignored = train.cast(columns), _resolve("ignore", inputs.ignore, columns)
    categorical, stored = _resolve("categorical", inputs.categorical, columns), set(cast.stored)
    spare = {n: what for s in sources for n, what in s.spare.items() if n not in categorical}
    unused = spare | dict.fromkeys(ignored, "")
    unused = {name: unused[name] for name in columns if name in unused and name not in stored}
    names = [name for name in columns if name not in unused and name not in stored]
    index = cast.index(sources, names, job.map)
    if not index.n_rows:
        raise DataError(f"{sources[0].name} has no rows")
    if not names:
        raise DataError("no column is left to be a feature")
    _warn_of_leaks(train, cast, names, report)
    _warn_if_densified(index, categorical.intersection(names), report)

    labels, features = (
        [_decide_column(name, index, name in categorical, is_label, report) for name in own]
        for own, is_label in ((cast.names["label"], True), (names, False))
    )
    kinds = dict.fromkeys(stored, Kind.NUMBER) | dict.fromkeys(cast.names["query"], Kind.TEXT)
    kinds |= {own.name: own.kind for own in (*labels, *features) if own.name not in cast.arrays}
    spellings = settle(index.sources, index.sightings, kinds, {})
    index = index.spell(spellings)
    roles = replace(
        cast.to_roles(labels, objective),
        drop_missing_labels=inputs.drop_missing_labels,
        categorical=tuple(column for column in features if column.kind.is_categorical),
        rows=train.rows,
    )
    survey = _survey(job, "train", index, roles, report)
    floats = any(sighting.floats for sighting in index.sightings[labels[0].name])
    classes = _merge_classes(labels[0], index, survey, labels[0].name in categorical, report)
    empty = [name for name in names if not index.sightings[name] and name not in categorical]
    is_positional = is_matrix(train.data) or all(s.is_positional for s in with_rows(sources))
    schema = Schema(
        tuple(make_feature(column, survey, index.sightings[column.name]) for column in features),
        choose_target(labels, objective, classes, floats=floats),
        _name_weight(roles),
        len(columns) - len(sources[0].constants) if is_positional else None,
        roles.offsets,
        roles.query,
        summarize(spellings) | dict.fromkeys(empty, Spelling(is_empty=True)),
    )
    account = Account(schema, index, survey, spellings, unused)
    report.event("columns", **account.to_json())
    report.say(account.to_text())
    for warning in account.list_warnings():
        report.warn(warning)
    # The evidence has served, and the index is kept for as long as the job runs.
    return schema, replace(index, sources=()), roles, survey


def _merge_classes(
    label: Column, index: TableIndex, survey: Survey, is_declared: bool, report: Report
) -> set[str | float] | None:
    """Return the distinct labels. Yes and YES in a text file are one, as are 0.1 in two widths."""
    if survey.labels is None:
        return None
    sightings = index.sightings[label.name]
    if label.kind is Kind.TEXT:
        merges = not is_declared and any(seen.row is not None for seen in sightings)
    else:
        merges = len({seen.value == "float" for seen in sightings}) > 1
    if not merges:
        return set(survey.labels)
    groups = group_spellings(survey.labels)
    if label.kind is Kind.TEXT and (merged := sorted(own for own in groups if len(own) > 1)):
        shown = "; ".join(" and ".join(map(repr, own)) for own in merged[:3])
        report.warn(
            f"classes of {label.name!r} that differ only in letter case or spaces are merged: "
            f"{shown}. categorical=[{label.name!r}] (--categorical) keeps them apart"
        )
    return {own[0] for own in groups}


def _warn_if_densified(index: TableIndex, categorical: Set[str], report: Report) -> None:
    if categorical and any(getattr(piece.chunk, "is_sparse", False) for piece in index.pieces):
        report.warn(
            f"with a categorical column such as {min(categorical)!r}, a sparse table is binned as "
            "a dense one, which takes a byte or more for every cell"
        )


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
