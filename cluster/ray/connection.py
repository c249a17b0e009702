"""Starting or joining Ray."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import ray
from ray._private import ray_constants
from ray._private import worker as ray_worker
from ray._raylet import AuthenticationTokenLoader, Config, GcsClient  # type: ignore[attr-defined]
from ray.exceptions import AuthenticationError, RayError

from ...core.cpu.threads import available_cpus
from ...core.errors import ClusterError
from ..addresses import check_reachable, is_loopback, resolve, split_address
from ..launch.node_state import NodeRecord, NodeState
from ..launch.tls import has_own_tls, probe_tls
from .private_home import PrivateHome, deferring_interrupts, override_environment

_REQUEST_TIMEOUT_S = 10.0
#: The custom resource that a private Ray's workers claim, which leaves the CPUs to users' tasks.
WORKER_RESOURCE = "stampflow_worker"


class Connection:
    """This process's connection to Ray, which its clusters share. The last to leave ends it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._n_users = 0
        self._address: str | None = None
        self._cleanup = contextlib.ExitStack()
        self._exit_status: int | None = None
        self.is_private = False

    @contextlib.contextmanager
    def use(self, address: str | None) -> Iterator[None]:
        """Stay connected for the block. With no address and no running Ray, start a private one."""
        try:
            with self._lock:
                self._n_users += 1
                if ray.util.client.ray.is_connected():
                    raise ClusterError(
                        "this process uses Ray Client (ray://), and a job's driver must be on a "
                        "node; run the program there, or as a job (`ray job submit`)"
                    )
                if not ray.is_initialized():
                    self._open(address)
                elif address not in (None, "auto", self._address, _current_address()):
                    raise ClusterError(
                        f"cannot join {address}: this process already uses the Ray at "
                        f"{_current_address()}"
                    )
            yield
        finally:
            # An exit that interrupts a call into Ray comes out of it with the status 1.
            if self._exit_status and isinstance(exiting := sys.exception(), SystemExit):
                exiting.code = self._exit_status
            with self._lock, deferring_interrupts():
                self._n_users -= 1
                if not self._n_users:
                    self.is_private, self._address, self._exit_status = False, None, None
                    self._cleanup.close()

    def _open(self, address: str | None) -> None:
        previous_handler = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        self._cleanup.callback(_set_sigterm_handler, previous_handler)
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
        _set_sigterm_handler(
            self._exit_cleanly if previous_handler is signal.SIG_DFL else previous_handler
        )

    def _exit_cleanly(self, number: int, _frame: object) -> None:
        self._exit_status = 128 + number
        raise SystemExit(self._exit_status)

    def _start_private(self) -> None:
        """Start a Ray on loopback, with a home and a token of its own."""
        home, real_home = PrivateHome(), os.path.expanduser("~")
        self._cleanup.callback(_reload_settings)
        self._cleanup.callback(home.remove)
        self._cleanup.callback(_stop_private)
        with using_environment(home.environment()), _override_constants(ENABLE_RAY_CLUSTER=False):
            _init(
                "local",
                num_cpus=available_cpus(),
                resources={WORKER_RESOURCE: 10_000},
                include_dashboard=False,
                runtime_env={"env_vars": {"HOME": real_home}},
                _temp_dir=str(home.path),
            )

    def _join(self, address: str) -> None:
        """Join a running Ray, with the token of this machine's node if it belongs to that Ray."""
        if address == "auto":
            address = os.environ.get("RAY_ADDRESS") or address
        state = NodeState()
        node = state.read_running()
        if node is not None and _is_head_address(address, node):
            check_reachable(node.address)
            self._cleanup.callback(_reload_settings)
            self._cleanup.callback(ray.shutdown)
            is_networked = not is_loopback(node.node_ip)
            with (
                using_environment(state.environment(node.tls)),
                _override_constants(ENABLE_RAY_CLUSTER=is_networked),
            ):
                _init(node.address, _node_ip_address=node.node_ip, _temp_dir=node.ray_folder)
            return
        if address != "auto":
            _check_tls(address)
        self._cleanup.callback(ray.shutdown)
        try:
            _init(address)
        except AuthenticationError as error:
            _reload_settings()
            raise ClusterError(
                f"cannot join the Ray at {address}: the token is missing or wrong. Make this "
                "machine a node with `stampflow cluster start --address ADDR --token-file FILE`, "
                "or name the cluster's token file in RAY_AUTH_TOKEN_PATH; if the cluster has no "
                "token, set RAY_AUTH_MODE=disabled for this one command"
            ) from error


CONNECTION = Connection()


def list_nodes(record: NodeRecord, state: NodeState) -> list[dict[str, Any]]:
    """Ask a head for its nodes, without joining it. The head comes first."""
    address = record.address
    try:
        with using_environment(state.environment(record.tls)):
            nodes = GcsClient(address=address).get_all_node_info(timeout=_REQUEST_TIMEOUT_S)
    except (OSError, RayError, RuntimeError) as error:
        raise ClusterError(f"the head at {address} did not list its nodes: {error}") from error
    return [
        {
            "ip": node.node_manager_address,
            "cpus": int(node.resources_total.get("CPU", 0)),
            "alive": node.state == node.ALIVE,
            "head": node.is_head_node,
        }
        for node in sorted(nodes.values(), key=lambda n: (not n.is_head_node, n.start_time_ms))
    ]


def _stop_private() -> None:
    """Shut Ray down, and wait for its processes, which may still write to its folder."""
    node: Any = ray_worker._global_node
    started = [info for infos in node.all_processes.values() for info in infos] if node else []
    ray.shutdown()
    for info in started:
        with contextlib.suppress(subprocess.TimeoutExpired):
            info.process.wait(_REQUEST_TIMEOUT_S)


def _check_tls(address: str) -> None:
    """Raise if a head cannot be reached, or wants TLS that we lack. Ray would retry for minutes."""
    if probe_tls(split_address(address), None) != "none" and not has_own_tls():
        raise ClusterError(
            f"cannot join the Ray at {address}: it has TLS on. Make this machine a node with "
            "`stampflow cluster start --address ADDR --token-file FILE`, or set RAY_USE_TLS=1 and "
            "Ray's variables for its certificates"
        )


def _is_head_address(address: str, node: NodeRecord) -> bool:
    """Return whether `address` names the head of the cluster to which `node` belongs."""
    if address in ("auto", node.address):
        return True
    candidates, head = resolve(address), resolve(node.address)
    if node.is_head:
        candidates |= {(node.node_ip, port) for ip, port in candidates if is_loopback(ip)}
    return bool(candidates & head)


@contextlib.contextmanager
def using_environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set variables for the block, and have Ray heed them."""
    with override_environment(variables):
        _reload_settings()
        yield


def _init(address: str, **options: Any) -> None:
    # Under `uv run`, Ray would otherwise upload the working folder and build an environment.
    with _override_constants(RAY_ENABLE_UV_RUN_RUNTIME_ENV=False):
        ray.init(address, logging_level=logging.ERROR, **options)


@contextlib.contextmanager
def _override_constants(**values: bool) -> Iterator[None]:
    """Override settings that Ray read from the environment when it was imported."""
    before = {name: getattr(ray_constants, name) for name in values}
    vars(ray_constants).update(values)
    try:
        yield
    finally:
        vars(ray_constants).update(before)


def _reload_settings() -> None:
    """Make Ray read its token and its variables again, or the first would serve every cluster."""
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def _set_sigterm_handler(handler: Any) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _current_address() -> str:
    return str(ray.get_runtime_context().gcs_address)
