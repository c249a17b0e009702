"""Starting or joining Ray."""

import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader, GcsClient  # type: ignore[attr-defined]
from ray.exceptions import AuthenticationError, RayError

from ...core.cpu.threads import available_cpus
from ...core.errors import ClusterError
from ..addresses import dial, is_loopback, resolve
from ..launch.node_state import NodeRecord, NodeState, token_environment
from .private_home import PrivateHome, deferring_interrupts, environment

_ASK_DEADLINE_S = 10.0
#: A private Ray's workers share the cores anyway, so they claim none and leave them to tasks.
SEAT = "stampflow_worker"


class Connection:
    """This process's one connection to Ray. The last cluster to leave ends what the first began."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._address: str | None = None
        self._ending = contextlib.ExitStack()
        self._exit_status: int | None = None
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
            # An exit that interrupts a call into Ray comes out of it with the status 1.
            if self._exit_status and isinstance(leaving := sys.exception(), SystemExit):
                leaving.code = self._exit_status
            with self._lock, deferring_interrupts():
                self._users -= 1
                if not self._users:
                    self.is_private, self._address, self._exit_status = False, None, None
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
        _handle_sigterm(self._exit_cleanly if usual is signal.SIG_DFL else usual)

    def _exit_cleanly(self, number: int, _frame: object) -> None:
        self._exit_status = 128 + number
        raise SystemExit(self._exit_status)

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
                resources={SEAT: 10_000},
                include_dashboard=False,
                runtime_env={"env_vars": {"HOME": real_home}},
                _temp_dir=str(home.path),
            )

    def _join(self, address: str) -> None:
        if address == "auto":
            address = os.environ.get("RAY_ADDRESS") or address
        state = NodeState()
        node = state.read_running()
        if node is not None and _means_head(address, node):
            dial(node.address)
            self._ending.callback(_forget_token)
            self._ending.callback(ray.shutdown)
            outward = not is_loopback(node.node_ip)
            with _using_token(state.token_file), _constants(ENABLE_RAY_CLUSTER=outward):
                _init(node.address, _node_ip_address=node.node_ip, _temp_dir=node.ray_folder)
            return
        if address != "auto":
            dial(address)
        self._ending.callback(ray.shutdown)
        try:
            _init(address)
        except AuthenticationError as error:
            _forget_token()
            raise ClusterError(
                f"cannot join the Ray at {address}: the token is missing or wrong. Make this "
                "machine a node with `stampflow cluster start --address ADDR --token-file FILE`, "
                "or name the cluster's token file in RAY_AUTH_TOKEN_PATH; if the cluster has no "
                "token, set RAY_AUTH_MODE=disabled"
            ) from error


CONNECTION = Connection()


def list_nodes(address: str, token_file: Path) -> list[dict[str, Any]]:
    """Ask a head for its nodes, without joining it. The head comes first."""
    try:
        with _using_token(token_file):
            found = GcsClient(address=address).get_all_node_info(timeout=_ASK_DEADLINE_S)
    except (OSError, RayError, RuntimeError) as error:
        raise ClusterError(f"the head at {address} did not list its nodes: {error}") from error
    return [
        {
            "ip": node.node_manager_address,
            "cpus": int(node.resources_total.get("CPU", 0)),
            "alive": node.state == node.ALIVE,
            "head": node.is_head_node,
        }
        for node in sorted(found.values(), key=lambda n: (not n.is_head_node, n.start_time_ms))
    ]


def _means_head(address: str, node: NodeRecord) -> bool:
    """Return whether `address` names the head of the cluster to which `node` belongs."""
    if address in ("auto", node.address):
        return True
    meant, head = resolve(address), resolve(node.address)
    if node.is_head:
        meant |= {(node.node_ip, port) for ip, port in meant if is_loopback(ip)}
    return bool(meant & head)


@contextlib.contextmanager
def _using_token(token_file: Path) -> Iterator[None]:
    with environment(token_environment(token_file)):
        _forget_token()
        yield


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


def _handle_sigterm(handler: Any) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _current_address() -> str:
    return str(ray.get_runtime_context().gcs_address)
