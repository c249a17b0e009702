"""File systems by URI: what a URI names, and reading a store in few requests, with retries."""

import contextlib
import functools
import io
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.fs

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

#: Only a tail of `key=value` pairs is a query. Any other "?", and any "#", is part of the path.
_URI = re.compile(
    r"(?P<scheme>[^/]*)://"
    r"(?:(?P<user>[^/:@]*):(?!\d{1,5}/)(?P<password>[^@]*(?:@[^/@]*)*)@)?"
    r"(?P<host>[^/?]*)(?P<path>.*?)(?P<query>\?[\w.-]+=[^?]*)?",
    re.DOTALL,
)
_RETRY_S = 30.0
_LEAST_READ_BYTES, _MOST_AHEAD_BYTES = 1 << 16, 1 << 22
_CONCURRENT_REQUESTS = 16
#: What the calls of a file system raise.
STORAGE_ERRORS = (OSError, ValueError, pa.ArrowException)


LOCAL = pyarrow.fs.LocalFileSystem()


class Uri(NamedTuple):
    """The parts of a URI. Messages may show only `name`."""

    scheme: str
    #: The user, the password and the host.
    authority: str
    #: As it was written, with any percent signs.
    path: str
    query: str
    name: str

    @classmethod
    def parse(cls, text: str) -> "Uri":
        if (parts := _URI.fullmatch(text)) is None:
            raise ValueError("a URI begins with a scheme, as in s3://bucket/path")
        scheme, user, password, host, path, query = parts.groups()
        name = f"{scheme}://{host.rpartition('@')[2]}{path}"
        if user is not None:  # A secret key often has a slash, which few people think to escape.
            host = f"{_escape(user)}:{_escape(password)}@{host}"
        return cls(scheme, host, path, query or "", name)

    def connect(self) -> tuple[pyarrow.fs.FileSystem, list[str]]:
        """Return the file system, and the paths that the URI may mean, the likeliest first.

        People copy an object's name as it is, and programs escape it. Only `file:` URIs are mostly
        written by programs.
        """
        text = f"{self.scheme}://{self.authority}{quote(self.path)}{self.query}"
        try:
            filesystem, path = pyarrow.fs.FileSystem.from_uri(text)
        except STORAGE_ERRORS as error:
            reason = str(error).replace(text, self.name)
        else:
            paths = [unquote(path), path] if self.scheme == "file" else [path, unquote(path)]
            return filesystem, list(dict.fromkeys(paths))
        raise OSError(reason)  # Outside the handler, so that it does not carry Arrow's own error.


def _escape(text: str) -> str:
    return quote(unquote(text), safe="")


def list_folder(
    filesystem: pyarrow.fs.FileSystem, folder: str, *, recursive: bool = False
) -> list[pyarrow.fs.FileInfo]:
    """Return the entries of a folder, or none if it is absent or is a file."""
    selector = pyarrow.fs.FileSelector(folder, allow_not_found=True, recursive=recursive)
    with contextlib.suppress(NotADirectoryError):
        return list(filesystem.get_file_info(selector))
    return []


def is_denied(error: OSError) -> bool:
    """Whether a store has refused a request for lack of rights."""
    pattern = r"ACCESS_DENIED|AccessDenied|Authoriz|\b403\b"
    return isinstance(error, PermissionError) or bool(re.search(pattern, str(error)))


def map_requests(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Apply a function that mostly waits for a store to several items at once."""
    if len(items := list(items)) < 2:
        return list(map(function, items))
    threads = ThreadPoolExecutor(_CONCURRENT_REQUESTS, "stampflow-storage")
    try:
        return list(threads.map(function, items))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def retry(request: Callable[[], _Result]) -> _Result:
    """Repeat a request for half a minute, unless the store says that it is absent or forbidden.

    PyArrow's own retries do not do: a file system that was pickled makes three attempts, and none
    is made again whose error reply is longer than the bytes that were asked for.
    """
    deadline, pause_s = time.monotonic() + _RETRY_S, 0.05
    while True:
        try:
            return request()
        except OSError as error:
            is_final = isinstance(error, FileNotFoundError) or is_denied(error)
            if is_final or time.monotonic() > deadline:
                raise
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, 2.0)


class RemoteReader(io.RawIOBase):
    """Reads an open remote file with retries, and reads ahead of small reads that come in order."""

    def __init__(self, stream: pa.NativeFile) -> None:
        self._stream, self._size = stream, int(stream.size())
        self._position = self._start = 0
        #: The bytes of the last request, from `_start` on.
        self._fetched = b""

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._position)
        size, offset = left if size < 0 else min(size, left), self._position - self._start
        if size and not 0 <= offset <= len(self._fetched) - size:
            is_next = 0 <= offset <= len(self._fetched)
            ahead = min(4 * len(self._fetched), 64 * size, _MOST_AHEAD_BYTES) if is_next else 0
            wanted = min(max(size, ahead, _LEAST_READ_BYTES), left)
            self._fetched = retry(functools.partial(self._stream.read_at, wanted, self._position))
            self._start, offset = self._position, 0
        data = self._fetched[offset : offset + size]
        self._position += len(data)
        return data
