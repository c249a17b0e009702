"""Turning paths, folders, globs and URIs into a list of files."""

import contextlib
import fnmatch
import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.fs

from ...core.errors import DataError, StampflowError
from .read_options import Files, ReadOptions

_WILDCARD = re.compile(r"[*?[]")
#: Spark keeps a folder such as _key=1. The rest is what Windows, Excel and Hadoop leave about.
_HIDDEN = re.compile(r"\..*|_[^=]*|Thumbs\.db|desktop\.ini|~\$.*|.*_\$folder\$", re.DOTALL)
_DEEPEST = 32
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class File:
    """`path` holds on any machine that shares the file system. Messages use `name`."""

    filesystem: pyarrow.fs.FileSystem
    path: str
    name: str
    options: ReadOptions = field(default_factory=ReadOptions)

    @contextlib.contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        """Yield the file's raw bytes. Any failure to read them becomes an error that names it."""
        try:
            if isinstance(self.filesystem, pyarrow.fs.LocalFileSystem):
                stream = pa.OSFile(os.fsencode(self.path))  # Its name may not be UTF-8.
            else:
                stream = self.filesystem.open_input_file(self.path)
            with stream:
                yield stream
        except StampflowError:
            raise
        except (OSError, pa.ArrowException, UnicodeError) as error:
            raise DataError(f"cannot read {self.name}: {error}") from error

    def list_folder_keys(self) -> dict[str, str | None]:
        """Return the values that folders such as year=2013 give to its rows, as in Hive."""
        pairs = (part.partition("=") for part in _printable(self.path).split("/")[:-1])
        return {
            unquote(key): None if value == _HIVE_NULL else unquote(value)
            for key, sign, value in pairs
            if key and sign
        }


def find_sizes(files: Sequence[File]) -> list[int | None]:
    """Return each file's size as this machine sees it, or None if it cannot be opened."""
    sizes: list[int | None] = [None] * len(files)
    for i, file in enumerate(files):
        with contextlib.suppress(DataError), file.open() as stream:
            sizes[i] = int(stream.size())
    return sizes


def natural_key(file: File) -> tuple[list[str | int], str]:
    """Return a sort key under which part-2 comes before part-10."""
    runs = re.split(r"([0-9]+)", file.path)
    return [int(run) if index % 2 else run for index, run in enumerate(runs)], file.path


def find_files(location: str | os.PathLike[str] | Files) -> list[File]:
    """Return the files at `location` in natural order.

    A folder is searched to any depth. Names that begin with a dot or an underscore, such as
    `_SUCCESS`, are left out of a folder or a glob.
    """
    if isinstance(location, Files):
        options = location.options
        return [replace(f, options=options) for path in location.paths for f in find_files(path)]
    text = _printable(path := os.fspath(location))
    try:
        files = _find_remote(text) if "://" in text else _find_local(os.path.expanduser(path))
    except StampflowError:
        raise
    except (OSError, ValueError, pa.ArrowException) as error:
        raise DataError(f"cannot read {text}: {error}") from error
    if files is None:
        raise DataError(f"there is no file or folder {text}")
    if not files:
        raise DataError(f"found no data files at {text}")
    return sorted(files, key=natural_key)


def _find_local(text: str) -> list[File] | None:
    """Return the files at a path or a glob, or None if it is neither."""
    if os.path.exists(text):
        names = [text]
    elif wildcard := _WILDCARD.search(text):
        n_fixed = text.count("/", 0, wildcard.start())
        matches = glob.glob(text, recursive=True)
        names = [name for name in matches if not _is_hidden(name.split("/")[n_fixed:])]
    else:
        return None
    filesystem = pyarrow.fs.LocalFileSystem()
    by_path: dict[str, File] = {}  # `**` matches a folder and also the files in it.
    for name in names:
        if not os.path.isfile(name) and not os.path.isdir(name):
            raise DataError(f"{name} is not a regular file; a table is read more than once")
        path = os.path.abspath(name)
        if os.path.isdir(name):
            inside = _keep_data(filesystem, path, _printable(name), list(_walk(path)))
            by_path |= {file.path: file for file in inside}
        else:
            by_path[path] = File(filesystem, path, _printable(name))
    return list(by_path.values())


def _walk(folder: str, depth: int = 0) -> Iterator[str]:
    """Yield the paths of the files below a folder. Hidden folders are yielded, not searched."""
    if depth > _DEEPEST:
        raise OSError(f"its folders are more than {_DEEPEST} deep; a link may lead in a circle")
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir() and not _is_hidden([entry.name]):
                yield from _walk(entry.path, depth + 1)
            elif entry.is_dir() or entry.is_file() or not os.path.exists(entry.path):
                yield entry.path  # A broken link is reported when it is opened.


def _printable(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def _find_remote(uri: str) -> list[File] | None:
    """Return the files at a URI, which may be a glob, or None if it names nothing."""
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
    return _keep_data(filesystem, path, name, [entry.path for entry in entries if entry.is_file])


def _keep_data(
    filesystem: pyarrow.fs.FileSystem, path: str, name: str, below: Sequence[str]
) -> list[File]:
    """Return those of the paths `below` a folder that are not hidden."""
    path = path.rstrip("/")
    inner = [file_path.removeprefix(path) for file_path in below]
    if any("_delta_log" in rest.split("/") for rest in inner):
        raise DataError(
            f"{name} holds a Delta table, whose files include deleted rows; read it with a Delta "
            "reader, and pass the table or its current files"
        )
    shown = (rest for rest in inner if not _is_hidden(rest.split("/")))
    return [File(filesystem, path + rest, name.rstrip("/") + _printable(rest)) for rest in shown]


def _is_hidden(path_parts: Sequence[str]) -> bool:
    return any(map(_HIDDEN.fullmatch, path_parts))
