"""Fitting one of `Auto`'s models, through the protocol that the driver uses for a whole job."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from ...core.settings import ModelSettings, ObjectiveSettings
from ...core.steps import Resume, State, Window
from ...tables.schema.schema import Schema
from ...tables.shards.shard import Shard, ShardCache
from ...tables.trained_model import TrainedModel
from ...trees.booster import Booster
from ...trees.family import TreeFamily
from ...trees.settings import BoostedTrees
from .features.formulas import Formula
from .features.rows import Rows
from .features.shards import DerivedShard, MemoryShard, read_values


@dataclass(frozen=True)
class Recipe:
    """A candidate model: its features and its settings. The objective is the job's."""

    name: str
    formulas: tuple[Formula, ...]
    keywords: Mapping[str, Any]
    family: str = "trees"

    def make_settings(self, outer: ModelSettings, **changes: Any) -> Any:
        names = [declared.name for declared in fields(ObjectiveSettings)]
        keywords = {name: getattr(outer, name) for name in names} | {**self.keywords, **changes}
        keywords["metric"] = list(outer.metrics.values())[:1]
        if self.family == "trees":
            return BoostedTrees(**keywords)
        from ...nets.settings import TabularNet

        return TabularNet(**keywords)


def find_member_family(name: str) -> Any:
    """Return the `ModelFamily` of a member. Networks are imported only if one is used."""
    if name == "trees":
        return TreeFamily()
    from ...nets.family import NetworkFamily

    return {"network": NetworkFamily}[name]()


class SilentLogger:
    """An `EventLogger` for the fits within a search, whose notices are not about the result."""

    def event(self, name: str, **fields: Any) -> None: ...

    def say(self, message: str) -> None: ...

    def warn(self, message: str) -> None: ...


def hold_in_memory(shard: DerivedShard, rows: Rows) -> Shard:
    """Return the same rows, with each formula computed once for all the passes of a fit."""
    if shard.is_sparse(shard.features):
        return shard
    targets = shard.read_targets(rows.schema.target)
    return MemoryShard(shard.features, read_values(shard, shard.features)[0], targets)


def fit_alone(settings: Any, schema: Schema, shards: dict[str, Shard], rows: Rows) -> TrainedModel:
    """Fit a model to shards that are whole on this rank."""
    family = find_member_family(settings.family)
    cache, n_rows = ShardCache(rows.pool, shards), shards["train"].n_rows

    def on_workers(function: Callable[..., Any], /, *arguments: Any) -> list[Any]:
        return [function(cache, *arguments)]

    strategy = family.make_strategy(settings, None, schema, n_rows, on_workers, SilentLogger())
    state = State(strategy.empty, horizon=strategy.n_steps)
    ((plan, learned),) = strategy.plan_ranks(1, state)
    resume = Resume(state.progress, learned)
    learner = family.make_learner(plan, schema, cache, rows.exchange, resume)
    commit = learner.run(Window(0, strategy.n_steps, saves=False))
    if isinstance(learner, Booster):  # Its `collect` would count rows for an export to XGBoost.
        return learner.assemble()
    state = replace(state, learned=strategy.merge(state, [commit]), progress=commit.progress)
    learner.measure()
    model: TrainedModel = strategy.finish(state, [learner.collect()])
    return model
