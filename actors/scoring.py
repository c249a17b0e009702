"""A worker's part in predicting a table. The driver has these functions mapped over its items."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa

from ..core.tensors import Parcel
from ..core.threads import ThreadPool
from ..tables.learned import Learned, score_shard
from ..tables.results import Results
from ..tables.schema import Schema
from ..tables.shard import Shard
from ..tables.spans import Span, SpanReader, as_piece


@dataclass(frozen=True)
class PackedModel:
    """A model as it crosses processes. Its graph only names its ops, so the user's come along."""

    schema: Schema
    restore: Callable[[Schema, Mapping[str, pa.Table]], Learned]
    tables: Mapping[str, Parcel]
    custom_ops: Sequence[Any] = ()

    @classmethod
    def pack(cls, schema: Schema, learned: Learned) -> Self:
        family: Any = type(learned)
        tables = {name: Parcel(table) for name, table in learned.store().items()}
        if learned.family == "trees":
            return cls(schema, family.restore, tables)
        from ..graph.op import find_op, list_ops

        ours = __name__.partition(".")[0]
        ops = [op for op in map(find_op, list_ops()) if op.__module__.partition(".")[0] != ours]
        return cls(schema, family.restore, tables, ops)

    def unpack(self) -> Learned:
        for op in self.custom_ops:
            from ..graph.op import register_op

            register_op(op.name)(op)
        return self.restore(self.schema, {name: own.detach() for name, own in self.tables.items()})


@dataclass(frozen=True)
class _Scorer:
    schema: Schema
    learned: Learned
    offsets: Sequence[str]
    results: Results
    #: One for each lane, of which a worker has as many as threads.
    readers: dict[int, SpanReader] = field(default_factory=dict)

    @functools.cached_property
    def names(self) -> list[str]:
        features = (feature.name for feature in self.schema.features)
        return list(dict.fromkeys([*features, *self.offsets, *self.results.kept]))


#: By job and rank, since several ranks can share a process.
_SCORERS: dict[tuple[str, int], _Scorer] = {}


def begin_scoring(
    model: PackedModel, offsets: Sequence[str], results: Results, key: tuple[str, int]
) -> None:
    _SCORERS[key] = _Scorer(model.schema, model.unpack(), offsets, results)


def score_span(key: tuple[str, int], task: tuple[int, Span]) -> tuple[Parcel, Counter[str]]:
    """Given a lane and a span, return its rows of the output, and the unseen categories' counts."""
    scorer, (lane, span) = _SCORERS[key], task
    reader = scorer.readers.setdefault(lane, SpanReader(scorer.names))
    parts, unseen = [], Counter[str]()
    with ThreadPool(1) as pool:
        for batch in reader.read(span):
            shard = Shard([as_piece(batch)], pool)
            scores, counts = score_shard(scorer.learned, scorer.schema, shard, scorer.offsets)
            parts.append(scorer.results.make_rows(batch, scores))
            unseen += counts
    return Parcel(pa.concat_tables(parts)), unseen


def end_scoring(name: str) -> None:
    """Let go of the job's model and files, under every rank that this process has had in it."""
    for key in list(_SCORERS):
        if key[0] == name:
            _SCORERS.pop(key, None)
