"""CSV files. Fields are read as raw text, so that no chunk guesses a type from its own rows."""

import codecs
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ..core.errors import DataError
from . import csv_cuts
from .batch import Batch
from .chunks import Facts, Mapper, Source
from .files import File
from .kinds import Sighting
from .spellings import sight_strings

CHUNK_BYTES = 8 << 20
_LONGEST_RECORD_BYTES = 256 << 20
_DELIMITERS = ",\t;|"
_COMPRESSIONS = {rb"\x1f\x8b": "gzip", rb"\x28\xb5\x2f\xfd": "zstd", rb"BZh\d1AY&SY": "bz2"}
_RAGGED = re.compile(r"Row #(\d+): Expected (\d+) columns, got (\d+): (.*)", re.DOTALL)
_NOT_UTF8 = re.compile(r"Row #(\d+): .*invalid UTF8")
_OPEN_QUOTE = "a quote opens here and is never closed"


class _BadRecordError(Exception):
    """Its arguments are the number of good rows before the record, and what is wrong with it."""


@dataclass(frozen=True)
class CsvChunk:
    """Bytes `start` to `stop` of a file. A compressed file is one chunk, with no `stop`."""

    file: File
    compression: str | None
    delimiter: str
    header: tuple[str, ...]
    start: int
    stop: int | None

    def inspect(self, names: Sequence[str]) -> Facts:
        n_rows = 0
        sightings: dict[str, list[Sighting]] = {name: [] for name in names}
        try:
            for block in self._blocks():
                self._check_quotes(block)
                table = self._parse(block, names)
                _check_no_header(table, names)
                for name in names:
                    for seen in sight_strings(self.file.name, table[name].combine_chunks()):
                        sightings[name].append(replace(seen, row=n_rows + (seen.row or 0)))
                n_rows += len(table)
        except _BadRecordError as error:
            return Facts(n_rows + error.args[0], {}, fault=error.args[1])
        return Facts(n_rows, sightings)

    def read(self, names: Sequence[str]) -> Iterator[Batch]:
        done = 0
        try:
            for block in self._blocks():
                table = self._parse(block, names)
                columns = {name: table[name].combine_chunks() for name in names}
                rows = np.arange(done, done + len(table))
                yield Batch(self.file.name, rows, columns, spelled=True)
                done += len(table)
        except _BadRecordError as error:
            raise DataError(f"cannot read {self.file.name}: {error.args[1]}") from None

    def scan(self) -> csv_cuts.Scan:
        return csv_cuts.scan(b"".join(self._blocks()), self.delimiter)

    def _blocks(self) -> Iterator[bytes]:
        """Yield the chunk's bytes in runs of whole records."""
        with self.file.open() as raw:
            if self.stop is not None:
                if self.stop - self.start > _LONGEST_RECORD_BYTES:
                    raise _BadRecordError(0, "a record here or soon after never ends; check quotes")
                data = raw.read_at(self.stop - self.start + 1, self.start - 1)
                yield data[_skip_line_end(data) :]
                return
            stream = pa.CompressedInputStream(raw, self.compression)
            before, rest = stream.read(self.start)[-1:], b""
            while more := stream.read(CHUNK_BYTES):
                data = rest + more if rest else more[_skip_line_end(before + more[:1]) - 1 :]
                before = more[-1:]
                length, _ = csv_cuts.whole_records(data, self.delimiter)
                yield data[:length]
                rest = data[length:]
                if len(rest) > _LONGEST_RECORD_BYTES:
                    raise _BadRecordError(0, "this record never ends; check its quotes")
            yield rest

    def _check_quotes(self, block: bytes) -> None:
        """Arrow would take the rest of the file for one field, and say nothing."""
        if b'"' in block:
            length, state = csv_cuts.whole_records(block, self.delimiter)
            if state == csv_cuts.QUOTED:
                raise _BadRecordError(len(self._parse(block[:length], ())), _OPEN_QUOTE)

    def _parse(self, block: bytes, names: Sequence[str]) -> pa.Table:
        keys = {name: str(position) for position, name in enumerate(self.header)}
        wanted = [keys[name] for name in names]
        try:
            table = _read_fields(block, self.delimiter, len(self.header), wanted)
        except pa.ArrowInvalid as error:
            if ragged := _RAGGED.search(str(error)):
                row, expected, found, text = ragged.groups()
                reason = f"it has {found} fields, but the header has {expected}: {text[:80]!r}"
                raise _BadRecordError(int(row) - 1, reason) from None
            if garbled := _NOT_UTF8.search(str(error)):
                reason = "it is not UTF-8 text; save the file as UTF-8"
                raise _BadRecordError(int(garbled[1]) - 1, reason) from None
            raise _BadRecordError(0, f"it or a later row cannot be parsed: {error}") from None
        return table.rename_columns(names) if names else table


def _check_no_header(table: pa.Table, names: Sequence[str]) -> None:
    """Files that were joined with their headers would gain a false class or category."""
    if len(names) > 1 and pc.index(table[names[0]], names[0]).as_py() >= 0:
        repeats = functools.reduce(pc.and_, (pc.equal(table[name], name) for name in names))
        if (row := pc.index(repeats, True).as_py()) >= 0:
            raise _BadRecordError(row, "it repeats the header")


def _skip_line_end(data: bytes) -> int:
    """Given a record and the byte before it, return its start: a cut may have split a CRLF."""
    return 2 if data.startswith(b"\r\n") else 1


def _read_fields(block: bytes, delimiter: str, n_fields: int, wanted: list[str]) -> pa.Table:
    """Parse records whose columns are called "0", "1" and so on."""
    # With one column, an empty line is a missing value. Skipping it would shift every later row.
    skips_empty_lines = n_fields > 1
    # Arrow refuses an empty block, and would drop a BOM at its start.
    is_padded = block.startswith(codecs.BOM_UTF8) or not block
    block = b"\n" + block if is_padded else block
    table = pyarrow.csv.read_csv(
        pa.BufferReader(block),
        pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=len(block) + 16,
            column_names=[str(position) for position in range(n_fields)],
        ),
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


def open_csv(file: File, chunk_bytes: int) -> Source:
    """Read the header. The chunks are plain byte ranges until `align_chunks` has seen them."""
    with file.open() as raw:
        size, magic = raw.size(), raw.read_at(10, 0)
        compression = next((name for m, name in _COMPRESSIONS.items() if re.match(m, magic)), None)
        raw.seek(0)
        stream = pa.CompressedInputStream(raw, compression) if compression else raw
        delimiter, header, start = _read_header(file, stream)
    whole = CsvChunk(file, compression, delimiter, header, start, None)
    ranges = [(at, min(at + chunk_bytes, size)) for at in range(start, size, chunk_bytes)]
    chunks = [whole] if compression else [replace(whole, start=a, stop=b) for a, b in ranges]
    notes = [
        f"{file.name}: column {position + 1} has no name, and is left out"
        for position, name in enumerate(header)
        if not name
    ]
    columns = tuple(filter(None, header))
    return Source(file.name, columns, tuple(chunks) if header else (), tuple(notes))


def _read_header(file: File, stream: pa.NativeFile) -> tuple[str, tuple[str, ...], int]:
    """Return the delimiter, the column names and the offset of the first row."""
    head = stream.read(1 << 16)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise DataError(f"{file.name} is UTF-16 text; save it as UTF-8")
    while True:
        body = head.removeprefix(codecs.BOM_UTF8).lstrip(b"\r\n")
        # The first line alone decides the delimiter, once its quoted parts are taken out.
        line = re.split(rb"[\r\n]", re.sub(rb'"[^"]*"', b"", body), maxsplit=1)[0]
        delimiter = max(_DELIMITERS, key=lambda candidate: line.count(candidate.encode()))
        length, state = csv_cuts.whole_records(body, delimiter, first=True)
        if length or len(head) > _LONGEST_RECORD_BYTES or not (more := stream.read(len(head))):
            break
        head += more
    record = body[: length or None]
    if not record:
        return delimiter, (), len(head)
    try:
        if b"\0" in record:
            raise ValueError("it holds binary data")
        if state == csv_cuts.QUOTED:
            raise ValueError(_OPEN_QUOTE)
        names = pyarrow.csv.read_csv(
            pa.BufferReader(record.decode().encode() + b"\n"),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(record) + 16),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        ).column_names
    except ValueError as error:
        raise DataError(
            f"{file.name} is neither Parquet nor UTF-8 CSV; in its first line, {error}"
        ) from None
    return delimiter, tuple(name.strip() for name in names), len(head) - len(body) + len(record)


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
            pairs = itertools.pairwise(cuts)
            source = replace(
                source, chunks=tuple(replace(chunks[0], start=a, stop=b) for a, b in pairs)
            )
        aligned.append(source)
    return aligned
