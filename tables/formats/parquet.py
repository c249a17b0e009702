"""Parquet files, in chunks of whole row groups."""

import base64
import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..limits import check_width
from ..schema.column_stats import are_quantities, looks_like_dates
from ..schema.kinds import ColumnStats, Kind, is_binary, is_text, profile_type
from .arrays import convert_pandas_type, import_pandas_types
from .chunks import ChunkInfo, Columns, FileChunk, Source, rows_per_batch, split_columns
from .files import File

#: Small row groups are read together, because each chunk parses the file's footer again.
_CHUNK_ROWS = 1 << 17
#: What is read ahead: of each column, and of all the columns of a remote file.
_BUFFER_BYTES, _FETCH_BYTES = 1 << 18, 32 << 20


@dataclass(frozen=True)
class ParquetChunk(FileChunk):
    row_groups: range
    info: ChunkInfo
    #: Columns of strings that may be dates or numbers, which only reading them can show.
    doubtful: frozenset[str]

    def inspect(self, names: Sequence[str]) -> ChunkInfo:
        if not (read := [name for name in names if name in self.doubtful]):
            return self.info
        return ChunkInfo(self.info.n_rows, {**self.info.stats, **super().inspect(read).stats})

    def parse(self, names: Sequence[str]) -> Iterator[Columns]:
        with self.file.open() as stream:
            metadata, size = pq.read_metadata(stream), rows_per_batch(len(names))
            for groups, options in self._plan_reads(metadata, len(names)):
                reader = _open_reader(
                    stream, metadata=metadata, page_checksum_verification=True, **options
                )
                for batch in reader.iter_batches(size, groups, names, use_threads=False):
                    yield {name: convert_pandas_type(batch.column(name)) for name in names}

    def _plan_reads(
        self, metadata: pq.FileMetaData, n_columns: int
    ) -> Iterator[tuple[range, dict[str, Any]]]:
        """Yield runs of row groups, each with how to read it.

        A request to a store is slow, so a remote file is fetched a run at a time, in few requests.
        A row group that is too large for that is streamed, as a local file is.
        """
        if self.file.is_local:
            yield self.row_groups, {"pre_buffer": False, "buffer_size": _BUFFER_BYTES}
            return
        groups = map(metadata.row_group, self.row_groups)
        largest = max(
            sum(group.column(i).total_compressed_size for i in range(group.num_columns))
            for group in groups
        )
        step = max(1, _FETCH_BYTES // max(largest, 1))
        buffer_size = max(_BUFFER_BYTES, _FETCH_BYTES // max(n_columns, 1))
        options = {"pre_buffer": largest <= _FETCH_BYTES, "buffer_size": buffer_size}
        for start in range(0, len(self.row_groups), step):
            yield self.row_groups[start : start + step], options


def _open_reader(stream: pa.NativeFile, **options: Any) -> pq.ParquetFile:
    # In nanoseconds, Spark's timestamps would wrap around outside 1677 to 2262.
    reader = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us", **options)
    return _open_reader(stream, **options) if import_pandas_types(reader.schema_arrow) else reader


def open_parquet(file: File) -> Source:
    """Index a file from its footer alone, unless it has dates or numbers as strings."""
    with file.open() as stream:
        reader = _open_reader(stream)
        metadata, schema = reader.metadata, reader.schema_arrow
        columns, non_features = split_columns(schema)
        check_width(file.name, len(columns))
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        positions = {metadata.schema.column(i).path: i for i in range(metadata.num_columns)}
        # The first chunk speaks for the whole file.
        stats, doubtful, filled = {}, set(), [group for group in groups if group.num_rows]
        for field in schema:
            at = positions.get(field.name)
            statistics = [None if at is None else group.column(at).statistics for group in filled]
            if (is_text(field.type) or is_binary(field.type)) and _may_be_parsed(statistics):
                doubtful.add(field.name)
            else:
                stats[field.name] = _profile(file.name, field.type, metadata.num_rows, statistics)
    for name in _list_categoricals(metadata.metadata or {}) & stats.keys():
        stats[name] = [
            replace(s, kind=Kind.CODE) if s.kind is Kind.NUMBER else s for s in stats[name]
        ]
    chunks, first, n_rows = [], 0, 0
    for index, group in enumerate(groups):
        n_rows += group.num_rows
        if n_rows >= _CHUNK_ROWS or (n_rows and index + 1 == len(groups)):
            info = ChunkInfo(n_rows, stats)
            chunks.append(ParquetChunk(file, range(first, index + 1), info, frozenset(doubtful)))
            first, n_rows, stats = index + 1, 0, {}
    source = Source(file.name, columns, tuple(chunks), "parquet", non_features)
    return replace(source, needs_scan=True, is_plain=False) if doubtful else source


def _list_categoricals(metadata: Mapping[bytes, bytes]) -> set[str]:
    """Return the columns that were categories when written. Arrow restores only those of text."""
    names = set()
    with contextlib.suppress(LookupError, TypeError, ValueError, OSError):
        columns = json.loads(metadata[b"pandas"])["columns"]
        names |= {str(c["name"]) for c in columns if c["pandas_type"] == "categorical"}
    with contextlib.suppress(LookupError, ValueError, OSError):
        written = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(metadata[b"ARROW:schema"])))
        names |= {field.name for field in written if pa.types.is_dictionary(field.type)}
    return names


def _may_be_parsed(statistics: Sequence[pq.Statistics | None]) -> bool:
    """Whether a column of strings may be dates or numbers, by its least and its greatest value."""
    if not statistics or statistics[0] is None or not statistics[0].has_min_max:
        return True
    raw = statistics[0].min_raw, statistics[0].max_raw
    ends = pa.array([end.decode(errors="replace") for end in raw])
    return are_quantities(ends) or looks_like_dates(ends)


def _profile(
    source: str, arrow_type: pa.DataType, n_rows: int, statistics: Sequence[Any]
) -> list[ColumnStats]:
    """Return a column's stats from the footer. One of nulls has none: its type is arbitrary."""
    if not all(group is not None and group.has_null_count for group in statistics):
        return profile_type(source, arrow_type, n_rows)
    stats = profile_type(source, arrow_type, n_rows - sum(group.null_count for group in statistics))
    is_whole = pa.types.is_integer(arrow_type)
    has_range = is_whole or arrow_type in (pa.float32(), pa.float64(), pa.bool_())
    if stats and has_range and all(group.has_min_max for group in statistics):
        low, high = min(group.min for group in statistics), max(group.max for group in statistics)
        return [stats[0].with_range(low, high, is_whole=is_whole)]
    return stats
