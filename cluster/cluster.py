"""`Cluster`: workers on Ray, which outlive the jobs that they run."""

import atexit
import contextlib
import functools
import os
import secrets
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

from ..accumulators.accumulator import Accumulator, StatsAccumulator
from ..accumulators.sharded import Coordinator, Owner, ShardedAccumulator
from ..actors.mesh import REMOTE_LINKS
from ..core.checks import check_choice, check_device, check_flag, check_integer, check_number
from ..core.cpu.threads import available_cpus
from ..core.errors import ClusterError, SettingError, StampflowWarning, WorkerLostError
from ..core.remote import ActorGroup
from .worker_group import WorkerGroup

if TYPE_CHECKING:
    from ..graph.partition.hosting import Context
    from .graph_host import ClusterHost


class Cluster:
    """A group of workers to train on. Use it in a `with` block, or call `close`.

    It joins the Ray at `address`, or else the one that this process has initialised. Otherwise it
    starts a private Ray on this machine, which is on loopback only and ends with the cluster.

    Args:
        workers: The number of workers. Each is a Ray actor.
        threads: Threads per worker. By default the workers of a private Ray divide the cores
            among them, and those of a joined one take one CPU each.
        address: A Ray head's "host:port", or "auto".
        device: "cuda" has each worker claim a GPU for its trees. A list has one device for each.
        link: How workers exchange tensors. "auto" is "shared_memory" between the workers of one
            host and "tcp" between hosts. The third is "flight".
        ports: The first and the last port on which workers listen for other hosts. By default, any.
        timeout_s: How long a worker may be silent before it counts as lost, and how long to wait
            for free CPUs. A worker that is only slow is not silent.
        start_timeout_s: How long the workers may take to start, with any nodes that an autoscaler
            must add for them.
        min_workers: A job whose lost workers cannot be replaced goes on with as few as this. With
            an autoscaler, it also begins with as few.
        spares: Whether a job that has run for 10 s starts a spare process on each node, which takes
            a lost worker's place at once.
        max_retries: How many times in a row a job goes back to one commit before it gives up.
        tls: Whether to encrypt links between hosts. Their keys are made for each job.
        tls_dir: A folder on every node with ca.pem, cert.pem and key.pem, to use in their place.
    """

    def __init__(
        self,
        workers: int,
        threads: int | None = None,
        address: str | None = None,
        *,
        device: str | Sequence[str] = "cpu",
        link: str = "auto",
        ports: tuple[int, int] | None = None,
        timeout_s: float = 30.0,
        start_timeout_s: float = 600.0,
        min_workers: int = 1,
        spares: bool = True,
        max_retries: int = 5,
        tls: bool = True,
        tls_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._n_workers = check_integer("workers", workers, 1, 10_000)
        threads = None if threads is None else check_integer("threads", threads, 1, 1024)
        timeout_s = check_number("timeout_s", timeout_s, zero=False)
        start_timeout_s = check_number("start_timeout_s", start_timeout_s, zero=False)
        min_workers = check_integer("min_workers", min_workers, 1, self._n_workers)
        max_retries = check_integer("max_retries", max_retries, 0)
        spares = check_flag("spares", spares) and max_retries > 0
        check_choice("link", link, ("auto", *REMOTE_LINKS))
        if link == "shared_memory" and sys.platform != "linux":
            raise SettingError('link="shared_memory" needs Linux; "auto" uses TCP here')
        self._devices = _check_devices(device, self._n_workers)
        ports = None if ports is None else _check_ports(ports)
        if not (tls := check_flag("tls", tls)) and tls_dir is not None:
            raise SettingError("tls_dir (--tls-dir) has no use with tls=False (--no-tls)")
        if not isinstance(address, str | None):
            raise SettingError(f'address must be "host:port" or "auto", not {address!r}')
        from .ray.connection import CONNECTION  # Only now: one process must not load Ray.
        from .ray.worker_pool import RayWorkerPool

        self._lock = threading.Lock()
        self._actors: tuple[ActorGroup[Coordinator], ActorGroup[Owner]] | None = None
        with contextlib.ExitStack() as stack:
            stack.enter_context(CONNECTION.use(address))
            threads = self._share_cores(threads) if CONNECTION.is_private else threads or 1
            self._pool = RayWorkerPool(self._devices, min_workers, threads, timeout_s)
            stack.callback(self._pool.close)
            self._pool.fill(start_timeout_s)
            tls_dir = None if tls_dir is None else os.path.abspath(tls_dir)
            self._workers = WorkerGroup(
                self._pool, threads, link, timeout_s, max_retries, tls, tls_dir, ports, spares
            )
            nodes = {worker.node for worker in self._workers.addresses}
            if link == "shared_memory" and len(nodes) > 1:
                raise SettingError(
                    'the workers are on several nodes, so link cannot be "shared_memory"'
                )
            self._exit_stack = stack.pop_all()
        atexit.register(self.close)

    def _share_cores(self, threads: int | None) -> int:
        cores = available_cpus()
        threads = threads or max(1, cores // self._n_workers)
        if self._n_workers * threads > cores:
            message = (
                f"{self._n_workers} worker(s) of {threads} thread(s) ask for "
                f"{self._n_workers * threads} CPUs and this machine has {cores}, so they share them"
            )
            warnings.warn(message, StampflowWarning, stacklevel=3)
        return threads

    @property
    def workers(self) -> int:
        """The number of workers that were asked for."""
        return self._n_workers

    @property
    def threads(self) -> int:
        """Threads per worker."""
        return self._workers.threads

    def accumulator(
        self, stamp: int, gradient_shape: Sequence[int] = (), hessian_shape: Sequence[int] = ()
    ) -> Accumulator:
        """Return a new accumulator whose slots are spread over the workers.

        It has the methods of `StatsAccumulator`, and lasts until it is closed. It can be passed
        to Ray tasks and actors, whose adds go straight to the owners, and land whole or not at all.
        Once a worker is lost, it raises until `deserialize` has been called on this very object.
        """
        empty = StatsAccumulator(stamp, gradient_shape, hessian_shape)
        shapes = empty.gradient_shape, empty.hessian_shape
        coordinator, owners = self._find_actors()
        accumulator = ShardedAccumulator(
            secrets.token_hex(8), shapes, coordinator, owners, find_actors=self._find_actors
        )
        accumulator.deserialize(empty.serialize())
        return accumulator

    def _find_actors(self) -> tuple[ActorGroup[Coordinator], ActorGroup[Owner]]:
        """Return the accumulators' coordinator and owners, after replacing any that are lost."""
        with self._lock:
            self._check_open()
            if self._actors is not None:
                with contextlib.suppress(WorkerLostError):
                    self._actors[0].call_all(Coordinator.ping)
                    self._actors[1].call_all(Owner.ping)
                    return self._actors
            try:
                self._workers.actors.call_all(Owner.ping)
            except WorkerLostError:
                self._workers.replace_lost()
            owners = self._workers.actors
            self._actors = self._pool.start_coordinator(owners), owners
            return self._actors

    def context(self, rank: int) -> "Context":
        """Return a worker as a place for `group2ctx`. Ops there use its own accumulators."""
        from ..graph.partition.hosting import Context

        return Context(self._host, check_integer("rank", rank, 0, self.workers - 1))

    @functools.cached_property
    def _host(self) -> "ClusterHost":
        from .graph_host import ClusterHost

        return ClusterHost(lambda: self._borrow_workers(lambda _: None))

    def close(self) -> None:
        """End the workers, and the Ray if it is private. A second call does nothing."""
        self._workers.is_closed = True
        atexit.unregister(self.close)
        self._exit_stack.close()

    def _borrow_workers(self, announce: Callable[[str], None]) -> WorkerGroup:
        """Return the workers for a job, whose notices go to `announce`."""
        self._check_open()
        self._workers.announce = announce
        return self._workers

    def _check_open(self) -> None:
        if self._workers.is_closed:
            raise ClusterError("the cluster has been closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Cluster(workers={self._n_workers}, threads={self.threads})"


def _check_devices(device: Any, n_workers: int) -> list[str]:
    devices = list(
        map(check_device, device if isinstance(device, list | tuple) else [device] * n_workers)
    )
    if len(devices) != n_workers:
        raise SettingError(f"device lists {len(devices)} device(s) for {n_workers} worker(s)")
    if numbered := [name for name in devices if ":" in name]:
        raise SettingError(
            f'Ray chooses each worker\'s GPU, so give "cuda", not {numbered[0]!r}; '
            "CUDA_VISIBLE_DEVICES limits its choice"
        )
    return devices


def _check_ports(ports: Any) -> tuple[int, int]:
    if not isinstance(ports, tuple | list) or len(ports) != 2:
        raise SettingError(f"ports must be the first and the last, as (9000, 9100), not {ports!r}")
    first = check_integer("the first of ports", ports[0], 1, 65535)
    return first, check_integer("the last of ports", ports[1], first, 65535)
