"""Calling several objects at once, and choosing which of their errors to raise."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from ..core.cpu.threads import STEP_DEADLINE_S
from ..core.errors import ClusterError, LinkError
from ..core.remote import ActorGroup

_Actor = TypeVar("_Actor")


@dataclass(frozen=True)
class Failure:
    """The result of a call that raised."""

    error: Exception


def try_call(target: object, method: str, arguments: tuple[Any, ...]) -> Any:
    """Return the result of a call, or its `Failure`."""
    try:
        return getattr(target, method)(*arguments)
    except Exception as error:
        return Failure(error)


def raise_root_cause(outcomes: list[Any]) -> list[Any]:
    """Raise the error that caused the others, or return the outcomes if none is a `Failure`.

    One rank's error breaks the links of the others, so a broken link is reported last. Otherwise
    the lowest rank's error wins: it has the earliest rows.
    """
    errors = [outcome.error for outcome in outcomes if isinstance(outcome, Failure)]
    if errors:
        cause = min(errors, key=lambda error: isinstance(error, LinkError))
        if isinstance(cause, LinkError):
            cause.ranks = tuple(rank for error in errors for rank in getattr(error, "ranks", ()))
        raise cause
    return outcomes


@contextlib.contextmanager
def holding(lock: "threading.Lock | threading.RLock", complaint: str) -> Iterator[None]:
    """Hold a lock for the block. If it is not free in time, raise `ClusterError(complaint)`."""
    if not lock.acquire(timeout=STEP_DEADLINE_S):
        raise ClusterError(complaint)
    try:
        yield
    finally:
        lock.release()


class LocalActorGroup(ActorGroup[_Actor]):
    """An `ActorGroup` of objects in this process. Several are called from a thread each."""

    def __init__(self, targets: Sequence[_Actor]) -> None:
        self._targets = targets

    def __len__(self) -> int:
        return len(self._targets)

    def _call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        calls = [(self._targets[index], method, args) for index, args in arguments.items()]
        if len(calls) <= 1:
            return raise_root_cause([try_call(*call) for call in calls])
        threads = ThreadPoolExecutor(len(calls), thread_name_prefix="stampflow-rank")
        futures = [threads.submit(try_call, *call) for call in calls]
        threads.shutdown(wait=False)
        return raise_root_cause([future.result(STEP_DEADLINE_S) for future in futures])
