"""Starting, describing and stopping this machine's node of a lasting cluster."""

import ipaddress
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...core.errors import ClusterError, SettingError
from ..addresses import dial
from ..ray.private_home import environment
from .node_state import FOLDER_VARIABLE, NodeRecord, NodeState, token_environment
from .processes import POLL_S, Process, identify, list_family, wait_for_end

_START_DEADLINE_S = 120.0
_STOP_DEADLINE_S = 15.0
#: Begins the line of the keeper's log that says why it gave up.
REASON = "stampflow: "


@dataclass(frozen=True)
class NodeSettings:
    #: The head to join, or None to be the head.
    address: str | None
    node_ip: str | None
    cpus: int
    port: int
    jobs_port: int


def start_node(settings: NodeSettings, token_file: Path | None) -> NodeRecord:
    """Start a node that outlives this process, and return once it has joined."""
    if sys.platform != "linux":
        raise ClusterError("`stampflow cluster` needs Linux; use `ray start` here")
    state = NodeState()
    with state.changing():
        if running := state.read_running():
            raise ClusterError(
                f"this machine already runs a node of {running.address}; "
                "end it with `stampflow cluster stop`"
            )
        _clear(state)
        _check_network(settings)
        state.settle_token(token_file, may_create=settings.address is None)
        variables = {FOLDER_VARIABLE: str(state.folder), **token_environment(state.token_file)}
        with state.log_file.open("wb") as log, environment(variables):
            keeper = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "stampflow.cluster.ray.node_keeper",
                    json.dumps(asdict(settings)),
                ],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            return _wait_for_record(state, keeper)
        except BaseException:
            if keeper.poll() is None and (process := identify(keeper.pid)):
                _end([process])
            raise


def _check_network(settings: NodeSettings) -> None:
    ip = settings.node_ip or "0.0.0.0"
    try:
        family = socket.AF_INET6 if ipaddress.ip_address(ip).version == 6 else socket.AF_INET
        socket.create_server((ip, 0), family=family).close()
    except (OSError, ValueError):
        raise SettingError(f"--node-ip {ip} is not an IP address of this machine") from None
    if settings.address is None:
        try:
            socket.create_server((ip, settings.port), family=family).close()
        except OSError as error:
            reason = os.strerror(error.errno or 0)
            raise ClusterError(
                f"cannot listen on port {settings.port}: {reason}; choose another --port"
            ) from None
        return
    try:
        dial(settings.address)
    except ValueError as error:
        raise SettingError(f"cannot join {settings.address}: {error}") from None
    except OSError as error:
        raise _unreachable(settings.address, error) from None


def _unreachable(address: str, error: OSError) -> ClusterError:
    return ClusterError(
        f"cannot reach the head at {address}: {error}; check that it runs "
        "(`stampflow cluster status` there) and that no firewall is in the way"
    )


def _wait_for_record(state: NodeState, keeper: subprocess.Popen[bytes]) -> NodeRecord:
    deadline = time.monotonic() + _START_DEADLINE_S
    while (record := state.read()) is None:
        if keeper.poll() is not None:
            raise ClusterError(f"the node did not start: {_find_reason(state)}")
        if time.monotonic() > deadline:
            raise ClusterError(
                f"the node did not start within {_START_DEADLINE_S:g} s; see {state.log_file}"
            )
        time.sleep(POLL_S)
    return record


def _find_reason(state: NodeState) -> str:
    lines = state.log_file.read_text(errors="replace").splitlines()
    reasons = [line.removeprefix(REASON) for line in lines if line.startswith(REASON)]
    return f"{reasons[-1] if reasons else 'its keeper was killed'} (log: {state.log_file})"


def attend_node(record: NodeRecord) -> None:
    """Return when the node is stopped, and raise if it fails. An interrupt stops it."""
    state = NodeState()
    try:
        while record.is_running():
            time.sleep(0.5)
    finally:
        _end(record.processes)
    if state.read() == record:
        raise ClusterError(f"the node has ended: {_find_reason(state)}")


def stop_node() -> bool:
    """End what `start_node` began, and return whether any of it was still running."""
    state = NodeState()
    if not state.folder.exists():
        return False
    with state.changing():
        return _clear(state)


def _clear(state: NodeState) -> bool:
    if (record := state.read()) is None:
        return False
    was_running = _end(record.processes)
    shutil.rmtree(record.ray_folder, ignore_errors=True)
    state.forget()
    return was_running


def _end(processes: list[Process]) -> bool:
    """Ask the keeper, which is first, to end its node. Then kill whatever is left of it."""
    family = list_family(processes)
    processes[0].send(signal.SIGTERM)
    wait_for_end(processes[:1], _STOP_DEADLINE_S)
    left = list_family(family)
    for process in left:
        process.send(signal.SIGKILL)
    if left := wait_for_end(left, _STOP_DEADLINE_S):
        raise ClusterError(f"the processes {[p.pid for p in left]} outlived SIGKILL; try again")
    return bool(family)


def find_node() -> NodeRecord:
    """Return this machine's running node, or raise an error that says what became of it."""
    state = NodeState()
    if (record := state.read()) is None:
        raise ClusterError("no node runs on this machine; start one with `stampflow cluster start`")
    if not record.is_running():
        raise ClusterError(
            f"this machine's node has ended: {_find_reason(state)}; "
            "start it again with `stampflow cluster start`"
        )
    return record


def describe_cluster() -> dict[str, Any]:
    record, token_file = find_node(), NodeState().token_file
    try:
        dial(record.address)
    except OSError as error:
        raise _unreachable(record.address, error) from None
    from ..ray.connection import list_nodes

    return {
        "address": record.address,
        "node_ip": record.node_ip,
        "pid": record.processes[0].pid,
        "token_file": str(token_file),
        "ray_logs": f"{record.ray_folder}/session_latest/logs",
        "jobs_url": record.jobs_url,
        "nodes": list_nodes(record.address, token_file),
    }
