"""The spool: a worker's parsed copy of its part of a table, so that the files are read once.

Parsed rows would take several times the memory of binned ones. So they go to a temporary file, as
Arrow IPC streams, and each is mapped only while it is in use. The file has no name, so it is gone
when its process ends in any way. If it cannot be written, the table's own files are read again.
"""

import contextlib
import functools
import mmap
import shutil
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from ...core.cpu.spill import find_temporary_folder
from ...core.tensors import table_from_buffer
from ..formats.chunks import ChunkInfo, Columns, FileChunk
from ..formats.csv import CsvChunk
from ..index import InspectTask, Piece, Scanner
from .batch import Batch


class Block(NamedTuple):
    """Rows `start` to `stop` of the chunk of this number."""

    chunk: int
    start: int
    stop: int


class Spool:
    """The parsed blocks of one table. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: BinaryIO | None = None
        #: For each chunk's number, the offset and the size in the file of each of its blocks.
        self._extents: dict[int, dict[Block, tuple[int, int]]] = defaultdict(dict)
        #: Once a block could not be written, no more are.
        self.is_full = False

    def inspect(self, task: InspectTask) -> ChunkInfo:
        """Inspect a chunk. That parses all of a CSV chunk, so its blocks are kept."""
        if not isinstance(task.chunk, CsvChunk) or not task.spooled_names or self.is_full:
            return task.run()
        save = functools.partial(self._add, task.number)
        return task.chunk.inspect(task.names, task.spooled_names, save)

    def fill(self, piece: Piece) -> None:
        """Parse and keep the whole chunk of a piece."""
        assert isinstance(piece.chunk, FileChunk)
        start = 0
        for columns in () if self.is_full else piece.chunk.parse(piece.spooled_names):
            start = self._add(piece.number, start, columns)
            if self.is_full:
                return

    def find_blocks(self, wanted: Block) -> list[Block]:
        """Return the blocks that hold these rows, in order, or none if any row is not here."""
        with self._lock:
            blocks = sorted(self._extents[wanted.chunk])
        blocks = [b for b in blocks if b.start < wanted.stop and b.stop > wanted.start]
        n_rows = sum(min(b.stop, wanted.stop) - max(b.start, wanted.start) for b in blocks)
        return blocks if n_rows == wanted.stop - wanted.start else []

    def redirect(self, piece: Piece) -> Piece:
        """Return a piece that reads the same rows from here, if they are here."""
        blocks = self.find_blocks(Block(piece.number, piece.start, piece.stop))
        if not blocks or not isinstance(piece.chunk, FileChunk):
            return piece
        return replace(piece, chunk=_SpooledChunk(piece.chunk, self, blocks))

    def write(self, block: Block, rows: pa.Table) -> None:
        """Keep a block's rows, unless it would take over half of the disk's free space."""
        folder = find_temporary_folder()
        with self._lock:
            if self.is_full or block in self._extents[block.chunk]:
                return
            with contextlib.suppress(OSError):
                if self._file is None:
                    self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                    weakref.finalize(self, _close_quietly, self._file)
                end = self._file.tell()
                offset = end + -end % mmap.ALLOCATIONGRANULARITY
                n_bytes = sum(map(pa.ipc.get_record_batch_size, rows.to_batches()))
                if offset + 2 * n_bytes < shutil.disk_usage(folder).free:
                    self._file.seek(offset)
                    with pa.ipc.new_stream(self._file, rows.schema) as writer:
                        writer.write_table(rows)
                    self._file.flush()
                    self._extents[block.chunk][block] = offset, self._file.tell() - offset
                    return
            self.is_full = True

    def read(self, block: Block) -> pa.Buffer:
        """Return a block's IPC stream. It is unmapped once nothing refers to it."""
        assert self._file is not None
        offset, size = self._extents[block.chunk][block]
        mapped = mmap.mmap(self._file.fileno(), size, offset=offset, access=mmap.ACCESS_READ)
        return pa.py_buffer(mapped)

    def _add(self, chunk: int, start: int, columns: Columns) -> int:
        """Keep parsed rows, and return the number of the row after them."""
        table = pa.table(dict(columns))
        if len(table):
            self.write(Block(chunk, start, start + len(table)), table)
        return start + len(table)


@dataclass(frozen=True)
class SpoolingScanner(Scanner):
    """Indexes a table in this process, and keeps what it parses in `spool`.

    That saves the third pass over a CSV file that had to be cut. A sole chunk is parsed again,
    which takes less time than writing it.
    """

    spool: Spool = field(default_factory=Spool)

    def inspect(self, tasks: Sequence[InspectTask]) -> list[ChunkInfo]:
        return self.map(self.spool.inspect if len(tasks) > 1 else InspectTask.run, tasks)


def _close_quietly(file: BinaryIO) -> None:
    with contextlib.suppress(OSError):  # It tries again to write what a full disk refused.
        file.close()


@dataclass(frozen=True)
class _SpooledChunk:
    """Some rows of a chunk, which are read from a spool."""

    original: FileChunk
    spool: Spool
    blocks: Sequence[Block]

    @property
    def is_sparse(self) -> bool:
        return self.original.is_sparse

    def read(self, names: Sequence[str]) -> Iterator[Batch]:
        for block in self.blocks:
            table = table_from_buffer(self.spool.read(block))
            wanted = table.column_names if self.is_sparse else names
            columns = {name: table[name].chunk(0) for name in wanted}
            yield self.original.make_batch(np.arange(block.start, block.stop), columns)
