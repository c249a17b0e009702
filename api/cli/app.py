"""The command line. Results go to standard output; progress and errors to standard error.

Each command imports what it needs when it runs, so that `--help` is quick.
"""

import sys
import time
import traceback
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import __version__
from ..core.errors import ClusterError, SettingError, StampflowError, StampflowWarning
from .cluster_commands import add_commands
from .flags import MODEL_FLAGS, READING_FLAGS, choose_settings, flag
from .model_commands import add_model_commands
from .options import (
    CLUSTER_FLAGS,
    AsJson,
    Config,
    Data,
    DropMissing,
    Flags,
    Log,
    Quiet,
    Threads,
    check_destinations,
    option,
    start_cluster,
    to_table,
    with_flags,
)

app = typer.Typer(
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
    cluster_flags=CLUSTER_FLAGS,
    reading=READING_FLAGS,
)
def train(
    context: typer.Context,
    data: Data,
    label: Annotated[list[str], option("The column to predict.", metavar="COL")],
    out: Annotated[Path | None, option("Where to save the model.", metavar="FILE")] = None,
    model: Annotated[str, option("trees, mlp, or FILE.py:NAME for your own.")] = "trees",
    config: Config = None,
    valid: Annotated[list[str] | None, option("A table to measure on.", "Data", "DATA")] = None,
    valid_fraction: Annotated[
        float | None, option("Or hold out this share of the rows.", "Data", "SHARE")
    ] = None,
    drop_missing_labels: DropMissing = False,
    threads: Threads = None,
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
    from .. import job_spec, progress, training
    from ..tables.table_spec import ColumnNames, TableSpec

    data, valid = to_table(data, reading), valid and to_table(valid, reading)
    settings = choose_settings(model, model_flags, run_flags.get("init_model"))
    columns |= {"label": ColumnNames(label), "drop_missing_labels": drop_missing_labels}
    if columns.get("offset"):
        columns["offset"] = ColumnNames(columns["offset"])
    n_workers = cluster_flags.get("workers", 1)
    if context.info_name == "plan":
        from ..nets.planning.plan_summary import format_plan

        table = TableSpec(data, **columns)
        with job_spec.borrow_training_data(table, valid, valid_fraction, settings.seed) as tables:
            plan = training.plan(tables, settings, n_workers, threads)
        print(progress.to_json(plan) if as_json else "\n".join(format_plan(plan)))
        return
    if out is None:
        raise SettingError("--out is needed: the file to save the model in")
    inputs = [*data, *(valid or ()), *filter(None, [config])]
    check_destinations([out, log, run_flags.get("report")], inputs)
    run_flags |= {"valid": valid, "valid_fraction": valid_fraction, "log": log, "quiet": quiet}
    with start_cluster(cluster_flags, threads, quiet) as cluster:
        trained = training.train(
            data, model=settings, cluster=cluster, threads=threads, **columns, **run_flags
        )
        trained.save(out)
    about = trained.inspect()
    unit = "rounds" if "rounds" in about else "steps"
    shown = "fingerprint", "objective", unit, "rows", "rows_without_label", "metrics", "measured_on"
    result = {name: about[name] for name in shown}
    result |= {
        "workers": n_workers,
        "recoveries": trained.recoveries,
        "seconds": time.monotonic() - began,
    }
    if as_json:
        print(progress.to_json(result))
        return
    print(
        f"Saved {out}: {about[unit]} {unit} on {about['rows']:,} rows, in {result['seconds']:.1f} s"
    )
    print(f"{about['measured_on']}: {progress.describe_metrics(trained.metrics)}")
    print(f"fingerprint: {trained.fingerprint}")


add_model_commands(app)


@app.command()
def demo() -> None:
    """Predict late flights, in one process and on two Ray workers, and compare the models."""
    from ..demo import run_demo

    run_demo()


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
    try:
        app(prog_name="stampflow")
    except (StampflowError, MemoryError, OSError) as error:
        problem = (
            f"there is not enough memory. {error}" if isinstance(error, MemoryError) else error
        )
        print(f"error: {problem}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)))
    except Exception:
        traceback.print_exc()
        sys.exit(_EXIT_CODES[Exception])
