"""The arguments and flags that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import typer

from ..core.errors import SettingError
from ..core.files import check_writable
from ..tables.formats.read_options import Files
from .flags import flag, parse_flags, spell_flag

if TYPE_CHECKING:
    from ..cluster import Cluster
    from ..tables.table_spec import ColumnNames

#: The values of those flags of a group that were given. See `with_flags`.
Flags: TypeAlias = dict[str, Any]
_Command: TypeAlias = Callable[..., None]


def option(text: str, panel: str | None = None, metavar: str | None = None, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, metavar=metavar, **more)


AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Data = Annotated[list[str], typer.Argument(help="Files, folders, globs or URIs of a table.")]
Quiet = Annotated[bool, typer.Option("--quiet", help="Show no progress.")]
Log = Annotated[Path | None, option("Append events as JSON Lines.", metavar="FILE")]
Threads = Annotated[int | None, option("Threads per process. By default, the CPUs granted.")]
Device = Annotated[
    str | None, option("cuda or cuda:N, for trees on a GPU. Workers take cuda, or a list.")
]
DropMissing = Annotated[
    bool, typer.Option("--drop-missing-labels", help="Leave out and count rows with no label.")
]

#: The keywords of `Cluster`, without and with those for the links between workers.
WORKER_FLAGS = {
    "workers": flag(int, "Run on this many Ray actors.", "Cluster"),
    "address": flag(str, "Join the Ray at host:port.", "Cluster"),
    "timeout_s": flag(float, "Seconds until a silent worker is lost.", "Cluster", default=30),
    "start_timeout_s": flag(float, "Seconds to wait for an autoscaler.", "Cluster", default=600),
    "min_workers": flag(int, "Go on with as few as this.", "Cluster", default=1),
    "max_retries": flag(int, "Failures in a row to recover from.", "Cluster", default=5),
}
CLUSTER_FLAGS = WORKER_FLAGS | {
    "spares": flag(bool, "Keep a spare worker on each node.", "Cluster", default="spares"),
    "link": flag(str, "Or shared_memory, tcp, flight.", "Cluster", default="auto"),
    "ports": flag(str, "For links between hosts. By default, any.", "Cluster", "FIRST-LAST"),
    "tls": flag(bool, "Encrypt links between hosts.", "Cluster", default="tls"),
    "tls_dir": flag(Path, "Your own certificates for them.", "Cluster", "DIR"),
}


def with_flags(**groups: Mapping[str, Any]) -> Callable[[_Command], _Command]:
    """Give a command groups of flags, each as annotations by name.

    The command's parameter of a group's name gets the values of the flags that were given.
    """

    def decorate(command: _Command) -> _Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            for group, flags in groups.items():
                values = {name: arguments.pop(name) for name in flags}
                arguments[group] = {k: value for k, value in values.items() if value is not None}
            command(**arguments)

        declared = inspect.signature(command).parameters
        parameters = [declared[name] for name in declared if name not in groups]
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for flags in groups.values()
            for name, kind in flags.items()
        ]
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def to_table(paths: list[str], reading: Flags) -> list[Any]:
    """Return the table that these paths make, with the options of `Files` that were given."""
    return [Files(paths, **parse_flags(reading))] if reading else paths


def to_column_names(columns: list[str] | None) -> "ColumnNames | None":
    """Return a repeated flag's values, marked as names so that they are not taken for an array."""
    from ..tables.table_spec import ColumnNames

    return ColumnNames(columns) if columns else None


def start_cluster(
    flags: Flags, threads: int | None, device: str | None, quiet: bool
) -> "AbstractContextManager[Cluster | None]":
    """Start the cluster that a command's flags ask for, if they ask for one."""
    if not flags:
        return nullcontext()
    if "workers" not in flags:
        raise SettingError(f"{spell_flag(min(flags))} needs --workers, the number to start")
    from ..cluster import Cluster
    from ..progress import say

    if "ports" in flags:
        if not (match := re.fullmatch(r"(\d+)[-,:](\d+)", flags["ports"])):
            raise SettingError(f"--ports is a range such as 9000-9100, not {flags['ports']!r}")
        flags = flags | {"ports": tuple(map(int, match.groups()))}
    if device is not None:
        flags = flags | {"device": device.split(",") if "," in device else device}
    if not quiet:
        say(f"Starting {flags['workers']} worker(s) on {flags.get('address', 'a private Ray')}.")
    return Cluster(threads=threads, **flags)


def check_destinations(outputs: list[Path | None], inputs: list[Any]) -> None:
    """Refuse an output that cannot be written, or that is an input or another output."""
    from ..tables.formats.listing import find_files

    paths = [path for item in inputs for path in getattr(item, "paths", [item])]
    local = [path for path in paths if "://" not in str(path).removeprefix("file://")]
    taken = {Path(file.path).resolve() for file in find_files(*local)}
    for path in filter(None, outputs):
        check_writable(path)
        if path.resolve() in taken:
            raise SettingError(f"cannot write {path}: this command also uses it for something else")
        taken.add(path.resolve())
