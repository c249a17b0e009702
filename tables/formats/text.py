"""Text files as UTF-8 bytes, whatever their compression and encoding."""

import abc
import codecs
import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from ...core.errors import DataError
from ..limits import MAX_LINE_BYTES, TOO_LONG
from .chunks import ChunkInfo, Columns, FileChunk
from .files import File
from .read_options import name_option

HEAD_BYTES = 1 << 16
_STEP_BYTES = 1 << 12
ENCODING_HINT = f"name its encoding, as in {name_option('encoding', 'cp1251')}"

_COMPRESSIONS = {rb"\x1f\x8b": "gzip", rb"\x28\xb5\x2f\xfd": "zstd", rb"BZh\d1AY&SY": "bz2"}
_LINE_END = re.compile(rb"[\r\n]")
_NON_ASCII_WORD = re.compile(rb"[A-Za-z]{0,20}[\x80-\xff][A-Za-z\x80-\xff]*")
#: A few Western words fit many code pages about as well, so another must be far likelier.
_PRIOR_ODDS = {"Windows-1252": 100}


class BadRowError(Exception):
    """A record cannot be read. The arguments are the number of rows before it, and the reason."""


def detect_encoding(data: bytes) -> str:
    """Return the codec in which to read some bytes: one of Unicode's, or Windows-1252.

    A table has too few words to tell other code pages apart. Text that seems to be in one of those
    is taken for UTF-8, and so is refused at its first row that is not.
    """
    import chardet  # Only now: it is slow to load, and ASCII needs none.

    # A table's numbers and ASCII words would drown the evidence. UTF-16 and -32 have zero bytes.
    sample = data if b"\0" in data else b" " + b" ".join(_NON_ASCII_WORD.findall(data))
    guesses = chardet.detect_all(
        sample, True, encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True
    )
    best = max(guesses, key=lambda g: g["confidence"] * _PRIOR_ODDS.get(g["encoding"] or "", 1))
    codec = codecs.lookup(best["encoding"] or "utf-8").name.removesuffix("-sig")
    return codec if codec.startswith(("utf-16", "utf-32", "cp1252")) else "utf-8"


@dataclass(frozen=True)
class TextFile:
    """A text file, with its compression and its encoding."""

    file: File
    compression: str | None
    #: None if its head is ASCII. Each later run of lines then shows its own.
    encoding: str | None

    @classmethod
    def detect(cls, file: File) -> "TextFile":
        with file.open() as raw:
            magic = raw.read(10)
        compression = next((name for m, name in _COMPRESSIONS.items() if re.match(m, magic)), None)
        text = cls(file, compression, file.options.encoding)
        if text.encoding or ((head := text.head()).isascii() and b"\0" not in head):
            return text
        return replace(text, encoding=detect_encoding(head))

    @property
    def _keeps_ascii(self) -> bool:
        """Whether a byte below 128 is always that ASCII character."""
        return (self.encoding or "utf-8").startswith(("utf-8", "ascii", "cp125", "iso8859"))

    def cut(self, start: int, chunk_bytes: int) -> list[tuple[int, int | None]]:
        """Return ranges of bytes from `start` on. If it must be streamed, one with no end."""
        if self.compression or not self._keeps_ascii:
            return [(start, None)]
        with self.file.open() as raw:
            size = raw.size()
        return [(at, min(at + chunk_bytes, size)) for at in range(start, size, chunk_bytes)]

    @contextlib.contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        """Yield bytes in which ASCII is itself. `decode` finishes the work on a run of lines."""
        with self.file.open() as stream:
            if self.compression:
                stream = pa.CompressedInputStream(stream, self.compression)
            if not self._keeps_ascii:
                stream = pa.transcoding_input_stream(stream, self.encoding, "utf-8")
            try:
                yield stream
            except UnicodeError as error:
                problem = f"{self.file.name} is not {self.encoding} text ({error})"
                raise DataError(f"{problem}; {ENCODING_HINT}") from None

    def head(self, n_bytes: int = HEAD_BYTES) -> bytes:
        with self.open() as stream:
            return bytes(stream.read(n_bytes))

    def decode(self, data: bytes) -> tuple[bytes, str | None]:
        """Return whole lines as UTF-8, and the encoding that they had unless they are ASCII.

        Raises `UnicodeDecodeError`.
        """
        if not self._keeps_ascii or data.isascii():
            return data, None
        if (encoding := self.encoding) is None:
            start = max(int(np.argmax(np.frombuffer(data, np.uint8) > 127)) - 20, 0)
            encoding = detect_encoding(data[start : start + HEAD_BYTES])
        text = data.decode(encoding)
        return data if encoding == "utf-8" else text.encode(), encoding


@dataclass(frozen=True)
class LineChunk(FileChunk):
    """The lines that begin from byte `start` to `stop`, in a format with one row to a line.

    Only a whole pass shows which columns such a file has. `discover` makes that pass.
    """

    text: TextFile
    start: int
    stop: int | None
    block_bytes: int
    #: What that pass found. It stays with the driver.
    info: ChunkInfo = ChunkInfo(0, {})

    @classmethod
    def cut(cls, text: TextFile, size: int) -> tuple[Self, ...]:
        text = replace(text, encoding=text.encoding or "utf-8")
        return tuple(cls(text.file, text, start, stop, size) for start, stop in text.cut(0, size))

    def discover(self) -> Self:
        chunk = self
        try:
            for block in self._read_lines():
                chunk = chunk._add_block(block)
        except BadRowError as error:
            n_rows, fault = error.args
            return replace(self, info=ChunkInfo(chunk.info.n_rows + n_rows, {}, fault))
        return chunk

    def inspect(self, names: Sequence[str]) -> ChunkInfo:
        return replace(self.info, chunk=replace(self, info=LineChunk.info))

    def parse(self, names: Sequence[str]) -> Iterator[Columns]:
        try:
            yield from (self._parse_block(block, names) for block in self._read_lines())
        except (BadRowError, pa.ArrowException) as error:
            raise DataError(f"cannot read {self.file.name}: {error.args[-1]}") from None

    @abc.abstractmethod
    def _add_block(self, block: bytes) -> Self:
        """Return the chunk with these lines' rows and columns added to what it knows."""

    @abc.abstractmethod
    def _parse_block(self, block: bytes, names: Sequence[str]) -> Columns: ...

    def _read_lines(self) -> Iterator[bytes]:
        """Yield runs of whole lines, in which every line end is a line feed."""
        for block in self._read_all() if self.stop is None else self._read_range(self.stop):
            block = block.removeprefix(codecs.BOM_UTF8).replace(b"\r", b"\n")
            if len(block) > MAX_LINE_BYTES:
                lengths = [len(line) for line in block.split(b"\n") if line.strip()]
                if max(lengths, default=0) > MAX_LINE_BYTES:
                    raise BadRowError(lengths.index(max(lengths)), TOO_LONG)
            try:
                yield self.text.decode(block)[0]
            except UnicodeDecodeError as error:
                n_rows = sum(bool(line.strip()) for line in block[: error.start].split(b"\n")[:-1])
                raise BadRowError(
                    n_rows, f"it is not {error.encoding} text; {ENCODING_HINT}"
                ) from None

    def _read_all(self) -> Iterator[bytes]:
        with self.text.open() as stream:
            ahead = b""
            while data := ahead + stream.read(self.block_bytes):
                rest, ahead = _finish_line(stream)
                yield data + rest

    def _read_range(self, stop: int) -> Iterator[bytes]:
        with self.text.open() as stream:
            stream.seek(first := max(self.start - 1, 0))
            data = stream.read(stop - first)
            if self.start:
                end = _LINE_END.search(data)
                data = data[end.end() :] if end else b""
            if data:
                yield data if data.endswith((b"\n", b"\r")) else data + _finish_line(stream)[0]


def _finish_line(stream: pa.NativeFile) -> tuple[bytes, bytes]:
    """Return the bytes through the next line end, and those that were read beyond it."""
    parts: list[bytes] = []
    while more := stream.read(_STEP_BYTES):
        if end := _LINE_END.search(more):
            return b"".join([*parts, more[: end.end()]]), more[end.end() :]
        parts.append(more)
        if len(parts) * _STEP_BYTES > MAX_LINE_BYTES:
            raise BadRowError(0, f"it or a later row never ends: {TOO_LONG}")
    return b"".join(parts), b""
