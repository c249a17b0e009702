"""Pipeline schedules as plain data: for each stage, the order of its passes within a step."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ...core.errors import SettingError
from ...core.group import QUEUE_MESSAGES


class Action(NamedTuple):
    is_backward: bool
    lane: int

    def __str__(self) -> str:
        return f"{'FB'[self.is_backward]}{self.lane}"


class Transfer(NamedTuple):
    """One end of a value's journey between two stages."""

    is_send: bool
    stage: int
    number: int


#: A stage's transfers in its forward pass, and in its backward pass.
Traffic: TypeAlias = Sequence[Sequence[Transfer]]


def _interleave(lanes: range, lead: int) -> list[Action]:
    """The forward passes keep `lead` lanes ahead of the backward ones."""
    actions = [Action(False, lane) for lane in lanes[:lead]]
    for i, lane in enumerate(lanes):
        actions += [Action(False, ahead) for ahead in lanes[i + lead : i + lead + 1]]
        actions.append(Action(True, lane))
    return actions


def gpipe(n_stages: int, lanes: range) -> list[list[Action]]:
    """All the forward passes come first, so a stage holds the values of every lane at once."""
    return [_interleave(lanes, len(lanes) if n_stages > 1 else 0) for _ in range(n_stages)]


def one_f_one_b(n_stages: int, lanes: range) -> list[list[Action]]:
    """A stage holds the values of one lane more than there are stages after it."""
    return [_interleave(lanes, n_stages - 1 - stage) for stage in range(n_stages)]


SCHEDULES: Mapping[str, Callable[[int, range], list[list[Action]]]] = {
    "1f1b": one_f_one_b,
    "gpipe": gpipe,
}


def count_in_flight(actions: Sequence[Action]) -> int:
    """Return the most lanes that are between their two passes at one time."""
    most = now = 0
    for action in actions:
        now += -1 if action.is_backward else 1
        most = max(most, now)
    return most


def check_deadlock(schedule: Sequence[Sequence[Action]], traffic: Sequence[Traffic]) -> None:
    """Play the schedule through, with queues as short as the links', and raise if it sticks."""
    waiting = [
        collections.deque((a, transfer) for a in actions for transfer in own[a.is_backward])
        for actions, own in zip(schedule, traffic, strict=True)
    ]
    queues: dict[tuple[int, int], set[tuple[int, int]]] = collections.defaultdict(set)

    def advance(stage: int) -> bool:
        action, (is_send, other, number) = waiting[stage][0]
        queue = queues[(stage, other) if is_send else (other, stage)]
        if len(queue) >= QUEUE_MESSAGES if is_send else (action.lane, number) not in queue:
            return False
        queue ^= {(action.lane, number)}
        waiting[stage].popleft()
        return True

    while stages := [stage for stage, own in enumerate(waiting) if own]:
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
