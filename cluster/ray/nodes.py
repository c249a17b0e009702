"""Asking Ray which nodes are usable or draining, and whether it has an autoscaler."""

import json
import time

import ray
from ray._private import ray_constants, state
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.experimental.internal_kv import _internal_kv_get, internal_kv_get_gcs_client

_REQUEST_TIMEOUT_S = 10.0
#: A first report comes within this time of the head's start.
_REPORT_DEADLINE_S = 10.0


def list_draining_nodes() -> set[str]:
    """Return the nodes that have had notice, as for preemption. Ray places nothing new on them."""
    return set(state.state.get_draining_nodes())


def list_usable_nodes() -> dict[str, float]:
    """Return the CPUs of each node that is alive and is to stay."""
    draining = list_draining_nodes()
    nodes = (node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in draining)
    return {node["NodeID"]: node["Resources"].get("CPU", 0) for node in nodes}


def has_autoscaler() -> bool:
    """Whether nodes can be started on demand. Ray has no call for that, but leaves two signs.

    Its second autoscaler gives each node a cloud's id. Its first reports the nodes' types, for
    which it makes up names if it only watches.
    """
    client = internal_kv_get_gcs_client()
    if any(node.instance_id for node in client.get_all_node_info(_REQUEST_TIMEOUT_S).values()):
        return True
    has_first = not is_autoscaler_v2() and _internal_kv_get(b"AutoscalerMetricsAddress")
    deadline = time.monotonic() + _REPORT_DEADLINE_S
    while has_first and time.monotonic() < deadline:
        status = json.loads(_internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
        if report := status.get("autoscaler_report"):
            return any(not kind.startswith("node_") for kind in report["active_nodes"])
        time.sleep(0.2)
    return False
