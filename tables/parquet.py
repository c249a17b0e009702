"""Parquet files, in chunks of whole row groups."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.parquet as pq

from .batch import Batch
from .chunks import Facts, Source, data_columns, rows_per_batch
from .files import File
from .kinds import Sighting, sight_type

#: Small row groups are read together, because each chunk parses the file's footer again.
_CHUNK_ROWS = 1 << 17


@dataclass(frozen=True)
class ParquetChunk:
    file: File
    row_groups: range
    facts: Facts

    def inspect(self, names: Sequence[str]) -> Facts:
        return self.facts

    def read(self, names: Sequence[str]) -> Iterator[Batch]:
        done = 0
        with self.file.open() as stream:
            reader = pq.ParquetFile(
                stream, buffer_size=1 << 18, pre_buffer=False, page_checksum_verification=True
            )
            size = rows_per_batch(len(names))
            for batch in reader.iter_batches(size, self.row_groups, names, use_threads=False):
                columns = {name: batch.column(name) for name in names}
                yield Batch(self.file.name, np.arange(done, done + len(batch)), columns)
                done += len(batch)


def open_parquet(file: File) -> Source:
    """Index a file from its footer alone."""
    with file.open() as stream:
        reader = pq.ParquetFile(stream)
        metadata, schema = reader.metadata, reader.schema_arrow
    empty = _find_empty_columns(metadata)
    # The first chunk speaks for the whole file.
    sightings: dict[str, list[Sighting]] = {
        field.name: sight_type(file.name, field.type, metadata.num_rows)
        for field in schema
        if field.name not in empty
    }
    chunks, first, n_rows = [], 0, 0
    for group in range(metadata.num_row_groups):
        n_rows += metadata.row_group(group).num_rows
        if n_rows >= _CHUNK_ROWS or (n_rows and group + 1 == metadata.num_row_groups):
            chunks.append(ParquetChunk(file, range(first, group + 1), Facts(n_rows, sightings)))
            first, n_rows, sightings = group + 1, 0, {}
    return Source(file.name, data_columns(schema), tuple(chunks))


def _find_empty_columns(metadata: pq.FileMetaData) -> set[str]:
    """A writer picks any type for a column of nulls, so such a column is no evidence."""
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]

    def is_empty(group: pq.RowGroupMetaData, position: int) -> bool:
        statistics = group.column(position).statistics
        return statistics is not None and statistics.null_count == group.num_rows

    return {
        metadata.schema.column(position).path
        for position in range(metadata.num_columns)
        if all(is_empty(group, position) for group in groups)
    }
