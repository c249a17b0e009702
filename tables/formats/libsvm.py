"""LibSVM text: `label [qid:Q] index:value ...` on each line. It is never made dense.

Index 7 is the column f7, whether the file counts from 0 or from 1, so no file can shift another's.
"""

import functools
import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.cpu.jit import Array, Ints
from ...core.errors import DataError
from ..limits import MAX_SPARSE_COLUMNS
from ..schema.kinds import ColumnStats, Kind
from ..shards.batch import Batch, find_first_invalid, matrix_column_name
from ..shards.sparse import SparseRows
from .chunks import ChunkInfo, Columns, Source
from .text import HEAD_BYTES, BadRowError, LineChunk, TextFile

LABEL, QUERY = "label", "qid"
_LINE = re.compile(rb"[-+.,\deE]*(\s+qid:\S+)?(\s*\b\d+:[-+.\w]+)*+")


@dataclass(frozen=True)
class LibsvmChunk(LineChunk):
    is_sparse = True

    #: The indices that occur: in the chunk once it is discovered, and in the end in its table.
    indices: range = range(0)
    has_queries: bool = False

    def _add_block(self, block: bytes) -> Self:
        columns, rows = _parse(block)
        occurring = range(rows.columns.min(initial=1), rows.columns.max(initial=-1) + 1)
        has_queries = self.has_queries or columns[QUERY].null_count < len(rows)
        info, indices = ChunkInfo(self.info.n_rows + len(rows), {}), [self.indices, occurring]
        return replace(self, info=info, indices=_cover(indices), has_queries=has_queries)

    def _parse_block(self, block: bytes, names: Sequence[str]) -> Columns:
        """Return every column, whichever are asked for. The entries are two columns of lists."""
        columns, rows = _parse(block)
        if rows.columns.max(initial=-1) >= self.indices.stop:
            raise BadRowError(0, "it has changed since it was indexed")
        return columns | {
            "indices": pa.LargeListArray.from_arrays(rows.starts, rows.columns),
            "values": pa.LargeListArray.from_arrays(rows.starts, rows.values),
        }

    def make_batch(self, rows: Array, columns: Columns) -> Batch:
        indices, values = columns["indices"], columns["values"].values.to_numpy()
        entries = SparseRows(indices.offsets.to_numpy(), indices.values.to_numpy(), values)
        dense = {LABEL: columns[LABEL], QUERY: columns[QUERY]}
        return Batch(self.file.name, rows, dense, entries, _number(self.indices.stop))


@functools.lru_cache(maxsize=1)
def _number(width: int) -> Mapping[str, int]:
    return {matrix_column_name(index): index for index in range(width)}


def _cover(ranges: Sequence[range]) -> range:
    filled = list(filter(None, ranges)) or [range(0)]
    return range(min(span.start for span in filled), max(span.stop for span in filled))


def _parse(block: bytes) -> tuple[dict[str, pa.Array], SparseRows]:
    """Return the labels and queries of some lines, and their entries."""
    lines = pc.split_pattern(pa.array([block], pa.large_binary()).view(pa.large_string()), "\n")[0]
    lines = pc.replace_substring_regex(lines.values, "#.*", "") if b"#" in block else lines.values
    lines = pc.ascii_trim_whitespace(lines)
    words = pc.ascii_split_whitespace(lines.filter(pc.not_equal(lines, "")))
    n_rows, tokens = len(words), words.flatten()
    rows = pc.list_parent_indices(words).to_numpy()
    is_label = (np.diff(rows, prepend=-1) > 0) & ~_to_mask(pc.match_substring(tokens, ":"))
    is_query = _to_mask(pc.starts_with(tokens, "qid:"))

    def check(is_good: Array, chosen: Array, reason: str) -> None:
        if not is_good.all():
            at = np.flatnonzero(chosen)[is_good.argmin()]
            raise BadRowError(int(rows[at]), f"{tokens[at].as_py()[:60]!r} {reason}")

    def cast(texts: pa.Array, to: pa.DataType, chosen: Array, reason: str) -> pa.Array:
        try:
            return texts.cast(to)
        except pa.ArrowInvalid:
            bad = find_first_invalid(texts, lambda part: part.cast(to))
        check(np.arange(len(texts)) != bad, chosen, reason)

    texts = tokens.filter(is_label)
    labels = cast(texts, pa.float64(), is_label, "is not a label, or not just one")
    queries = pc.utf8_slice_codeunits(tokens.filter(is_query), len("qid:"))
    check(np.diff(rows[is_query], prepend=-1) > 0, is_query, "is a second query")
    is_entry, malformed = ~is_label & ~is_query, "is not index:value"
    pairs = pc.split_pattern(tokens.filter(is_entry), ":")
    check(pc.list_value_length(pairs).to_numpy() == 2, is_entry, malformed)
    texts = pc.list_element(pairs, 1)
    indices = cast(pc.list_element(pairs, 0), pa.int64(), is_entry, malformed).to_numpy()
    values = cast(texts, pa.float64(), is_entry, malformed).to_numpy()
    is_within = (indices >= 0) & (indices < MAX_SPARSE_COLUMNS)
    check(is_within, is_entry, f"has an index outside 0 to {MAX_SPARSE_COLUMNS - 1:,}, the limit")
    check(_is_first(rows[is_entry] * MAX_SPARSE_COLUMNS + indices), is_entry, "repeats an index")
    if (is_large := np.abs(values) >= 2.0**53).any():
        is_id = is_large & _to_mask(pc.match_substring_regex(texts, r"^[-+]?\d+$"))
        check(~is_id, is_entry, "has an integer that float64 cannot tell from its neighbours")
    labels = _spread(labels, rows[is_label], n_rows)
    queries = _spread(queries, rows[is_query], n_rows)
    starts = np.searchsorted(rows[is_entry], np.arange(n_rows + 1))
    return {LABEL: labels, QUERY: queries}, SparseRows(starts, indices.astype(np.int32), values)


def _to_mask(flags: pa.Array) -> Array:
    return np.asarray(flags)


def _is_first(keys: Ints) -> Array:
    """Return which keys do not repeat an earlier one."""
    is_first = np.diff(keys, prepend=-1) > 0
    if not is_first.all():
        is_first[:] = False
        is_first[np.unique(keys, return_index=True)[1]] = True
    return is_first


def _spread(values: pa.Array, rows: Ints, n_rows: int) -> pa.Array:
    """Return a column that has these values in these rows, and nulls in the others."""
    positions = np.full(n_rows, -1)
    positions[rows] = np.arange(len(rows))
    return values.take(pa.array(positions, mask=positions < 0))


def looks_like_libsvm(head: bytes) -> bool:
    lines = (head if len(head) < HEAD_BYTES else head.rpartition(b" ")[0]).splitlines()[:20]
    lines = [line.partition(b"#")[0].strip() for line in lines]
    return any(re.search(rb"\s\d+:", line) for line in lines) and all(
        _LINE.fullmatch(line) and not re.match(rb"\d{4}-", line) for line in lines
    )


def open_libsvm(text: TextFile, chunk_bytes: int) -> Source:
    """Return a source with no columns yet. `finish_libsvm` adds them once it is discovered."""
    return Source(text.file.name, (), LibsvmChunk.cut(text, chunk_bytes), "libsvm")


def finish_libsvm(sources: Sequence[Source], wanted: Set[str]) -> list[Source]:
    """Give all the files the same columns. Those that are `wanted` and never occur hold zeros."""
    by_source = [[c for c in source.chunks if isinstance(c, LibsvmChunk)] for source in sources]
    chunks = [chunk for listed in by_source for chunk in listed]
    asked = [int(name[1:]) for name in wanted if re.fullmatch(r"f(0|[1-9]\d{0,6})", name)]
    occurring = _cover([chunk.indices for chunk in chunks])
    if len(asked) > 1 and min(asked) == 0 and occurring == range(1, max(asked) + 2):
        raise DataError(
            f"{sources[0].name} seems to count its columns from 1 to {occurring[-1]}, and the "
            f"model's are f0 to f{max(asked)}; write it with indices from 0"
        )
    indices = _cover([occurring, range(min([*asked, 1]), max(asked, default=-1) + 1)])
    non_features = {LABEL: "the label of a LibSVM file"}
    if any(chunk.has_queries for chunk in chunks):
        non_features[QUERY] = "the query of a LibSVM file"
    columns, finished = (*non_features, *map(matrix_column_name, indices)), []
    for source, listed in zip(sources, by_source, strict=True):
        n_rows = sum(chunk.info.n_rows for chunk in listed)
        stats = dict.fromkeys(columns, (ColumnStats(Kind.NUMBER, n_rows, source.name, "numbers"),))
        known = tuple(  # The first chunk speaks for the whole file.
            replace(chunk, indices=indices, info=ChunkInfo(chunk.info.n_rows, {} if i else stats))
            for i, chunk in enumerate(listed)
        )
        finished.append(replace(source, columns=columns, chunks=known, non_features=non_features))
    return finished
