"""Ray's own local autoscaler, with no workers at first, in namespaces that end with the test."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import ray
from namespaces import ip, read_events, run_isolated
from ray.autoscaler._private.fake_multi_node import node_provider

import stampflow as sf
from support import SAMPLED, fit

pytestmark = pytest.mark.slow

STAGES = "initialization setup head_setup worker_setup head_start_ray worker_start_ray"
CONFIG = {
    "cluster_name": "test",
    "max_workers": 3,
    "idle_timeout_minutes": 5,
    "upscaling_speed": 1.0,
    "provider": {
        "type": "external",  # Ray's wheel lacks the defaults of the type "fake_multinode".
        "module": f"{node_provider.__name__}.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
        "head_node_id": node_provider.FAKE_HEAD_NODE_ID,
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "small": {
            "resources": {"CPU": 1, "object_store_memory": 10**8},
            "node_config": {},
            "min_workers": 0,
            "max_workers": 3,
        },
    },
    "auth": {},
    "file_mounts": {},
    "cluster_synced_files": [],
    **{f"{stage}_commands": [] for stage in STAGES.split()},
}


def start_head(version):
    """Start it as Ray's `AutoscalingCluster` does, in a home of its own and with no probes."""
    ip("link set lo up")
    subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True, timeout=30)
    os.environ.update(HOME=os.getcwd(), RAY_USAGE_STATS_ENABLED="0", RAY_TMPDIR="/run")
    Path("ray_bootstrap_config.yaml").write_text("{}")
    Path("config").write_text(json.dumps(CONFIG))
    env = {"AUTOSCALER_UPDATE_INTERVAL_S": "2", "RAY_FAKE_CLUSTER": "1"}
    env["RAY_enable_autoscaler_v2"] = str(version - 1)
    if version == 2:
        names = "RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"
        env |= dict.fromkeys(names, node_provider.FAKE_HEAD_NODE_ID)
    flags = "--head --autoscaling-config=config --num-cpus=0 --include-dashboard=false"
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", *flags.split()]
    subprocess.run(command, env=os.environ | env, check=True, timeout=120)
    ray.init("auto")


def grow_and_drain():
    start_head(2)
    settings = replace(SAMPLED, rounds=40)

    def drain(step, _losses):
        if step == 10:
            node = cluster._workers.addresses[1].node
            flags = f"--node-id {node} --reason DRAIN_NODE_REASON_PREEMPTION --reason-message test"
            command = [sys.executable, "-m", "ray.scripts.scripts", "drain-node", *flags.split()]
            subprocess.run([*command, "--deadline-remaining-seconds=600"], check=True, timeout=60)
            time.sleep(0.6)

    with sf.Cluster(2, min_workers=2, start_timeout_s=60) as cluster:
        before = cluster._workers.addresses
        model = sf.train(
            "data/t.csv", "high", settings, cluster=cluster, log="log", callbacks=drain
        )
        assert before[1].node not in {address.node for address in cluster._workers.addresses}
    assert [event["rank"] for event in read_events("worker_left")] == [1]
    assert [event["step"] for event in read_events("committed")] == list(range(1, 41))
    assert (model.recoveries, read_events("worker_lost")) == (0, [])
    assert model.fingerprint == fit("data/t.csv", "high", settings).fingerprint


def begin_with_the_fewest():
    start_head(1)
    with pytest.raises(sf.ClusterError, match="in 1 s the autoscaler has made room for 0"):
        sf.Cluster(1, threads=64, start_timeout_s=1)
    with sf.Cluster(8) as cluster:
        model = sf.train("data/t.csv", "high", SAMPLED, cluster=cluster)
        # The autoscaler's limit is 3, but it may add as many again before it takes them back.
        assert 1 <= len(cluster._workers.addresses) <= 6
    assert model.fingerprint == fit("data/t.csv", "high").fingerprint


@pytest.mark.parametrize("scenario", [grow_and_drain, begin_with_the_fewest])
def test_workers_are_asked_for(scenario, tmp_path):
    errors = run_isolated(scenario, tmp_path, RAY_AUTH_MODE="disabled")
    assert "Waiting for the autoscaler: 0 of" in errors


if __name__ == "__main__":
    globals()[sys.argv[1]]()
