"""Opening the argument `data` as sources: detecting each file's format, and matching names."""

import functools
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from typing import Any

from ...core.errors import DataError
from ...core.storage import map_requests
from ..schema.column_format import fold_name
from . import csv
from .chunks import Mapper, Source, list_offsets
from .files import File
from .ipc import open_ipc
from .jsonl import finish_jsonl, open_jsonl
from .libsvm import finish_libsvm, looks_like_libsvm, open_libsvm
from .listing import find_files, natural_key
from .memory import open_memory
from .parquet import open_parquet
from .read_options import Files
from .text import LineChunk, TextFile

_MAGIC = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_ENDINGS = {
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    **dict.fromkeys(["json", "jsonl", "ndjson"], "jsonl"),
    **dict.fromkeys(["svm", "libsvm", "svmlight"], "libsvm"),
    **dict.fromkeys(["csv", "tsv"], "csv"),
}
_FOREIGN = {
    b"PK\3\4": "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"\xfd7zXZ": "compressed with xz; unpack it, or use gzip or zstd",
    b"FEA1": "Feather of version 1; write it again with a current PyArrow",
}


def is_location(data: Any) -> bool:
    return isinstance(data, str | os.PathLike | Files)


def list_locations(data: Any) -> list[Any]:
    """Return the paths, globs, URIs and `Files` that `data` is made of, or none if it is not."""
    items = list(data) if isinstance(data, list | tuple) else [data]
    return items if all(map(is_location, items)) else []


def open_sources(
    data: Any,
    mapper: Mapper,
    *,
    name: str = "the table",
    keep_order: bool = True,
    matrix_columns: Sequence[str] | None = None,
    wanted: Sequence[str] = (),
) -> list[Source]:
    """Find the table's files and read their headers, or wrap an object in memory.

    The files of a folder or a glob are in natural order. So are those of a list, unless
    `keep_order`, which is needed wherever rows are paired with an array. A file's column that
    differs from a `wanted` name only in case, spaces or underscores takes that name.
    """
    if isinstance(data, list | tuple) and not data:
        raise DataError("the list of data files is empty")
    if isinstance(data, getattr(sys.modules.get("ray.data"), "Dataset", ())):
        from .ray_adapter import open_dataset

        return [open_dataset(data, name, mapper)]
    if not (locations := list_locations(data)):
        if not isinstance(data, list | tuple):
            return [open_memory(data, name, matrix_columns)]
        if any(map(is_location, data)):
            raise DataError(
                f"{name} is a list of both files and other things; give files or frames"
            )
        frames = [open_memory(item, f"frame {i} of {name}") for i, item in enumerate(data, 1)]
        return match_names(frames, wanted)
    files = find_files(*locations)
    path, count = Counter(file.path for file in files).most_common(1)[0]
    if count > 1:
        twice = next(file.name for file in files if file.path == path)
        raise DataError(f"{twice} is listed {count} times, so its rows would count {count} times")
    if not keep_order:
        files.sort(key=natural_key)
    folded = frozenset(map(fold_name, wanted))
    open_file = functools.partial(_open, wanted=folded, chunk_bytes=csv.CHUNK_BYTES)
    # Opening a remote file is mostly waiting, so each thread opens several at once.
    n = 1 if all(file.is_local for file in files) else 64
    runs = [files[start : start + n] for start in range(0, len(files), n)]
    sources = [s for run in mapper(functools.partial(map_requests, open_file), runs) for s in run]
    sources = _add_folder_columns(_discover(sources, set(wanted), mapper), files)
    return match_names(sources, wanted)


def _open(file: File, wanted: Set[str], chunk_bytes: int) -> Source:
    """Detect a file's format, and read its header or footer."""
    with file.open() as stream:
        magic = stream.read(8)
    if foreign := next((what for start, what in _FOREIGN.items() if magic.startswith(start)), None):
        raise DataError(f"{file.name} is {foreign}")
    by_magic = (name for start, name in _MAGIC.items() if magic.startswith(start))
    ending = re.search(r"(?i)\.(\w+?)(\.(gz|zst|zstd|bz2))?$", file.path)
    by_ending = _ENDINGS.get(ending[1].lower()) if ending else None
    format = file.options.format or next(by_magic, by_ending)
    if format in ("parquet", "arrow"):
        source = open_parquet(file) if format == "parquet" else open_ipc(file)
        return replace(source, options=file.options)
    text = TextFile.detect(file)
    format = format or _sniff(text.head())
    if format == "csv":
        source = csv.open_csv(text, wanted, chunk_bytes)
    else:
        source = (open_jsonl if format == "jsonl" else open_libsvm)(text, chunk_bytes)
    detected = None if file.options.encoding else text.encoding
    return replace(source, options=file.options, encoding=detected)


def _sniff(head: bytes) -> str:
    head = head.removeprefix(b"\xef\xbb\xbf")
    if re.match(rb'\s*(\[\s*)?\{\s*["}]', head):
        return "jsonl"
    return "libsvm" if looks_like_libsvm(head) else "csv"


def _discover(sources: Sequence[Source], wanted: Set[str], mapper: Mapper) -> list[Source]:
    """Read through the files that have no header, to learn their columns."""
    unknown = [source for source in sources if source.format in ("jsonl", "libsvm")]
    discovered = iter(mapper(LineChunk.discover, [c for source in unknown for c in source.chunks]))
    for i, source in enumerate(unknown):
        chunks: list[LineChunk] = [next(discovered) for _ in source.chunks]
        list_offsets(source.name, [chunk.info for chunk in chunks])  # It raises any fault.
        unknown[i] = replace(source, chunks=tuple(chunk for chunk in chunks if chunk.info.n_rows))
    known = [finish_jsonl(source) for source in unknown if source.format == "jsonl"]
    if sparse := [source for source in unknown if source.format == "libsvm"]:
        known += finish_libsvm(sparse, wanted)
    by_name = {source.name: source for source in known}
    return [by_name.get(source.name, source) for source in sources]


def _add_folder_columns(sources: Sequence[Source], files: Sequence[File]) -> list[Source]:
    """Add a column for a folder such as year=2013. If all files agree, it is no feature."""
    keys = [file.list_folder_keys() for file in files]
    values: dict[str, set[str | None]] = defaultdict(set)
    for key, value in (pair for file_keys in keys for pair in file_keys.items()):
        values[key].add(value)
    added = []
    for source, file_keys in zip(sources, keys, strict=True):
        if constants := {key: text for key, text in file_keys.items() if key not in source.columns}:
            same = {key: "a folder's name" for key in constants if len(values[key]) == 1}
            source = replace(source, columns=(*source.columns, *constants), constants=constants)
            source = replace(source, non_features={**source.non_features, **same})
        added.append(source)
    return added


def _by_fold(names: Iterable[str]) -> dict[str, str]:
    """Return names by their folded form. Those that share one are left out, as ambiguous."""
    groups = defaultdict(list)
    for name in names:
        groups[fold_name(name)].append(name)
    return {key: group[0] for key, group in groups.items() if len(group) == 1}


def match_names(sources: Sequence[Source], wanted: Sequence[str]) -> list[Source]:
    """Rename columns that nearly match a wanted name, or a name in an earlier file."""
    known, matched = set(wanted), []
    for source in sources:
        present = set(source.columns)
        if (lacking := known - present) and (strange := present - known):
            old, new = _by_fold(strange), _by_fold(lacking)
            source = rename(source, {old[key]: new[key] for key in old.keys() & new.keys()})
        known.update(source.columns if source.chunks else ())
        matched.append(source)
    return matched


def rename(source: Source, names: dict[str, str]) -> Source:
    """Return a source that calls each column in `names` by its value there."""

    def rekey(by_name: Any) -> dict[str, Any]:
        return {names.get(name, name): value for name, value in by_name.items()}

    aliases = {old: old for old, new in names.items() if old != new} | dict(source.aliases)
    return replace(
        source,
        columns=tuple(names.get(name, name) for name in source.columns),
        aliases=rekey(aliases),
        non_features=rekey(source.non_features),
        constants=rekey(source.constants),
        unreadable=rekey(source.unreadable),
    )


def list_columns(sources: Sequence[Source]) -> list[str]:
    """Return every column that a source with rows has, in the order of first appearance."""
    return list(dict.fromkeys(name for source in with_rows(sources) for name in source.columns))


def with_rows(sources: Sequence[Source]) -> Sequence[Source]:
    """Return the sources that have rows, or all of them if none has."""
    return [source for source in sources if source.chunks] or sources
