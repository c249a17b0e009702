"""The arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from .core.errors import SettingError
from .core.files import check_writable


def option(text: str, panel: str | None = None, metavar: str | None = None) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, metavar=metavar)


Data = Annotated[list[str], typer.Argument(help="CSV or Parquet files, folders, globs or URIs.")]
ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A file that train wrote.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Threads = Annotated[int | None, option("Threads per process. By default, the CPUs granted.")]
Ops = Annotated[list[Path] | None, option("A file that registers custom ops.", metavar="FILE.py")]
DropMissing = Annotated[
    bool, typer.Option("--drop-missing-labels", help="Leave out and count rows with no label.")
]


def check_destinations(outputs: list[Path | None], inputs: list[Any]) -> None:
    from .tables.files import find_files

    taken = {Path(file.path).resolve() for location in inputs for file in find_files(location)}
    for path in filter(None, outputs):
        check_writable(path)
        if path.resolve() in taken:
            raise SettingError(f"cannot write {path}: this command also uses it for something else")
        taken.add(path.resolve())
