"""A job's commits in a folder on any file system, from which the same job can go on."""

import contextlib
import hashlib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.fs

from ..core.archive import Archive, decode_archive, encode_archive
from ..core.errors import ArchiveError, SettingError
from ..core.events import EventLogger
from ..core.files import write_atomically
from ..core.steps import Progress, State

_NAME = re.compile(r"step-(\d+)-[0-9a-f]{8}\.checkpoint")
#: The newest, and one to fall back on.
_KEPT = 2
#: The fields of a `State` that are JSON values as they are.
_PLAIN_FIELDS = "stopped", "horizon", "generation"


class Checkpoints:
    """Saves a job's commits in a folder, and finds the one to resume from.

    A job's `identity` is all that decides its model, as JSON values under words for each.
    A local folder is locked while a job uses it. Other file systems have no locks, but there a
    second job is either refused for its identity, or writes the very same states.
    """

    def __init__(self, location: str | os.PathLike[str], logger: EventLogger) -> None:
        self._logger, self._identity = logger, dict[str, Any]()
        #: Files that are damaged or of no use. They go once a sound one has been written.
        self._obsolete: set[str] = set()
        self._lock: int | None = None
        self.saved_step: int | None = None
        self._location = text = os.fspath(location)
        if not text:
            raise SettingError("checkpoint_dir is empty; name a folder, or leave it out")
        self._name = text.partition("://")[0] if "://" in text else text
        with self._explaining("use"):
            if "://" in text:
                self._filesystem, self._folder = pyarrow.fs.FileSystem.from_uri(text)
                self._name += f"://{self._folder}"  # A URI's other parts may hold credentials.
            else:
                self._filesystem = pyarrow.fs.LocalFileSystem()
                self._folder = os.path.abspath(os.path.expanduser(text))
            self._is_local = isinstance(self._filesystem, pyarrow.fs.LocalFileSystem)
            self._filesystem.create_dir(self._folder)
            if self._is_local:
                self._take_lock()

    def open(self, identity: Mapping[str, Any], defaults: Mapping[str, Any]) -> State | None:
        """Return the newest sound state, or None if the folder has nothing to go on from.

        A setting that is newer than the checkpoint counts as having had its value in `defaults`.
        """
        self._identity = json.loads(json.dumps(identity))
        with self._explaining("read"):
            names = self._list_names()
        problems = []
        for name in reversed(names):
            try:
                archive = self._read(name)
            except ArchiveError as error:
                if "upgrade Stampflow" in str(error):
                    raise
                problems.append(str(error))
                self._obsolete.add(name)
                continue
            state = _to_state(archive)
            if self._lock is not None and names == [name] and not state.progress.step:
                self._obsolete.add(name)  # Its job has ended, and learned nothing.
                return None
            self._compare(archive.info["identity"], json.loads(json.dumps(defaults, default=repr)))
            self._identity = archive.info["identity"]  # The files' names depend on its order.
            for problem in problems:
                self._logger.warn(f"{problem}; going back to {name}")
            self.saved_step = state.progress.step
            return state
        if problems:
            raise ArchiveError(
                f"{problems[0]}, and no other is sound; empty the folder to start anew"
            )
        return None

    def save(self, state: State) -> None:
        """Write the state, and only then delete old ones. Raises `CheckpointFolderError`."""
        step, digest = state.progress.step, hashlib.sha256(json.dumps(self._identity).encode())
        suffix = f"-{digest.hexdigest()[:8]}.checkpoint"
        name, archive = f"step-{step:012}{suffix}", _to_archive(state, self._identity)
        path = f"{self._folder}/{name}"
        with self._explaining("write to"):
            if self._is_local:
                with write_atomically(path) as file:
                    encode_archive(file, archive)
            else:  # An object store shows a file only once it is closed, which an error does too.
                self._obsolete.add(name)
                with self._filesystem.open_output_stream(path, compression=None) as stream:
                    encode_archive(stream, archive)
            self.saved_step = step
            self._obsolete.discard(name)
            ours = [n for n in self._list_names() if n.endswith(suffix) and n not in self._obsolete]
            for old in (*self._obsolete, *ours[:-_KEPT]):
                with contextlib.suppress(FileNotFoundError):
                    self._filesystem.delete_file(f"{self._folder}/{old}")
            self._obsolete.clear()
        self._logger.event("checkpointed", step=step)

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _take_lock(self) -> None:
        """Lock the folder until this process ends, and remove the drafts of an earlier one."""
        import fcntl

        self._lock = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise SettingError(f"another job is using the checkpoints in {self._name}") from None
        except OSError:  # Some network file systems have no locks.
            self.close()
            return
        for draft in Path(self._folder).glob(".stampflow-*.tmp"):
            draft.unlink(missing_ok=True)

    def _list_names(self) -> list[str]:
        selector = pyarrow.fs.FileSelector(self._folder, allow_not_found=True)
        names = (entry.base_name for entry in self._filesystem.get_file_info(selector))
        return sorted(filter(_NAME.fullmatch, names))

    def _read(self, name: str) -> Archive:
        with (
            self._explaining("read"),
            self._filesystem.open_input_file(f"{self._folder}/{name}") as file,
        ):
            data = file.read_buffer()
        return decode_archive(pa.BufferReader(data), f"{self._name}/{name}", "checkpoint")

    def _compare(self, stored: dict[str, Any], defaults: dict[str, Any]) -> None:
        ours = self._identity
        theirs = {key: value for key, value in defaults.items() if ours.get(key) == value} | stored
        changed = [key for key in {**stored, **ours} if theirs.get(key) != ours.get(key)]
        if changed:
            changes = [_describe_change(key, theirs.get(key), ours.get(key)) for key in changed]
            more = f"; and {len(changes) - 4} more" if len(changes) > 4 else ""
            raise SettingError(
                f"the checkpoints in {self._name} are of another job: "
                f"{'; '.join(changes[:4])}{more}. "
                "Undo that, or use another checkpoint_dir"
            )

    @contextlib.contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            reason = str(getattr(error, "strerror", None) or error)
            reason = reason.replace(self._location, self._name)
            # With no cause, since Arrow's own message may quote a URI's credentials.
            raise CheckpointFolderError(f"cannot {action} {self._name}: {reason}") from None


class CheckpointFolderError(SettingError):
    """The folder cannot be reached, which says nothing about the files in it."""


def _describe_change(key: str, before: Any, now: Any) -> str:
    if not any(isinstance(value, dict) and "hash" in value for value in (before, now)):
        return f"{key} was {before!r:.200}, and is {now!r:.200}"
    return f"{key} {'is new' if before is None else 'is gone' if now is None else 'has changed'}"


def _to_archive(state: State, identity: Mapping[str, Any]) -> Archive:
    progress = asdict(state.progress)
    progress["best_loss"] = progress["best_loss"] if math.isfinite(progress["best_loss"]) else None
    info = {"identity": identity, "progress": progress}
    info |= {name: getattr(state, name) for name in _PLAIN_FIELDS}
    return Archive("checkpoint", info, {"learned": state.learned})


def _to_state(archive: Archive) -> State:
    info, progress = archive.info, dict(archive.info["progress"])
    progress["best_loss"] = math.inf if progress["best_loss"] is None else progress["best_loss"]
    plain = {name: info[name] for name in _PLAIN_FIELDS}
    return State(archive.tables["learned"], Progress(**progress), **plain)
