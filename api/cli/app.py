"""The command line. Results go to standard output; progress and errors to standard error.

Each command imports what it needs when it runs, so that `--help` is quick.
"""

import gc
import itertools
import sys
import time
import traceback
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from .. import __version__
from ..core.errors import (
    ClusterError,
    SettingError,
    StampflowError,
    StampflowWarning,
    hide_credentials,
)
from .cluster_commands import add_commands
from .config import Config
from .flags import MODEL_FLAGS, READING_FLAGS, choose_settings, flag, refuse_peer_flags, run_file
from .import_command import import_model
from .options import AsJson, Flags, check_destinations, option, start_cluster, to_table, with_flags

if TYPE_CHECKING:
    from ..model import Model
    from ..tables.table_spec import ColumnNames


class _Commands(TyperGroup):
    """Keeps credentials out of the parser's own errors, which quote the words at fault."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = hide_credentials(message)
            raise


app = typer.Typer(
    cls=_Commands,
    help="Train models on tables, with the same result on any number of workers.",
    epilog="Exit codes: 1 for bad data, 2 for a wrong flag or setting, 3 for a cluster's failure.",
    context_settings={"help_option_names": ["--help", "-h"]},
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"stampflow {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


Data = Annotated[list[str], typer.Argument(help="Files, folders, globs or URIs of a table.")]
ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A file that train wrote.")]
Quiet = Annotated[bool, typer.Option("--quiet", help="Show no progress.")]
Log = Annotated[Path | None, option("Append events as JSON Lines.", metavar="FILE")]
Threads = Annotated[int | None, option("Threads per process. By default, the CPUs granted.")]
Device = Annotated[
    str | None, option("cuda or cuda:N, for trees on a GPU. Workers take cuda, or a list.")
]
Ops = Annotated[list[Path] | None, option("A file that registers custom ops.", metavar="FILE.py")]
DropMissing = Annotated[
    bool, typer.Option("--drop-missing-labels", help="Leave out and count rows with no label.")
]
Column = Annotated[str | None, option("If not the one that training had.", metavar="COL")]
Columns = Annotated[
    list[str] | None, option("If not as in training. Repeat it for several.", metavar="COL")
]
Label = Annotated[list[str], option("The column to predict.", metavar="COL")]
ModelName = Annotated[str, option("auto, trees, mlp, tabular_net, or FILE.py:NAME for your own.")]
Split = Annotated[str, option("Or stratified, group, time: how rows are held out.", "Data")]
By = Annotated[str | None, option("The column that --split goes by.", "Data", "COL")]

#: The keywords of `Cluster`, without and with those for the links between workers.
_WORKER_FLAGS = {
    "workers": flag(int, "Run on this many Ray actors.", "Cluster"),
    "address": flag(str, "Join the Ray at host:port.", "Cluster"),
    "timeout_s": flag(float, "Seconds until a silent worker is lost.", "Cluster", default=30),
    "start_timeout_s": flag(float, "Seconds to wait for an autoscaler.", "Cluster", default=600),
    "min_workers": flag(int, "Go on with as few as this.", "Cluster", default=1),
    "max_retries": flag(int, "Failures in a row to recover from.", "Cluster", default=5),
}
_CLUSTER_FLAGS = _WORKER_FLAGS | {
    "spares": flag(bool, "Keep a spare worker on each node.", "Cluster", default="spares"),
    "link": flag(str, "Or shared_memory, tcp, flight.", "Cluster", default="auto"),
    "ports": flag(str, "For links between hosts. By default, any.", "Cluster", "FIRST-LAST"),
    "tls": flag(bool, "Encrypt links between hosts.", "Cluster", default="tls"),
    "tls_dir": flag(Path, "Your own certificates for them.", "Cluster", "DIR"),
}
#: The keywords of `train` that say what the columns are for.
_COLUMN_FLAGS = {
    "weight": flag(str, "The column of row weights.", "Data", "COL"),
    "offset": flag(list[str], "A column to add to scores.", "Data", "COL"),
    "query": flag(str, "Groups the rows of a ranking.", "Data", "COL"),
    "ignore": flag(list[str], "A column to leave out.", "Data", "COL"),
    "categorical": flag(list[str], "A column to read as categories.", "Data", "COL"),
}
#: The keywords of `train` that `plan` has no use for.
_RUN_FLAGS = {
    "init_model": flag(Path, "Trees to add rounds to.", "Trees", "FILE"),
    "memory_limit": flag(str, "The most memory for each process, such as 4GB.", metavar="SIZE"),
    "spill_dir": flag(Path, "A local folder for the rows beyond that limit.", metavar="DIR"),
    "checkpoint_dir": flag(str, "Save the state here, and resume from it.", metavar="DIR"),
    "checkpoint_every": flag(int, "Rounds or steps between checkpoints. By default, a minute."),
    "report": flag(Path, "Write a page of curves, importances and more.", metavar="FILE.html"),
    "tensorboard": flag(Path, "Write TensorBoard's logs.", metavar="DIR"),
}


@app.command(
    "plan", help="Show how train would cut and schedule a network. It takes train's flags."
)
@app.command()
@with_flags(
    columns=_COLUMN_FLAGS,
    model_flags=MODEL_FLAGS,
    run_flags=_RUN_FLAGS,
    cluster_flags=_CLUSTER_FLAGS,
    reading=READING_FLAGS,
)
def train(
    context: typer.Context,
    data: Data,
    label: Label,
    out: Annotated[Path | None, option("Where to save the model.", metavar="FILE")] = None,
    model: ModelName = "trees",
    config: Config = None,
    valid: Annotated[
        list[str] | None, option("A table to measure on. Or NAME=DATA.", "Data", "DATA")
    ] = None,
    valid_fraction: Annotated[
        float | None, option("Or hold out this share of the rows.", "Data", "SHARE")
    ] = None,
    split: Split = "random",
    by: By = None,
    drop_missing_labels: DropMissing = False,
    threads: Threads = None,
    device: Device = None,
    log: Log = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
    *,
    columns: Flags,
    model_flags: Flags,
    run_flags: Flags,
    cluster_flags: Flags,
    reading: Flags,
) -> None:
    """Train a model and save it.

    For example: stampflow train flights.csv --label late --out late.stampflow --valid-fraction 0.2

    Repeat a flag such as --ignore or --valid to give several values.
    """
    began = time.monotonic()
    from .. import progress, training, validation
    from ..tables.table_spec import ColumnNames, TableSpec

    data, named = to_table(data, reading), _name_tables(valid or [], reading)
    tables = named.get("") or named or None
    settings = choose_settings(model, model_flags, run_flags.get("init_model"))
    columns |= {"label": ColumnNames(label), "drop_missing_labels": drop_missing_labels}
    if columns.get("offset"):
        columns["offset"] = ColumnNames(columns["offset"])
    n_workers = cluster_flags.get("workers", 1)
    if context.info_name == "plan":
        from ..nets.planning.plan_summary import format_plan

        table = TableSpec(data, **columns)
        held_out = validation.choose_valid(tables, valid_fraction, split, by, settings.seed)
        with validation.borrow_training_data(table, held_out) as borrowed:
            plan = training.plan(borrowed, settings, n_workers, threads)
        print(progress.to_json(plan) if as_json else "\n".join(format_plan(plan)))
        return
    if out is None:
        raise SettingError("--out is needed: the file to save the model in")
    inputs = [*data, *itertools.chain(*named.values()), *filter(None, [config])]
    check_destinations([out, log, run_flags.get("report")], inputs)
    run_flags |= {"valid": tables, "valid_fraction": valid_fraction, "split": split, "by": by}
    run_flags |= {"log": log, "quiet": quiet, "device": None if cluster_flags else device}
    with start_cluster(cluster_flags, threads, device, quiet) as cluster:
        trained = training.train(
            data, model=settings, cluster=cluster, threads=threads, **columns, **run_flags
        )
        trained.save(out)
    about = trained.inspect()
    unit = "rounds" if "rounds" in about else "steps"
    shown = "fingerprint", "objective", unit, "rows", "rows_without_label", "metrics", "measured_on"
    result = {k: about[k] for k in (*shown, "best_round", "metrics_by_table") if k in about}
    seconds = time.monotonic() - began
    result |= {"workers": n_workers, "recoveries": trained.recoveries, "seconds": seconds}
    if as_json:
        print(progress.to_json(result))
        return
    print(f"Saved {out}: {about[unit]} {unit} on {about['rows']:,} rows, in {seconds:.1f} s")
    by_table = trained._run.get("metrics_by_table", {about["measured_on"]: trained.metrics})
    for name, metrics in by_table.items():
        print(f"{name}: {progress.describe_metrics(metrics)}")
    print(f"fingerprint: {trained.fingerprint}")


def _name_tables(words: list[str], reading: Flags) -> dict[str, list[Any]]:
    """Group the values of `--valid` by their NAME=. A path such as year=2024/ has the name ""."""
    paths: dict[str, list[str]] = {}
    for word in words:
        name, _, path = word.partition("=")
        is_named = path and name.isidentifier() and not any(Path().glob(f"{name}=*"))
        paths.setdefault(name if is_named else "", []).append(path if is_named else word)
    if "" in paths and len(paths) > 1:
        raise SettingError("give every --valid a name, as in may=may.csv, or none")
    return {name: to_table(own, reading) for name, own in paths.items()}


@app.command()
@with_flags(
    columns=_COLUMN_FLAGS,
    model_flags={name: kind for name, kind in MODEL_FLAGS.items() if name != "seed"},
    run_flags={
        name: _RUN_FLAGS[name]
        for name in ("memory_limit", "spill_dir", "checkpoint_dir", "checkpoint_every")
    },
    cluster_flags=_CLUSTER_FLAGS,
    reading=READING_FLAGS,
)
def cv(
    context: typer.Context,
    data: Data,
    label: Label,
    model: ModelName = "trees",
    folds: Annotated[int, option("How many models to train.")] = 5,
    split: Split = "random",
    by: By = None,
    seed: Annotated[int | None, option("Seeds the folds and the models. By default, 0.")] = None,
    out: Annotated[
        Path | None, option("Write the out-of-fold predictions: .parquet, or CSV.", metavar="FILE")
    ] = None,
    config: Config = None,
    valid_fraction: Annotated[
        float | None, option("The share of a model's rows that stops it early.", "Data", "SHARE")
    ] = None,
    drop_missing_labels: DropMissing = False,
    threads: Threads = None,
    device: Device = None,
    log: Log = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
    *,
    columns: Flags,
    model_flags: Flags,
    run_flags: Flags,
    cluster_flags: Flags,
    reading: Flags,
) -> None:
    """Cross-validate: train a model for each fold, and measure it on that fold."""
    from ..cross_validation import cross_validate, write_predictions
    from ..progress import to_json

    data = to_table(data, reading)
    settings = choose_settings(model, model_flags | ({} if seed is None else {"seed": seed}), None)
    check_destinations([out, log], [*data, *filter(None, [config])])
    columns |= {"label": _as_names(label), "offset": _as_names(columns.get("offset"))}
    run_flags |= {"folds": folds, "split": split, "by": by, "seed": seed or 0, "threads": threads}
    run_flags |= {"valid_fraction": valid_fraction, "drop_missing_labels": drop_missing_labels}
    run_flags["device"] = None if cluster_flags else device
    with start_cluster(cluster_flags, threads, device, quiet) as cluster:
        result = cross_validate(
            data, model=settings, cluster=cluster, log=log, quiet=quiet, **columns, **run_flags
        )
    if out is not None:
        write_predictions(result, out)
    if as_json:
        print(to_json({"mean": result.mean, "std": result.std, "metrics": result.metrics}))
        return
    rows = [{"metric": n, "mean": x, "std": result.std[n]} for n, x in result.mean.items()]
    _print_table("metric", rows)


def _load(model: Path, ops: list[Path] | None) -> "Model":
    from ..model import load

    for path in ops or ():
        run_file(path)
    return load(model)


def _as_names(columns: list[str] | None) -> "ColumnNames | None":
    from ..tables.table_spec import ColumnNames

    return ColumnNames(columns) if columns else None


def _announce(out: Path, message: str) -> None:
    """Print a result, to standard error if `out` is a pipe, which may be standard output."""
    print(message, file=sys.stdout if out.is_file() else sys.stderr)


@app.command()
@with_flags(cluster_flags=_WORKER_FLAGS, reading=READING_FLAGS)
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
    trained, table = _load(model, ops), TableSpec(data, offset=_as_names(offset))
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


@app.command()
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
        _as_names(label),
        weight=weight,
        offset=_as_names(offset),
        query=query,
        drop_missing_labels=drop_missing_labels,
        threads=threads,
    )
    print(to_json(metrics) if as_json else describe_metrics(metrics))


@app.command()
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
        _print_table(title, records)


def _print_table(title: str, records: list[dict[str, Any]]) -> None:
    """Print a row for each record. `title` stands over the first column."""
    keys = list(dict.fromkeys(key for record in records for key in record))
    rows = [[title, *keys[1:]], *([_show(r.get(key, "")) for key in keys] for r in records)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _show(value: object) -> str:
    return format(value, ".6g") if isinstance(value, float) else str(value)


@app.command()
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


@app.command()
def demo(
    save: Annotated[
        Path | None, option("Only write its tables, for the examples to read.", metavar="DIR")
    ] = None,
) -> None:
    """Predict late flights, in one process and on two Ray workers, and compare the models."""
    from ..demo import run_demo, save_flights

    if save is None:
        run_demo()
    else:
        save_flights(save)


app.command("import")(import_model)
add_commands(app)


#: An error exits with the code of the first class here that it belongs to.
_EXIT_CODES = {SettingError: 2, ClusterError: 3, StampflowError: 1, Exception: 4}


def main() -> None:
    """Run a command. Only a fault in Stampflow itself, or in the user's Python, has a traceback."""
    usual_format = warnings.formatwarning

    def format_warning(message: Any, category: type[Warning], *source: Any, **more: Any) -> str:
        if issubclass(category, StampflowWarning):
            return f"warning: {message}\n"
        return usual_format(message, category, *source, **more)

    warnings.formatwarning = format_warning
    gc.set_threshold(50_000)  # At the default, collecting takes a tenth of a short command.
    try:
        refuse_peer_flags(sys.argv[1:])
        app(prog_name="stampflow")
    except (StampflowError, MemoryError, OSError) as error:
        prefix = "there is not enough memory. " if isinstance(error, MemoryError) else ""
        notes = getattr(error, "__notes__", ())
        print(hide_credentials("\n".join([f"error: {prefix}{error}", *notes])), file=sys.stderr)
        sys.exit(next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)))
    except Exception:
        print(hide_credentials(traceback.format_exc()), end="", file=sys.stderr)
        sys.exit(_EXIT_CODES[Exception])
