"""The training protocol: what the driver asks of the workers, and what they report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from .cpu.jit import Floats, Floats2
from .tensors import Parcel

#: The validation table that early stopping watches, among a rank's shards.
VALID = "valid"


@dataclass(frozen=True)
class Window:
    """Steps `start` to `stop`, which the workers run without the driver, up to one commit."""

    start: int
    stop: int
    #: Whether the commit must hold all that it takes to go on from there.
    saves: bool = True
    #: Whether it must also trace the training loss, which costs a pass over the rows a point.
    traces: bool = False


@dataclass(frozen=True)
class Progress:
    """The early-stopping state. Every rank derives the same one from exact global losses."""

    step: int = 0
    best_step: int = 0
    best_loss: float = float("inf")

    def advance(self, valid_loss: float | None) -> "Progress":
        if valid_loss is not None and valid_loss < self.best_loss:
            return Progress(self.step + 1, self.step + 1, valid_loss)
        return Progress(self.step + 1, self.best_step, self.best_loss)

    def is_exhausted(self, patience: int | None) -> bool:
        return patience is not None and self.step - self.best_step >= patience


class Point(NamedTuple):
    """One point of a learning curve: a metric's value on a table, after a step."""

    step: int
    #: "train", `VALID`, or "valid:NAME" for another validation table.
    table: str
    metric: str
    value: float
    #: If this metric is the one that is watched: 1, or -1 if more is better.
    sign: float = 0.0


class Scored(NamedTuple):
    """Scores and labels of the rows that the metrics are from. The last axis is the rows."""

    scores: Floats2
    labels: Floats2
    weights: Floats | None


@dataclass(frozen=True)
class Commit:
    """One rank's report on a window. The driver commits it if all the ranks' digests agree."""

    progress: Progress
    #: Whether early stopping has ended the job.
    stopped: bool
    #: The latest losses, by name: a metric's is on the validation set if there is one.
    loss: Mapping[str, float]
    #: A hash of `learned` as this rank has it.
    digest: str
    #: This rank's part of what the window changed: new trees, or a network's state.
    learned: Parcel | None
    #: The validation tables' metrics after each round or epoch, and what was traced.
    curve: Sequence[Point] = ()
    #: How long this rank ran the window, and how much of that it waited for its peers.
    seconds: tuple[float, float] = (0.0, 0.0)
    #: What it sent to its peers in the window.
    sent_bytes: int = 0


@dataclass(frozen=True)
class State:
    """What has been committed. It outlives every worker, and does not depend on their number."""

    learned: pa.Table
    progress: Progress = Progress()
    stopped: bool = False
    #: The steps that the job was first asked for, over which a learning rate falls.
    horizon: int = 0
    #: The generation that made the commit. Stamps after it are greater.
    generation: int = 0
    #: The points of the validation tables.
    history: tuple[Point, ...] = ()


class Resume(NamedTuple):
    """A rank's part of the `State` that it starts from."""

    progress: Progress
    learned: Parcel


class TrainingStrategy(Protocol):
    """A model family's side of a job, on the driver: it plans the steps and merges the commits."""

    n_steps: int
    #: What a step is called.
    unit: str
    #: The steps from one call of the callbacks to the next: a round, or an epoch.
    period: int
    #: What has been learned before the first step.
    empty: pa.Table
    #: Whether `merge` only adds rows, so that a checkpoint need hold only the new ones.
    only_appends: bool

    def identify(self) -> dict[str, Any]:
        """Return all the settings that decide the model, but for how long it trains."""

    def plan_ranks(self, n_workers: int, state: State) -> list[tuple[Any, Parcel]]:
        """Return what each rank makes its `Learner` from, and its part of what was learned."""

    def merge(self, state: State, commits: Sequence[Commit]) -> pa.Table:
        """Return what has been learned once these commits follow `state`."""

    def finish(self, state: State, collected: Sequence[Parcel]) -> Any:
        """Return the `TrainedModel`, given what the learners' `collect` returned."""


class Learner(Protocol):
    """A model family's side of a job, on one rank. All ranks make the same calls."""

    #: The categories of this rank's validation shard that training did not see.
    unseen: Counter[str]

    def run(self, window: Window) -> Commit: ...

    def measure(self) -> dict[str, float]:
        """Return the kept model's metrics: on the validation set if there is one."""

    def measure_constant(self) -> float:
        """Return the loss, on the rows of `measure`, of the constant that fits training best."""

    def list_scored(self) -> Scored:
        """Return this rank's part of what was last measured."""

    def collect(self) -> Parcel | None:
        """Return this rank's part of what the kept model needs beyond the commits."""
