"""Reading a later table, to validate on or to predict, by the schema of a model."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real

from ..core.errors import DataError, SettingError, warn
from .formats.chunks import Mapper, Source
from .formats.memory import is_matrix
from .formats.read_options import name_option
from .formats.sources import list_columns, match_names, open_sources, rename
from .index import Scanner, TableIndex
from .schema.column_format import MISSING_WORDS, PLAIN, fold_name
from .schema.kinds import Kind
from .schema.label_stats import TargetColumns
from .schema.schema import NO_LABEL, OWN_LOSS, Column, Schema
from .schema.type_inference import infer_formats
from .shards.batch import matrix_column_name
from .table_spec import ROLES, ColumnRoles, TableSpec, is_array_name


def _open_for_schema(
    table: TableSpec, schema: Schema, mapper: Mapper, name: str, others: list[str], keep_order: bool
) -> list[Source]:
    """Open a later table. Its columns are matched by name, and an array's by position."""
    data, columns = table.data, None
    if is_matrix(data):
        columns = _name_positions(schema, data.shape[1], f"{name} is an array")
    wanted = [feature.name for feature in schema.features] + table.list_names()
    wanted += [other for other in others if not is_array_name(other)]
    sources = open_sources(
        data, mapper, name=name, keep_order=keep_order, matrix_columns=columns, wanted=wanted
    )
    if len(sources) == 1 and sources[0].format == "memory":  # LightGBM has "a_b" for "a b".
        sources = match_names(sources, [feature.name for feature in schema.features])
    for i, source in enumerate(sources):
        if source.is_positional and source.chunks:
            stored = [column for column in source.columns if column not in source.constants]
            names = _name_positions(schema, len(stored), f"{source.name} is a file with no header")
            sources[i] = rename(source, dict(zip(stored, names, strict=True)))
    return sources


def _name_positions(schema: Schema, width: int, what: str) -> list[str]:
    features = [feature.name for feature in schema.features]
    if width == schema.matrix_width:
        return [matrix_column_name(position) for position in range(width)]
    if width != len(features):
        remedy = "; name its columns with Files(names=[...]) (--names)" * what.endswith("header")
        raise DataError(
            f"{what} of {width} columns, but the model has {len(features)} features: "
            f"{', '.join(features[:10])}{', ...' * (len(features) > 10)}{remedy}"
        )
    return features


def _index_as_trained(
    sources: Sequence[Source],
    roles: ColumnRoles,
    others: Sequence[str],
    schema: Schema,
    scanner: Scanner,
    known: TableIndex | None = None,
) -> TableIndex:
    """Index a later table. Columns are profiled only where training's formats may not do.

    If an index of these columns is `known`, their stats are taken from that.
    """
    target, trained = schema.target, dict(schema.column_formats)
    kinds = dict.fromkeys(roles.stored, Kind.NUMBER) | {f.name: f.kind for f in schema.features}
    kinds |= dict.fromkeys(roles.names["query"], Kind.TEXT)
    for name, label in zip(roles.names["label"], target.labels, strict=False):
        if name not in roles.arrays:
            kinds[name], trained[name] = label.kind, trained.get(label.name, PLAIN)
            if trained[name].missing is None and not set(MISSING_WORDS).isdisjoint(target.classes):
                words = tuple(word for word in MISSING_WORDS if word not in target.classes)
                trained[name] = replace(trained[name], missing=words)
    has_commas = any(used.decimal == "," or used.is_grouped for used in trained.values())

    def choose(source: Source) -> list[str]:
        if source.is_plain and not has_commas:
            return []
        is_text = source.format in ("csv", "jsonl")
        doubtful = (Kind.NUMBER, Kind.TIME) if is_text else (Kind.TIME,)
        return [name for name, kind in kinds.items() if kind in doubtful]

    if known is None:
        index = roles.index(sources, others, scanner, choose)
        evidence = index.stats
    else:
        index, chosen = known, {source.name: set(choose(source)) for source in sources}
        evidence = {
            name: [seen for seen in known.stats[name] if name in chosen[seen.source]]
            for name in (*roles.stored, *others)
        }
    return index.with_formats(infer_formats(index.sources, evidence, kinds, trained))


def index_for_scoring(
    table: TableSpec, schema: Schema, scanner: Scanner, carried: Sequence[str] = ()
) -> tuple[TableIndex, tuple[str, ...]]:
    """Index a table to predict, with the columns `carried`. Also return its offsets' names."""
    others = [*schema.offsets, *carried]
    sources = _open_for_schema(table, schema, scanner.map, "the table", others, keep_order=True)
    roles = _inherit_roles(table, {"offset": schema.offsets}, list_columns(sources), "the table")
    names, stored = dict.fromkeys([*(f.name for f in schema.features), *carried]), roles.stored
    others = [name for name in names if name not in stored]
    index = _index_as_trained(sources, roles, others, schema, scanner)
    for warning in index.list_encoding_warnings():
        warn(warning)
    if index.with_gaps:
        raise DataError(
            f"{index.with_gaps[0]} has lines of bare delimiters between its rows. If they got no "
            "predictions, those of the later lines would shift. Say whether they are rows: "
            f"{name_option('keep_blank_rows', True)}, or False (--no-keep-blank-rows)"
        )
    return index, roles.names["offset"]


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
    if known is None:
        sources = _open_for_schema(table, schema, scanner.map, name, others, keep_order)
    else:
        sources = list(known.sources)
    columns = list_columns(sources)
    if table.weight is None and schema.weight in columns:
        table = replace(table, weight=schema.weight)
    if target.objective == OWN_LOSS:
        roles = _stand_in_for_labels(table, schema, columns, name)
    else:
        roles = _inherit_roles(table, trained, columns, name)
    features = [feature.name for feature in schema.features]
    index = _index_as_trained(sources, roles, features, schema, scanner, known)
    labels = map(Column, roles.names["label"], (label.kind for label in target.labels))
    return index, roles.to_target_columns(list(labels))


def _stand_in_for_labels(
    table: TableSpec, schema: Schema, columns: Sequence[str], name: str
) -> ColumnRoles:
    """Return the roles for a network that reads its labels as features. Zeros play the label."""
    if table.assign_roles(columns).names["label"] not in ((), schema.raw_labels):
        raise SettingError(f"the labels must be the columns {list(schema.raw_labels)} of {name}")
    roles = _inherit_roles(replace(table, label=None), {"offset": ()}, columns, name)
    return ColumnRoles({**roles.names, "label": (NO_LABEL,)}, {**roles.arrays, NO_LABEL: 0.0})


def covers_schema(index: TableIndex, table: TableSpec, schema: Schema) -> bool:
    """Whether a table's own index has, by the same names, all that this model reads of it."""
    if any(source.is_positional or source.format == "memory" for source in index.sources):
        return False  # Their columns may be matched by position.
    if schema.target.objective == OWN_LOSS:
        return False
    labels = [label.name for label in schema.target.labels] if table.label is None else []
    offsets = schema.offsets if table.offset is None else ()
    weight = schema.weight if table.weight is None else None
    query = schema.query if table.query is None else None
    # The weight may be absent, or be there under a name that differs in case.
    if weight and fold_name(weight) not in map(fold_name, list_columns(index.sources)):
        weight = None
    names = [*(f.name for f in schema.features), *labels, *offsets, *table.list_names()]
    return all(name in index.stats for name in [*names, *filter(None, [weight, query])])


def _inherit_roles(
    table: TableSpec, trained: Mapping[str, tuple[str, ...]], columns: Sequence[str], name: str
) -> ColumnRoles:
    roles = table.assign_roles(columns)
    names, arrays = dict(roles.names), dict(roles.arrays)
    if isinstance(table.offset, Real) and trained["offset"]:  # It stands for each of training's.
        names["offset"] = tuple(f"<offset {i}>" for i in range(len(trained["offset"])))
        arrays |= dict.fromkeys(names["offset"], table.offset)
    for role, before in trained.items():
        if not names[role] and any(map(is_array_name, before)):
            arguments = ", ".join(ROLES[: ROLES.index(role) + 1])
            raise SettingError(
                f"the training {role} was an array, so {name} needs its own: pass {role}=..., or "
                f"valid=(data, {arguments}) to train"
            )
        names[role] = names[role] or before
        if len(names[role]) != len(before):
            raise SettingError(
                f"the model was trained with {len(before)} {role} column(s), and {name} is given "
                f"{len(names[role])}"
            )
    return ColumnRoles(names, arrays)
