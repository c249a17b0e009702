"""Writing a file so that it appears whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .errors import ArchiveError, SettingError


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise `SettingError` if `path` cannot be written. Call it before the work, not after."""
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
    temporary = target.with_name(f".stampflow-{secrets.token_hex(6)}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some file systems cannot sync a folder.
            os.fsync(folder)
    finally:
        os.close(folder)


@contextlib.contextmanager
def as_archive_error(action: str) -> Iterator[None]:
    """Raise an `OSError` in the block as an `ArchiveError`: "cannot <action>: <reason>"."""
    try:
        yield
    except OSError as error:
        raise ArchiveError(f"cannot {action}: {error.strerror or error}") from error
