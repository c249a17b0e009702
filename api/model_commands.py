"""The commands that read a saved model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .options import AsJson, Data, DropMissing, ModelFile, Ops, Threads, check_destinations, option

if TYPE_CHECKING:
    from .model import Model


def add_model_commands(app: typer.Typer) -> None:
    for command in (predict, evaluate, inspect):
        app.command()(command)


def _load(model: Path, ops: list[Path] | None) -> "Model":
    from .flags import run_file
    from .model import load

    for path in ops or ():
        run_file(path)
    return load(model)


def predict(
    model: ModelFile,
    data: Data,
    out: Annotated[Path, option("A .parquet file, or else CSV.", metavar="FILE")],
    ops: Ops = None,
    threads: Threads = None,
) -> None:
    """Write each row's prediction, and a classifier's probabilities, in the order of the rows."""
    from .predictions import write_predictions

    trained = _load(model, ops)
    check_destinations([out], [model, *data])
    print(f"Wrote {write_predictions(trained, data, out, threads):,} rows to {out}")


def evaluate(
    model: ModelFile,
    data: Data,
    label: Annotated[str | None, option("If not the one trained on.", metavar="COL")] = None,
    weight: Annotated[str | None, option("If not the one trained with.", metavar="COL")] = None,
    drop_missing_labels: DropMissing = False,
    ops: Ops = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Measure a model on a table with labels."""
    from .progress import describe_metrics, to_json

    metrics = _load(model, ops).evaluate(
        data, label, weight=weight, drop_missing_labels=drop_missing_labels, threads=threads
    )
    print(to_json(metrics) if as_json else describe_metrics(metrics))


def inspect(model: ModelFile, ops: Ops = None, as_json: AsJson = False) -> None:
    """Show what a model is, and how it was trained."""
    from .progress import to_json

    about = _load(model, ops).inspect()
    if as_json:
        print(to_json(about))
        return
    features = about.pop("features")
    for name, value in about.items():
        if isinstance(value, dict):
            value = ", ".join(f"{key}={item}" for key, item in value.items())
        print(f"{name:<19}{value}")
    keys = list(dict.fromkeys(key for feature in features for key in feature))
    rows = [["feature", *keys[1:]], *([_show(f.get(key, "")) for key in keys] for f in features)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _show(value: object) -> str:
    return format(value, ".6g") if isinstance(value, float) else str(value)
