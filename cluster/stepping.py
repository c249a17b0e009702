"""The driver of a `Trainer`, which takes one step on each batch that the user gives it.

It keeps the last commit and the batches since. After a failure it starts the workers from that
commit, and gives them those batches again.
"""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from ..actors.job import Job
from ..core.cpu.jit import Array
from ..core.errors import LinkError, WorkerLostError
from ..core.events import EventLogger
from ..core.steps import Commit, Resume, State
from ..nets.model.network import TrainedNetwork
from ..nets.planning.strategy import NetworkStrategy
from ..nets.training.batch_learner import BatchPlan, deal_batch
from ..tables.schema.schema import Schema
from .driver import choose_window_s
from .preflight import check_arithmetic
from .recovery import Recovery
from .worker_group import JobProxy, WorkerGroup

_Result = TypeVar("_Result")
#: A commit comes early if the batches that are kept grow to this size.
_MOST_KEPT_BYTES = 256 << 20


class StepDriver:
    """Sends batches to the workers, which it holds until `close`. A failed step changes nothing."""

    def __init__(
        self,
        workers: WorkerGroup,
        logger: EventLogger,
        strategy: NetworkStrategy,
        schema: Schema,
        horizon: int,
    ) -> None:
        self._workers, self._logger, self._strategy = workers, logger, strategy
        self._schema, self.recovery = schema, Recovery(workers, logger)
        self._state = State(strategy.empty, horizon=horizon)
        self._kept: list[Mapping[str, Array]] = []
        self._kept_s, self._kept_bytes = 0.0, 0
        self._job: JobProxy | None = None
        #: The sizes of micro-batch for which this attempt's workers have graphs.
        self._sizes: set[int] = set()
        self._reservation, self._attempt = contextlib.ExitStack(), contextlib.ExitStack()
        self._name = self._reservation.enter_context(workers.reserve())

    def step(self, fields: Mapping[str, Array]) -> float:
        """Take a step on these inputs of the network, and return their mean loss."""
        before, n_kept = self._state, len(self._kept)
        wanted_s = choose_window_s(self._strategy.n_bytes)
        saves = self._kept_s > wanted_s or self._kept_bytes > _MOST_KEPT_BYTES
        step, began = before.progress.step + n_kept, time.monotonic()
        commits = self._retry(lambda job: self._run(job, step, fields, saves))
        self.recovery.note_progress()
        if saves:
            assert self._job is not None
            learned, progress = self._strategy.merge(before, commits), commits[0].progress
            state = State(learned, progress, False, before.horizon, self._job.generation)
            self._state, self._kept, self._kept_s, self._kept_bytes = state, [], 0.0, 0
            if self._workers.pool.has_replacement():
                self._end_attempt()
                self._workers.assign_ranks()
        else:
            self._kept.append(fields)
            self._kept_s += time.monotonic() - began
            self._kept_bytes += sum(array.nbytes for array in fields.values())
        losses = (loss for commit in commits for loss in commit.loss.values())
        return math.fsum(losses) / len(next(iter(fields.values())))

    def collect(self) -> TrainedNetwork:
        parts = self._retry(lambda job: job.call_all(Job.collect))
        return self._strategy.finish(self._state, list(filter(None, parts)))

    def close(self) -> None:
        self._end_attempt()
        self._reservation.close()

    def _retry(self, action: Callable[[JobProxy], _Result]) -> _Result:
        while True:
            try:
                return action(self._job or self._start())
            except (WorkerLostError, LinkError) as error:
                self._end_attempt()
                self.recovery.recover(error)
            except BaseException:  # The workers may be in the middle of a step.
                self._end_attempt()
                raise

    def _start(self) -> JobProxy:
        state, self._sizes = self._state, set()
        job = self._job = self._attempt.enter_context(
            self.recovery.link(self._name, state.generation)
        )
        check_arithmetic(job, "network", self._logger)
        arguments = {
            rank: ("network", BatchPlan(plan), self._schema, Resume(state.progress, learned))
            for rank, (plan, learned) in enumerate(self._strategy.plan_ranks(len(job), state))
        }
        job.call(Job.start, arguments)
        for step, fields in enumerate(self._kept, state.progress.step):
            self._run(job, step, fields, saves=False)
        self.recovery.note_start(state.progress.step + len(self._kept))
        return job

    def _run(
        self, job: JobProxy, step: int, fields: Mapping[str, Array], saves: bool
    ) -> list[Commit]:
        plan = self._strategy.plan_for(len(job))
        size, rest = divmod(len(next(iter(fields.values()))), plan.grid.n_micro_batches)
        sizes = {size, size + bool(rest)} - {0} - self._sizes
        graphs = {n: self._strategy.cut_for(len(job), n) for n in sizes}
        self._sizes |= sizes
        windows = deal_batch(plan, len(job), step, fields, graphs, saves)
        return job.call(Job.run, {rank: (window,) for rank, window in enumerate(windows)})

    def _end_attempt(self) -> None:
        self._job = None
        self._attempt.close()
