"""The supervisor: a process that starts one Ray node, records it, and kills it on exit.

`nodes.start_node` runs this module, with the node's settings as its one argument.
"""

import json
import logging
import os
import shutil
import signal
import socket
import sys
import time
import traceback
from typing import Any

from ray._private import ray_constants, services
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.exceptions import AuthenticationError

from ...core.errors import ClusterError
from ..addresses import (
    CONNECT_TIMEOUT_S,
    check_reachable,
    is_loopback,
    join_address,
    listen,
    split_address,
)
from ..launch.node_state import NodeRecord, NodeState
from ..launch.nodes import FAILURE_PREFIX, NodeSettings, describe_wrong_token
from ..launch.processes import current_process, list_process_tree
from ..launch.tls import relay_https
from .jobs import has_jobs_extra
from .private_home import PrivateHome, override_environment


def _start_ray(settings: NodeSettings, state: NodeState, home: PrivateHome) -> Node:
    """Start Ray's processes for a head, or for a node that joins one."""
    ip = settings.node_ip or (
        check_reachable(settings.address) if settings.address else services.get_node_ip_address()
    )
    # Unless told that there is no cluster, Ray trades a loopback address for an outward one.
    ray_constants.ENABLE_RAY_CLUSTER = not is_loopback(ip)
    if settings.tls:
        state.install_certificates(_list_names(ip))
    variables = home.environment() | state.environment(settings.tls)
    variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = str(int(not is_loopback(ip)))
    # A job that asks for the head's CPUs may wait for others. Ray's limit is 15 minutes.
    variables["RAY_JOB_START_TIMEOUT_SECONDS"] = str(7 * 24 * 3600)
    # A submitted job runs `python`, which must be this one.
    variables["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    options: dict[str, Any]
    if settings.address is not None:  # The head's certificate has its addresses, not every alias.
        with socket.create_connection(split_address(settings.address), CONNECT_TIMEOUT_S) as head:
            options = {"gcs_address": join_address(*head.getpeername()[:2])}
    else:
        options = {
            "gcs_server_port": settings.port,
            "include_dashboard": has_jobs_extra(),
            "dashboard_host": "127.0.0.1" if settings.tls else ip,
            "dashboard_port": settings.jobs_port,
            "no_monitor": True,  # It serves the autoscaler, and these nodes are started by hand.
        }
    parameters = RayParams(
        node_ip_address=ip,
        num_cpus=settings.cpus,
        temp_dir=str(home.path),
        dashboard_agent_listen_port=0,
        **options,
    )
    _restore_home_for_workers(os.path.expanduser("~"))
    with override_environment(variables):
        return Node(parameters, head=settings.address is None, shutdown_at_exit=False)


def _list_names(ip: str) -> list[str]:
    """Return the addresses and names under which this machine may be reached."""
    import psutil  # Ray's own copy, which is on the path once Ray is imported.

    names = [ip, "localhost", "127.0.0.1", "::1", socket.gethostname()]
    for addresses in psutil.net_if_addrs().values():
        usable = (a for a in addresses if a.family in (socket.AF_INET, socket.AF_INET6))
        names += [address.address.partition("%")[0] for address in usable]
    return list(dict.fromkeys(filter(str.isascii, names)))


def _serve_jobs(node: Node, settings: NodeSettings, state: NodeState) -> str | None:
    """Return the URL of the head's jobs server. With TLS, the head relays to it from now on."""
    if not node.webui_url:
        return None
    host, port = split_address(node.gcs_address)[0], split_address(node.webui_url)[1]
    if not settings.tls or is_loopback(node.node_ip_address):
        return f"http://{node.webui_url}"
    if node.head:
        try:
            relay_https(listen(host, port), *state.tls_files[1:])
        except OSError as error:
            raise ClusterError(f"{error.strerror}; choose another --jobs-port") from None
    return f"https://{join_address(host, port)}"


def _restore_home_for_workers(real_home: str) -> None:
    """Start the raylet with the user's real home, whose credentials and caches workers need."""
    start_raylet = services.start_raylet

    def start_at_home(*arguments: Any, **options: Any) -> Any:
        with override_environment({"HOME": real_home}):
            return start_raylet(*arguments, **options)

    services.start_raylet = start_at_home


def _supervise(settings: NodeSettings, state: NodeState, home: PrivateHome) -> None:
    """Start the node, write its record, and wait until one of its vital processes dies."""
    node = _start_ray(settings, state, home)
    record = NodeRecord(
        address=node.gcs_address,
        node_ip=node.node_ip_address,
        is_head=node.head,
        ray_folder=str(home.path),
        jobs_url=_serve_jobs(node, settings, state),
        processes=list_process_tree([current_process()]),
        tls=settings.tls,
        slurm_job=os.environ.get("SLURM_JOB_ID"),
    )
    state.write(record)
    vital = {ray_constants.PROCESS_TYPE_RAYLET, ray_constants.PROCESS_TYPE_GCS_SERVER}
    while not (dead := vital.intersection(name for name, _ in node.dead_processes())):
        time.sleep(0.5)
    raise ClusterError(f"Ray's {min(dead)} ended; it was killed, or lost touch with the head")


def _explain(error: Exception, settings: NodeSettings) -> str:
    """Return the reason for a failure, as one line for the user."""
    if isinstance(error, AuthenticationError):
        return describe_wrong_token(settings.address)
    return " ".join(str(error).split())[:500]


def _exit_on_sigterm(_number: int, _frame: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise SystemExit


def main() -> None:
    logging.basicConfig()
    settings, state, home = NodeSettings(**json.loads(sys.argv[1])), NodeState(), PrivateHome()
    saved_logs = state.folder / "ray-logs"
    signal.signal(signal.SIGTERM, _exit_on_sigterm)
    try:
        shutil.rmtree(saved_logs, ignore_errors=True)
        _supervise(settings, state, home)
    except SystemExit:
        state.record_file.unlink(missing_ok=True)
    except Exception as error:
        traceback.print_exc()
        print(f"{FAILURE_PREFIX}{_explain(error, settings)}", flush=True)
        if (logs := home.path / "session_latest" / "logs").is_dir():
            shutil.copytree(logs, saved_logs, symlinks=True)
    finally:
        for process in list_process_tree([current_process()])[1:]:
            process.send_signal(signal.SIGKILL)
        home.remove()


if __name__ == "__main__":
    main()
