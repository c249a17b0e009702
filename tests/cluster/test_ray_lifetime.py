"""Whole programs that start or join Ray: what they contact, and what they leave behind."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from namespaces import ISOLATE

import stampflow as sf
from stampflow.cluster.ray.jobs import has_jobs_extra
from support import (
    fit,
    for_label,
    is_alive,
    list_pids,
    make_table,
    read_proc,
    run_python,
    wait_until,
    write,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def job(tmp_path):
    """The start of a command that trains on two workers, and an environment with an empty home."""
    (tmp_path / "home").mkdir()
    data = write(for_label(make_table(2000), "high"), tmp_path / "t.csv")
    command = [
        sys.executable,
        "-m",
        "stampflow",
        "train",
        data,
        "--label",
        "high",
        "--workers",
        "2",
    ]
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    env |= {"HOME": str(tmp_path / "home"), "STAMPFLOW_TEST_MARK": str(tmp_path)}
    return [*command, "--out", tmp_path / "model", "--log", tmp_path / "log"], env


def list_marked(mark):
    """Return the live processes that have inherited a test's mark."""
    variable = f"STAMPFLOW_TEST_MARK={mark}\0".encode()
    return [pid for pid in list_pids() if variable in read_proc(pid, "environ") and is_alive(pid)]


def list_held_files(folder):
    """Return the files under `folder` that any process holds, even if they have been deleted."""
    command = ["find", *(f"/proc/{pid}/fd" for pid in list_pids()), "-lname", f"{folder}/*"]
    return subprocess.run(command, capture_output=True, timeout=60).stdout.split()


def test_a_private_ray_contacts_only_loopback_and_leaves_the_home_alone(job, tmp_path):
    if not all(map(shutil.which, ("unshare", "ip", "strace"))):
        pytest.skip("needs unshare, ip and strace")
    if subprocess.run([*ISOLATE, "true"], capture_output=True).returncode:
        pytest.skip("network namespaces are not allowed here")
    command, env = job
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=connect,sendto,bind",
        "-o",
        tmp_path / "t",
    ]
    inside = ["sh", "-c", 'ip link set lo up && "$@"', "-", *trace, *command, "--link", "flight"]
    done = subprocess.run([*ISOLATE, *inside], env=env, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    calls = [line for line in (tmp_path / "t").read_text().splitlines() if "bind(" not in line]
    addresses = re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', "\n".join(calls))
    assert len(addresses) > 10
    assert set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert os.listdir(tmp_path / "home") == []
    assert sf.load(tmp_path / "model").fingerprint == fit(command[4], "high", None).fingerprint


@pytest.mark.parametrize(
    ("ending", "status"),
    [("finish", 0), ("Ctrl-C", 130), ("Ctrl-C at start", 130), ("SIGTERM", 143), ("SIGKILL", -9)],
)
def test_nothing_is_left_behind(job, tmp_path, ending, status):
    command, env = job
    command += ["--rounds", "3" if ending == "finish" else "1000000"]
    shared_memory, log = set(os.listdir("/dev/shm")), tmp_path / "log"

    def find_folder():
        lines = [read_proc(pid, "cmdline") for pid in list_marked(tmp_path)]
        return re.search(rb"/[^\0=]*?/stampflow-\w+", b"\0".join(lines))

    with subprocess.Popen(
        command, env=env, stderr=subprocess.PIPE, start_new_session=True
    ) as driver:
        try:
            folder = Path(os.fsdecode(wait_until(find_folder)[0]))
            assert folder.is_dir()
            if ending != "Ctrl-C at start":
                wait_until(lambda: log.exists() and "committed" in log.read_text(), 200)
            if ending == "SIGKILL":
                assert list_held_files(folder)
            if ending.startswith("Ctrl-C"):
                os.killpg(driver.pid, signal.SIGINT)  # A terminal signals the whole group.
            elif ending != "finish":
                driver.send_signal(getattr(signal, ending))
            errors = driver.communicate(timeout=120)[1].decode()
        finally:
            driver.kill()
    assert driver.returncode == status, errors
    assert "Traceback" not in errors
    wait_until(
        lambda: not (list_marked(tmp_path) or list_held_files(folder) or folder.exists()), 30
    )
    # Another test's Ray has a file there for a moment as it starts.
    wait_until(lambda: set(os.listdir("/dev/shm")) <= shared_memory, 30)
    assert os.listdir(tmp_path / "home") == []
    assert (tmp_path / "model").exists() == (ending == "finish")


JOINING = """
import socket, subprocess, sys, pytest, ray, stampflow as sf
from ray import tune
from support import fit, for_label, make_table, SAMPLED

table = for_label(make_table(2000), "high")
sf.Cluster(1).close()  # A private Ray must not spoil the process for a later one.
address = ray.init(num_cpus=4, include_dashboard=False, _temp_dir=sys.argv[1])["gcs_address"]
with pytest.raises(sf.ClusterError, match="need 6 CPUs, but the cluster has 4"):
    sf.Cluster(workers=3, threads=2)
with pytest.raises(sf.ClusterError, match="already uses the Ray at"):
    sf.Cluster(workers=1, address="127.0.0.1:1")
other_job = f'''
import ray, stampflow as sf
from support import for_label, make_table, SAMPLED
with sf.Cluster(2, address={address!r}, link="flight") as cluster:
    model = sf.train(for_label(make_table(2000), "high"), "high", SAMPLED, cluster=cluster)
print(model.fingerprint)
assert not ray.is_initialized()
'''
other = subprocess.Popen([sys.executable, "-c", other_job], stdout=subprocess.PIPE, text=True)
with sf.Cluster(workers=2, link="flight") as cluster:
    assert cluster.threads == 1
    while other.poll() is None:  # Two jobs on one host at once.
        model = sf.train(table, "high", SAMPLED, cluster=cluster, quiet=True)
    with pytest.raises(sf.ClusterError, match="need 3 CPUs, but only . were free"):
        sf.Cluster(workers=3, timeout_s=1)
assert other.returncode == 0
assert other.stdout.read().strip() == model.fingerprint == fit(table, "high").fingerprint
with sf.Cluster(workers=1, threads=4):  # Every CPU has been given back.
    pass
assert ray.get(ray.remote(lambda: "still running").remote(), timeout=60) == "still running"

def train_in_group(workers, threads):
    with sf.Cluster(workers, threads) as cluster:
        cluster.accumulator(0)
        return sf.train(table, "high", SAMPLED, cluster=cluster, quiet=True).fingerprint

def trial(_config):
    with pytest.raises(sf.ClusterError, match="need 5 CPUs, but .* placement group has 4"):
        sf.Cluster(5)
    tune.report({"fingerprint": train_in_group(2, 2)})

# The trial holds every CPU. One worker claims its spare bundle, and one shares the trial's own.
resources = tune.PlacementGroupFactory([{"CPU": 2}, {"CPU": 2}])
config = tune.RunConfig(storage_path=sys.argv[1], verbose=0)
(result,) = tune.Tuner(tune.with_resources(trial, resources), run_config=config).fit()
assert result.metrics.get("fingerprint") == model.fingerprint, result.error

with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
flags = f"--mode legacy --address {address} --host 127.0.0.1 --port {port}".split()
server = subprocess.Popen([sys.executable, "-m", "ray.util.client.server", *flags])
client = f'''
import pytest, ray, stampflow as sf
ray.init("ray://127.0.0.1:{port}")
with pytest.raises(sf.ClusterError, match="uses Ray Client"):
    sf.Cluster(1)
assert ray.cluster_resources()["CPU"] == 4
'''
try:
    subprocess.run([sys.executable, "-c", client], check=True, timeout=100)
finally:
    server.kill()
ray.shutdown()
print("joined")
"""


@pytest.mark.skipif(not has_jobs_extra(), reason="Ray Client needs the jobs extra")
def test_joining_a_ray_by_address_after_init_in_a_trial_of_tune_and_as_a_client(tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # The test's own Ray is quiet too.
    env = {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_worker_niceness": "0",
    }
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as short_path:
        assert "joined" in run_python("-c", JOINING, short_path, env=env).stdout


PRIVATE = """
import os, subprocess, sys, pytest, ray, stampflow as sf

def ask(address, **variables):
    call = f"import ray; ray._raylet.GcsClient(address={address!r}).get_all_node_info(timeout=20)"
    env = os.environ | variables
    return subprocess.run([sys.executable, "-c", call], env=env, capture_output=True)

with sf.Cluster(1) as cluster:
    address = ray.get_runtime_context().gcs_address
    assert b"Authentication" in ask(address).stderr
    token = ray._private.worker.global_worker.node.get_temp_dir_path() + "/token"
    assert ask(address, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH=token).returncode == 0
    assert ray.get(ray.remote(lambda: 1).remote(), timeout=60) == 1
assert os.environ["RAY_AUTH_MODE"] == "disabled"
"""


def test_a_private_ray_has_a_token_whatever_the_environment_says(tmp_path):
    run_python("-c", PRIVATE, env={"RAY_AUTH_MODE": "disabled", "HOME": str(tmp_path)})


def test_an_address_where_nothing_listens_is_refused():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{bound.getsockname()[1]}"
        program = f"import stampflow as sf; sf.Cluster(1, address={address!r})"
        errors = run_python("-c", program, check=False).stderr
    assert f"ClusterError: cannot join the Ray at {address}" in errors
