"""Recognising the files of table formats that keep old files beside their current ones.

Read as plain Parquet, such a table has its deleted rows, and several versions of the others.
"""

import contextlib
import functools
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow.fs

from ...core.errors import DataError
from ...core.storage import LOCAL, is_denied, list_folder, map_requests


class _Format(NamedTuple):
    name: str
    #: The folder of its log, in the table's own folder, and the pattern of a name in the log.
    log: str
    entry: str
    #: The pattern of a data file's path from the table's folder. It saves requests to a store.
    data: str
    reader: str


_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_DELTA = _Format(
    "a Delta", "_delta_log", "", "", "deltalake.DeltaTable(path).file_uris() or .scan()"
)
_FORMATS = (
    _DELTA,
    _Format("a Hudi", ".hoodie", "", "", "ray.data.read_hudi(path)"),
    _Format(
        "an Iceberg",
        "metadata",
        r".*\.metadata\.json",
        rf"data/|metadata/|.*\d{{5}}-\d+-{_UUID}",
        "PyIceberg's table.scan().to_arrow_batch_reader()",
    ),
    _Format("a Paimon", "snapshot", r"snapshot-\d+$", r"(.*/)?bucket-\d+/", "PyPaimon"),
)
#: The formats whose log is in a database, each with the pattern of a data file's path.
_CATALOGUED = {
    ("a DuckLake", "DuckDB"): rf"/ducklake-{_UUID}[^/]*$",
    ("a Hive ACID", "Hive or Trino"): r"/(base_\d{7}|(delete_)?delta_\d{7}_\d{7})(_v?\d+)?/",
}
#: A text file that is named by itself is no part of such a table, wherever it lies.
_TEXT = re.compile(r"(?is).*\.(csv|tsv|txt|jsonl|ndjson|svm|libsvm)(\.\w+)?")
#: The features of a Delta table that leave its current files to be read as they are.
_HARMLESS_FEATURES = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}


class TableDetector:
    """Refuses the files of such tables in one file system. It lists no folder twice.

    Messages put `scheme` before a path. With `is_default`, that is all that it takes to reach it.
    """

    def __init__(self, filesystem: pyarrow.fs.FileSystem, scheme: str, *, is_default: bool) -> None:
        self.filesystem, self.scheme, self._is_default = filesystem, scheme, is_default
        #: For some folders, the names in each folder below them.
        self._listings: dict[str, dict[str, list[str]]] = {}
        self._find_names = functools.cache(self._list_names)
        self._find_current = functools.cache(_list_current_files)

    def add_listing(self, folder: str, entries: Sequence[pyarrow.fs.FileInfo]) -> None:
        """Note all that is below a folder, which saves asking the store again."""
        names = defaultdict(list)
        for entry in entries:
            names[entry.path.rpartition("/")[0]].append(entry.base_name)
        self._listings[f"{folder}/"] = names

    def check(self, paths: Sequence[str], *, are_named: bool) -> None:
        """Raise `DataError` if any of these files belongs to a table that keeps old files.

        The current files of a Delta table pass, if they `are_named` one by one.
        """
        suspects: dict[tuple[str, _Format], None] = {}
        for path in (path for path in paths if not (are_named and _TEXT.fullmatch(path))):
            for (name, reader), pattern in _CATALOGUED.items():
                if re.search(pattern, path):
                    raise _refusal(f"{self.scheme}{path} is a file of", name, reader)
            for slash in re.finditer("/", path):
                root, rest = path[: slash.start()], path[slash.end() :]
                suspects |= {(root, kind): None for kind in _FORMATS if re.match(kind.data, rest)}
        apply = map if self.filesystem is LOCAL else map_requests
        logs = apply(self._find_names, (f"{root}/{kind.log}" for root, kind in suspects))
        for (root, kind), names in zip(suspects, logs, strict=True):
            if names is None or not any(re.match(kind.entry, name) for name in ("", *names)):
                continue
            may_pass = kind is _DELTA and are_named and self._is_default
            current = self._find_current(self.scheme + root) if may_pass else set()
            if not current.issuperset(map(os.path.basename, paths)):
                raise _refusal(f"{self.scheme}{root} holds", kind.name, kind.reader)

    def _list_names(self, folder: str) -> list[str] | None:
        """Return the names in a folder, or None if it is absent or closed to us."""
        for above, names in list(self._listings.items()):
            if folder.startswith(above):
                return names.get(folder)
        if self.filesystem is LOCAL:
            with contextlib.suppress(OSError):
                return os.listdir(folder)
            return None
        try:
            return [entry.base_name for entry in list_folder(self.filesystem, folder)] or None
        except OSError as error:
            if is_denied(error):
                return None
            raise


def _list_current_files(delta_table: str) -> set[str]:
    """Return the names of the files that are known to hold a Delta table's rows, and no others."""
    try:
        import deltalake

        table = deltalake.DeltaTable(delta_table)
    except Exception:  # The package is not installed, or cannot read the log.
        return set()
    protocol = table.protocol()
    # Version 2 renames columns, and deletion vectors take rows out of a file that stays.
    if protocol.min_reader_version == 2 or {*(protocol.reader_features or ())} - _HARMLESS_FEATURES:
        return set()
    return set(map(os.path.basename, table.file_uris()))


def _refusal(subject: str, name: str, reader: str) -> DataError:
    return DataError(
        f"{subject} {name} table, whose files include deleted rows and old versions of others; "
        f"read it with {reader}, and pass the result"
    )
