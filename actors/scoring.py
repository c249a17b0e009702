"""A worker's part in predicting a table."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ..core.cpu.threads import ThreadPool
from ..core.tensors import Parcel
from ..tables.schema.schema import Schema
from ..tables.shards.shard import Shard
from ..tables.shards.spans import Span, SpanReader, as_piece
from ..tables.trained_model import TrainedModel, score_shard
from .families import find_family
from .prediction_rows import PredictionRows


@dataclass(frozen=True)
class PackedModel:
    """A model for the workers. It crosses processes as its stored tables and the user's ops."""

    schema: Schema
    model: TrainedModel

    def __reduce__(self) -> tuple[Any, ...]:
        tables = {name: Parcel(table) for name, table in self.model.store().items()}
        custom_ops = find_family(self.model.family).list_custom_ops()
        return _unpack, (self.model.family, self.schema, tables, custom_ops)


def _unpack(
    family: str, schema: Schema, parcels: Mapping[str, Parcel], custom_ops: Sequence[Any]
) -> PackedModel:
    tables = {name: parcel.detach() for name, parcel in parcels.items()}
    return PackedModel(schema, find_family(family).restore_model(schema, tables, custom_ops))


class Scorer:
    """Turns spans of a table into the rows of a file of predictions."""

    def __init__(
        self, packed: PackedModel, offsets: Sequence[str], results: PredictionRows
    ) -> None:
        self._schema, self._model = packed.schema, packed.model
        self._offsets, self._results = offsets, results
        features = (feature.name for feature in packed.schema.features)
        self._names = list(dict.fromkeys([*features, *offsets, *results.kept]))
        self._readers: dict[int, SpanReader] = {}

    def score(self, thread: int, span: Span) -> tuple[Parcel, Counter[str]]:
        """Return a span's rows of the output, and the counts of unseen categories.

        Each `thread` goes on reading where its last span ended.
        """
        reader = self._readers.setdefault(thread, SpanReader(self._names))
        parts, unseen = [], Counter[str]()
        with ThreadPool(1) as pool:
            for batch in reader.read(span):
                shard = Shard([as_piece(batch)], pool)
                scores, counts = score_shard(self._model, self._schema, shard, self._offsets)
                parts.append(self._results.make_rows(batch, scores))
                unseen += counts
        return Parcel(pa.concat_tables(parts)), unseen
