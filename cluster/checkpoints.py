"""Checkpoints: a job's commits, saved in a folder on any file system, so that it can resume."""

import contextlib
import functools
import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..core.archive import Archive, NewerFormatError, decode_archive, encode_archive
from ..core.errors import ArchiveError, SettingError, StampflowError
from ..core.events import EventLogger
from ..core.files import lock_file, looks_like_uri, write_atomically
from ..core.settings import to_json_values
from ..core.steps import Point, Progress, State
from ..core.storage import LOCAL, STORAGE_ERRORS, Uri, list_folder, map_requests, retry

_NAME = re.compile(r"step-(\d+)-[0-9a-f]{8}\.checkpoint")
_LOCK = ".lock"
#: The newest, and one to fall back on.
_KEPT = 2
#: The fields of a `State` that are JSON values as they are.
_PLAIN_FIELDS = "stopped", "horizon", "generation"


class Checkpoints:
    """Saves a job's commits in a folder, and finds the one to resume from.

    A job's `identity` is all that decides its model, as JSON values under words for each.
    A local folder is locked while a job uses it. Other file systems have no locks, but there a
    second job is either refused for its identity, or writes the very same states.

    Where commits only add rows, a file holds the rows since the `previous` one, which it names. A
    chain of those begins with a whole file, which has the identity.
    """

    def __init__(self, location: str | os.PathLike[str], logger: EventLogger) -> None:
        self._logger, self._identity = logger, dict[str, Any]()
        #: Files that are damaged or of no use. They go once a sound one has been written.
        self._obsolete: set[str] = set()
        #: The files that hold the last checkpoint, oldest first, and the number of their rows.
        self._chain: list[str] = []
        self._n_saved_rows = 0
        self._lock: int | None = None
        self.saved_step: int | None = None
        self._name = text = os.fspath(location)
        if not text:
            raise SettingError("checkpoint_dir is empty; name a folder, or leave it out")
        with self._explaining("use"):
            if "://" in text:
                self._open_uri(Uri.parse(text))
            elif looks_like_uri(text):
                raise ValueError("a URI begins with a scheme and ://, as in s3://bucket/path")
            else:
                self._filesystem, self._folder = LOCAL, os.path.abspath(os.path.expanduser(text))
            self._is_local = isinstance(self._filesystem, type(LOCAL))
            if self._is_local:
                os.makedirs(self._folder, exist_ok=True)
                self._take_lock()

    def _open_uri(self, uri: Uri) -> None:
        self._name = uri.name
        filesystem, paths = uri.connect()
        used = (path for path in paths if list_folder(filesystem, path))  # Or it fails, at once.
        self._filesystem, self._folder = filesystem, next(used, paths[0]).rstrip("/")
        # An object store needs no folders, and credentials for one prefix may not make any.
        with contextlib.suppress(OSError):
            filesystem.create_dir(self._folder)

    def open(self, identity: Mapping[str, Any], defaults: Mapping[str, Any]) -> State | None:
        """Return the newest sound state, or None if the folder has nothing to go on from.

        A setting that is newer than the checkpoint counts as having had its value in `defaults`.
        Code that it has no hash of counts as unchanged.
        """
        self._identity = to_json_values(identity)
        with self._explaining("read"):
            names = self._list_names()
        problems, read = [], functools.cache(self._read)
        for name in (name for name in reversed(names) if name not in self._obsolete):
            try:
                chain = self._read_chain(name, names, read)
            except NewerFormatError:
                raise
            except ArchiveError as error:
                problems.append(str(error))
                continue
            archives = list(chain.values())
            state, stored = _to_state(archives), archives[0].info["identity"]
            if self._lock is not None and names == [name] and not state.progress.step:
                self._obsolete.add(name)  # Its job has ended, and learned nothing.
                return None
            self._compare(stored, json.loads(json.dumps(defaults, default=repr)))
            self._identity = stored  # The files' names depend on its order.
            for problem in problems:
                self._logger.warn(f"{problem}; going back to {name}")
            self._chain, self._n_saved_rows = list(chain), len(state.learned)
            self.saved_step = state.progress.step
            return state
        if problems:
            raise ArchiveError(
                f"{problems[0]}, and no other is sound; empty the folder to start anew"
            )
        return None

    def _read_chain(
        self, name: str, names: list[str], read: Callable[[str], Archive]
    ) -> dict[str, Archive]:
        """Return the files of a checkpoint, oldest first. Those after a bad one become obsolete."""

        def read_ahead(name: str) -> None:
            with contextlib.suppress(ArchiveError):
                read(name)

        chain, present = [name], set(names)
        try:
            if "previous" in read(name).info:
                map_requests(read_ahead, names)
            while (previous := read(chain[-1]).info.get("previous")) is not None:
                if str(previous) not in present or previous >= chain[-1]:
                    raise ArchiveError(f"{self._name}/{chain[-1]} needs {previous}, which is gone")
                chain.append(previous)
        except ArchiveError:
            self._obsolete.update(chain)
            raise
        return {name: read(name) for name in reversed(chain)}

    def save(self, state: State, *, only_appends: bool = False) -> None:
        """Write the state, and only then delete old ones. Raises `CheckpointFolderError`.

        `only_appends` says that the rows of the last one that was saved are still its first.
        """
        step, digest = state.progress.step, hashlib.sha256(json.dumps(self._identity).encode())
        suffix = f"-{digest.hexdigest()[:8]}.checkpoint"
        name, info = f"step-{step:012}{suffix}", _describe_state(state)
        with self._explaining("write to"):
            ours = {n for n in self._list_names() if n.endswith(suffix)} - self._obsolete
            # If someone has tidied a file of the chain away, a new chain begins.
            if only_appends and self._n_saved_rows and ours.issuperset(self._chain):
                info["previous"], chain = self._chain[-1], [*self._chain, name]
                points = [p for p in state.history if p.step > (self.saved_step or 0)]
                learned = state.learned[self._n_saved_rows :]
            else:
                info["identity"], chain = self._identity, [name]
                points, learned = list(state.history), state.learned
            tables = {"learned": learned}
            if points:
                tables["history"] = pa.table([*zip(*points, strict=True)], list(Point._fields))
            self._write(name, Archive("checkpoint", info, tables, 1 + only_appends))
            self._chain, self._n_saved_rows, self.saved_step = chain, len(state.learned), step
            # Another job on a store with no locks may have a chain of its own.
            is_free = self._lock is not None or not only_appends
            unused = set(sorted(ours | {name})[:-_KEPT]).difference(chain) if is_free else set()
            for old in self._obsolete | unused:
                with contextlib.suppress(FileNotFoundError):
                    self._filesystem.delete_file(f"{self._folder}/{old}")
            self._obsolete.clear()
        self._logger.event("checkpointed", step=step)

    def _write(self, name: str, archive: Archive) -> None:
        path = f"{self._folder}/{name}"
        if self._is_local:
            with write_atomically(path) as file:
                encode_archive(file, archive)
        else:  # An object store shows a file only once it is closed, which an error does too.
            self._obsolete.add(name)
            retry(functools.partial(self._upload, path, archive))
        self._obsolete.discard(name)

    def _upload(self, path: str, archive: Archive) -> None:
        with self._filesystem.open_output_stream(path, compression=None) as stream:
            encode_archive(stream, archive)

    def close(self) -> None:
        if self._lock is not None:
            with contextlib.suppress(OSError):
                Path(self._folder, _LOCK).unlink()
            os.close(self._lock)
            self._lock = None

    def _take_lock(self) -> None:
        """Lock a file in the folder until `close`, or until this process ends."""
        path = Path(self._folder, _LOCK)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            if lock_file(descriptor, path):
                self._lock = descriptor
        except BlockingIOError:
            raise SettingError(f"another job is using the checkpoints in {self._name}") from None
        finally:
            if self._lock is None:
                os.close(descriptor)

    def _list_names(self) -> list[str]:
        if self._is_local:  # Unlike Arrow, this does not look at each of many files.
            names = os.listdir(self._folder)
        else:
            entries = retry(lambda: list_folder(self._filesystem, self._folder))
            names = [entry.base_name for entry in entries]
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
        theirs = {key: ours[key] for key in ours if key.startswith("the code of")} | theirs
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
        except StampflowError:
            raise
        except STORAGE_ERRORS as error:
            reason = getattr(error, "strerror", None) or error
            raise CheckpointFolderError(f"cannot {action} {self._name}: {reason}") from None


class CheckpointFolderError(SettingError):
    """The folder cannot be reached, which says nothing about the files in it."""


def _describe_change(key: str, before: Any, now: Any) -> str:
    if not any(isinstance(value, dict) and "hash" in value for value in (before, now)):
        return f"{key} was {before!r:.200}, and is {now!r:.200}"
    return f"{key} {'is new' if before is None else 'is gone' if now is None else 'has changed'}"


def _describe_state(state: State) -> dict[str, Any]:
    progress = asdict(state.progress)
    progress["best_loss"] = progress["best_loss"] if math.isfinite(progress["best_loss"]) else None
    return {"progress": progress} | {name: getattr(state, name) for name in _PLAIN_FIELDS}


def _to_state(chain: list[Archive]) -> State:
    info, progress = chain[-1].info, dict(chain[-1].info["progress"])
    progress["best_loss"] = math.inf if progress["best_loss"] is None else progress["best_loss"]
    learned = pa.concat_tables(archive.tables["learned"] for archive in chain)
    tables = (archive.tables["history"] for archive in chain if "history" in archive.tables)
    history = tuple(Point(**row) for table in tables for row in table.to_pylist())
    plain = {name: info[name] for name in _PLAIN_FIELDS}
    return State(learned, Progress(**progress), history=history, **plain)
