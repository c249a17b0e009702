"""The schema of a `Network` that takes columns as they are, or has labels that no objective does.

Labels that are tensors, or that only the network's loss understands, become features, and the
objective is then `OWN_LOSS`.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from ..core.errors import DataError, SettingError, list_choices
from ..nets.settings import Network
from ..nets.torch_module import TorchModule
from ..objectives.registry import choose_target
from ..tables.index import Piece, TableIndex
from ..tables.limits import MAX_CLASSES
from ..tables.schema.kinds import Kind, infer_kind
from ..tables.schema.label_stats import LabelStats
from ..tables.schema.schema import NO_LABEL, OWN_LOSS, Column, Feature, Schema, Target
from ..tables.schema.vocabulary import make_feature, share_vocabulary
from .schemas import OpenedTable
from .worker_group import JobProxy

_OWN_TARGET = Target(Column(NO_LABEL, Kind.NUMBER), OWN_LOSS)
_NUMBERS = r"\b(u?int\d+|bool|halffloat|float|double)\b"


def needs_raw_schema(settings: Network, opened: OpenedTable) -> bool:
    labels = opened.roles.names["label"]
    return bool(settings.raw or settings.shared or not labels or opened.has_nested_label)


def count_raw_classes(settings: Network, opened: OpenedTable) -> int:
    """Return 1 more than the largest label, or 0 unless the labels can be positions of logits."""
    (name, *more), is_open = opened.roles.names["label"], ("auto", "multiclass")
    ends = [seen.ends or (-1, -1) for seen in opened.index.stats[name]]
    if more or settings.objective not in is_open or min(ends)[0] < 0:
        return 0
    return int(max(high for _, high in ends)) + 1


def learn_raw_schema(
    settings: Network,
    opened: OpenedTable,
    job: JobProxy,
    scan: Callable[[Schema], LabelStats],
    n_raw_classes: int,
) -> Schema:
    """`scan` counts the labels and the categories of the training rows, as a schema reads them."""
    roles, index, fn = opened.roles, opened.index, settings.fn
    labels, names = roles.names["label"], opened.feature_names
    for name in (*settings.raw, *(name for group in settings.shared for name in group)):
        if name not in (*names, *labels):
            raise SettingError(f"the network reads {name!r}; {list_choices(name, names)}")
    names = list(settings.raw) if isinstance(fn, TorchModule) else names

    def describe(name: str) -> Feature:
        if name in (*settings.raw, *labels):
            return _describe_raw(name, index, job, settings.max_length)
        column = opened.infer_column(name, is_label=False)
        if column.kind.is_categorical:
            return Feature(name, column.kind)
        return make_feature(column, LabelStats(), index.stats[name])

    weight = next(iter(set(roles.names["weight"]) - roles.arrays.keys()), None)
    features = tuple(map(describe, names))
    schema = Schema(features, _OWN_TARGET, weight, raw_labels=labels, n_raw_classes=n_raw_classes)
    stats, is_raw = None, n_raw_classes or not set(labels).isdisjoint(settings.raw)
    if labels and not opened.has_nested_label and not is_raw:
        first, *more = (opened.infer_column(name, is_label=True) for name in labels)
        plain = replace(schema, offsets=roles.names["offset"], raw_labels=())
        stats = scan(replace(plain, target=Target(first, "squared_error", (), tuple(more))))
        is_float = any(seen.floats for seen in index.stats[first.name])
        shape = fn.try_on(features) if isinstance(fn, TorchModule) else None
        if target := _choose_target([first, *more], settings, stats, is_float, shape):
            schema = replace(plain, target=target)
    if schema.target is _OWN_TARGET:
        if not roles.arrays.keys().isdisjoint(labels):
            raise SettingError("this network's label must be a column of the table, given by name")
        if settings.objective not in ("auto", "multiclass"):
            raise SettingError(f"the objective {settings.objective!r} needs one number as a label")
        features += tuple(describe(name) for name in labels if name not in names)
        schema = replace(schema, features=features)
    if any(feature.kind.is_categorical for feature in features):
        stats = stats or scan(schema)
        features = tuple(
            make_feature(f, stats, index.stats[f.name]) if f.kind.is_categorical else f
            for f in features
        )
    for group in settings.shared:
        features = share_vocabulary(features, group)
    return replace(schema, features=features)


def _describe_raw(name: str, index: TableIndex, job: JobProxy, max_length: int | None) -> Feature:
    stats = index.stats[name]
    if is_list := any(seen.kind is Kind.OTHER for seen in stats):
        is_flat = all(
            len(re.findall(r"list\w*<", s.value)) == s.value.count("<") == 1 for s in stats
        )
        kind = Kind.TENSOR if is_flat and re.search(_NUMBERS, stats[0].value) else Kind.OTHER
    else:
        kind = infer_kind(name, stats, categorical=False)
    if kind not in (Kind.NUMBER, Kind.CODE, Kind.BOOLEAN, Kind.TENSOR):
        raise DataError(
            f"column {name!r} is {stats[0].describe()}, and a network takes only numbers as they "
            "are; turn text into token ids first"
        )
    words = {word for seen in stats for word in re.findall(_NUMBERS, seen.value)[:1]}
    if kind is Kind.BOOLEAN or words in ({"bool"}, {"uint8"}):
        dtype = "uint8" if "uint8" in words else "bool"
    else:
        is_whole = all("int" in seen.value if seen.row is None else seen.ends for seen in stats)
        dtype = "int64" if is_whole and stats else "float32"
    shape = stats[0].shape if stats else ()
    if is_list:
        pieces = [(piece, name) for piece in index.shard(0, 1)]
        shape = (max_length or max(1, *job.map(_find_longest, pieces)),)
    kind = Kind.NUMBER if kind is Kind.CODE else kind
    return Feature(name, kind, shape=shape, dtype=dtype, is_ragged=is_list)


def _find_longest(asked: tuple[Piece, str]) -> int:
    piece, name = asked
    columns = (batch.column(name) for batch in piece.read([name]))
    lists = (column for column in columns if not pa.types.is_null(column.type))
    return max((pc.max(pc.list_value_length(x)).as_py() or 0 for x in lists), default=0)


def _choose_target(
    labels: Sequence[Column],
    settings: Network,
    stats: LabelStats,
    is_float: bool,
    shape: tuple[int, ...] | None,
) -> Target | None:
    """Return the target that suits a module whose output has this shape, or None for its own loss.

    A class that is a number is the position of its logit, whichever classes the table has.
    """
    values = None if stats.labels is None else set(stats.labels)
    if shape is None or settings.objective not in ("auto", "multiclass"):
        return choose_target(labels, settings, values, is_float=is_float)
    assert isinstance(settings.fn, TorchModule)
    label, width, has_loss = labels[0], math.prod(shape), settings.fn.loss is not None
    if len(shape) > 1 or (len(labels) > 1 and has_loss):
        return None
    if len(labels) > 1:
        return choose_target(labels, settings, values, is_float=is_float)
    if label.kind is Kind.BOOLEAN:
        values = {0.0, 1.0}
    elif label.kind is not Kind.TEXT and width == 1:
        if values is None or not values <= {0, 1}:
            return Target(label, "squared_error")
        values = {0.0, 1.0}
    elif label.kind is not Kind.TEXT:
        if width > MAX_CLASSES or (is_float and has_loss):
            return None
        if values is not None and values <= set(range(width)):
            values = set(map(float, range(width)))
        elif has_loss:
            return None
    if values is None or len(values) != max(width, 2):
        raise DataError(
            f"the module gives {width} value(s) for each row, and the label {label.name!r} has "
            f"{'too many' if values is None else len(values)} classes; number them from 0, give it "
            "an output for each, or pass a loss"
        )
    named = replace(settings, objective="binary" if width == 1 else "multiclass")
    return choose_target(labels, named, values, is_float=is_float)
