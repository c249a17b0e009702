"""The command that imports another library's model."""

from pathlib import Path
from typing import Annotated

import typer

from .options import check_destinations, option


def import_model(
    source: Annotated[Path, typer.Argument(help="XGBoost's JSON or UBJSON, or LightGBM's text.")],
    out: Annotated[Path, option("Where to save the model.", metavar="FILE")],
    classes: Annotated[
        list[str] | None, typer.Option("--class", help="The name of class 0. Repeat it for each.")
    ] = None,
    missing: Annotated[float | None, option("A number that stands for a missing one.")] = None,
) -> None:
    """Convert trees that XGBoost or LightGBM trained."""
    from .. import importing

    model = importing.import_model(source, classes=classes or None, missing=missing)
    check_destinations([out], [source])
    model.save(out)
    print(f"Saved {out}: {model.objective}, {model.inspect()['trees']} trees")
