"""CSV files. Fields are read as raw text, so that no chunk guesses a type from its own rows."""

import codecs
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...core.errors import DataError
from ..limits import MAX_LINE_BYTES, TOO_LONG
from ..schema.column_stats import profile_fields, shift_rows
from ..schema.kinds import ColumnStats
from ..shards.batch import to_one_array
from . import csv_cuts
from .chunks import BlankRows, ChunkInfo, Columns, EdgeRow, FileChunk, Mapper, Source
from .csv_cuts import Dialect
from .csv_edges import LAST_ROWS, drop_footer, find_edge_rows
from .csv_head import OPEN_QUOTE, find_layout
from .read_options import name_option
from .text import ENCODING_HINT, BadRowError, TextFile

CHUNK_BYTES = 8 << 20
_RAGGED = re.compile(r"Row #(\d+): Expected (\d+) columns, got (\d+): (.*)", re.DOTALL)
_DELIMITER_NAMES = {";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}


@dataclass(frozen=True)
class CsvChunk(FileChunk):
    """Bytes `start` to `stop` of a CSV file. A file that must be streamed has no `stop`."""

    is_text = True

    text: TextFile
    dialect: Dialect
    header: tuple[str, ...]
    start: int
    stop: int | None
    #: Whether it is known to be UTF-8 with no blank line or padding, which Arrow takes as it is.
    is_clean: bool = False

    def inspect(
        self,
        names: Sequence[str],
        saved_names: Sequence[str] = (),
        save: Callable[[int, Columns], object] | None = None,
    ) -> ChunkInfo:
        """Inspect the columns `names`. Pass each block's first row and `saved_names` to `save`."""
        file, n_rows, blank, is_clean = self.file, 0, BlankRows(), True
        parsed = list(dict.fromkeys([*names, *saved_names]))
        stats: dict[str, list[ColumnStats]] = {name: [] for name in names}
        encodings, warnings, edge_rows = set(), set(), list[EdgeRow]()
        unnamed = [position for position, name in enumerate(self.header) if names and not name]
        try:
            for raw in self._blocks():
                self._check_length(raw)
                block, encoding, dropped = self._prepare(raw)
                self._check_quotes(block)
                table = self._parse(block, [*self._locate(parsed), *unnamed])
                _check_no_header(table, names)
                columns = dict(zip(parsed, map(to_one_array, table.columns), strict=False))
                if save is not None:
                    save(n_rows, columns)
                fields = {name: columns[name] for name in names}
                for name, found in profile_fields(file.name, fields, file.options.missing).items():
                    stats[name] += shift_rows(found, n_rows)
                warnings |= {
                    f"column {position + 1} has no name, and is left out"
                    for position, column in zip(unnamed, table.columns[len(parsed) :], strict=False)
                    if column.null_count < len(column)
                }
                rows = range(n_rows, n_rows + len(table))
                edge_rows += find_edge_rows(block, rows, self.dialect, self.header)
                n_rows, blank = rows.stop, blank.extend(dropped, len(table))
                is_clean &= block is raw
                encodings.add(encoding)
        except BadRowError as error:
            return ChunkInfo(n_rows + error.args[0], {}, fault=error.args[1])
        detected, chunk = frozenset(filter(None, encodings)), replace(self, is_clean=is_clean)
        info = ChunkInfo(n_rows, stats, None, chunk, detected, blank, tuple(sorted(warnings)))
        return replace(info, edge_rows=edge_rows[:1] + edge_rows[1:][-LAST_ROWS:])

    def parse(self, names: Sequence[str]) -> Iterator[Columns]:
        positions = self._locate(names)
        try:
            for block in self._blocks():
                table = self._parse(block if self.is_clean else self._prepare(block)[0], positions)
                yield dict(zip(names, map(to_one_array, table.columns), strict=True))
        except BadRowError as error:
            raise DataError(f"cannot read {self.file.name}: {error.args[1]}") from None

    def scan(self) -> csv_cuts.Scan:
        return csv_cuts.scan(b"".join(self._blocks()), self.dialect)

    def _locate(self, names: Sequence[str]) -> list[int]:
        positions = {name: position for position, name in enumerate(self.header)}
        return [positions[name] for name in names]

    def _blocks(self) -> Iterator[bytes]:
        """Yield the chunk's bytes in runs of whole records."""
        if n_lines := self.file.options.skip_footer:
            return drop_footer(self._read_blocks(), n_lines, self.dialect.delimiter)
        return self._read_blocks()

    def _read_blocks(self) -> Iterator[bytes]:
        chunk_bytes = _widen(CHUNK_BYTES, len(self.header))
        with self.text.open() as stream:
            if self.stop is not None:
                if self.stop - self.start > MAX_LINE_BYTES + chunk_bytes + 2:
                    raise BadRowError(0, f"it or a later row never ends: {TOO_LONG}; check quotes")
                before = stream.read_at(1, self.start - 1) if self.start else b""
                yield _join_line_end(before, stream.read_at(self.stop - self.start, self.start))
                return
            before, rest = stream.read(self.start)[-1:], b""
            while more := stream.read(chunk_bytes):
                data, before = rest + more if rest else _join_line_end(before, more), more[-1:]
                length, _ = csv_cuts.whole_records(data, self.dialect)
                yield data[:length]
                rest = data[length:]
                if len(rest) > MAX_LINE_BYTES:
                    raise BadRowError(0, f"it never ends: {TOO_LONG}; check its quotes")
            yield rest

    def _prepare(self, block: bytes) -> tuple[bytes, str | None, BlankRows]:
        """Return the block as Arrow needs it, its encoding, and the count of blank rows."""
        blank = BlankRows()
        if len(self.header) > 1:
            keeps = bool(self.file.options.keep_blank_rows)
            block, blank = csv_cuts.drop_blanks(block, self.dialect, keeps_rows=keeps)
        try:
            return *self.text.decode(block), blank
        except UnicodeDecodeError as error:
            length, _ = csv_cuts.whole_records(block[: error.start], self.dialect)
            reason = f"it is not {self.text.encoding or 'utf-8'} text; {ENCODING_HINT}"
            raise BadRowError(len(self._parse(block[:length], ())), reason) from None

    def _check_length(self, block: bytes) -> None:
        """Refuse a record that is too long. It would take most of a block, and so its middle."""
        if len(block) > MAX_LINE_BYTES:
            view = memoryview(block)
            start, _ = csv_cuts.whole_records(view[: len(block) // 2], self.dialect)
            length, _ = csv_cuts.whole_records(view[start:], self.dialect, first=True)
            if (length - 1 if length else len(block) - start) > MAX_LINE_BYTES:
                raise BadRowError(len(self._parse(self._prepare(block[:start])[0], ())), TOO_LONG)

    def _check_quotes(self, block: bytes) -> None:
        """Refuse an open quote. Arrow would take all that follows for one field, in silence."""
        if b'"' in block:
            length, state = csv_cuts.whole_records(block, self.dialect)
            if state == csv_cuts.QUOTED:
                raise BadRowError(len(self._parse(block[:length], ())), OPEN_QUOTE)

    def _parse(self, block: bytes, positions: Sequence[int]) -> pa.Table:
        delimiter = self.dialect.delimiter
        try:
            return _read_fields(block, delimiter, len(self.header), list(map(str, positions)))
        except pa.ArrowInvalid as error:
            if not (ragged := _RAGGED.search(str(error))):
                raise BadRowError(0, f"it or a later row cannot be parsed: {error}") from None
        row, expected, n_fields, text = ragged.groups()
        raise BadRowError(
            int(row) - 1,
            f"it has {n_fields} fields, but the header has {expected}: {text[:80]!r}; correct the "
            f"row, or if {delimiter!r} is not the delimiter, give Files(delimiter=...) "
            "(--delimiter). Files(skip_footer=N) (--skip-footer) leaves out notes at the end",
        )


def _widen(chunk_bytes: int, n_columns: int) -> int:
    """Return a larger size of chunk for a wide table, since each column has a cost of its own."""
    return chunk_bytes * min(4, 1 + n_columns // 1000)


def _check_no_header(table: pa.Table, names: Sequence[str]) -> None:
    """Refuse a row that repeats the header, as one in files that were joined does."""
    if len(names) > 1 and pc.index(table[0], names[0]).as_py() >= 0:
        repeats = functools.reduce(pc.and_, (pc.equal(table[i], n) for i, n in enumerate(names)))
        if (row := pc.index(repeats, True).as_py()) >= 0:
            raise BadRowError(row, "it repeats the header")


def _join_line_end(before: bytes, data: bytes) -> bytes:
    """Drop the second half of a CRLF that a cut has split, which is no line of its own."""
    return data.removeprefix(b"\n") if before == b"\r" else data


def _read_fields(block: bytes, delimiter: str, n_fields: int, wanted: list[str]) -> pa.Table:
    """Parse records whose columns are called "0", "1" and so on."""
    # With one column, an empty line is a missing value. Skipping it would shift every later row.
    skips_empty_lines = n_fields > 1
    # Arrow refuses an empty block, and would drop a BOM at its start.
    is_padded = block.startswith(codecs.BOM_UTF8) or not block
    block = b"\n" + block if is_padded else block
    names = [str(position) for position in range(n_fields)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(block),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(block) + 16, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=skips_empty_lines
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(wanted, pa.string()) or {"0": pa.binary()},
            include_columns=wanted or ["0"],
            null_values=[""],
            strings_can_be_null=True,
        ),
    )
    return table[1:] if is_padded and not skips_empty_lines else table


def open_csv(text: TextFile, wanted: Set[str], chunk_bytes: int) -> Source:
    """Read the first lines. The chunks are plain byte ranges until `align_chunks` has seen them."""
    layout = find_layout(text, wanted)
    chunk_bytes = _widen(chunk_bytes, len(layout.names))
    ranges = text.cut(layout.start, chunk_bytes) if layout.names else []
    if ranges and text.file.options.skip_footer:
        ranges = [(layout.start, None)]
    delimiter, notes = layout.dialect.delimiter, layout.notes
    if delimiter != "," and len(layout.names) > 1:
        notes = f"{_DELIMITER_NAMES.get(delimiter, repr(delimiter))} separate its fields", *notes
    return Source(
        text.file.name,
        tuple(filter(None, layout.names)),
        tuple(CsvChunk(text.file, text, layout.dialect, layout.names, *ends) for ends in ranges),
        "csv",
        notes=notes,
        needs_scan=True,
        is_plain=layout.is_plain,
        is_positional=not layout.has_header and not text.file.options.names,
        delimiter=delimiter,
    )


def describe_blank_rows(n_blank: int) -> str:
    keep = name_option("keep_blank_rows", True)
    return f"{n_blank:,} line(s) of bare delimiters are passed over; {keep} reads them as rows"


def align_chunks(sources: Sequence[Source], mapper: Mapper) -> list[Source]:
    """Move the cuts of every CSV file that has several chunks to the starts of records."""
    ranges = [
        [chunk for chunk in source.chunks if isinstance(chunk, CsvChunk) and len(source.chunks) > 1]
        for source in sources
    ]
    scans = iter(mapper(CsvChunk.scan, [chunk for chunks in ranges for chunk in chunks]))
    aligned = []
    for source, chunks in zip(sources, ranges, strict=True):
        if chunks:
            starts, size = [chunk.start for chunk in chunks], chunks[-1].stop or 0
            cuts = csv_cuts.find_cuts(starts, [next(scans) for _ in chunks], size)
            moved = (replace(chunks[0], start=a, stop=b) for a, b in itertools.pairwise(cuts))
            source = replace(source, chunks=tuple(moved))
        aligned.append(source)
    return aligned
