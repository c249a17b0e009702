"""`train`, the checks of its arguments, and the plan of a network's training."""

import contextlib
import dataclasses
import inspect
import os
import time
from collections.abc import Sequence
from typing import Any

from .actors.families import Settings, find_family
from .cluster import Cluster
from .cluster.checkpoints import Checkpoints
from .cluster.driver import Callback, Driver, JobSpec
from .cluster.loading import LoadedData, TableLoader, TrainingData
from .core.checks import check_integer
from .core.cpu.ahead import compiling_ahead
from .core.cpu.spill import MemoryLimit, spilling
from .core.cpu.threads import resolve_threads
from .core.errors import SettingError
from .core.peer_keywords import checks_keywords
from .core.settings import ObjectiveSettings
from .dataset import choose_cluster
from .model import Model, load
from .objectives.registry import AUTO_OBJECTIVES, find_objective
from .progress import ProgressLogger
from .report import RunRecorder
from .running import borrow_workers, check_runs_on, exiting_on_sigterm
from .tables.schema.schema import OWN_LOSS
from .tables.table_spec import TableSpec
from .trees import BoostedTrees
from .trees.backends.cpu.backend import SLOW_KERNELS
from .validation import borrow_training_data, choose_valid


@checks_keywords
def train(
    data: Any,
    label: Any = None,
    model: "Settings | None" = None,
    *,
    cluster: Cluster | None = None,
    valid: Any = None,
    valid_fraction: float | None = None,
    split: str = "random",
    by: Any = None,
    weight: Any = None,
    offset: Any = None,
    query: Any = None,
    ignore: Sequence[str | int] | str = (),
    categorical: Sequence[str | int] | str = (),
    drop_missing_labels: bool = False,
    early_stopping: int | None = None,
    metric: Any = None,
    positive: Any = None,
    init_model: Model | str | os.PathLike[str] | None = None,
    callbacks: Sequence[Callback] | Callback = (),
    threads: int | None = None,
    device: str | None = None,
    memory_limit: int | str | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    log: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
    tensorboard: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> Model:
    """Train a model on a table, and return it.

    `cluster`, `threads` and `device` change how long training takes, but not the model.

    Args:
        data: A `Dataset`, which has its own label and other columns; a path, folder, glob, URI
            or `Files`, or a list of those; anything with the Arrow stream interface; a Ray Dataset;
            or a 2-D NumPy array or a SciPy sparse matrix, whose columns are f0, f1 and so on.
        label: A column's name, or an array with a value for each row. For a regression of several
            labels, a list of names or a 2-D array.
        model: Settings, such as `Auto()`, `TabularNet()` or, by default, `BoostedTrees()`.
        cluster: The workers to train on; by default, those of a `Dataset`, or this process.
        valid: A table or a `Dataset` to measure the model on, or a tuple `(data, label)`, which may
            go on with its weight, offset and query. For several tables, give a dict by name. Early
            stopping watches the last one.
        valid_fraction: Instead of `valid`, the share of `data` to hold out. A hash of the model's
            seed and of each row's position, or of its query, chooses the rows.
        split: How those rows are chosen: "random", "stratified", "group", or "time", which holds
            out the latest.
        by: The column, or an array, that `split` goes by. "stratified" takes the label by default.
        weight: A column's name, or an array, with the rows' weights.
            A row of weight 0 is left out.
        offset: A column's name, or an array, that is added to the scores, in prediction too.
        query: A column's name, or an array, that says which rows "lambdarank" ranks together.
        ignore: Columns that are not features, by name or by position.
        categorical: Columns to read as categories, whatever they hold. Text always is.
        drop_missing_labels: Leave out and count the rows with no label, rather than refuse them.
        early_stopping: Stop after this many rounds or epochs with no better validation metric.
        metric: A metric's name, a function, or a list of those. Early stopping watches the first.
        positive: Which of two classes is the positive one.
        init_model: A model, or its file, to train for more rounds or epochs. Its columns, scaling
            and objective are kept, and by default its settings. Trees learn new categories.
        callbacks: Each is called in this process as `callback(step, losses)`, after each round or
            epoch. If one returns True, training ends there.
        threads: The threads to train on in this process; by default, one for each CPU it may use.
        device: "cuda", or a numbered GPU such as "cuda:1", trains trees there, in this process.
        memory_limit: The most memory for each process, as bytes or as a size such as "4GB". Rows
            that do not fit go to disk, and the model is the same.
        spill_dir: A local folder for those rows; by default, `TMPDIR` or /var/tmp.
        checkpoint_dir: A folder or URI to save the job's state in, and to resume it from.
        checkpoint_every: Rounds or optimizer steps between checkpoints; by default, a minute.
        log: A file to append JSON Lines to as things happen.
        report: An HTML file to write at the end, with learning curves, importances and more.
        tensorboard: A folder to write the learning curves to, for TensorBoard.
        quiet: Write no notices and no progress to standard error.
    """
    initial = load(init_model) if isinstance(init_model, str | os.PathLike) else init_model
    if model is None and isinstance(initial, Model):
        model = dataclasses.replace(initial.settings, metric=metric or initial.settings.metric)
    shared = {"early_stopping": early_stopping, "metric": metric, "positive": positive}
    settings = resolve_settings(model, **shared)
    check_runs_on(settings, device)
    valid = choose_valid(valid, valid_fraction, split, by, settings.seed)
    table = TableSpec(data, label, weight, offset, query, ignore, categorical, drop_missing_labels)
    began, memory = time.monotonic(), MemoryLimit.parse(memory_limit, spill_dir)
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        if settings.family in ("trees", "auto"):  # Workers on this host share the cache.
            enter(compiling_ahead(SLOW_KERNELS, resolve_threads(threads)))
        tables = enter(borrow_training_data(table, valid, needs_label=not hasattr(settings, "raw")))
        spec = _make_job_spec(tables, settings, initial, callbacks)
        checkpoint_every = _check_checkpoints(checkpoint_dir, checkpoint_every)
        recorder = enter(contextlib.closing(RunRecorder(report, tensorboard)))
        shown = tables.valid_name if spec.measured_on == "valid" else "train"
        logger = enter(ProgressLogger(log, shown, quiet, recorder.record))
        cluster = choose_cluster(data, cluster)
        workers = enter(borrow_workers(cluster, threads, logger.say, device=device))
        checkpoints = None
        if checkpoint_dir is not None:
            checkpoints = enter(contextlib.closing(Checkpoints(checkpoint_dir, logger)))
            enter(exiting_on_sigterm())
        enter(spilling(memory))
        spec = dataclasses.replace(spec, traces=recorder.is_on, memory=memory)
        result = Driver(spec, workers, logger, checkpoints, checkpoint_every).train()
        trained = Model(result.schema, result.model, settings, result.run, result.recoveries)
        ending = {"fingerprint": trained.fingerprint, "seconds": time.monotonic() - began}
        logger.event("finished", **ending, **trained._summary)
        recorder.finish(trained, result.scored)
    return trained


def resolve_settings(model: "Settings | None", **keywords: Any) -> Settings:
    """Return the settings that `model` and the keywords which set one of them amount to."""
    settings = BoostedTrees() if model is None else model
    if not isinstance(settings, ObjectiveSettings):
        raise SettingError(f"model must be settings such as BoostedTrees() or MLP(), not {model!r}")
    given = {name: value for name, value in keywords.items() if value is not None}
    changed = dataclasses.replace(settings, **given) if given else settings
    for name in given:
        if (before := getattr(settings, name)) not in (None, now := getattr(changed, name)):
            raise SettingError(f"{name} is {now} here and {before} in the model")
    return changed


def _make_job_spec(
    data: TrainingData, settings: Settings, init_model: Model | None, callbacks: Any
) -> JobSpec:
    """Return the job, if these go together."""
    if settings.early_stopping is not None and data.valid is None and not settings.holds_out:
        raise SettingError(
            "early_stopping needs a validation table: pass valid (--valid) or valid_fraction "
            "(--valid-fraction)"
        )
    callbacks = _check_callbacks(callbacks)
    table, objective = data.train.table, settings.objective_name
    if init_model is not None:
        check_init_model(init_model, settings)
        objective = init_model.objective
    # A model that is continued remembers its query column.
    ranks = objective != "auto" and find_objective(objective).ranks_queries
    if ranks != (table.query is not None) and not (ranks and init_model):
        raise SettingError('objective="lambdarank" and query (--query) go together')
    find_family(settings.family).check_job(settings, init_model and init_model.settings)
    return JobSpec(data, settings, init_model._packed if init_model else None, callbacks)


def _check_callbacks(value: Any) -> list[Callback]:
    callbacks = list(value) if isinstance(value, list | tuple) else [value]
    if not all(map(callable, callbacks)):
        raise SettingError(f"callbacks must be functions of (step, losses), not {value!r}")
    for callback in callbacks:
        try:
            with contextlib.suppress(ValueError):  # A built-in may have no signature.
                inspect.signature(callback).bind(0, {})
        except TypeError:
            raise SettingError(f"the callback {callback!r} must take (step, losses)") from None
    return callbacks


def check_init_model(model: Model, settings: Settings) -> None:
    """Refuse settings of another family or objective than the model that they would continue."""
    if not isinstance(model, Model) or model.settings.family != settings.family:
        raise SettingError(
            f"init_model and model must both be trees or both networks, unlike {model!r}"
        )
    allowed = {model.objective, "multiclass"} if model.objective == OWN_LOSS else {model.objective}
    allowed |= {"auto"} if model.objective in (*AUTO_OBJECTIVES, OWN_LOSS) else set()
    quantiles = model.settings.output_quantiles
    if settings.objective_name not in allowed or settings.output_quantiles != quantiles:
        more = f" and the quantiles {list(quantiles)}" if quantiles else ""
        raise SettingError(f"init_model has the objective {model.objective!r}{more}; ask for that")


def _check_checkpoints(folder: object, every: object) -> int | None:
    """Check the keywords `checkpoint_dir` and `checkpoint_every`, and return the second."""
    steps = None if every is None else check_integer("checkpoint_every", every, 1)
    if steps and folder is None:
        raise SettingError("checkpoint_every needs a checkpoint_dir (--checkpoint-dir)")
    if not isinstance(folder, str | os.PathLike | None):
        raise SettingError(f"checkpoint_dir must be a path or a URI, not {folder!r}")
    return steps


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

        def make_strategy(loaded: LoadedData) -> NetworkStrategy:
            n_rows = loaded.label_stats["train"].n_rows
            return NetworkStrategy(settings, None, loaded.schema, n_rows, job.on_workers, logger)

        _, strategy = TableLoader(data, settings, logger).load_for(job, make_strategy)
        return strategy.describe(n_workers)
