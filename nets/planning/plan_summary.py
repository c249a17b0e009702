"""Describing a plan's stages, memory, traffic and schedule, and checking that it fits memory."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...core.cpu.memory import SPILL_OR_SPREAD, check_memory
from ...core.cpu.spill import current_limit
from ...core.files import format_bytes
from ...graph import Symbol
from ...graph.ir.leaves import LeafOp
from ...graph.ir.node import walk_from
from ...graph.partition.placement import count_bytes, estimate_work
from ...graph.runtime.communication import CommunicationOp, Send
from ...graph.runtime.lowered import LoweredGraph
from ...graph.runtime.memory import count_arena_bytes
from ..settings import MLP, NetworkSettings, TabularNet
from .parameters import Role
from .pipeline import count_in_flight
from .plan import GRADIENT, IDS, Plan

_FLOAT_BYTES = 4


def describe_plan(plan: Plan, placed: Symbol, n_workers: int) -> dict[str, Any]:
    """Return a plan as JSON values. Bytes are for a step with a full batch."""
    batching, grid = plan.batching, plan.grid
    parts = _list_full_parts(plan)
    work = list_work(plan)
    ops = [node for node in walk_from(placed.heads) if not isinstance(node.op, LeafOp)]
    stages = [
        {
            "ops": [node.name for node in ops if node.group == str(stage)],
            "parameters": sum(parameter.size for parameter in stage_plan.layout.parameters),
            "share_of_work": work[stage] / max(sum(work), 1),
        }
        for stage, stage_plan in plan.stages.items()
    ]
    return {
        "rows": batching.n_rows,
        "batch_size": batching.batch_size,
        "micro_batches": batching.n_micro_batches,
        "steps": plan.n_steps,
        "replicas": grid.n_replicas,
        "idle_workers": n_workers - grid.size,
        "stages": stages,
        "workers": [_describe_worker(plan, rank, parts) for rank in range(grid.size)],
    }


def list_work(plan: Plan) -> list[int]:
    """Return each stage's work for a micro-batch."""
    return [sum(estimate_work(_list_ops(part))) for part in _list_full_parts(plan)]


def check_plan_fits(plan: Plan, settings: NetworkSettings, worker_limit: int) -> None:
    """Refuse a plan that a worker has no memory for, or weights that the driver cannot hold."""
    parameters = [p for stage in plan.stages.values() for p in stage.layout.parameters]
    largest = max(parameters, key=lambda parameter: parameter.size)
    shrink = f"make {largest.name!r}, which is {largest.shape}, smaller"
    if isinstance(settings, MLP):
        name = "embedding_width" if largest.role is Role.SPARSE else "hidden"
        shrink = f"lower {name}, which is {getattr(settings, name)}"
    elif isinstance(settings, TabularNet):
        shrink = f"lower members or hidden, which are {settings.members} and {settings.hidden}"
    remedies = {
        "activations": f"lower batch_size, which is {plan.batching.batch_size:,}, or raise "
        f"micro_batches, or {shrink}",
        "rows": SPILL_OR_SPREAD,
    }
    parts = _list_full_parts(plan)
    for rank in range(plan.grid.size):
        needs = _describe_worker(plan, rank, parts)["memory_bytes"]
        scoring = plan.stages[rank % plan.grid.n_stages].scoring
        needs["activations"] = max(needs["activations"], count_arena_bytes(scoring))
        needs["rows"] *= current_limit() is None
        remedy = remedies.get(max(needs, key=needs.get), shrink)
        check_memory(sum(needs.values()), "a worker of this network", remedy, worker_limit)
    check_memory(_FLOAT_BYTES * sum(p.size for p in parameters), "the trained weights", shrink)


def _list_full_parts(plan: Plan) -> list[LoweredGraph]:
    """Return each stage's training graph for the largest micro-batch."""
    return [stage.training[max(stage.training)] for stage in plan.stages.values()]


def _list_ops(part: LoweredGraph) -> list[Any]:
    nodes = itertools.chain.from_iterable(part.list_nodes())
    return [node for node in nodes if not isinstance(node.op, CommunicationOp)]


def _describe_worker(plan: Plan, rank: int, parts: Sequence[LoweredGraph]) -> dict[str, Any]:
    grid, starts = plan.grid, plan.batching.list_subset_starts()
    replica, stage = divmod(rank, grid.n_stages)
    stage_plan, part = plan.stages[stage], parts[stage]
    micro_batches = grid.find_micro_batches(replica)
    layout, n_states = stage_plan.layout, plan.settings.optimizer.n_states
    shares = [(bucket, bucket.find_share(replica, grid.n_replicas)) for bucket in layout.buckets]
    owned = sum(share.stop - share.start for _, share in shares)
    updated = sum(share.stop - share.start for bucket, share in shares if not bucket.is_state)
    n_buffers = 1 + max(grid.count_waiting_sums(replica).values())
    row_bytes = count_bytes(tuple(plan.stage_inputs[stage].values()))
    sends = [e.operation for e in part.forward.effects + part.backward.effects]
    keys = itertools.product((GRADIENT, IDS), itertools.chain(*stage_plan.lookups.values()))
    sparse = count_bytes(tuple(part.backward.writes[prefix + key].type for prefix, key in keys))
    # Beside those that train: the best, the average, and those set aside while that is scored.
    n_copies = 2 + 2 * plan.holdout.averages if plan.holdout else 1
    n_subtrees, n_peers = len(grid.list_subtrees(replica)), grid.n_replicas - 1
    return {
        "rank": rank,
        "replica": replica,
        "stage": stage,
        "memory_bytes": {
            "weights": _FLOAT_BYTES * n_copies * sum(p.size for p in layout.parameters),
            "gradients": _FLOAT_BYTES * n_buffers * layout.size,
            "optimizer": _FLOAT_BYTES * n_states * (updated + sum(t.size for t in layout.tables)),
            "activations": count_arena_bytes(part) * count_in_flight(plan.schedules[rank]),
            "rows": row_bytes * (starts[micro_batches.stop] - starts[micro_batches.start]),
        },
        "sent_bytes": {
            "to stages": len(micro_batches)
            * count_bytes(tuple(n.inputs[0].type for n in sends if isinstance(n.op, Send))),
            "to replicas": _FLOAT_BYTES * (n_subtrees * (layout.size - owned) + n_peers * owned)
            + n_peers * len(micro_batches) * sparse,
        },
        "schedule": " ".join(map(str, plan.schedules[rank])),
    }


def format_plan(summary: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines that show what `describe_plan` gave."""
    yield (
        f"{summary['rows']:,} rows, in {summary['steps']:,} steps of {summary['batch_size']} rows, "
        f"each in {summary['micro_batches']} micro-batch(es)."
    )
    idle = f", and {summary['idle_workers']} idle worker(s)" if summary["idle_workers"] else ""
    yield f"{summary['replicas']} replica(s) of {len(summary['stages'])} stage(s){idle}.\n"
    for i, stage in enumerate(summary["stages"]):
        ops = stage["ops"]
        ops = ops if len(ops) <= 8 else [*ops[:4], "...", *ops[-3:]]
        yield (
            f"stage {i}: {stage['share_of_work']:.0%} of the work, {stage['parameters']:,} "
            f"parameters: {', '.join(ops)}"
        )
    for key, title in (("memory_bytes", "Memory"), ("sent_bytes", "Sent per step")):
        yield f"\n{title:<30}" + "".join(f"{name:>13}" for name in summary["workers"][0][key])
        for worker in summary["workers"]:
            sizes = (f"{format_bytes(n):>13}" for n in worker[key].values())
            yield _name_worker(worker) + "".join(sizes)
    yield "\nSchedule (F is a micro-batch's forward pass, and B its backward pass)"
    yield from (f"{_name_worker(worker)}  {worker['schedule']}" for worker in summary["workers"])


def _name_worker(worker: Mapping[str, Any]) -> str:
    return "worker {rank} (replica {replica}, stage {stage})".format_map(worker).ljust(30)
