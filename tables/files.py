"""Turning paths, folders, globs and URIs into a list of files."""

import contextlib
import fnmatch
import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.fs

from ..core.errors import DataError, StampflowError

_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class File:
    """`path` holds on any machine that shares the file system. Messages use `name`."""

    filesystem: pyarrow.fs.FileSystem
    path: str
    name: str

    @contextlib.contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        """Yield the file's raw bytes. Any failure to read them becomes an error that names it."""
        try:
            with self.filesystem.open_input_file(self.path) as stream:
                yield stream
        except StampflowError:
            raise
        except (OSError, pa.ArrowException) as error:
            raise DataError(f"cannot read {self.name}: {error}") from error


def find_sizes(files: Sequence[File]) -> list[int | None]:
    """Return each file's size as this machine sees it, or None if it cannot be opened."""

    def find_size(file: File) -> int | None:
        try:
            with file.filesystem.open_input_file(file.path) as stream:
                return int(stream.size())
        except (OSError, pa.ArrowException):
            return None

    return list(map(find_size, files))


def natural_key(file: File) -> tuple[list[str | int], str]:
    """A sort key under which part-2 comes before part-10."""
    runs = re.split(r"([0-9]+)", file.path)
    return [int(run) if index % 2 else run for index, run in enumerate(runs)], file.path


def find_files(location: str | os.PathLike[str]) -> list[File]:
    """Return the files at `location` in natural order.

    A folder is searched to any depth. Names that begin with a dot or an underscore, such as
    `_SUCCESS`, are left out of a folder or a glob.
    """
    text = os.fspath(location)
    try:
        files = _find_remote(text) if "://" in text else _find_local(os.path.expanduser(text))
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"cannot read {text}: {error}") from error
    if files is None:
        raise DataError(f"there is no file or folder {text}")
    if not files:
        raise DataError(f"found no data files at {text}")
    return sorted(files, key=natural_key)


def _find_local(text: str) -> list[File] | None:
    if os.path.exists(text):
        names = [text]
    elif wildcard := _WILDCARD.search(text):
        n_fixed = text.count("/", 0, wildcard.start())
        matches = glob.glob(text, recursive=True)
        names = [name for name in matches if not any(map(_is_hidden, name.split("/")[n_fixed:]))]
    else:
        return None
    filesystem = pyarrow.fs.LocalFileSystem()
    found: dict[str, File] = {}  # `**` matches a folder and also the files in it.
    for name in names:
        if not os.path.isfile(name) and not os.path.isdir(name):
            raise DataError(f"{name} is not a regular file; a table is read more than once")
        found |= {file.path: file for file in _expand(filesystem, os.path.abspath(name), name)}
    return list(found.values())


def _find_remote(uri: str) -> list[File] | None:
    filesystem, path = pyarrow.fs.FileSystem.from_uri(uri)
    # A URI's user part and query may hold credentials, which messages must not show.
    scheme = f"{uri.partition('://')[0]}://"
    if filesystem.get_file_info(path).type != pyarrow.fs.FileType.NotFound:
        return _expand(filesystem, path, scheme + path)
    if not (wildcard := _WILDCARD.search(path)):
        return None
    folder = path[: wildcard.start()].rpartition("/")[0]
    return [
        file
        for file in _expand(filesystem, folder, scheme + folder)
        if fnmatch.fnmatchcase(file.path, path)
        and ("**" in path or file.path.count("/") == path.count("/"))
    ]


def _expand(filesystem: pyarrow.fs.FileSystem, path: str, name: str) -> list[File]:
    if filesystem.get_file_info(path).type != pyarrow.fs.FileType.Directory:
        return [File(filesystem, path, name)]
    path = path.rstrip("/")
    entries = filesystem.get_file_info(pyarrow.fs.FileSelector(path, recursive=True))
    inner = [entry.path.removeprefix(path) for entry in entries if entry.is_file]
    return [
        File(filesystem, path + rest, name.rstrip("/") + rest)
        for rest in inner
        if not any(map(_is_hidden, rest.split("/")))
    ]


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_"))
