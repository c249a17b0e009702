"""Running plain objects in Ray actors, and calling them as an `ActorGroup`."""

import contextlib
import os
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import ray
from ray.exceptions import (
    GetTimeoutError,
    ObjectLostError,
    OutOfMemoryError,
    RayActorError,
    RayError,
)

from ..core.cpu.jit import announcing_compiles
from ..core.cpu.threads import STEP_DEADLINE_S, limit_library_threads
from ..core.errors import ClusterError, StampflowError, WorkerLostError
from ..core.remote import ActorGroup
from .calls import Failure, raise_root_cause, try_call
from .mesh import WorkerAddress

_HEARTBEAT_S = 0.5
_Actor = TypeVar("_Actor")


class ActorWrapper:
    """A Ray actor that makes a plain object, and forwards calls to it."""

    def __init__(self, threads: int, factory: Callable[..., object], *arguments: Any) -> None:
        self._notices: list[str] = []
        self._contexts = contextlib.ExitStack()
        self._contexts.enter_context(limit_library_threads(threads))
        self._contexts.enter_context(announcing_compiles(self._notices.append))
        self._target = factory(*arguments)

    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """Call a method of the object, and return its result or its `Failure`."""
        outcome = try_call(self._target, method, arguments)
        if isinstance(outcome, Failure) and not isinstance(outcome.error, StampflowError):
            trace = "".join(traceback.format_exception(outcome.error))
            outcome.error.add_note(f"In the worker with pid {os.getpid()}:\n{trace}")
        return outcome

    def call_with(self, method: str, argument: Any) -> Any:
        """`call` with one argument, which may be the result of another actor's call."""
        return self.call(method, (argument,))

    def heartbeat(self) -> list[str]:
        """Show that the process is alive, and return its new notices for the user."""
        return [self._notices.pop(0) for _ in range(len(self._notices))]

    def get_address(self) -> WorkerAddress:
        node = ray.get_runtime_context().get_node_id()
        return WorkerAddress(ray.util.get_node_ip_address(), node, os.getpid())


def start_actor(
    options: Mapping[str, Any], threads: int, factory: Callable[..., object], *arguments: Any
) -> Any:
    """Start an actor that holds `factory(*arguments)`. It answers heartbeats even when busy."""
    names = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"
    actor: Any = ray.remote(concurrency_groups={"heartbeat": 1})(ActorWrapper)  # type: ignore[call-overload]
    environment = {"env_vars": dict.fromkeys(names, str(threads))}
    return actor.options(runtime_env=environment, **options).remote(threads, factory, *arguments)


@dataclass(frozen=True)
class RayActorGroup(ActorGroup[_Actor]):
    """An `ActorGroup` on Ray. An actor that is dead, or silent for `timeout_s`, is lost."""

    actors: Sequence[Any]
    names: Sequence[str]
    timeout_s: float
    announce: Callable[[str], None] | None = field(default=None, compare=False)

    def __len__(self) -> int:
        return len(self.actors)

    def announcing(self, announce: Callable[[str], None] | None) -> Self:
        return replace(self, announce=announce)

    def _call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        waiting = self._submit(method, arguments)
        outcomes: dict[int, Any] = {}
        heartbeats: dict[int, tuple[Any, float]] = {}
        deadline = time.monotonic() + STEP_DEADLINE_S
        while waiting:
            ready, _ = ray.wait(list(waiting), num_returns=len(waiting), timeout=_HEARTBEAT_S)
            for reference in ready:
                index = waiting.pop(reference)
                outcomes[index] = self._get(index, reference)
            for index in waiting.values():
                self._check_heartbeat(index, heartbeats)
                if time.monotonic() > deadline:
                    raise ClusterError(
                        f"{self.names[index]} is still in one call after {STEP_DEADLINE_S:g} s"
                    )
        for reference, _ in heartbeats.values():
            with contextlib.suppress(RayError):
                self._announce_all(ray.get(reference, timeout=_HEARTBEAT_S))
        return raise_root_cause([outcomes[index] for index in arguments])

    def _post(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> None:
        self._submit(method, arguments)

    def _submit(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[Any, int]:
        """Start the calls, and return the actor's index for each object reference."""
        # Any use of Ray that is not running would start a new, public one.
        if not ray.is_initialized():
            raise ClusterError("the cluster has been closed")
        try:
            return {
                self.actors[index].call.remote(method, args): index
                for index, args in arguments.items()
            }
        except RayError as error:
            raise ClusterError(f"the cluster has been closed: {error}") from None

    def _check_heartbeat(self, index: int, heartbeats: dict[int, tuple[Any, float]]) -> None:
        """Raise if an actor has been silent too long. Once it answers, ask it again."""
        if index in heartbeats:
            reference, silent_s = heartbeats[index]
            if not ray.wait([reference], timeout=0)[0]:
                # Waits are counted, not the clock, so a pause of this process is not silence.
                heartbeats[index] = reference, silent_s + _HEARTBEAT_S
                if silent_s >= self.timeout_s:
                    message = f"{self.names[index]} has not answered for {self.timeout_s:g} s"
                    raise WorkerLostError(message, index)
                return
            self._announce_all(self._get(index, reference))
        heartbeat = self.actors[index].heartbeat.options(concurrency_group="heartbeat")
        heartbeats[index] = heartbeat.remote(), 0.0

    def _announce_all(self, notices: list[str]) -> None:
        if self.announce is not None:
            for notice in notices:
                self.announce(notice)

    def _get(self, index: int, reference: Any) -> Any:
        try:
            return ray.get(reference, timeout=self.timeout_s)
        except (RayActorError, OutOfMemoryError, ObjectLostError, GetTimeoutError) as error:
            message = f"{self.names[index]} died: it crashed, was killed, or ran out of memory"
            raise WorkerLostError(message, index) from error
        except RayError as error:
            raise ClusterError(f"a call to {self.names[index]} failed: {error}") from error
