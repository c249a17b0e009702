"""A worker's part in predicting a table."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from ..core.cpu.threads import ThreadPool
from ..core.tensors import Parcel
from ..tables.results import Results
from ..tables.schema.schema import Schema
from ..tables.shards.shard import Shard
from ..tables.shards.spans import Span, SpanReader, as_piece
from ..tables.trained_model import TrainedModel, score_shard


@dataclass(frozen=True)
class PackedModel:
    """A model as it crosses processes. Its graph only names its ops, so the user's come along."""

    schema: Schema
    restore: Callable[[Schema, Mapping[str, pa.Table]], TrainedModel]
    tables: Mapping[str, Parcel]
    custom_ops: Sequence[Any] = ()

    @classmethod
    def pack(cls, schema: Schema, learned: TrainedModel) -> Self:
        family: Any = type(learned)
        tables = {name: Parcel(table) for name, table in learned.store().items()}
        if learned.family == "trees":
            return cls(schema, family.restore, tables)
        from ..graph.ir.op import find_op, list_ops

        ours = __name__.partition(".")[0]
        ops = [op for op in map(find_op, list_ops()) if op.__module__.partition(".")[0] != ours]
        return cls(schema, family.restore, tables, ops)

    def unpack(self) -> TrainedModel:
        for op in self.custom_ops:
            from ..graph.ir.op import register_op

            register_op(op.name)(op)
        return self.restore(self.schema, {name: own.detach() for name, own in self.tables.items()})


class Scorer:
    def __init__(self, model: PackedModel, offsets: Sequence[str], results: Results) -> None:
        self._schema, self._learned = model.schema, model.unpack()
        self._offsets, self._results = offsets, results
        features = (feature.name for feature in model.schema.features)
        self._names = list(dict.fromkeys([*features, *offsets, *results.kept]))
        self._readers: dict[int, SpanReader] = {}

    def score(self, lane: int, span: Span) -> tuple[Parcel, Counter[str]]:
        """Return a span's rows of the output, and the counts of unseen categories.

        Lanes can run at the same time. Each goes on reading where its last span ended.
        """
        reader = self._readers.setdefault(lane, SpanReader(self._names))
        parts, unseen = [], Counter[str]()
        with ThreadPool(1) as pool:
            for batch in reader.read(span):
                shard = Shard([as_piece(batch)], pool)
                scores, counts = score_shard(self._learned, self._schema, shard, self._offsets)
                parts.append(self._results.make_rows(batch, scores))
                unseen += counts
        return Parcel(pa.concat_tables(parts)), unseen
