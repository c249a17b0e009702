"""The plan of a job, which the driver makes: each stage's graphs, and each worker's schedule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ... import graph
from ...core.errors import SettingError
from ...core.settings import ObjectiveSettings
from ...graph import Output, Symbol
from ...graph.ir.inference import infer_types
from ...graph.ir.node import index_variables, walk_from
from ...graph.ir.scopes import isolated
from ...graph.ir.types import TensorType
from ...graph.ops.indexing import Embedding
from ...graph.partition.balance import balance_stages
from ...graph.partition.cut import NO_VALUE, add_communication, cut_graph
from ...graph.partition.placement import list_groups, place_groups, regroup
from ...graph.passes.autodiff import differentiate, gradient_scope
from ...graph.passes.backends import find_backend
from ...graph.runtime.communication import Notify, Receive, Send
from ...graph.runtime.lowered import LoweredGraph, PassOutputs, lower
from ..model.scaling import Scaling
from ..optimizers import Optimizer
from ..settings import Training
from .grid import Batching, Grid
from .layout import Layout
from .pipeline import SCHEDULES, Action, Traffic, Transfer, check_deadlock
from .tracing import Role, TracedNetwork

#: The arrays that a stage's graphs read and write, beside the inputs and the parameters.
SHARE, LOSS, SCORES, GRADIENT, IDS = (
    f"step:{word}" for word in ("share", "loss", "scores", "gradient ", "ids ")
)
#: Rows are scored in blocks of this many, the last of which is padded.
SCORED_ROWS = 256


@dataclass(frozen=True)
class StagePlan:
    layout: Layout
    #: The stage's part of the training graph for each size of micro-batch, and that for scoring.
    training: Mapping[int, LoweredGraph]
    scoring: LoweredGraph
    #: For each of the layout's tables, the names under which its lookups write ids and gradients.
    lookups: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Plan:
    """A worker's copy has the graphs of its own stage only."""

    batching: Batching
    grid: Grid
    scaling: Scaling
    mean_weight: float | None
    inputs: Mapping[str, TensorType]
    #: The inputs that each stage reads, and the stage that has the scores.
    reads: Sequence[frozenset[str]]
    scoring_stage: int
    stages: Mapping[int, StagePlan]
    #: The actions of each rank in the grid.
    schedules: Sequence[Sequence[Action]]
    objective: ObjectiveSettings
    optimizer: Optimizer
    epochs: int
    clip_norm: float | None
    early_stopping: int | None
    seed: int
    #: The steps over which the learning rate falls.
    horizon: int = 0

    @property
    def n_steps(self) -> int:
        return self.epochs * self.batching.steps_per_epoch

    def for_rank(self, rank: int) -> "Plan":
        stage = rank % self.grid.n_stages
        return replace(self, stages={stage: self.stages[stage]} if rank < self.grid.size else {})


def make_plan(
    settings: Training,
    blueprint: TracedNetwork,
    scaling: Scaling,
    mean_weight: float | None,
    batching: Batching,
    n_workers: int,
) -> tuple[Plan, Symbol]:
    """Return the plan, and the graph with each node's stage for its group."""
    grid, sizes = Grid.choose(n_workers, settings.stages, batching.n_lanes), batching.list_sizes()
    placed = _place(blueprint, settings.stages, grid.n_stages, sizes[0])
    compiler = _Compiler(blueprint, placed, grid.n_stages)
    training, scoring = (
        {size: compiler.cut_training(size) for size in sizes},
        compiler.cut_scoring(),
    )

    schedules: list[list[Action]] = []
    for replica in range(grid.n_replicas):
        own = SCHEDULES[settings.schedule](grid.n_stages, grid.find_lanes(replica))
        for parts in training.values():
            check_deadlock(own, list(map(list_traffic, parts)))
        schedules += own
    stages, reads = {}, []
    for stage, layout in enumerate(compiler.layouts):
        own_parts = {size: parts[stage] for size, parts in training.items()}
        lookups = [list(compiler.lookups[table.name]) for table in layout.tables]
        stages[stage] = StagePlan(layout, own_parts, scoring[stage], lookups)
        used = {n for part in (*own_parts.values(), scoring[stage]) for n in part.list_variables()}
        reads.append(frozenset(used.intersection(blueprint.inputs)))
    scoring_stage = next(i for i, part in enumerate(scoring) if SCORES in part.forward.writes)
    plan = Plan(
        batching=batching,
        grid=grid,
        scaling=scaling,
        mean_weight=mean_weight,
        inputs=blueprint.inputs,
        reads=reads,
        scoring_stage=scoring_stage,
        stages=stages,
        schedules=schedules,
        objective=settings.extract_objective(),
        optimizer=settings.optimizer,
        epochs=settings.epochs,
        clip_norm=settings.clip_norm,
        early_stopping=settings.early_stopping,
        seed=settings.seed,
    )
    return plan, placed


def list_traffic(part: LoweredGraph) -> Traffic:
    return [
        [
            Transfer(isinstance(op, Send), op.part, op.number)
            for op in (effect.operation.op for effect in own.effects)
            if isinstance(op, Send | Receive)
        ]
        for own in (part.forward, part.backward)
    ]


def _place(blueprint: TracedNetwork, asked: int, n_stages: int, n_rows: int) -> Symbol:
    symbol, groups = blueprint.symbol, list_groups(blueprint.symbol)
    if groups and asked > 1:
        if len(groups) != asked:
            raise SettingError(
                f"stages is {asked}, but the graph has {len(groups)} placement group(s): {groups}"
            )
        return place_groups(
            symbol, {group: i * n_stages // asked for i, group in enumerate(groups)}
        )
    weights = [parameter.name for parameter in blueprint.parameters]
    stages = balance_stages(
        symbol, n_stages, blueprint.shape_inputs(n_rows) | _shape(blueprint), weights
    )
    return regroup(symbol, list(map(str, stages)))


def _shape(blueprint: TracedNetwork) -> dict[str, tuple[int, ...]]:
    return {parameter.name: parameter.shape for parameter in blueprint.parameters}


class _Compiler:
    """Differentiates the placed graph once, and cuts it for any number of rows."""

    def __init__(self, blueprint: TracedNetwork, placed: Symbol, n_stages: int) -> None:
        self._blueprint, self._n_stages = blueprint, n_stages
        self._loss, self._scores = placed.heads
        variables = index_variables(walk_from(placed.heads))
        homes = {p.name: int(variables[p.name].group or 0) for p in blueprint.parameters}
        self.layouts = [
            Layout.arrange([p for p in blueprint.parameters if homes[p.name] == stage])
            for stage in range(n_stages)
        ]
        self.lookups: dict[str, dict[str, Output]] = {
            p.name: {} for p in blueprint.parameters if p.role is Role.SPARSE
        }
        for i, node in enumerate(walk_from(placed.heads)):
            if isinstance(node.op, Embedding) and (table := node.input(1).operation).is_variable:
                self.lookups.get(table.name, {})[f"\0{i}"] = node.output(0)
        targets = {
            p.name: variables[p.name].output(0)
            for p in blueprint.parameters
            if p.role is Role.DENSE
        }
        self._homes = {GRADIENT + name: home for name, home in homes.items()}
        self._writes: dict[str, Output] = {}
        with isolated():
            for name, own in self.lookups.items():
                targets |= own
                for key, value in own.items():
                    self._homes[GRADIENT + key] = self._homes[IDS + key] = homes[name]
                    with gradient_scope(value.operation):
                        ids = graph.cast(Symbol(value.operation.input(0)), "int64")
                    self._writes[IDS + key] = ids.as_output
            seeds = [graph.variable(SHARE, ()).as_output]
            gradients = differentiate([self._loss], seeds, list(targets.values()))
        self._writes |= {GRADIENT + n: g for n, g in zip(targets, gradients, strict=True)}

    def cut_training(self, n_rows: int) -> list[LoweredGraph]:
        """A state's new value is written where a gradient would be, and leaves the old one be."""
        whole = self._lower({LOSS: self._loss}, self._writes, n_rows, True)
        for state in (p.name for p in self._blueprint.parameters if p.role is Role.STATE):
            whole.backward.writes[GRADIENT + state] = whole.forward.writes.pop(state)
        parts = self._cut(whole)
        for part, layout in zip(parts, self.layouts, strict=True):
            for number, bucket in enumerate(layout.buckets):
                names = tuple(GRADIENT + name for name in bucket.names)
                values = tuple(part.backward.writes[name] for name in names)
                mark = add_communication(
                    Notify(names, number), values, NO_VALUE, values[0].operation
                )
                part.backward.effects.append(mark)
        return parts

    def cut_scoring(self) -> list[LoweredGraph]:
        return self._cut(self._lower({SCORES: self._scores}, {}, SCORED_ROWS, False))

    def _lower(
        self,
        forward: Mapping[str, Output],
        backward: Mapping[str, Output],
        n_rows: int,
        is_train: bool,
    ) -> LoweredGraph:
        nodes = walk_from([*forward.values(), *backward.values()])
        shapes = self._blueprint.shape_inputs(n_rows) | _shape(self._blueprint)
        types = infer_types(nodes, {name: shapes.get(name) for name in index_variables(nodes)})
        return lower(forward, backward, types, is_train=is_train, backend=find_backend(None))

    def _cut(self, whole: LoweredGraph) -> list[LoweredGraph]:
        parts = cut_graph(whole, {*self._blueprint.inputs, SHARE}, self._homes)
        return [
            parts.get(stage)
            or LoweredGraph(PassOutputs([], {}), PassOutputs([], {}), {}, whole.backend)
            for stage in range(self._n_stages)
        ]
