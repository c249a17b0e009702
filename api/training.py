"""`train`, and the plan of a network's training."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Sequence
from typing import Any

from .actors.families import Settings
from .cluster import Cluster
from .cluster.checkpoints import Checkpoints
from .cluster.driver import Callback, Driver, JobSpec
from .cluster.loading import DataLoader, TrainingData
from .core.checks import check_integer
from .core.errors import SettingError
from .dataset import choose_cluster
from .job_spec import borrow_training_data, make_job_spec, resolve_settings
from .model import Model, load
from .progress import ProgressLogger
from .report import RunRecorder
from .running import borrow_workers, exiting_on_sigterm
from .tables.table_spec import TableSpec


def train(
    data: Any,
    label: Any = None,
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
        data: A `Dataset`, which has its own label and other columns; a path, folder, glob, URI
            or `Files`, or a list of those; anything with the Arrow stream interface; a Ray Dataset;
            or a 2-D NumPy array or a SciPy sparse matrix, whose columns are f0, f1 and so on.
        label: A column's name, or an array with a value for each row. For a regression of several
            labels, a list of names or a 2-D array.
        model: `BoostedTrees`, `MLP` or `Network` settings; by default `BoostedTrees()`.
        cluster: The workers to train on; by default, those of a `Dataset`, or this process.
        valid: A table or a `Dataset` to measure the model on, or a tuple `(data, label)`, which may
            go on with its weight, offset and query.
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
    initial = load(init_model) if isinstance(init_model, str | os.PathLike) else init_model
    settings = resolve_settings(
        getattr(initial, "settings", None) if model is None else model, early_stopping
    )
    table = TableSpec(data, label, weight, offset, query, ignore, categorical, drop_missing_labels)
    with borrow_training_data(table, valid, valid_fraction, settings.seed) as training_data:
        return run_job(
            make_job_spec(training_data, settings, initial, callbacks),
            cluster=choose_cluster(data, cluster),
            threads=threads,
            checkpoint_dir=checkpoint_dir,
            checkpoint_every=checkpoint_every,
            log=log,
            report=report,
            tensorboard=tensorboard,
            quiet=quiet,
        )


def run_job(
    spec: JobSpec,
    *,
    cluster: Cluster | None = None,
    threads: int | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    log: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
    tensorboard: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> Model:
    """Run a training job, with its logs and checkpoints. The keywords are those of `train`."""
    began = time.monotonic()
    if checkpoint_every is not None:
        checkpoint_every = check_integer("checkpoint_every", checkpoint_every, 1)
        if checkpoint_dir is None:
            raise SettingError("checkpoint_every needs a checkpoint_dir (--checkpoint-dir)")
    if not isinstance(checkpoint_dir, str | os.PathLike | None):
        raise SettingError(f"checkpoint_dir must be a path or a URI, not {checkpoint_dir!r}")
    measured_on = "train" if spec.data.valid is None else "valid"
    with contextlib.ExitStack() as stack:
        recorder = stack.enter_context(RunRecorder(report, tensorboard))
        logger = stack.enter_context(ProgressLogger(log, measured_on, quiet, recorder.record))
        spec = dataclasses.replace(spec, traces=recorder.is_on)
        workers = stack.enter_context(borrow_workers(cluster, threads, logger.say))
        checkpoints = None
        if checkpoint_dir is not None:
            checkpoints = stack.enter_context(
                contextlib.closing(Checkpoints(checkpoint_dir, logger))
            )
            stack.enter_context(exiting_on_sigterm())
        result = Driver(spec, workers, logger, checkpoints, checkpoint_every).train()
        run = {
            "rows": result.n_rows,
            "steps": result.n_steps,
            "rows_without_label": result.n_unlabelled,
            "metrics": result.metrics,
            "measured_on": measured_on,
        }
        trained = Model(result.schema, result.model, spec.settings, run, result.recoveries)
        seconds = time.monotonic() - began
        logger.event("finished", fingerprint=trained.fingerprint, seconds=seconds, **run)
        recorder.finish(trained, result.scored)
    return trained


def plan(
    data: TrainingData, settings: Settings, n_workers: int, threads: int | None
) -> dict[str, Any]:
    """Describe how a network would be trained. The tables are read in this process."""
    from .nets.planning.strategy import NetworkStrategy
    from .nets.settings import NetworkSettings

    if not isinstance(settings, NetworkSettings):
        raise SettingError("only a network has a plan; pass --model mlp or --model FILE.py:NAME")
    n_workers = check_integer("workers", n_workers, 1, 10_000)
    with (
        ProgressLogger() as logger,
        borrow_workers(None, threads, logger.say) as workers,
        workers.job() as job,
    ):
        loaded = DataLoader(data, settings, None, logger).load(job, workers)
        n_rows = loaded.label_stats["train"].n_rows
        strategy = NetworkStrategy(settings, None, loaded.schema, n_rows, job.on_workers, logger)
        return strategy.describe(n_workers)
