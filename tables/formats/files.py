"""A data file on any file system, which must stay as it was when it was first opened."""

import contextlib
import hashlib
import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.fs

from ...core.errors import DataError, StampflowError
from ...core.storage import (
    STORAGE_ERRORS,
    RemoteReader,
    map_requests,
    retry,
)
from .read_options import ReadOptions

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
#: Each path, with a version that the driver saw, and that of this node's copy of the same bytes.
_COPIES: set[tuple[str, Hashable, Hashable]] = set()


@dataclass(frozen=True)
class File:
    """One data file. `path` holds on any machine that shares it, and messages use `name`."""

    filesystem: pyarrow.fs.FileSystem = field(compare=False)
    path: str
    name: str
    options: ReadOptions = field(default_factory=ReadOptions)
    #: Its size, and its times or its store's tag. They are recorded when it is first opened, which
    #: for a local file is when the driver finds it, and must hold whenever it is read.
    version: tuple[object, ...] | None = field(default=None, compare=False)

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, pyarrow.fs.LocalFileSystem)

    @contextlib.contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        """Yield the file's raw bytes. A failure to read them, or a change, is a `DataError`."""
        try:
            with self._open_stream() as stream:
                self._check_version(stream)
                try:
                    yield stream if self.is_local else pa.PythonFile(RemoteReader(stream), "r")
                except Exception:  # A change explains any other error.
                    self._check_version()
                    raise
                self._check_version()
        except StampflowError:
            raise
        except (OSError, pa.ArrowException, UnicodeError) as error:
            raise DataError(f"cannot read {self.name}: {error}") from error

    def _open_stream(self) -> pa.NativeFile:
        if self.is_local:
            return pa.OSFile(os.fsencode(self.path))  # Its name may not be UTF-8.
        return retry(lambda: self.filesystem.open_input_file(self.path))

    def read_version(self, stream: pa.NativeFile | None = None) -> tuple[object, ...]:
        """Return what `version` would be now. A newly opened stream saves a request."""
        if stream is None:
            with self._open_stream() as stream:
                return self.read_version(stream)
        if self.is_local:
            status = os.stat(self.path)  # On NFS, these are current only since it has been opened.
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns
        tag = {key.lower(): value for key, value in stream.metadata().items()}.get("etag")
        return stream.size(), tag or self.filesystem.get_file_info(self.path).mtime_ns

    def _check_version(self, stream: pa.NativeFile | None = None) -> None:
        seen = self.read_version(stream)
        if self.version is None:
            object.__setattr__(self, "version", seen)
        elif seen != self.version and (self.path, self.version, seen) not in _COPIES:
            raise DataError(
                f"{self.name} has changed since it was first read; leave a table's files as they "
                "are for as long as a job or a Dataset uses them"
            )

    def check_unchanged(self) -> None:
        with self.open():
            pass

    def hash_bytes(self) -> str:
        digest = hashlib.sha256()
        with self.open() as stream:
            while block := stream.read(1 << 22):
                digest.update(block)
        return digest.hexdigest()

    def list_folder_keys(self) -> dict[str, str | None]:
        """Return the values that folders such as year=2013 give to its rows, as in Hive."""
        pairs = (part.partition("=") for part in printable(self.path).split("/")[:-1])
        return {
            unquote(key): None if value == _HIVE_NULL else unquote(value)
            for key, sign, value in pairs
            if key and sign
        }


def find_versions(files: Sequence[File]) -> list[tuple[object, ...] | None]:
    """Return each file's version as this machine sees it, or None if it cannot be opened."""

    def find(file: File) -> tuple[object, ...] | None:
        with contextlib.suppress(*STORAGE_ERRORS):
            return file.read_version()
        return None

    return map_requests(find, files)


def accept_copies(copies: Sequence[tuple[File, tuple[object, ...]]]) -> None:
    """Let this process read each file in another version, which is known to have the same bytes."""
    _COPIES.update((file.path, file.version, version) for file, version in copies)


def printable(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")
