"""The Ray actor that hosts a plain object, and the calls that reach such actors."""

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

_PULSE_INTERVAL_S = 0.5
_Actor = TypeVar("_Actor")


class Host:
    """A Ray actor that makes a plain object, and forwards calls to it."""

    def __init__(self, threads: int, make: Callable[..., object], *arguments: Any) -> None:
        self._notices: list[str] = []
        self._lifelong = contextlib.ExitStack()
        self._lifelong.enter_context(limit_library_threads(threads))
        self._lifelong.enter_context(announcing_compiles(self._notices.append))
        self._target = make(*arguments)

    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        outcome = try_call(self._target, method, arguments)
        if isinstance(outcome, Failure) and not isinstance(outcome.error, StampflowError):
            trace = "".join(traceback.format_exception(outcome.error))
            outcome.error.add_note(f"In the worker with pid {os.getpid()}:\n{trace}")
        return outcome

    def pulse(self) -> list[str]:
        """Show that the process is alive, and hand over what the user should be told."""
        return [self._notices.pop(0) for _ in range(len(self._notices))]

    def locate(self) -> WorkerAddress:
        node = ray.get_runtime_context().get_node_id()
        return WorkerAddress(ray.util.get_node_ip_address(), node, os.getpid())


def start_host(
    options: Mapping[str, Any], threads: int, make: Callable[..., object], *arguments: Any
) -> Any:
    """Start an actor. Pulses have a thread of their own, so a busy actor still answers them."""
    names = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"
    actor: Any = ray.remote(concurrency_groups={"pulse": 1})(Host)  # type: ignore[call-overload]
    environment = {"env_vars": dict.fromkeys(names, str(threads))}
    return actor.options(runtime_env=environment, **options).remote(threads, make, *arguments)


@dataclass(frozen=True)
class RayActorGroup(ActorGroup[_Actor]):
    """Objects in `Host` actors. One that is dead, or silent for `timeout_s`, is lost."""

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
        pulses: dict[int, tuple[Any, float]] = {}
        deadline = time.monotonic() + STEP_DEADLINE_S
        while waiting:
            ready, _ = ray.wait(list(waiting), num_returns=len(waiting), timeout=_PULSE_INTERVAL_S)
            for reference in ready:
                index = waiting.pop(reference)
                outcomes[index] = self._fetch(index, reference)
            for index in waiting.values():
                self._check_pulse(index, pulses)
                if time.monotonic() > deadline:
                    raise ClusterError(
                        f"{self.names[index]} is still in one call after {STEP_DEADLINE_S:g} s"
                    )
        for reference, _ in pulses.values():
            with contextlib.suppress(RayError):
                self._relay(ray.get(reference, timeout=_PULSE_INTERVAL_S))
        return raise_root_cause([outcomes[index] for index in arguments])

    def _post(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> None:
        self._submit(method, arguments)

    def _submit(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[Any, int]:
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

    def _check_pulse(self, index: int, pulses: dict[int, tuple[Any, float]]) -> None:
        if index in pulses:
            reference, silent_s = pulses[index]
            if not ray.wait([reference], timeout=0)[0]:
                # Waits are counted, not the clock, so a pause of this process accuses no one.
                pulses[index] = reference, silent_s + _PULSE_INTERVAL_S
                if silent_s >= self.timeout_s:
                    message = f"{self.names[index]} has not answered for {self.timeout_s:g} s"
                    raise WorkerLostError(message, index)
                return
            self._relay(self._fetch(index, reference))
        pulses[index] = self.actors[index].pulse.options(concurrency_group="pulse").remote(), 0.0

    def _relay(self, notices: list[str]) -> None:
        if self.announce is not None:
            for notice in notices:
                self.announce(notice)

    def _fetch(self, index: int, reference: Any) -> Any:
        try:
            return ray.get(reference, timeout=self.timeout_s)
        except (RayActorError, OutOfMemoryError, ObjectLostError, GetTimeoutError) as error:
            message = f"{self.names[index]} died: it crashed, was killed, or ran out of memory"
            raise WorkerLostError(message, index) from error
        except RayError as error:
            raise ClusterError(f"a call to {self.names[index]} failed: {error}") from error
