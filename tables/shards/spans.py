"""Spans: runs of rows of a bounded length, whatever the size of the chunks that they lie in."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..index import Piece, TableIndex
from .batch import Batch
from .sparse import SparseRows


@dataclass(frozen=True)
class Span:
    """Rows `start` to `stop` of a piece, which is number `piece_index` in its table."""

    piece: Piece
    piece_index: int
    start: int
    stop: int


def cut_spans(index: TableIndex, most_rows: int) -> Iterator[Span]:
    """Yield the whole table in order. The cuts follow from the files and `most_rows` alone."""
    for piece_index, piece in enumerate(index.pieces):
        n_rows = piece.stop - piece.start
        n_spans = -(-n_rows // most_rows)
        cuts = (n_rows * i // n_spans for i in range(n_spans + 1))
        yield from (Span(piece, piece_index, *ends) for ends in itertools.pairwise(cuts))


class SpanReader:
    """Reads spans of one table, and holds one batch between them.

    A compressed file or a row group can be read only from its start. So the reader keeps its place,
    and ascending spans of one piece cost one pass over it.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._piece_index: int | None = None
        self._batches: Iterator[Batch] = iter(())
        self._batch: Batch | None = None
        #: The rows of the piece that `_batch` holds.
        self._start = self._stop = 0

    def read(self, span: Span) -> Iterator[Batch]:
        if span.piece_index != self._piece_index or span.start < self._start:
            self._piece_index, self._batches = span.piece_index, span.piece.read(self._names)
            self._start = self._stop = 0
        at = span.start
        while at < span.stop:
            while self._batch is None or self._stop <= at:
                self._batch = next(self._batches)
                self._start, self._stop = self._stop, self._stop + len(self._batch)
            stop = min(span.stop, self._stop)
            yield self._batch.select(slice(at - self._start, stop - self._start))
            at = stop


@dataclass(frozen=True)
class _ReadChunk:
    batch: Batch

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.batch.matrix, SparseRows)

    def read(self, names: Sequence[str]) -> Iterator[Batch]:
        yield self.batch


def as_piece(batch: Batch) -> Piece:
    """Wrap rows that have been read, for a `Shard`. They keep their numbers, for errors."""
    offset = int(batch.rows[0])
    chunk = _ReadChunk(replace(batch, rows=batch.rows - offset))
    return Piece(batch.source, chunk, offset, 0, len(batch), column_formats=batch.column_formats)
