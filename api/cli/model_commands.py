"""The commands that use a saved model, and the one that imports another library's."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .flags import READING_FLAGS, run_file
from .options import (
    WORKER_FLAGS,
    AsJson,
    Data,
    Device,
    DropMissing,
    Flags,
    Log,
    Quiet,
    Threads,
    check_destinations,
    option,
    start_cluster,
    to_column_names,
    to_table,
    with_flags,
)
from .printing import print_table

if TYPE_CHECKING:
    from ..model import Model

ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A file that train wrote.")]
Ops = Annotated[list[Path] | None, option("A file that registers custom ops.", metavar="FILE.py")]
Column = Annotated[str | None, option("If not the one that training had.", metavar="COL")]
Columns = Annotated[
    list[str] | None, option("If not as in training. Repeat it for several.", metavar="COL")
]


def _load(model: Path, ops: list[Path] | None) -> "Model":
    from ..model import load

    for path in ops or ():
        run_file(path)
    return load(model)


def _announce(out: Path, message: str) -> None:
    """Print a result, to standard error if `out` is a pipe, which may be standard output."""
    print(message, file=sys.stdout if out.is_file() else sys.stderr)


@with_flags(cluster_flags=WORKER_FLAGS, reading=READING_FLAGS)
def predict(
    model: ModelFile,
    data: Data,
    out: Annotated[Path, option("A .parquet file, or else CSV.", metavar="FILE")],
    keep: Annotated[list[str] | None, option("A column to copy to --out.", metavar="COL")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Write scores, not predictions.")] = False,
    output: Annotated[str | None, option("A network's output or layer.", metavar="NAME")] = None,
    offset: Columns = None,
    ops: Ops = None,
    threads: Threads = None,
    device: Device = None,
    log: Log = None,
    quiet: Quiet = False,
    *,
    cluster_flags: Flags,
    reading: Flags,
) -> None:
    """Write each row's prediction, and a classifier's probabilities, in the order of the rows."""
    from ..cluster.scoring import ScoringDriver
    from ..progress import ProgressLogger
    from ..running import borrow_workers, exiting_on_sigterm
    from ..tables.table_spec import TableSpec

    data = to_table(data, reading)
    trained, table = _load(model, ops), TableSpec(data, offset=to_column_names(offset))
    check_destinations([out, log], [model, *data])
    with (
        ProgressLogger(log, "", quiet) as logger,
        start_cluster(cluster_flags, threads, device, quiet) as cluster,
        borrow_workers(cluster, threads, logger.say, device=None if cluster else device) as group,
        exiting_on_sigterm(),  # So that the unfinished file is removed.
    ):
        driver = ScoringDriver(
            trained._packed, table, group, logger, keep=keep or (), raw=raw, output=output
        )
        n_rows = driver.write(out)
    _announce(out, f"Wrote {n_rows:,} rows to {out}")


@with_flags(reading=READING_FLAGS)
def evaluate(
    model: ModelFile,
    data: Data,
    label: Columns = None,
    weight: Column = None,
    offset: Columns = None,
    query: Column = None,
    drop_missing_labels: DropMissing = False,
    ops: Ops = None,
    threads: Threads = None,
    as_json: AsJson = False,
    *,
    reading: Flags,
) -> None:
    """Measure a model on a table with labels."""
    from ..progress import describe_metrics, to_json

    metrics = _load(model, ops).evaluate(
        to_table(data, reading),
        to_column_names(label),
        weight=weight,
        offset=to_column_names(offset),
        query=query,
        drop_missing_labels=drop_missing_labels,
        threads=threads,
    )
    print(to_json(metrics) if as_json else describe_metrics(metrics))


def inspect(
    model: ModelFile,
    tree: Annotated[int | None, option("Show this tree, counted from 0.", metavar="N")] = None,
    ops: Ops = None,
    as_json: AsJson = False,
) -> None:
    """Show what a model is, and how it was trained."""
    from ..progress import to_json

    trained = _load(model, ops)
    if tree is not None:
        text = trained.dump(tree)
        print(to_json({"tree": tree, "dump": text}) if as_json else text)
        return
    about = trained.inspect()
    if as_json:
        print(to_json(about))
        return
    features = about.pop("features")
    tables = [about.pop(name) for name in ("trials", "members") if name in about]
    if trained._has_gains:
        gains = trained.importance("gain")
        features = [feature | {"gain": gains[feature["name"]]} for feature in features]
    for name, value in about.items():
        if isinstance(value, dict):
            value = ", ".join(f"{key}={item}" for key, item in value.items())
        print(f"{name:<19}{value}")
    for title, records in [*zip(("trial", "member"), tables, strict=False), ("feature", features)]:
        print_table(title, records)


def export(
    model: ModelFile,
    out: Annotated[Path, option("The file to write.", metavar="FILE")],
    to: Annotated[
        str | None,
        typer.Option("--format", help="onnx or xgboost. By default, xgboost for a .json file."),
    ] = None,
    tolerance: Annotated[
        float, option("The share of the training rows that XGBoost may predict otherwise.")
    ] = 0.0,
    ops: Ops = None,
) -> None:
    """Write a model as ONNX, or trees as XGBoost's JSON."""
    trained = _load(model, ops)
    check_destinations([out], [model])
    chosen = to if to is not None else "xgboost" if out.suffix.lower() == ".json" else "onnx"
    trained.export(out, format=chosen, tolerance=tolerance)
    _announce(out, f"Wrote {out} in the {chosen} format")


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
