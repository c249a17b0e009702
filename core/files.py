"""Writing a file so that it appears whole or not at all, and locking one."""

import contextlib
import fcntl
import os
import re
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .errors import ArchiveError, SettingError

_DRAFT = re.compile(r"\.stampflow-[0-9a-f]{12}\.tmp")


def looks_like_uri(path: str | os.PathLike[str]) -> bool:
    """Whether a path is a URI, which may be mistyped, or may have lost a slash to `Path`."""
    return bool(re.match(r"[\w+.-]*:/|[\w+.-]+[:/]+[\w%.+-]*:\S*@", os.fspath(path)))


def check_local(path: str | os.PathLike[str]) -> None:
    if looks_like_uri(path) and not Path(Path(path).parts[0]).is_dir():
        raise SettingError(f"cannot write {path}: this must be a local path, not a URI")


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise `SettingError` if `path` cannot be written. Call it before the work, not after."""
    check_local(path)
    target = Path(path)
    if target.is_dir():
        raise SettingError(f"cannot write {target}: it is a folder")
    if not target.parent.is_dir():
        raise SettingError(f"cannot write {target}: there is no folder {target.parent}")
    if not os.access(target if _is_special(target) else target.parent, os.W_OK):
        raise SettingError(f"cannot write {target}: permission denied")


def _is_special(path: Path) -> bool:
    return path.exists() and not path.is_file() and not path.is_dir()


@contextlib.contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is complete and on disk.

    If anything fails, what was at `path` stays. A device or a pipe is written, never replaced.
    """
    if _is_special(Path(path)):
        with open(path, "wb") as file:
            yield file
        return
    target = Path(path).resolve()
    _remove_dead_drafts(target.parent)
    with _open_draft(target.parent) as (draft, file):
        with contextlib.suppress(OSError):  # A private file stays private.
            os.fchmod(file.fileno(), stat.S_IMODE(target.stat().st_mode))
        yield file
        file.flush()
        os.fsync(file.fileno())
        draft.replace(target)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some file systems cannot sync a folder.
            os.fsync(folder)
    finally:
        os.close(folder)


def lock_file(descriptor: int, path: Path) -> bool:
    """Lock an open file until it is closed, and return False if the file system has no locks.

    On NFS, this holds between hosts, which a folder's lock does not. Raises `BlockingIOError` if
    another process has the lock, or had it and has removed the file from `path`.
    """
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    with contextlib.suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            return True
    raise BlockingIOError


@contextlib.contextmanager
def _open_draft(folder: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """Yield a new hidden file, whose lock shows that its writer is alive. Remove it on exit."""
    while True:
        draft = folder / f".stampflow-{secrets.token_hex(6)}.tmp"
        with draft.open("xb") as file:
            try:
                lock_file(file.fileno(), draft)
            except BlockingIOError:  # Another process saw it unlocked, and is removing it.
                continue
            try:
                yield draft, file
            finally:
                draft.unlink(missing_ok=True)
            return


def _remove_dead_drafts(folder: Path) -> None:
    """Remove the drafts that no process holds: their writers were killed."""
    names: list[str] = []
    with contextlib.suppress(OSError):
        names = os.listdir(folder)
    for draft in (folder / name for name in filter(_DRAFT.fullmatch, names)):
        with contextlib.suppress(OSError):
            descriptor = os.open(draft, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                if lock_file(descriptor, draft):
                    draft.unlink()
            finally:
                os.close(descriptor)


@contextlib.contextmanager
def as_archive_error(action: str) -> Iterator[None]:
    """Raise an `OSError` in the block as an `ArchiveError`: "cannot <action>: <reason>"."""
    try:
        yield
    except OSError as error:
        # With no cause, whose own message quotes the path, which may be a URI with credentials.
        raise ArchiveError(f"cannot {action}: {error.strerror or error}") from None


def format_bytes(n_bytes: int) -> str:
    level = min(max(n_bytes.bit_length() - 1, 0) // 10, 4)
    return f"{n_bytes / 1024**level:,.{min(level, 1)}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[level]}"
