"""`train`, and the plan of a network's training."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Sequence
from typing import Any

from .cluster import Cluster
from .cluster.checkpoints import Checkpoints
from .cluster.courses import Settings, name_objective
from .cluster.driver import Callback, Driver
from .cluster.loading import load_tables
from .cluster.training_data import TrainingData
from .cluster.worker_group import WorkerGroup
from .core.checks import check_integer
from .core.cpu.threads import resolve_threads
from .core.errors import SettingError
from .job_spec import gather_inputs, hold_out, make_order, resolve_settings
from .model import Model, load
from .progress import Reporter
from .report import Watch
from .running import borrow_crew, exiting_on_sigterm
from .tables.labelled import Labelled
from .trees import BoostedTrees


def train(
    data: Any,
    label: Any,
    model: "Settings | None" = None,
    *,
    cluster: Cluster | None = None,
    valid: Any = None,
    valid_fraction: float | None = None,
    weight: Any = None,
    offset: Any = None,
    query: Any = None,
    ignore: Sequence[str | int] | str = (),
    categorical: Sequence[str | int] | str = (),
    drop_missing_labels: bool = False,
    early_stopping: int | None = None,
    init_model: Model | str | os.PathLike[str] | None = None,
    callbacks: Sequence[Callback] | Callback = (),
    threads: int | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    log: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
    tensorboard: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> Model:
    """Train a model. `cluster` and `threads` change how long that takes, and nothing else.

    Args:
        data: A path, folder, glob, URI or `Files`, or a list of those; anything with the Arrow
            stream interface; a Ray Dataset; or a 2-D NumPy array or a SciPy sparse matrix, whose
            columns are called f0, f1 and so on.
        label: A column's name, or an array with a value for each row. For a regression of several
            labels, a list of names or a 2-D array.
        model: `BoostedTrees`, `MLP` or `Network` settings; by default `BoostedTrees()`.
        cluster: The workers to train on; by default, this process.
        valid: A table to measure the model on, or a tuple `(data, label)`, which may go on with
            its weight, offset and query.
        valid_fraction: Instead of `valid`, the share of `data` to hold out. A hash of the model's
            seed and of each row's position, or of its query, chooses the rows.
        weight: Like `label`. A row of weight 0 is left out.
        offset: Like `label`. For trees, it is added to each row's score, in prediction too.
        query: Like `label`. For "lambdarank", it says which rows are ranked together.
        ignore: Columns that are not features, by name or by position.
        categorical: Columns to read as categories, whatever they hold. Text always is.
        drop_missing_labels: Leave out and count the rows with no label, rather than refuse them.
        early_stopping: Sets the model's setting of this name.
        init_model: Trees, or their file, to add `rounds` more to. Its columns, categories and
            objective are kept, and by default its settings.
        callbacks: Each is called in this process as `callback(step, losses)`, after each round or
            epoch. If one returns True, training ends there.
        threads: For training in this process; by default, all the CPUs that it was granted.
        checkpoint_dir: A folder or URI to save the job's state in, and to resume it from.
        checkpoint_every: Rounds or optimizer steps between checkpoints; by default, a minute.
        log: A file to append JSON Lines to as things happen.
        report: An HTML file to write at the end, with learning curves, importances and more.
        tensorboard: A folder to write the learning curves to, for TensorBoard.
        quiet: Write no notices and no progress to standard error.
    """
    first = load(init_model) if isinstance(init_model, str | os.PathLike) else init_model
    settings = resolve_settings(
        getattr(first, "settings", None) if model is None else model, early_stopping
    )
    table = Labelled(data, label, weight, offset, query)
    inputs = gather_inputs(table, valid, ignore, categorical, drop_missing_labels)
    return train_inputs(
        hold_out(inputs, valid_fraction, settings.seed),
        settings,
        cluster=cluster,
        first=first,
        callbacks=callbacks,
        threads=threads,
        checkpoint_dir=checkpoint_dir,
        checkpoint_every=checkpoint_every,
        log=log,
        report=report,
        tensorboard=tensorboard,
        quiet=quiet,
    )


def train_inputs(
    inputs: TrainingData,
    settings: Settings,
    *,
    cluster: Cluster | None = None,
    first: Model | None = None,
    callbacks: Sequence[Callback] | Callback = (),
    threads: int | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    log: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
    tensorboard: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> Model:
    """`train`, after `gather_inputs` and `resolve_settings`. `first` is its `init_model`."""
    began, order = time.monotonic(), make_order(inputs, settings, first, callbacks)
    if checkpoint_every is not None:
        checkpoint_every = check_integer("checkpoint_every", checkpoint_every, 1)
        if checkpoint_dir is None:
            raise SettingError("checkpoint_every needs a checkpoint_dir (--checkpoint-dir)")
    if not isinstance(checkpoint_dir, str | os.PathLike | None):
        raise SettingError(f"checkpoint_dir must be a path or a URI, not {checkpoint_dir!r}")
    measured_on = "train" if inputs.valid is None else "valid"
    with contextlib.ExitStack() as stack:
        watch = stack.enter_context(Watch(report, tensorboard))
        reporter = stack.enter_context(Reporter(log, measured_on, quiet, watch.hear))
        order = dataclasses.replace(order, traces=watch.is_on)
        crew = stack.enter_context(borrow_crew(cluster, threads, reporter.say))
        checkpoints = None
        if checkpoint_dir is not None:
            checkpoints = stack.enter_context(
                contextlib.closing(Checkpoints(checkpoint_dir, reporter))
            )
            stack.enter_context(exiting_on_sigterm())
        outcome = Driver(crew, reporter, checkpoints, checkpoint_every).train(order)
        run = {
            "rows": outcome.n_rows,
            "steps": outcome.n_steps,
            "rows_without_label": outcome.n_unlabelled,
            "metrics": outcome.metrics,
            "measured_on": measured_on,
        }
        trained = Model(outcome.schema, outcome.learned, settings, run, outcome.recoveries)
        seconds = time.monotonic() - began
        reporter.event("finished", fingerprint=trained.fingerprint, seconds=seconds, **run)
        watch.finish(trained, outcome.scored)
    return trained


def plan(
    inputs: TrainingData, settings: Settings, n_workers: int, threads: int | None
) -> dict[str, Any]:
    """Describe how a network would be trained. The tables are read in this process."""
    if isinstance(settings, BoostedTrees):
        raise SettingError("only a network has a plan; pass --model mlp or --model FILE.py:NAME")
    n_workers = check_integer("workers", n_workers, 1, 10_000)
    from .cluster.network_course import NetworkStrategy

    crew = WorkerGroup.in_process(threads=resolve_threads(threads))
    with Reporter(None, "train", quiet=True) as report, crew.job() as job:
        tables = load_tables(job, inputs, *name_objective(settings), report)
        course = NetworkStrategy(settings, tables.schema, tables.survey.n_rows, job, report)
        return course.describe(n_workers)
