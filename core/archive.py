"""The archive format: an uncompressed ZIP of a JSON manifest and Arrow IPC streams.

Equal contents give equal bytes. Reading an archive runs no code from it.
"""

import hashlib
import io
import json
import os
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow as pa

from .errors import ArchiveError
from .files import as_archive_error, write_atomically
from .tensors import table_from_buffer, table_to_buffer

#: The newest format version of each kind of file. A reader refuses a file with a later one.
FORMAT_VERSIONS = {"model": 2, "checkpoint": 2, "graph": 1}
MAX_BYTES = 16 << 30
#: Parsed JSON takes many times its size in memory.
MAX_MANIFEST_BYTES = 1 << 30
_MANIFEST = "manifest.json"


class NewerFormatError(ArchiveError):
    """A later Stampflow wrote the file, which may well be sound."""


@dataclass(frozen=True)
class Archive:
    """The contents of a saved model, checkpoint or graph: JSON values, and Arrow tables."""

    kind: str
    info: Mapping[str, Any]
    tables: Mapping[str, pa.Table]
    #: The format version. By default it is the newest of its kind.
    version: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "version", self.version or FORMAT_VERSIONS[self.kind])


def write_archive(path: str | os.PathLike[str], archive: Archive) -> None:
    with as_archive_error(f"write {path}"), write_atomically(path) as file:
        encode_archive(file, archive)


def encode_archive(file: BinaryIO, archive: Archive) -> None:
    streams = {name: table_to_buffer(table) for name, table in archive.tables.items()}
    manifest = {
        "format": "stampflow",
        "version": archive.version,
        "kind": archive.kind,
        "info": archive.info,
        "sha256": {name: hashlib.sha256(data).hexdigest() for name, data in streams.items()},
    }
    members = {_MANIFEST: json.dumps(manifest, indent=1, allow_nan=False).encode()}
    members |= {f"{name}.arrows": data.to_pybytes() for name, data in streams.items()}
    _check_sizes("what is to be saved", {name: len(data) for name, data in members.items()})
    buffer = io.BytesIO()  # A ZIP that is written to a stream has other bytes.
    with zipfile.ZipFile(buffer, "w") as bundle:
        for name, data in members.items():
            bundle.writestr(zipfile.ZipInfo(name), data)
    file.write(buffer.getbuffer())


def _check_sizes(what: str, sizes: Mapping[str, int]) -> None:
    for part, n_bytes, limit in (
        ("data", sum(sizes.values()), MAX_BYTES),
        ("manifest", sizes.get(_MANIFEST, 0), MAX_MANIFEST_BYTES),
    ):
        if n_bytes > limit:
            raise ArchiveError(
                f"{what} has {n_bytes:,} bytes of {part}, and the limit is {limit / 2**30:g} GiB"
            )


def read_archive(path: str | os.PathLike[str], kind: str) -> Archive:
    with as_archive_error(f"read {path}"), open(path, "rb") as file:
        return decode_archive(file, str(path), kind)


def decode_archive(file: BinaryIO, path: str, kind: str) -> Archive:
    damage = (zipfile.BadZipFile, pa.ArrowException, LookupError, ValueError, TypeError)
    try:
        with zipfile.ZipFile(file) as bundle:
            return _read_bundle(bundle, file.seek(0, os.SEEK_END), path, kind)
    except (*damage, AttributeError, EOFError, OSError, OverflowError, RuntimeError) as error:
        raise ArchiveError(f"{path} is not a Stampflow {kind}, or is damaged: {error}") from error


def _read_bundle(bundle: zipfile.ZipFile, n_bytes: int, path: str, kind: str) -> Archive:
    # Members that are stored, and do not overlap, keep a small file from filling the memory.
    if any(member.compress_type != zipfile.ZIP_STORED for member in bundle.infolist()):
        raise ValueError("it has compressed members")
    _check_sizes(path, {member.filename: member.file_size for member in bundle.infolist()})
    if sum(max(member.compress_size, member.file_size) for member in bundle.infolist()) > n_bytes:
        raise ValueError("its members are larger than it is")
    manifest = json.loads(bundle.read(_MANIFEST))
    if manifest["format"] != "stampflow":
        raise ValueError("its manifest is of another format")
    if manifest["kind"] != kind:
        raise ArchiveError(f"{path} holds a {manifest['kind']}, not a {kind}")
    if (version := manifest["version"]) > FORMAT_VERSIONS[kind]:
        raise NewerFormatError(
            f"{path} has format version {version}, and this Stampflow reads up to "
            f"{FORMAT_VERSIONS[kind]}; upgrade Stampflow"
        )
    tables = {}
    for name, checksum in manifest["sha256"].items():
        data = bundle.read(f"{name}.arrows")
        if hashlib.sha256(data).hexdigest() != checksum:
            raise ValueError(f"the checksum of {name!r} is wrong")
        tables[name] = table = table_from_buffer(data)
        # Arrow's own compression, or a length with no data behind it, would do the same.
        if table.get_total_buffer_size() > len(data) or len(table) > 8 * len(data):
            raise ValueError(f"the table {name!r} is larger than its bytes")
        table.validate(full=True)
    return Archive(kind, manifest["info"], tables, version)
