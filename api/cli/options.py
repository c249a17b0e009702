"""The arguments and flags that several commands share."""

import csv
import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.errors import SettingError
from ..core.files import check_writable

if TYPE_CHECKING:
    from ..cluster import Cluster


def option(text: str, panel: str | None = None, metavar: str | None = None) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, metavar=metavar)


def setting(text: str, default: object, panel: str, flag: str | None = None) -> Any:
    """A flag that is None unless given, so that its keyword keeps its own default."""
    shown = str(default) if default is not None else False
    return typer.Option(*filter(None, [flag]), help=text, rich_help_panel=panel, show_default=shown)


Data = Annotated[list[str], typer.Argument(help="Files, folders, globs or URIs of a table.")]
ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A file that train wrote.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Threads = Annotated[int | None, option("Threads per process. By default, the CPUs granted.")]
Ops = Annotated[list[Path] | None, option("A file that registers custom ops.", metavar="FILE.py")]
DropMissing = Annotated[
    bool, typer.Option("--drop-missing-labels", help="Leave out and count rows with no label.")
]


Workers = Annotated[int | None, option("Run on this many Ray actors.", "Cluster")]
Address = Annotated[str | None, option("Join the Ray at host:port.", "Cluster")]
Timeout = Annotated[float | None, setting("Seconds until a silent worker is lost.", 30, "Cluster")]
MinWorkers = Annotated[int | None, setting("Go on with as few as this.", 1, "Cluster")]
MaxRetries = Annotated[int | None, setting("Failures in a row to recover from.", 5, "Cluster")]
CLUSTER_FLAGS = "workers", "address", "link", "timeout_s", "min_workers", "max_retries", "tls_dir"


def start_cluster(flags: Mapping[str, Any]) -> "AbstractContextManager[Cluster | None]":
    """Start the cluster that a command's flags ask for, if they ask for one."""
    given = {name: flags[name] for name in CLUSTER_FLAGS if flags.get(name) is not None}
    if not given:
        return nullcontext()
    if "workers" not in given:
        raise SettingError(f"--{min(given).replace('_', '-')} needs --workers, the number to start")
    from ..cluster import Cluster
    from ..progress import say

    if not flags["quiet"]:
        say(f"Starting {given['workers']} worker(s) on {flags['address'] or 'a private Ray'}.")
    return Cluster(threads=flags["threads"], **given)


_FILES = "Reading files (found from the files, unless given)"


def _text(text: str, metavar: str) -> Any:
    return Annotated[str | None, option(text, _FILES, metavar)]


def _switch(text: str, flags: str) -> Any:
    return Annotated[bool | None, typer.Option(flags, help=text, rich_help_panel=_FILES)]


#: A flag for each option of `Files`.
_READING = {
    "format": _text("csv, parquet, arrow, jsonl or libsvm.", "NAME"),
    "encoding": _text("Such as utf-16 or cp1251.", "NAME"),
    "delimiter": _text("One character, or tab.", "CHAR"),
    "skip_rows": Annotated[int | None, option("Lines above the header.", _FILES, "N")],
    "header": _switch("Whether a line names the columns.", "--header/--no-header"),
    "names": _text("Names for a file with no header.", "A,B,..."),
    "decimal": _text("The decimal mark: . or ,", "CHAR"),
    "thousands": _text("The mark between thousands.", "CHAR"),
    "date_order": _text("dmy, mdy or ymd.", "ORDER"),
    "missing": Annotated[
        list[str] | None, option("A word for no value, in place of NA and its kin.", _FILES, "WORD")
    ],
    "keep_blank_rows": _switch("A line of bare delimiters is a row.", "--keep-blank-rows"),
    "fill_absent": _switch("A column that a file lacks is missing.", "--fill-absent"),
}


def with_reading_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags of `Files`. They wrap its `data`, and any `valid`, in a list."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: own for name in _READING if (own := arguments.pop(name, None)) is not None}
        if given:
            from ..tables.formats.read_options import Files

            if "names" in given:
                given["names"] = next(csv.reader([given["names"]]), [])
            tables = [name for name in ("data", "valid") if arguments.get(name)]
            arguments |= {name: [Files(arguments[name], **given)] for name in tables}
        command(**arguments)

    signature = inspect.signature(command)
    added = (
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _READING.items()
    )
    vars(run)["__signature__"] = signature.replace(
        parameters=[*signature.parameters.values(), *added]
    )
    run.__annotations__ = {**command.__annotations__, **_READING}
    return run


def _apply_config(context: typer.Context, path: Path | None) -> Path | None:
    if path is not None and context.command.callback is not None:
        from .config import read_config

        context.default_map = read_config(path, context.command.callback)
    return path


Config = Annotated[
    Path | None,
    typer.Option(
        help="Flags as keys, such as max_depth = 8. Flags override them.",
        metavar="FILE.toml",
        callback=_apply_config,
        is_eager=True,
    ),
]


def check_destinations(outputs: list[Path | None], inputs: list[Any]) -> None:
    from ..tables.formats.files import find_files

    taken = {Path(file.path).resolve() for location in inputs for file in find_files(location)}
    for path in filter(None, outputs):
        check_writable(path)
        if path.resolve() in taken:
            raise SettingError(f"cannot write {path}: this command also uses it for something else")
        taken.add(path.resolve())
