"""Text files as UTF-8 bytes, whatever their compression and encoding."""

import codecs
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import pyarrow as pa

from ...core.errors import DataError
from ..limits import MAX_LINE_BYTES, TOO_LONG
from .files import File
from .read_options import name_option

HEAD_BYTES = 1 << 16
_STEP_BYTES = 1 << 12
#: What a file is taken for if it is not UTF-8, and reads as a Western language.
WESTERN = "cp1252"
NAME_IT = f"name its encoding, as in {name_option('encoding', 'cp1251')}"

_COMPRESSIONS = {rb"\x1f\x8b": "gzip", rb"\x28\xb5\x2f\xfd": "zstd", rb"BZh\d1AY&SY": "bz2"}
_WIDE = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"([\t\n\r -\xff]\0){4}": "utf-16-le",
    rb"(\0[\t\n\r -\xff]){4}": "utf-16-be",
}
_LINE_END = re.compile(rb"[\r\n]")
#: Bytes that Windows-1252 lacks, or a word with no Latin letter, as in Cyrillic or Greek.
_NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[\xc0-\xff]{4}")


class BadRowError(Exception):
    """Its arguments are the number of good rows before a record, and what is wrong with it."""


@dataclass(frozen=True)
class Text:
    file: File
    compression: str | None
    #: None until the bytes have shown whether they are UTF-8 or `WESTERN`.
    encoding: str | None

    @classmethod
    def detect(cls, file: File) -> "Text":
        with file.open() as raw:
            text = cls(file, _look_up(_COMPRESSIONS, raw.read(10)), None)
        return replace(text, encoding=file.reading.encoding or _look_up(_WIDE, text.head(8)))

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
                raise DataError(
                    f"{self.file.name} is not {self.encoding} text ({error}); {NAME_IT}"
                ) from None

    def head(self, n_bytes: int = HEAD_BYTES) -> bytes:
        with self.open() as stream:
            return bytes(stream.read(n_bytes))

    def decode(self, data: bytes) -> tuple[bytes, str | None]:
        """Return whole lines as UTF-8, and the encoding that they were found to have, if any.

        Raises `UnicodeDecodeError`.
        """
        if not self._keeps_ascii or data.isascii():
            return data, None
        if self.encoding not in (None, "utf-8"):
            return data.decode(self.encoding).encode(), None
        try:
            data.decode()
            return data, "utf-8"
        except UnicodeDecodeError:
            if self.encoding or _NOT_WESTERN.search(data):
                raise
            if not data.decode(errors="ignore").isascii():  # Some of it is UTF-8.
                raise
        return data.decode(WESTERN).encode(), WESTERN


def _look_up(patterns: dict[bytes, str], head: bytes) -> str | None:
    return next((name for pattern, name in patterns.items() if re.match(pattern, head)), None)


@dataclass(frozen=True)
class Lines:
    """The lines that begin from byte `start` to `stop`, in a format with one row to a line."""

    text: Text
    start: int
    stop: int | None
    block_bytes: int

    @classmethod
    def cut(cls, text: Text, chunk_bytes: int) -> "list[Lines]":
        text = replace(text, encoding=text.encoding or "utf-8")
        return [cls(text, start, stop, chunk_bytes) for start, stop in text.cut(0, chunk_bytes)]

    def read(self) -> Iterator[bytes]:
        """Yield runs of whole lines, in which every line end is a line feed."""
        for block in self._read_all() if self.stop is None else self._read_range(self.stop):
            block = block.removeprefix(codecs.BOM_UTF8).replace(b"\r", b"\n")
            try:
                yield self.text.decode(block)[0]
            except UnicodeDecodeError as error:
                n_rows = sum(bool(line.strip()) for line in block[: error.start].split(b"\n")[:-1])
                raise BadRowError(n_rows, f"it is not {error.encoding} text; {NAME_IT}") from None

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
