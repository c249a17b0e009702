"""Pipeline schedules as plain data: for each stage, the order of its passes within a step."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from ...core.errors import SettingError
from ...core.group import QUEUE_MESSAGES


class Action(NamedTuple):
    """The forward or the backward pass of one micro-batch."""

    is_backward: bool
    micro_batch: int

    def __str__(self) -> str:
        return f"{'FB'[self.is_backward]}{self.micro_batch}"


class Transfer(NamedTuple):
    """The sending or the receiving of one value, with the stage at the other end."""

    is_send: bool
    stage: int
    number: int


#: A stage's transfers in its forward pass, and in its backward pass.
Traffic: TypeAlias = Sequence[Sequence[Transfer]]


def _interleave(micro_batches: range, lead: int) -> list[Action]:
    """Alternate the passes, with the forward ones `lead` micro-batches ahead."""
    actions = [Action(False, micro_batch) for micro_batch in micro_batches[:lead]]
    for i, micro_batch in enumerate(micro_batches):
        actions += [Action(False, ahead) for ahead in micro_batches[i + lead : i + lead + 1]]
        actions.append(Action(True, micro_batch))
    return actions


def gpipe(n_stages: int, micro_batches: range) -> list[list[Action]]:
    """Run all the forward passes first. A stage holds the activations of every micro-batch."""
    lead = len(micro_batches) if n_stages > 1 else 0
    return [_interleave(micro_batches, lead) for _ in range(n_stages)]


def one_f_one_b(n_stages: int, micro_batches: range) -> list[list[Action]]:
    """Alternate the passes. A stage holds one micro-batch more than there are later stages."""
    return [_interleave(micro_batches, n_stages - 1 - stage) for stage in range(n_stages)]


SCHEDULES = {"1f1b": one_f_one_b, "gpipe": gpipe}


def count_in_flight(actions: Sequence[Action]) -> int:
    """Return the most micro-batches that are between their two passes at one time."""
    return max(itertools.accumulate((-1 if a.is_backward else 1 for a in actions), initial=0))


def check_deadlock(schedule: Sequence[Sequence[Action]], traffic: Sequence[Traffic]) -> None:
    """Play the schedule through, with queues as short as the links', and raise if it sticks."""
    waiting = [
        collections.deque((a, transfer) for a in actions for transfer in transfers[a.is_backward])
        for actions, transfers in zip(schedule, traffic, strict=True)
    ]
    queues: dict[tuple[int, int], set[tuple[int, int]]] = collections.defaultdict(set)

    def advance(stage: int) -> bool:
        action, (is_send, other, number) = waiting[stage][0]
        queue = queues[(stage, other) if is_send else (other, stage)]
        if len(queue) >= QUEUE_MESSAGES if is_send else (action.micro_batch, number) not in queue:
            return False
        queue ^= {(action.micro_batch, number)}
        waiting[stage].popleft()
        return True

    while stages := [stage for stage, transfers in enumerate(waiting) if transfers]:
        if not sum(map(advance, stages)):
            stuck = "; ".join(
                f"stage {stage} waits in {action} to {'send to' if t.is_send else 'receive from'} "
                f"stage {t.stage}"
                for stage in stages
                for action, t in [waiting[stage][0]]
            )
            raise SettingError(
                f"the schedule would deadlock: {stuck}. Use schedule='gpipe', or place the ops so "
                "that values go forwards only, and fewer of them cross"
            )
