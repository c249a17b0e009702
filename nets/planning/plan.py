"""The plan of a job, which the driver makes: each stage's graphs, and each worker's schedule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace

from ... import graph
from ...core.errors import SettingError
from ...core.settings import ObjectiveSettings
from ...graph import Output, Symbol
from ...graph.ir.inference import infer_types
from ...graph.ir.node import index_variables, walk_from
from ...graph.ir.scopes import isolated
from ...graph.ir.types import TensorType
from ...graph.ops.indexing import Embedding
from ...graph.partition.cut import NO_VALUE, add_communication, cut_graph
from ...graph.partition.placement import balance_stages, list_groups, place_groups, regroup
from ...graph.passes.autodiff import differentiate, gradient_scope
from ...graph.passes.backends import find_backend
from ...graph.runtime.communication import Notify, Receive, Send
from ...graph.runtime.lowered import LoweredGraph, PassOutputs, lower
from ..model.scaling import Scaling
from ..settings import NetworkSettings
from .grid import Batching, Grid
from .holdout import Holdout
from .layout import Layout
from .parameters import Role
from .pipeline import SCHEDULES, Action, Traffic, Transfer, check_deadlock
from .tracing import TracedNetwork

#: The arrays that a stage's graphs read and write, beside the inputs and the parameters.
LOSS_SCALE, LOSS, SCORES, GRADIENT, IDS = (
    f"step:{word}" for word in ("loss scale", "loss", "scores", "gradient ", "ids ")
)
_Values = Mapping[str, Output]
#: A subclass's own fields follow those that it inherits.
_SHARED_SETTINGS = [f.name for f in fields(NetworkSettings)[len(fields(ObjectiveSettings)) :]]


@dataclass(frozen=True)
class StagePlan:
    """One pipeline stage's parameters and compiled graphs."""

    layout: Layout
    #: The stage's part of the training graph for each size of micro-batch, and that for scoring.
    training: Mapping[int, LoweredGraph]
    scoring: LoweredGraph
    #: For each embedding table, the names under which its lookups write ids and gradients.
    lookups: Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Plan:
    """All that workers need to train a network. A worker's copy has only its own stage."""

    batching: Batching
    grid: Grid
    scaling: Scaling
    #: The mean of the rows' weights, if they have any.
    mean_weight: float | None
    #: The type of one row of each input that each stage reads, and the stage that has the scores.
    stage_inputs: Sequence[Mapping[str, TensorType]]
    scoring_stage: int
    stages: Mapping[int, StagePlan]
    #: The actions of each rank in the grid.
    schedules: Sequence[Sequence[Action]]
    objective: ObjectiveSettings
    #: Those that all networks share, without the objective and the user's functions.
    settings: NetworkSettings
    holdout: Holdout | None
    #: The rows that are scored at a time.
    scored_rows: int
    #: Whether the last column of the scores is the row's loss, by the user's own function.
    scores_loss: bool
    #: The steps over which the learning rate falls.
    horizon: int = 0

    @property
    def n_steps(self) -> int:
        return self.settings.epochs * self.batching.steps_per_epoch

    def for_rank(self, rank: int) -> "Plan":
        stage = rank % self.grid.n_stages
        return replace(self, stages={stage: self.stages[stage]} if rank < self.grid.size else {})


def make_plan(
    settings: NetworkSettings, traced: TracedNetwork, batching: Batching, n_workers: int
) -> tuple[Plan, Symbol]:
    """Return the plan, and the graph with each node's stage as its placement group."""
    grid = Grid.choose(n_workers, settings.stages, batching.n_micro_batches)
    sizes = batching.list_sizes()
    placed = _assign_stages(traced, settings.stages, grid.n_stages, sizes[0])
    compiler = _Compiler(traced, placed, grid.n_stages)
    training = {size: compiler.cut_training(size) for size in sizes}
    scoring = compiler.cut_scoring()

    schedules: list[list[Action]] = []
    for replica in range(grid.n_replicas):
        schedule = SCHEDULES[settings.schedule](grid.n_stages, grid.find_micro_batches(replica))
        for parts in training.values():
            check_deadlock(schedule, list(map(list_traffic, parts)))
        schedules += schedule
    stages, stage_inputs = {}, []
    for stage, layout in enumerate(compiler.layouts):
        stage_parts = {size: parts[stage] for size, parts in training.items()}
        lookups = {table.name: list(compiler.lookups[table.name]) for table in layout.tables}
        stages[stage] = StagePlan(layout, stage_parts, scoring[stage], lookups)
        graphs = *stage_parts.values(), scoring[stage]
        used = {name for part in graphs for name in part.list_variables()}
        stage_inputs.append({name: kind for name, kind in traced.inputs.items() if name in used})
    scoring_stage = next(i for i, part in enumerate(scoring) if SCORES in part.forward.writes)
    plan = Plan(
        batching=batching,
        grid=grid,
        scaling=traced.scaling,
        mean_weight=traced.mean_weight,
        stage_inputs=stage_inputs,
        scoring_stage=scoring_stage,
        stages=stages,
        schedules=schedules,
        holdout=traced.holdout,
        scored_rows=traced.scored_rows,
        scores_loss=traced.scores_loss,
        objective=settings.extract_objective(),
        settings=NetworkSettings(**{name: getattr(settings, name) for name in _SHARED_SETTINGS}),
    )
    return plan, placed


def cut_training(
    plan: Plan, traced: TracedNetwork, placed: Symbol, n_rows: int
) -> list[LoweredGraph]:
    """Return each stage's training graph for any size of micro-batch."""
    if n_rows in plan.stages[0].training:
        return [stage.training[n_rows] for stage in plan.stages.values()]
    return _Compiler(traced, placed, plan.grid.n_stages).cut_training(n_rows)


def list_traffic(part: LoweredGraph) -> Traffic:
    """Return the sends and receives of a stage's two passes, in their order."""
    return [
        [
            Transfer(isinstance(op, Send), op.part, op.number)
            for op in (effect.operation.op for effect in outputs.effects)
            if isinstance(op, Send | Receive)
        ]
        for outputs in (part.forward, part.backward)
    ]


def _assign_stages(traced: TracedNetwork, n_asked: int, n_stages: int, n_rows: int) -> Symbol:
    """Give each node a stage: by the user's placement groups, or else by balancing the work."""
    symbol, groups = traced.symbol, list_groups(traced.symbol)
    if groups and n_asked > 1:
        if len(groups) != n_asked:
            raise SettingError(
                f"stages is {n_asked}, but the graph has {len(groups)} placement group(s): {groups}"
            )
        return place_groups(symbol, {g: i * n_stages // n_asked for i, g in enumerate(groups)})
    weights = [parameter.name for parameter in traced.parameters]
    stages = balance_stages(symbol, n_stages, traced.list_shapes(n_rows), weights)
    return regroup(symbol, list(map(str, stages)))


class _Compiler:
    """Differentiates the placed graph once, and cuts it for any number of rows."""

    def __init__(self, traced: TracedNetwork, placed: Symbol, n_stages: int) -> None:
        self._traced, self._n_stages = traced, n_stages
        self._loss, self._scores = placed.heads
        variables = index_variables(walk_from(placed.heads))
        stage_of = {p.name: int(variables[p.name].group or 0) for p in traced.parameters}
        self.layouts = [
            Layout.arrange([p for p in traced.parameters if stage_of[p.name] == stage])
            for stage in range(n_stages)
        ]
        self.lookups: dict[str, dict[str, Output]] = {
            p.name: {} for p in traced.parameters if p.role is Role.SPARSE
        }
        for i, node in enumerate(walk_from(placed.heads)):
            if isinstance(node.op, Embedding) and (table := node.input(1).operation).is_variable:
                self.lookups.get(table.name, {})[f"\0{i}"] = node.output(0)
        dense = [p.name for p in traced.parameters if p.role is Role.DENSE]
        targets = {name: variables[name].output(0) for name in dense}
        self._stage_of = {GRADIENT + name: stage for name, stage in stage_of.items()}
        self._writes: dict[str, Output] = {}
        with isolated():
            for name, lookups in self.lookups.items():
                targets |= lookups
                for key, value in lookups.items():
                    self._stage_of[GRADIENT + key] = self._stage_of[IDS + key] = stage_of[name]
                    with gradient_scope(value.operation):
                        ids = graph.cast(Symbol(value.operation.input(0)), "int64")
                    self._writes[IDS + key] = ids.as_output
            seeds = [graph.variable(LOSS_SCALE, ()).as_output]
            gradients = differentiate([self._loss], seeds, list(targets.values()))
        self._writes |= {GRADIENT + n: g for n, g in zip(targets, gradients, strict=True)}

    def cut_training(self, n_rows: int) -> list[LoweredGraph]:
        """Return each stage's training graph for a micro-batch of this size.

        A state's new value is written where a gradient would be, and the old one stays.
        """
        whole = self._lower({LOSS: self._loss}, self._writes, n_rows)
        for state in (p.name for p in self._traced.parameters if p.role is Role.STATE):
            whole.backward.writes[GRADIENT + state] = whole.forward.writes.pop(state)
        parts = self._cut(whole)
        for part, layout in zip(parts, self.layouts, strict=True):
            for number, bucket in enumerate(layout.buckets):
                names = tuple(GRADIENT + name for name in bucket.names)
                values = tuple(part.backward.writes[name] for name in names)
                notify, beside = Notify(names, number), values[0].operation
                part.backward.effects.append(add_communication(notify, values, NO_VALUE, beside))
        return parts

    def cut_scoring(self) -> list[LoweredGraph]:
        return self._cut(self._lower({SCORES: self._scores}, {}, self._traced.scored_rows))

    def _lower(self, forward: _Values, backward: _Values, n_rows: int) -> LoweredGraph:
        """Compile the passes that write these values. Without a backward one, it only scores."""
        nodes = walk_from([*forward.values(), *backward.values()])
        shapes = self._traced.list_shapes(n_rows)
        types = infer_types(nodes, {name: shapes.get(name) for name in index_variables(nodes)})
        return lower(forward, backward, types, is_train=bool(backward), backend=find_backend(None))

    def _cut(self, whole: LoweredGraph) -> list[LoweredGraph]:
        parts = cut_graph(whole, {*self._traced.inputs, LOSS_SCALE}, self._stage_of)
        idle = LoweredGraph(PassOutputs([], {}), PassOutputs([], {}), {}, whole.backend)
        return [parts.get(stage, idle) for stage in range(self._n_stages)]
