"""Starting, describing and stopping this machine's node of a lasting cluster."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ...core.errors import ClusterError, SettingError
from ..addresses import check_reachable, listen, split_address
from ..ray.private_home import override_environment
from .node_state import FOLDER_VARIABLE, NodeRecord, NodeState, read_token
from .processes import POLL_S, Process, find_process, list_process_tree, wait_for_exit
from .tls import has_own_tls, probe_tls

_SUPERVISOR = "stampflow.cluster.ray.node_supervisor"
_START_DEADLINE_S = 120.0
_STOP_DEADLINE_S = 15.0
#: Begins the line of the supervisor's log that says why it gave up.
FAILURE_PREFIX = "stampflow: "


@dataclass(frozen=True)
class NodeSettings:
    """The flags of `stampflow cluster start`."""

    #: The head to join, or None to be the head.
    address: str | None
    node_ip: str | None
    cpus: int
    #: With 0, either is any port that is free.
    port: int
    jobs_port: int
    tls: bool


def start_node(settings: NodeSettings, token_file: Path | None) -> NodeRecord:
    """Start a node that outlives this process, and return once it has joined."""
    if sys.platform != "linux":
        raise ClusterError("`stampflow cluster` needs Linux; use `ray start` here")
    state = NodeState()
    with state.lock():
        if running := state.read_running():
            raise ClusterError(
                f"this machine already runs a node of {running.address}; "
                "end it with `stampflow cluster stop`"
            )
        _remove_node(state)
        settings = _check_network(settings)
        state.install_token(token_file, may_create=settings.address is None)
        if has_own_tls():
            settings = replace(settings, tls=False)
        elif settings.address is not None:
            _check_head_tls(settings.address, settings.tls, read_token(state.token_file))
        variables = {FOLDER_VARIABLE: str(state.folder), **state.environment(settings.tls)}
        with state.log_file.open("wb") as log, override_environment(variables):
            supervisor = subprocess.Popen(
                [sys.executable, "-P", "-m", _SUPERVISOR, json.dumps(asdict(settings))],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            return _wait_for_record(state, supervisor)
        except BaseException:
            if supervisor.poll() is None and (process := find_process(supervisor.pid)):
                _terminate([process])
            raise


def _check_network(settings: NodeSettings) -> NodeSettings:
    """Raise unless the node's IP address is this machine's, and its ports or head can be used.

    Return the settings with the ports that a head will have.
    """
    ip = settings.node_ip or "0.0.0.0"
    try:
        listen(ip, 0).close()
    except (OSError, ValueError):
        raise SettingError(f"--node-ip {ip} is not an IP address of this machine") from None
    if settings.address is not None:
        _check_head(settings.address)
        return settings
    try:
        with listen(ip, settings.port) as head, listen(ip, 0) as spare:
            jobs_port = settings.jobs_port or spare.getsockname()[1]
            return replace(settings, port=head.getsockname()[1], jobs_port=jobs_port)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise ClusterError(
            f"cannot listen on port {settings.port}: {reason}; choose another --port, or 0 for any"
        ) from None


def _check_head_tls(address: str, wants_tls: bool, token: str) -> None:
    """Raise unless the head has the TLS that this node would. Ray would retry for minutes."""
    try:
        found = probe_tls(split_address(address), token)
    except OSError as error:
        raise ClusterError(f"the head at {address} does not answer: {error}") from None
    if wants_tls != (found != "none"):
        has = "no TLS; start both" if wants_tls else "TLS on; start neither"
        raise ClusterError(f"the head at {address} has {has} with --no-tls")
    if found == "other":
        raise ClusterError(describe_wrong_token(address))


def describe_wrong_token(address: str | None) -> str:
    return (
        f"the head at {address} refused the token; give a copy of the file that "
        "`stampflow cluster status` names there as --token-file"
    )


def _check_head(address: str) -> None:
    try:
        check_reachable(address)
    except ValueError as error:
        raise SettingError(f"cannot join {address}: {error}") from None
    except OSError as error:
        raise ClusterError(
            f"cannot reach the head at {address}: {error}; check that it runs "
            "(`stampflow cluster status` there) and that no firewall is in the way"
        ) from None


def _wait_for_record(state: NodeState, supervisor: subprocess.Popen[bytes]) -> NodeRecord:
    """Return the record that the supervisor writes once its node is ready."""
    deadline = time.monotonic() + _START_DEADLINE_S
    while (record := state.read()) is None:
        if supervisor.poll() is not None:
            raise ClusterError(f"the node did not start: {_read_failure(state)}")
        if time.monotonic() > deadline:
            raise ClusterError(
                f"the node did not start within {_START_DEADLINE_S:g} s; see {state.log_file}"
            )
        time.sleep(POLL_S)
    return record


def _read_failure(state: NodeState) -> str:
    """Return why the supervisor gave up, from its log."""
    lines = state.log_file.read_text(errors="replace").splitlines()
    reasons = [line for line in lines if line.startswith(FAILURE_PREFIX)]
    reason = reasons[-1].removeprefix(FAILURE_PREFIX) if reasons else "its supervisor was killed"
    return f"{reason} (log: {state.log_file})"


def wait_for_node(record: NodeRecord) -> None:
    """Wait until the node is stopped, and raise if it fails. An interrupt stops it."""
    state = NodeState()
    try:
        while record.is_running():
            time.sleep(0.5)
    finally:
        _terminate(record.processes)
    if state.read() == record:
        raise ClusterError(f"the node has ended: {_read_failure(state)}")


def stop_node() -> bool:
    """End what `start_node` began, and return whether any of it was still running."""
    state = NodeState()
    if not state.folder.exists():
        return False
    with state.lock():
        ours, running = os.environ.get("SLURM_JOB_ID"), state.read_running()
        if ours and running and running.slurm_job not in (None, ours):
            raise ClusterError(
                f"the node in {state.folder} belongs to Slurm job {running.slurm_job}, so job "
                f"{ours} leaves it running; give each job an XDG_STATE_HOME of its own"
            )
        return _remove_node(state)


def _remove_node(state: NodeState) -> bool:
    """Stop the recorded node, delete its files, and return whether any of it was running."""
    if (record := state.read()) is None:
        return False
    was_running = _terminate(record.processes)
    shutil.rmtree(record.ray_folder, ignore_errors=True)
    state.record_file.unlink(missing_ok=True)
    return was_running


def _terminate(processes: list[Process]) -> bool:
    """End the supervisor, which is first, and its descendants. Return whether any was alive."""
    tree = list_process_tree(processes)
    processes[0].send_signal(signal.SIGTERM)
    wait_for_exit(processes[:1], _STOP_DEADLINE_S)
    left = list_process_tree(tree)
    for process in left:
        process.send_signal(signal.SIGKILL)
    if left := wait_for_exit(left, _STOP_DEADLINE_S):
        raise ClusterError(f"the processes {[p.pid for p in left]} outlived SIGKILL; try again")
    return bool(tree)


def find_node() -> NodeRecord:
    """Return this machine's running node, or raise an error that says what became of it."""
    state = NodeState()
    if (record := state.read()) is None:
        raise ClusterError("no node runs on this machine; start one with `stampflow cluster start`")
    if not record.is_running():
        raise ClusterError(
            f"this machine's node has ended: {_read_failure(state)}; "
            "start it again with `stampflow cluster start`"
        )
    return record


def describe_cluster() -> dict[str, Any]:
    """Return what `stampflow cluster status` shows."""
    record, state = find_node(), NodeState()
    _check_head(record.address)
    from ..ray.connection import list_nodes

    return {
        "address": record.address,
        "node_ip": record.node_ip,
        "pid": record.processes[0].pid,
        "token_file": str(state.token_file),
        "tls_dir": str(state.folder) if record.tls else None,
        "ray_logs": f"{record.ray_folder}/session_latest/logs",
        "jobs_url": record.jobs_url,
        "nodes": list_nodes(record, state),
    }
