"""`Predictor`: how a `Model` reads a table and scores it, in this process."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .actors.families import Settings
from .actors.scoring import PackedModel
from .core.checks import check_device, check_integer
from .core.cpu.jit import Array, Floats2, announcing_compiles
from .core.cpu.threads import ThreadPool, resolve_threads
from .core.errors import SettingError, warn
from .dataset import unwrap_table
from .progress import say
from .running import check_runs_on
from .tables.few_rows import FewRowsReader
from .tables.matching import index_for_scoring
from .tables.schema.schema import Schema, describe_unseen
from .tables.shards.shard import Shard
from .tables.shards.spool import SpoolingScanner
from .tables.trained_model import TrainedModel, score_shard
from .trees.devices import place_model
from .trees.model.ensemble import Ensemble


class Predictor:
    """Scores tables with what a model has learned. Threads can share it."""

    def __init__(self, schema: Schema, learned: TrainedModel, settings: Settings) -> None:
        self._schema, self._learned, self._settings = schema, learned, settings
        self._shorter: tuple[int, Predictor] | None = None
        self._on_gpus: dict[str, Predictor] = {}

    def keep_rounds(self, rounds: int | None) -> "Predictor":
        """Return the predictor of the first rounds. The last one that was asked for is cached."""
        if rounds is None:
            return self
        if not isinstance(self._learned, Ensemble):
            raise SettingError(f"rounds is for BoostedTrees, not {type(self._settings).__name__}")
        rounds = check_integer("rounds", rounds, 0, self._learned.n_rounds)
        if (kept := self._shorter) is None or kept[0] != rounds:
            learned = self._learned.keep_rounds(rounds)
            kept = self._shorter = rounds, Predictor(self._schema, learned, self._settings)
        return kept[1]

    def to_device(self, device: str | None) -> "Predictor":
        """Return the predictor that scores on this device. It lives as long as this one."""
        if device is None or check_device(device) == "cpu":
            return self
        if device not in self._on_gpus:
            from .actors.devices import open_device

            check_runs_on(self._settings, device)
            open_device(device)
            learned = place_model(self._learned, device)
            self._on_gpus[device] = Predictor(self._schema, learned, self._settings)
        return self._on_gpus[device]

    def score(self, data: Any, offset: Any, threads: int | None) -> Floats2:
        """Return (outputs, rows) scores, which include any offsets."""
        if offset is None and (few := self.few_rows.read(data)) is not None:
            values, unseen = few
            threads = self._default_threads if threads is None else resolve_threads(threads)
            if isinstance(self._learned, Ensemble):
                return warn_of_unseen(self._learned.score_on(values, threads), unseen)
            return warn_of_unseen(self._learned.score(values), unseen)
        with open_table(data, offset, self._schema, threads) as (shard, offsets, _):
            return warn_of_unseen(*score_shard(self._learned, self._schema, shard, offsets))

    def compute_output(self, data: Any, name: str, offset: Any, threads: int | None) -> Array:
        """Return a network's output or inner layer of this name."""
        network, schema = PackedModel(self._schema, self._learned).select_output(name, offset)
        with open_features(data, schema, 1) as (shard, _):  # The graph has the threads.
            return warn_of_unseen(*network.compute(name, shard, resolve_threads(threads)))

    def read_features(self, data: Any, threads: int | None) -> Floats2:
        """Return (features, rows) numbers, with codes for categories and NaN for missing."""
        with open_features(data, self._schema, threads) as (shard, _):
            values = np.empty((len(self._schema.features), shard.n_rows))

            def store(start: int, block: Floats2) -> None:
                values[:, start : start + block.shape[1]] = block

            shard.stream(self._schema.features, store)
        return values

    @functools.cached_property
    def few_rows(self) -> FewRowsReader:
        return FewRowsReader(self._schema)

    @functools.cached_property
    def _default_threads(self) -> int:
        """The number of CPUs. Counting them takes longer than predicting a row."""
        return resolve_threads(None)


@contextlib.contextmanager
def open_table(
    data: Any, offset: Any, schema: Schema, threads: int | None
) -> Iterator[tuple[Shard, Sequence[str], ThreadPool]]:
    """Yield a table's rows, the names of its offsets, and the threads that read them."""
    with announcing_compiles(say), ThreadPool(resolve_threads(threads)) as pool:
        scanner = SpoolingScanner(pool.map)
        index, offsets = index_for_scoring(unwrap_table(data, offset), schema, scanner)
        yield Shard([*map(scanner.spool.redirect, index.shard(0, 1))], pool), offsets, pool


@contextlib.contextmanager
def open_features(
    data: Any, schema: Schema, threads: int | None
) -> Iterator[tuple[Shard, ThreadPool]]:
    """`open_table` for a caller that needs no offsets, so that the table may lack them."""
    data, schema = unwrap_table(data, None).data, replace(schema, offsets=())
    with open_table(data, None, schema, threads) as (shard, _, pool):
        yield shard, pool


def warn_of_unseen(result: Array, unseen: Counter[str] | None) -> Array:
    """Warn of any categories that training did not see, and return `result`."""
    if unseen:
        warn(describe_unseen(unseen))
    return result
