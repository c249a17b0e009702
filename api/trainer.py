"""`Trainer`: a network that is trained by a loop of the user's own."""

import contextlib
import dataclasses
import functools
import math
import os
from typing import Any, Self

from .actors.families import find_family
from .cluster import Cluster
from .cluster.loading import LoadedData, TableLoader, read_batch
from .cluster.stepping import StepDriver
from .cluster.worker_group import JobProxy
from .core.checks import check_integer
from .core.cpu.threads import ThreadPool
from .core.errors import SettingError
from .core.public import public
from .model import Model, load
from .nets.lr_schedules import Cosine, StepDecay
from .nets.planning.strategy import NetworkStrategy
from .nets.settings import MLP, Network
from .nets.training.batch_learner import encode_batch
from .objectives.registry import check_target
from .progress import ProgressLogger
from .running import borrow_workers
from .tables.schema.schema import describe_unseen
from .tables.table_spec import TableSpec
from .training import check_init_model
from .validation import borrow_training_data


@public
class Trainer:
    """Trains a network on batches that you bring, with the same result on any workers.

    The first batch decides the columns and their shapes, the default number of micro-batches, and,
    without `init_model`, any scaling, categories and classes. Later ones can have any number of
    rows. It holds the cluster until `close`, or the end of a `with` block, and is for one thread.

    Args:
        model: A `Network` or an `MLP`. Its `epochs` and `batch_size` are not used.
        label: The name of a column of each batch, a list of names, or None.
        weight: The name of a column of weights. A step's loss is its batch's weighted mean.
        steps: The steps over which a `Cosine` rate falls.
        cluster: The workers to train on; by default, this process.
        threads: The threads to train on in this process.
        init_model: A trained network, or its file, to go on from.
        quiet: Write no notices to standard error.
    """

    def __init__(
        self,
        model: Network | MLP,
        label: Any = None,
        *,
        weight: str | None = None,
        cluster: Cluster | None = None,
        threads: int | None = None,
        steps: int | None = None,
        init_model: Model | str | os.PathLike[str] | None = None,
        quiet: bool = False,
    ) -> None:
        if not isinstance(model, Network | MLP):
            raise SettingError(f"a Trainer takes a Network or an MLP, not {model!r:.80}")
        rate = model.optimizer.rate
        if isinstance(rate, StepDecay) or model.early_stopping or getattr(model, "holdout", None):
            raise SettingError(
                "a Trainer has no epochs, so no StepDecay, early_stopping or holdout"
            )
        if isinstance(rate, Cosine) and steps is None:
            raise SettingError(
                "a Cosine rate needs steps=, the number of steps over which it falls"
            )
        self._horizon = 1 if steps is None else check_integer("steps", steps, 1)
        self._initial = (
            load(init_model) if isinstance(init_model, str | os.PathLike) else init_model
        )
        if self._initial is not None:
            check_init_model(self._initial, model)
            find_family(model.family).check_job(model, self._initial.settings)
        if not isinstance(weight, str | None):
            raise SettingError(f"weight must name a column of each batch, not {weight!r:.80}")
        self._settings, self._label, self._weight = model, label, weight
        self._steps, self._n_rows, self._loss = 0, 0, math.nan
        self._driver: StepDriver | None = None
        self._is_closed = self._has_warned = False
        with contextlib.ExitStack() as stack:
            self._logger = stack.enter_context(ProgressLogger(None, "train", quiet))
            workers = borrow_workers(cluster, threads, self._logger.say, limits_libraries=False)
            self._workers = stack.enter_context(workers)
            self._pool = stack.enter_context(ThreadPool(1))
            self._stack = stack.pop_all()

    @property
    def steps(self) -> int:
        """The steps taken so far."""
        return self._steps

    def step(self, batch: Any) -> float:
        """Take an optimizer step on a table, and return the mean loss from before that step.

        If a worker is lost, the steps since the last commit are taken again. If it raises, no
        weight has changed, and training can go on with another batch.
        """
        self._check_open()
        table = TableSpec(batch, self._label, self._weight)
        driver = self._driver = self._driver or self._start(table)
        shard = read_batch(table, self._schema, self._pool)
        fields, unseen = encode_batch(self._strategy.traced, shard)
        if unseen and not self._has_warned:
            self._has_warned = True
            self._logger.warn(f"in step {self._steps + 1}, {describe_unseen(unseen)}")
        self._loss = driver.step(fields)
        self._steps, self._n_rows = self._steps + 1, self._n_rows + shard.n_rows
        return self._loss

    def model(self) -> Model:
        """Return the model as it is now. Its one metric is the last step's loss."""
        self._check_open()
        if self._driver is None:
            raise SettingError("the Trainer has no model before its first step")
        run = {"rows": self._n_rows, "steps": self._steps, "rows_without_label": 0}
        more = {"metrics": {"batch_loss": self._loss}, "measured_on": "train"}
        network = self._driver.collect()
        return Model(self._schema, network, self._settings, run | more, self._driver.recovery.count)

    def close(self) -> None:
        """Free the workers. Take the `model` first."""
        self._is_closed = True
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise SettingError("the Trainer has been closed; call model() inside its `with` block")

    def _start(self, table: TableSpec) -> StepDriver:
        """Learn the schema from the first batch, and trace the network, in this process."""
        initial, logger = self._initial._packed if self._initial else None, self._logger
        with (
            borrow_training_data(table, needs_label=isinstance(self._settings, MLP)) as data,
            borrow_workers(None, 1, logger.say, limits_libraries=False) as local,
            local.job() as job,
        ):
            loader = TableLoader(data, self._settings, logger, initial)
            loaded, self._strategy = loader.load_for(job, functools.partial(self._plan, job))
        self._schema = loaded.schema
        driver = StepDriver(self._workers, logger, self._strategy, self._schema, self._horizon)
        self._stack.callback(driver.close)
        return driver

    def _plan(self, job: JobProxy, loaded: LoadedData) -> NetworkStrategy:
        check_target(self._settings, loaded.schema.target)
        changes: dict[str, Any] = {"holdout": 0.0} if isinstance(self._settings, MLP) else {}
        size = max(loaded.label_stats["train"].n_rows, self._settings.micro_batches or 1)
        settings = dataclasses.replace(self._settings, epochs=1, batch_size=size, **changes)
        network: Any = self._initial and self._initial._packed.model
        return NetworkStrategy(settings, network, loaded.schema, size, job.on_workers, self._logger)
