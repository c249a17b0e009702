"""Arrow IPC files, also called Feather, and IPC streams."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from ..schema.kinds import is_binary, is_text
from .arrays import convert_pandas_type, import_pandas_types
from .chunks import Columns, FileChunk, Source, rows_per_batch, split_columns
from .files import File

_CHUNK_BYTES = 32 << 20


@dataclass(frozen=True)
class IpcChunk(FileChunk):
    """Some record batches of an Arrow file."""

    #: Its record batches. A stream has no footer that lists them, so it is one chunk.
    batches: range | None

    def parse(self, names: Sequence[str]) -> Iterator[Columns]:
        """Yield these columns, or with no `names` the first, by which the rows can be counted."""
        size = rows_per_batch(len(names))
        with self.file.open() as stream:
            open_reader = pa.ipc.open_stream if self.batches is None else pa.ipc.open_file
            schema = open_reader(stream).schema
            import_pandas_types(schema)
            stream.seek(0)
            fields = sorted(map(schema.get_field_index, names)) or [0]
            options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
            reader = open_reader(stream, options=options)
            for whole in reader if self.batches is None else map(reader.get_batch, self.batches):
                whole.validate(full=True)  # Arrow trusts a file's offsets.
                for start in range(0, len(whole), size):
                    part = whole[start : start + size]
                    yield dict(
                        zip(part.schema.names, map(convert_pandas_type, part.columns), strict=True)
                    )


def open_ipc(file: File) -> Source:
    with file.open() as stream:
        if stream.read_at(6, 0) != b"ARROW1":
            stream.seek(0)
            schema = pa.ipc.open_stream(stream).schema
            chunks: tuple[IpcChunk, ...] = (IpcChunk(file, None),)
        else:
            reader = pa.ipc.open_file(stream)
            schema, batches = reader.schema, range(reader.num_record_batches)
            step = max(1, len(batches) * _CHUNK_BYTES // stream.size())
            chunks = tuple(IpcChunk(file, batches[at : at + step]) for at in batches[::step])
        columns, non_features = split_columns(schema)
    plain = not any(is_text(stored) or is_binary(stored) for stored in schema.types)
    return Source(
        file.name, columns, chunks, "arrow", non_features, needs_scan=True, is_plain=plain
    )
