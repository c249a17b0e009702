"""The driver's side of training a network. It calls the user's function; workers get a plan."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.cpu.memory import available_memory
from ...core.errors import SettingError
from ...core.events import EventLogger
from ...core.steps import Commit, State
from ...core.tensors import Parcel, hash_table
from ...graph import Symbol, group
from ...graph.ir.code_hash import hash_custom_ops
from ...graph.ir.node import walk_from
from ...graph.ops.normalization import Assign
from ...graph.partition.placement import regroup
from ...graph.runtime.lowered import LoweredGraph
from ...tables.schema.schema import Schema
from ...tables.shards.shard import OnWorkers, ShardCache
from ..lr_schedules import Cosine
from ..model.moments import find_mean_weight, measure_moments
from ..model.network import TrainedNetwork, weights_from_table
from ..model.scaling import Scaling
from ..settings import Network, NetworkSettings, TabularNet, store_settings
from ..torch_module import find_torch_module
from ..training.snapshots import BEST, FRAGMENT_SCHEMA
from .grid import Batching, Grid
from .holdout import choose_holdout
from .parameters import Role
from .plan import Plan, cut_training, make_plan
from .plan_summary import check_plan_fits, describe_plan
from .profile import measure_profile
from .replicas import count_paying_replicas, measure_speeds
from .row_check import check_rows_independent
from .tracing import trace_network
from .warm_start import inherit_scaling

_LEAST_NORM_ROWS = 8
#: Below this share of its first rate, a network as good as stands still.
_LEAST_FLOOR = 0.01


class NetworkStrategy:
    """The `TrainingStrategy` of networks. It plans anew when the number of workers changes."""

    unit, only_appends = "step", False
    empty = FRAGMENT_SCHEMA.empty_table()

    def __init__(
        self,
        settings: NetworkSettings,
        initial_model: TrainedNetwork | None,
        schema: Schema,
        n_rows: int,
        on_workers: OnWorkers,
        logger: EventLogger,
    ) -> None:
        self._settings, self._logger = settings, logger
        moments = on_workers(measure_moments, schema)
        # A loss of the user's own may need the labels as they are, as one for counts does.
        scales_label = not any(map(callable, (settings.objective, getattr(settings, "loss", None))))
        self._is_imported = (module := find_torch_module(settings)) is not None
        own_scaling = Scaling.fit(schema, moments, scales_label and not self._is_imported)
        if initial_model is None:
            weights = {} if self._is_imported else getattr(settings, "weights", None) or {}
            scaling = inherit_scaling(own_scaling, weights, scales_label)
        else:
            scaling = Scaling(schema, initial_model.scaling.table)
        self._inherits_scaling = scaling.table != own_scaling.table
        self._memory_limit = min(on_workers(_find_memory_limit))
        self._speeds = max(on_workers(measure_speeds))
        profile = None
        if isinstance(settings, TabularNet) and initial_model is None:
            profile = measure_profile(schema, settings.seed, on_workers)
            scaling = profile.make_robust(scaling)
        holdout = choose_holdout(settings, schema, n_rows)
        mean_weight = find_mean_weight(moments)
        self.traced = trace_network(settings, scaling, mean_weight, holdout, profile, initial_model)
        if module and (names := module.list_eval_submodules()):
            logger.say(
                f"These submodules are in evaluation mode, and stay so: {', '.join(names[:5])}"
                f"{', ...' * (len(names) > 5)}. Call train() on the module to change that."
            )
        self._batching = self._choose_batching(n_rows)
        self.n_steps = settings.epochs * self._batching.steps_per_epoch
        self.period = self._batching.steps_per_epoch
        self._plans: dict[int, tuple[Plan, Symbol]] = {}

    @property
    def n_bytes(self) -> int:
        """About the size of a commit."""
        n_copies = 1 + self._settings.optimizer.n_states
        return 4 * n_copies * sum(parameter.size for parameter in self.traced.parameters)

    def plan_for(self, n_workers: int) -> Plan:
        return self._plan_for(n_workers)[0]

    def cut_for(self, n_workers: int, n_rows: int) -> list[LoweredGraph]:
        """Return each stage's training graph for a micro-batch of any size."""
        plan, placed = self._plan_for(n_workers)
        return cut_training(plan, self.traced, placed, n_rows)

    def describe(self, n_workers: int) -> dict[str, Any]:
        return describe_plan(*self._plan_for(n_workers), n_workers)

    def identify(self) -> dict[str, Any]:
        settings, symbol = store_settings(self._settings), self.traced.symbol
        if self.traced.scores_loss and self._settings.early_stopping is None:
            symbol = group(symbol[0], self.traced.scores[0])  # The rows' losses decide nothing.
        untagged = regroup(symbol, [""] * len(walk_from(symbol.heads)))
        digest = hashlib.sha256(untagged.to_json().encode())
        for parameter in self.traced.parameters:
            if isinstance(parameter.init, np.ndarray):
                digest.update(parameter.init.tobytes())
        if self._is_imported:
            digest.update(
                repr([p.name for p in self.traced.parameters if p.role is Role.FROZEN]).encode()
            )
        if self._inherits_scaling:
            digest.update(hash_table(self.traced.scaling.table).encode())
        settings["batch_size"] = self._batching.batch_size
        settings["micro_batches"] = self._batching.n_micro_batches
        if "holdout" in settings:
            settings["holdout"] = self.traced.holdout and self.traced.holdout.share
        for name in ("objective", "epochs", "stages", "schedule", "fn", "loss"):
            settings.pop(name, None)
        settings["the network or its first weights"] = {"hash": digest.hexdigest()}
        return settings | hash_custom_ops(symbol.heads)

    def plan_ranks(self, n_workers: int, state: State) -> list[tuple[Any, Parcel]]:
        self._check_added_epochs(state)
        is_first = not self._plans
        full_plan, starts = replace(self._plan_for(n_workers)[0], horizon=state.horizon), []
        check_plan_fits(full_plan, self._settings, self._memory_limit)
        if is_first and isinstance(self._settings, Network) and not self._is_imported:
            check_rows_independent(self.traced)  # Only now, since it draws the weights.
        for plan in map(full_plan.for_rank, range(n_workers)):
            names = [p.name for stage in plan.stages.values() for p in stage.layout.parameters]
            is_needed = pc.is_in(state.learned["name"], pa.array(names, pa.string()))
            starts.append((plan, Parcel(state.learned.filter(is_needed))))
        return starts

    def merge(self, state: State, commits: Sequence[Commit]) -> pa.Table:
        """Join the ranks' fragments. The best weights come only with the window that found them."""
        tables = [commit.learned.detach() for commit in commits if commit.learned]
        if commits[0].progress.best_step == state.progress.best_step:
            tables.append(state.learned.filter(pc.equal(state.learned["slot"], BEST)))
        return pa.concat_tables([self.empty, *tables])

    def finish(self, state: State, collected: Sequence[Parcel]) -> TrainedNetwork:
        progress, traced = state.progress, self.traced
        if progress.best_step:
            rows = "validation" if self._settings.early_stopping else "held-out"
            best, last = progress.best_step // self.period, progress.step // self.period
            self._logger.say(
                f"The {rows} loss was least after epoch {best} of {last}; the model has those "
                "weights."
            )
        arrays = weights_from_table(pa.concat_tables(part.table for part in collected))
        weights = {parameter.name: arrays[parameter.name] for parameter in traced.parameters}
        for parameter in traced.untrained:
            weights[parameter.name] = np.array(parameter.draw(self._settings.seed), np.float32)
            weights[parameter.name].flags.writeable = False
        return TrainedNetwork(traced.scores, weights, traced.scaling)

    def _check_added_epochs(self, state: State) -> None:
        rate, epochs = self._settings.optimizer.rate, state.horizon // self.period
        is_longer = self.n_steps > max(state.horizon, state.progress.step) and not state.stopped
        if is_longer and isinstance(rate, Cosine) and rate.floor < _LEAST_FLOOR:
            raise SettingError(
                f"the checkpoint's Cosine rate falls to {rate.floor * rate.rate:g} in {epochs} "
                f"epoch(s), so more would learn nothing. Keep epochs={epochs}, or start anew in "
                f"another checkpoint_dir; a Cosine with a floor of {_LEAST_FLOOR} or more can be "
                "extended"
            )

    def _choose_batching(self, n_rows: int) -> Batching:
        states = {p.name for p in self.traced.parameters if p.role is Role.STATE}
        nodes = (n for n in walk_from(self.traced.symbol.heads) if not isinstance(n.op, Assign))
        normalizes = any(state.name in states for node in nodes for state in node.list_states())
        least_rows = 2 * _LEAST_NORM_ROWS if normalizes else 1
        features = self.traced.scaling.schema.features
        long = [f.size for f in features if f.dtype and (f.dtype != "float32" or len(f.shape) > 1)]
        positions = 1 if normalizes else max(long, default=1)
        batching = Batching.choose(n_rows, self._settings, least_rows, positions)
        rows = batching.batch_size // batching.n_micro_batches
        if normalizes and rows < _LEAST_NORM_ROWS:
            message = (
                f"batch norm sees only the {rows} row(s) of a micro-batch, which are too few to "
                "normalise by; raise batch_size (--batch-size) or lower micro_batches"
            )
            if self.traced.has_degenerate_norm(rows):
                raise SettingError(message)
            self._logger.warn(message)
        return batching

    def _plan_for(self, n_workers: int) -> tuple[Plan, Symbol]:
        if n_workers not in self._plans:
            plan, placed = make_plan(self._settings, self.traced, self._batching, n_workers)
            n_used, grid = n_workers, plan.grid
            if self._settings.micro_batches is None and grid.n_replicas > 1:
                n_replicas = count_paying_replicas(plan, self._speeds, self._memory_limit)
                if n_replicas < grid.n_replicas:
                    n_used = n_replicas * grid.n_stages
                    plan, placed = make_plan(self._settings, self.traced, self._batching, n_used)
                    self._logger.say(
                        f"The network uses {n_used} of the {n_workers} workers, since more would "
                        "spend longer on messages than they save. The model is the same. To use "
                        f"more, set micro_batches={grid.n_micro_batches} (--micro-batches)."
                    )
            self._plans[n_workers] = plan, placed
            self._announce(plan.grid, n_used)
        return self._plans[n_workers]

    def _announce(self, grid: Grid, n_workers: int) -> None:
        batching, settings = self._batching, self._settings
        self._logger.say(
            f"{sum(p.size for p in self.traced.parameters):,} parameters; batches of "
            f"{batching.batch_size} rows in {batching.n_micro_batches} micro-batch(es); "
            f"{grid.n_replicas} replica(s) of {grid.n_stages} stage(s)."
        )
        if grid.n_stages < settings.stages:
            self._logger.say(
                f"There are fewer workers than the {settings.stages} stages asked for. The model "
                "is the same."
            )
        if n_workers // grid.n_stages > grid.n_replicas:
            self._logger.warn(
                f"{n_workers - grid.size} of {n_workers} workers idle, since each replica needs a "
                f"micro-batch and there are {batching.n_micro_batches}; raise micro_batches "
                "(--micro-batches), which changes the model, or stages, which does not"
            )
        elif n_workers > grid.size:
            self._logger.warn(
                f"{n_workers - grid.size} of {n_workers} workers idle, since a replica takes "
                f"{grid.n_stages}; choose stages (--stages) to divide the workers"
            )


def _find_memory_limit(_data: ShardCache) -> int:
    return available_memory()
