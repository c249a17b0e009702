"""Starting or joining Ray, and placing actors on it."""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from typing import Any

import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..accumulators.sharded import Coordinator
from ..actors.mesh import Place
from ..actors.ray_adapter import RayCallees, start_host
from ..actors.worker import Worker
from ..core.errors import ClusterError
from ..core.threads import available_cpus
from .private_home import PrivateHome, deferring_interrupts, environment

_DIAL_DEADLINE_S = 5.0
_START_DEADLINE_S = 180.0
#: Calls that one worker serves at once: a job's step, the end of that job, and accumulator adds.
_WORKER_CALLS = 8
#: A private Ray's workers share the cores anyway, so they claim none and leave them to tasks.
_SEAT = "stampflow_worker"


class Connection:
    """This process's one connection to Ray. The last cluster to leave ends what the first began."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._address: str | None = None
        self._ending = contextlib.ExitStack()
        self.is_private = False

    @contextlib.contextmanager
    def use(self, address: str | None) -> Iterator[None]:
        try:
            with self._lock:
                self._users += 1
                if not ray.is_initialized():
                    self._open(address)
                elif address not in (None, "auto", self._address, _current_address()):
                    raise ClusterError(
                        f"cannot join {address}: this process already uses the Ray at "
                        f"{_current_address()}"
                    )
            yield
        finally:
            with self._lock, deferring_interrupts():
                self._users -= 1
                if not self._users:
                    self.is_private, self._address = False, None
                    self._ending.close()

    def _open(self, address: str | None) -> None:
        usual = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        self._ending.callback(_handle_sigterm, usual)
        self.is_private, self._address = address is None, address
        try:
            if address is None:
                with deferring_interrupts():
                    self._start_private()
            else:
                self._join(address)
        except (OSError, RayError, RuntimeError, ValueError) as error:
            action = "start a local Ray" if address is None else f"join the Ray at {address}"
            raise ClusterError(f"cannot {action}: {error}") from error
        # Ray has put in a handler that prints a crash report, in place of the program's own.
        _handle_sigterm(_exit_cleanly if usual is signal.SIG_DFL else usual)

    def _start_private(self) -> None:
        home, real_home = PrivateHome(), os.path.expanduser("~")
        self._ending.callback(_forget_token)
        self._ending.callback(home.remove)
        self._ending.callback(ray.shutdown, wait_for_processes=True)
        with environment(home.environment()), _constants(ENABLE_RAY_CLUSTER=False):
            _forget_token()
            _init(
                "local",
                num_cpus=available_cpus(),
                resources={_SEAT: 10_000},
                include_dashboard=False,
                runtime_env={"env_vars": {"HOME": real_home}},
                _temp_dir=str(home.path),
            )

    def _join(self, address: str) -> None:
        if "://" in address:
            raise ValueError("give the head's host:port; Ray Client addresses are not supported")
        if address != "auto":  # Ray would retry a wrong address for minutes.
            host, _, port = address.rpartition(":")
            if not host or not port.isdecimal() or int(port) > 65535:
                raise ValueError('an address is host:port, or "auto"')
            socket.create_connection((host.strip("[]"), int(port)), _DIAL_DEADLINE_S).close()
        self._ending.callback(ray.shutdown)
        _init(address)


CONNECTION = Connection()


def _init(address: str, **options: Any) -> None:
    # Under `uv run`, Ray would otherwise upload the working folder and build an environment.
    with _constants(RAY_ENABLE_UV_RUN_RUNTIME_ENV=False):
        ray.init(address, logging_level=logging.ERROR, **options)


@contextlib.contextmanager
def _constants(**values: bool) -> Iterator[None]:
    """Override settings that Ray read from the environment when it was imported."""
    before = {name: getattr(ray_constants, name) for name in values}
    vars(ray_constants).update(values)
    try:
        yield
    finally:
        vars(ray_constants).update(before)


def _forget_token() -> None:
    """Ray keeps the first token that it reads, which would shut it out of the next cluster."""
    AuthenticationTokenLoader.instance().reset_cache()


def _exit_cleanly(number: int, _frame: object) -> None:
    raise SystemExit(128 + number)


def _handle_sigterm(handler: Any) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _current_address() -> str:
    return str(ray.get_runtime_context().gcs_address)


def free_cpus() -> int:
    return int(ray.available_resources().get("CPU", 0))


class Placement:
    """One actor for each worker, in a placement group, and later one for the coordinator."""

    def __init__(self, n_workers: int, threads: int, timeout_s: float) -> None:
        self._n_workers, self._threads, self._timeout_s = n_workers, threads, timeout_s
        self._group: Any = None
        self._actors: list[Any] = []

    def start_workers(self) -> tuple[RayCallees, list[Place]]:
        is_private = CONNECTION.is_private
        claim = {"resources": {_SEAT: 1}} if is_private else {}
        if not is_private:
            self._check_capacity()
        bundle = {_SEAT: 1.0} if is_private else {"CPU": float(self._threads)}
        self._group = placement_group([bundle] * self._n_workers, strategy="SPREAD")
        if not self._group.wait(self._timeout_s):
            raise ClusterError(
                f"{self._describe_need()}, but only {free_cpus()} were free in the cluster for "
                f"{self._timeout_s:g} s"
            )
        options = {**claim, "num_cpus": bundle.get("CPU", 0), "max_concurrency": _WORKER_CALLS}
        actors = [
            self._start(rank, options, self._threads, Worker, rank, self._threads)
            for rank in range(self._n_workers)
        ]
        places = _locate(actors)
        names = [f"worker {rank} (pid {at.pid} on {at.host})" for rank, at in enumerate(places)]
        return RayCallees(actors, names, self._timeout_s), places

    def start_coordinator(self, owners: RayCallees) -> RayCallees:
        actor = self._start(0, {"num_cpus": 0}, 1, Coordinator, owners)
        (place,) = _locate([actor])
        name = f"the accumulators' coordinator (pid {place.pid} on {place.host})"
        return RayCallees([actor], [name], self._timeout_s)

    def close(self) -> None:
        if ray.is_initialized():
            with contextlib.suppress(RayError):
                for actor in self._actors:
                    ray.kill(actor)
                if self._group is not None:
                    remove_placement_group(self._group)

    def _start(self, bundle: int, options: dict[str, Any], *hosted: Any) -> Any:
        strategy = PlacementGroupSchedulingStrategy(self._group, bundle)
        self._actors.append(start_host({**options, "scheduling_strategy": strategy}, *hosted))
        return self._actors[-1]

    def _check_capacity(self) -> None:
        nodes = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
        if sum(cpus // self._threads for cpus in nodes) < self._n_workers:
            raise ClusterError(
                f"{self._describe_need()}, but the cluster has {sum(nodes):g} (at most "
                f"{max(nodes):g} on one node); ask for fewer workers or threads"
            )

    def _describe_need(self) -> str:
        workers, threads = self._n_workers, self._threads
        return f"{workers} worker(s) of {threads} thread(s) need {workers * threads} CPUs"


def _locate(actors: list[Any]) -> list[Place]:
    try:
        return ray.get([actor.locate.remote() for actor in actors], timeout=_START_DEADLINE_S)
    except GetTimeoutError:
        raise ClusterError(f"the workers did not start within {_START_DEADLINE_S:g} s") from None
    except RayError as error:
        raise ClusterError(
            f"a worker could not start; is Stampflow installed on every node? Ray says: {error}"
        ) from error
