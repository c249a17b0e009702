"""One rank's side of an `Auto` job: it runs its share of each stage's tasks."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ...accumulators.exchange import Exchange
from ...core.cpu.jit import Array
from ...core.cpu.threads import ThreadPool
from ...core.steps import VALID, Commit, Point, Progress, Resume, Scored, Window
from ...core.tensors import Parcel
from ...tables.schema.schema import Schema
from ...tables.shards.shard import ShardCache
from ...tables.trained_model import score_shard
from .features.rows import Rows
from .features.statistics import Statistics
from .large_fit import LargeFit
from .model import AutoModel
from .portfolio import PORTFOLIOS
from .results import Result, Rounds, Trial, decode_result, encode_result, to_table
from .search import N_STAGES, Search, Task
from .settings import Auto


class AutoLearner:
    """Runs one rank's tasks. A step is a stage of the search, the refits, or some rounds."""

    def __init__(
        self, settings: Auto, schema: Schema, data: ShardCache, exchange: Exchange, resume: Resume
    ) -> None:
        self._schema, self._exchange, self._data = schema, exchange, data
        self._portfolio, self._step = PORTFOLIOS[settings.effort], resume.progress.step
        context = schema, settings, exchange, data.pool
        tables = {part: Rows.of(shard, *context) for part, shard in data.shards.items()}
        self._rows, self._valid = tables["train"], tables.get(VALID)
        most_rows = self._portfolio.count_sample_rows(schema.features)
        self._is_large = self._rows.count_all() > most_rows
        is_sampled = self._rows.choose_sample(most_rows)
        sample, valid_sample = self._rows.gather(is_sampled)[0], None
        self.unseen = Counter[str]()
        if self._valid is not None:
            valid_sample, self.unseen = self._valid.gather(self._valid.choose_sample(most_rows))
        self._search = Search(sample, valid_sample, self._portfolio)
        self._training_mask = self._find_training_mask(is_sampled)
        self._large_fit: LargeFit | None = None
        self._refits: list[AutoModel] = []
        self._rounds: list[Rounds] = []
        committed = resume.learned.table["result"].to_pylist()
        self._add([decode_result(result, schema) for result in committed])

    def run(self, window: Window) -> Commit:
        assert window.start == self._step
        encoded, curve, stopped = list[bytes](), [], False
        search = self._search
        while self._step < window.stop and not stopped:
            if self._step < N_STAGES:
                results = self._run_tasks(self._search.plan_stage(self._step))
            elif self._is_large:
                rounds, stopped = self._open_large_fit().run(window.saves)
                results = [rounds]
            else:
                results = self._run_tasks(self._search.plan_refits())
            self._add(results)
            encoded += map(encode_result, results if window.saves else ())
            self._step += 1
            losses = [trial.loss for trial in self._search.trials]
            least = self._rounds[-1].progress.best_loss if self._rounds else min(losses)
            loss = search.sign * least
            curve.append(Point(self._step, VALID, search.metric, loss))
        digest = hashlib.sha256(b"".join([repr(loss).encode(), *encoded])).hexdigest()
        learned = Parcel(to_table(encoded)) if self._exchange.rank == 0 else None
        latest = {search.metric: loss}
        return Commit(Progress(self._step), stopped, latest, digest, learned, curve)

    def measure(self) -> dict[str, float]:
        """Return the model's metrics on rows that did not train it, or else its trials'."""
        self._model = self._assemble()
        if self._valid is None and not self._rounds:
            self._evaluator, self._scores = self._search.objective, self._search.blend()
        else:
            rows, mask = (self._valid, None) if self._valid else (self._rows, ~self._training_mask)
            self._evaluator = rows.make_objective(mask)
            self._scores = score_shard(self._model, self._schema, rows.select(mask))[0]
        return self._evaluator.measure(self._scores)

    def measure_constant(self) -> float:
        constant = self._rows.make_objective(None).base_score()
        return self._evaluator.loss(constant[:, None].repeat(self._scores.shape[1], axis=1))

    def list_scored(self) -> Scored:
        scored = self._evaluator.list_scored(self._scores)
        if self._evaluator is self._search.objective and self._exchange.rank:  # All have them all.
            return Scored._make(None if array is None else array[..., :0] for array in scored)
        return scored

    def collect(self) -> Parcel | None:
        return Parcel(to_table([encode_result(self._model)])) if self._exchange.rank == 0 else None

    def _add(self, results: Sequence[Result]) -> None:
        self._search.trials += [result for result in results if isinstance(result, Trial)]
        self._refits += [result for result in results if isinstance(result, AutoModel)]
        self._rounds += [result for result in results if isinstance(result, Rounds)]

    def _run_tasks(self, tasks: Sequence[Task]) -> list[Result]:
        """Deal the tasks out to the ranks and their threads. Every rank gets all the results."""
        exchange, pool = self._exchange, self._data.pool
        own = tasks[exchange.rank :: exchange.size]

        def run(task: Task) -> Result:
            with ThreadPool(max(1, pool.threads // len(own))) as threads:
                return task(threads)

        results = pool.map(run, own)
        if exchange.size == 1:
            return results
        shared: list[Result] = []
        for turn in range(-(-len(tasks) // exchange.size)):
            data = encode_result(results[turn]) if turn < len(results) else b""
            parts = exchange.all_gather(np.frombuffer(data, np.uint8))
            shared += [decode_result(part.tobytes(), self._schema) for part in parts if len(part)]
        return shared

    def _find_training_mask(self, is_sampled: Array) -> Array:
        """Return which of this rank's rows are not among those that the search holds out first."""
        mask, rank = np.ones(len(is_sampled), bool), self._exchange.rank
        counts = np.concatenate(self._exchange.all_gather(np.array([is_sampled.sum()])))
        mask[is_sampled] = self._search.masks[0][counts[:rank].sum() :][: counts[rank]]
        return mask

    def _open_large_fit(self) -> LargeFit:
        if self._large_fit is None:
            plan = self._search, self._portfolio, self._rounds, self._data.job_state
            self._large_fit = LargeFit(self._rows, self._training_mask, self._valid, *plan)
        return self._large_fit

    def _assemble(self) -> AutoModel:
        if not self._rounds and not self._refits:  # A callback has ended the search.
            self._add(self._run_tasks(self._search.plan_refits()))
        parts = [self._open_large_fit().assemble()] if self._rounds else self._refits
        tables = {f: table for part in parts for f, table in part.statistics.tables.items()}
        members = [member for part in parts for member in part.members]
        return AutoModel(self._schema, members, Statistics(tables), self._search.summarize())
