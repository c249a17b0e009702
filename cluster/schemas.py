"""Deciding a model's schema: from the training table, or from a model that is continued."""

from collections.abc import Sequence, Set
from dataclasses import replace

from ..core.errors import DataError, SettingError
from ..tables.formats.memory import is_matrix
from ..tables.formats.sources import list_columns, open_sources, with_rows
from ..tables.index import TableIndex
from ..tables.labelled import ColumnRoles, Labelled, is_array_name
from ..tables.schema.column_format import ColumnFormat
from ..tables.schema.kinds import Kind, decide_kind
from ..tables.schema.label_stats import (
    LabelStats,
    TargetColumns,
    choose_target,
    group_spellings,
    make_feature,
)
from ..tables.schema.schema import Column, Schema
from ..tables.schema.summary import SchemaSummary
from ..tables.schema.type_inference import settle, summarize
from .events import EventLogger
from .training_data import TrainingData, resolve_columns, survey_table
from .worker_group import JobCalls


def learn_schema(
    job: JobCalls, inputs: TrainingData, objective: str, report: EventLogger
) -> tuple[Schema, TableIndex, TargetColumns, LabelStats]:
    train = inputs.train
    listed = [name for name in (*inputs.ignore, *inputs.categorical) if isinstance(name, str)]
    wanted = [*train.list_names(), *listed]
    sources = open_sources(train.data, job.map, keep_order=train.has_arrays, wanted=wanted)
    columns = list_columns(sources)
    if not columns:
        raise DataError(f"{sources[0].name} is empty")
    cast, ignored = train.cast(columns), resolve_columns("ignore", inputs.ignore, columns)
    categorical = resolve_columns("categorical", inputs.categorical, columns)
    stored = set(cast.stored)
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
    survey = survey_table(job, "train", index, roles, report)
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
        summarize(spellings) | dict.fromkeys(empty, ColumnFormat(is_empty=True)),
    )
    account = SchemaSummary(schema, index, survey, spellings, unused)
    report.event("columns", **account.to_json())
    report.say(account.to_text())
    for warning in account.list_warnings():
        report.warn(warning)
    # The evidence has served, and the index is kept for as long as the job runs.
    return schema, replace(index, sources=()), roles, survey


def _merge_classes(
    label: Column, index: TableIndex, survey: LabelStats, is_declared: bool, report: EventLogger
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


def _warn_if_densified(index: TableIndex, categorical: Set[str], report: EventLogger) -> None:
    if categorical and any(getattr(piece.chunk, "is_sparse", False) for piece in index.pieces):
        report.warn(
            f"with a categorical column such as {min(categorical)!r}, a sparse table is binned as "
            "a dense one, which takes a byte or more for every cell"
        )


def _warn_of_leaks(
    train: Labelled, cast: ColumnRoles, features: Sequence[str], report: EventLogger
) -> None:
    """Labels that were cut out of a data frame may still be in it."""
    sources = getattr(train.label, "columns", [getattr(train.label, "name", None)])
    for source in sources if cast.arrays else ():
        if isinstance(source, str) and source in features:
            report.warn(
                f"the labels come from a column called {source!r}, which is also a feature; pass "
                f"label={source!r}, or ignore=[{source!r}]"
            )


def _decide_column(
    name: str, index: TableIndex, categorical: bool, is_label: bool, report: EventLogger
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


def check_lists(inputs: TrainingData, schema: Schema, columns: Sequence[str]) -> None:
    """A model that is continued keeps its features, so `ignore` and `categorical` must agree."""
    ignored = resolve_columns("ignore", inputs.ignore, columns)
    categorical = resolve_columns("categorical", inputs.categorical, columns)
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


def _name_weight(roles: TargetColumns) -> str | None:
    return None if roles.weight is None or is_array_name(roles.weight) else roles.weight
