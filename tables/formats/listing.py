"""Turning paths, folders, globs and URIs into a list of files."""

import contextlib
import fnmatch
import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow.fs

from ...core.errors import DataError, StampflowError
from ...core.storage import LOCAL, STORAGE_ERRORS, Uri, is_denied, list_folder, map_requests
from .files import File, find_versions, printable
from .read_options import Files, ReadOptions
from .versioned import TableDetector

_WILDCARD = re.compile(r"[*?[]")
#: Spark keeps a folder such as _key=1. The rest is what Windows, Excel and Hadoop leave about.
_HIDDEN = re.compile(r"\..*|_[^=]*|Thumbs\.db|desktop\.ini|~\$.*|.*_\$folder\$", re.DOTALL)
_DEEPEST = 32


def natural_key(file: File) -> tuple[list[str | int], str]:
    """Return a sort key under which part-2 comes before part-10."""
    runs = re.split(r"([0-9]+)", file.path)
    return [int(run) if index % 2 else run for index, run in enumerate(runs)], file.path


def find_files(*locations: str | os.PathLike[str] | Files) -> list[File]:
    """Return the files at each location, in natural order.

    A folder is searched to any depth. Names that begin with a dot or an underscore, such as
    `_SUCCESS`, are left out of a folder or a glob.
    """
    paths = [
        (os.fspath(path), location.options if isinstance(location, Files) else ReadOptions())
        for location in locations
        for path in (location.paths if isinstance(location, Files) else [location])
    ]
    found = map_requests(_Finder().find, (path for path, _ in paths))
    files = [
        replace(file, options=options)
        for (_, options), files in zip(paths, found, strict=True)
        for file in sorted(files, key=natural_key)
    ]
    versions = iter(find_versions([file for file in files if file.is_local]))
    return [replace(f, version=next(versions)) if f.is_local else f for f in files]


class _Finder:
    """Finds the files at paths and URIs. Those of one store share what is known of it."""

    def __init__(self) -> None:
        self._local = TableDetector(LOCAL, "", is_default=True)
        self._remote: dict[tuple[str, str, str], TableDetector] = {}

    def find(self, location: str) -> list[File]:
        name = printable(location)
        try:
            if "://" in location:
                name = (uri := Uri.parse(name)).name
                files = self._find_remote(uri)
            else:
                files = self._find_local(os.path.expanduser(location))
        except StampflowError:
            raise
        except STORAGE_ERRORS as error:
            raise DataError(f"cannot read {name}: {error}") from None
        if files is None:
            raise DataError(f"there is no file or folder {name}")
        if not files:
            raise DataError(f"found no data files at {name}")
        return files

    def _find_local(self, text: str) -> list[File] | None:
        files = _expand_local(text)
        paths = [path for f in files or () for path in (f.path, os.path.realpath(f.path))]
        self._local.check(paths, are_named=os.path.isfile(text))
        return files

    def _find_remote(self, uri: Uri) -> list[File] | None:
        """Return the files at a URI, which may be a glob, or None if it names nothing."""
        filesystem, paths = uri.connect()
        if isinstance(filesystem, pyarrow.fs.LocalFileSystem):
            return self._find_local(next(filter(os.path.exists, paths), paths[0]))
        is_default = not uri.query and "@" not in uri.authority
        new = TableDetector(filesystem, f"{uri.scheme}://", is_default=is_default)
        detector = self._remote.setdefault((uri.scheme, uri.authority, uri.query), new)
        filesystem, paths = detector.filesystem, [path.rstrip("/") for path in paths]
        for path in paths:
            if _is_file(filesystem, path):
                detector.check([path], are_named=True)
                return [File(filesystem, path, detector.scheme + path)]
            if entries := list_folder(filesystem, path, recursive=True):
                return _select(detector, path, entries, [])
        files = None
        for path in paths:
            if not files and (wildcard := _WILDCARD.search(path)):
                folder = path[: wildcard.start()].rpartition("/")[0]
                entries = list_folder(filesystem, folder, recursive=True)
                files = _select(detector, folder, entries, _split_below(folder, path))
        return files


def _select(
    detector: TableDetector,
    folder: str,
    entries: Sequence[pyarrow.fs.FileInfo],
    pattern: Sequence[str],
) -> list[File]:
    """Return the entries below a folder that are data files, and match a glob's parts."""
    below = {entry.path: _split_below(folder, entry.path) for entry in entries if entry.is_file}
    paths = [path for path, parts in below.items() if not _is_hidden(parts)]
    paths = [path for path in paths if _matches(below[path], pattern)]
    detector.add_listing(folder, entries)
    detector.check(paths, are_named=False)
    return [File(detector.filesystem, path, detector.scheme + path) for path in paths]


def _split_below(folder: str, path: str) -> list[str]:
    return path[len(folder) :].strip("/").split("/")


def _is_file(filesystem: pyarrow.fs.FileSystem, path: str) -> bool:
    try:
        return bool(filesystem.get_file_info(path).is_file)
    except OSError as error:
        # Credentials for all that is in a folder need not cover its own name.
        if is_denied(error):
            with contextlib.suppress(OSError):
                if list_folder(filesystem, path) or _WILDCARD.search(path):
                    return False
        raise


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether the parts of a glob match those of a path, or of a folder above it."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches(parts[start:], pattern[1:]) for start in range(len(parts)))
    is_first = bool(parts) and fnmatch.fnmatchcase(parts[0], pattern[0])
    return is_first and _matches(parts[1:], pattern[1:])


def _expand_local(text: str) -> list[File] | None:
    """Return the files at a path or a glob, or None if it is neither."""
    if os.path.exists(text):
        names = [text]
    elif wildcard := _WILDCARD.search(text):
        n_fixed = text.count("/", 0, wildcard.start())
        matches = glob.glob(text, recursive=True)
        names = [name for name in matches if not _is_hidden(name.split("/")[n_fixed:])]
    else:
        return None
    by_path: dict[str, File] = {}  # `**` matches a folder and also the files in it.
    for name in names:
        if not os.path.isfile(name) and not os.path.isdir(name):
            raise DataError(f"{name} is not a regular file; a table is read more than once")
        path = os.path.abspath(name)
        if os.path.isdir(name):
            for inner in _walk(path):
                shown = os.path.join(name, os.path.relpath(inner, path))
                by_path[inner] = File(LOCAL, inner, printable(shown))
        else:
            by_path[path] = File(LOCAL, path, printable(name))
    return list(by_path.values())


def _walk(folder: str, depth: int = 0) -> Iterator[str]:
    """Yield the paths of the files below a folder. Hidden ones are left out."""
    if depth > _DEEPEST:
        raise OSError(f"its folders are more than {_DEEPEST} deep; a link may lead in a circle")
    with os.scandir(folder) as entries:
        for entry in entries:
            if _is_hidden([entry.name]):
                continue
            if entry.is_dir():
                yield from _walk(entry.path, depth + 1)
            elif entry.is_file() or not os.path.exists(entry.path):
                yield entry.path  # A broken link is reported when it is opened.


def _is_hidden(path_parts: Sequence[str]) -> bool:
    return any(map(_HIDDEN.fullmatch, path_parts))
