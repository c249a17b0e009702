"""Real Ray nodes, started by `stampflow cluster`, on a network that has no route out.

Each test runs a function of this file as a program, in namespaces that end with it.
"""

import contextlib
import dataclasses
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import stampflow as sf
from stampflow.cluster.ray.jobs import has_jobs_extra
from support import (
    BUSY_MLP,
    REPOSITORY,
    SAMPLED,
    fit,
    for_label,
    in_threads,
    is_alive,
    make_table,
    wait_until,
    write,
)

pytestmark = pytest.mark.slow

ISOLATE = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
HEAD, OTHERS = "10.7.0.1", ["10.7.0.2", "10.7.0.3"]
ADDRESS = f"{HEAD}:6379"
TOKEN_FILE = Path(HEAD, "token")


def run_isolated(scenario, folder):
    if not all(map(shutil.which, ("unshare", "ip"))):
        pytest.skip("needs unshare and ip")
    probe = "mount -t tmpfs none /run && ip netns add host && ip link add switch type bridge"
    if subprocess.run([*ISOLATE, "sh", "-c", probe], capture_output=True).returncode:
        pytest.skip("network namespaces are not allowed here")
    (folder / "home").mkdir()
    write(for_label(make_table(2000), "high"), folder / "t.csv")
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    paths = filter(None, [env.get("PYTHONPATH"), str(REPOSITORY / "tests")])
    env |= {"HOME": str(folder / "home"), "STAMPFLOW_STATE_DIR": str(folder / HEAD)}
    env |= {"PYTHONPATH": os.pathsep.join(paths)}
    command = [*ISOLATE, sys.executable, __file__, scenario.__name__]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    assert os.listdir(folder / "home") == []


def ip(words):
    return subprocess.check_output(["ip", *words.split()], text=True, timeout=30)


def make_network():
    """Put the head on a bridge here, and each other host in a namespace named by its address."""
    subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True, timeout=30)
    ip("link set lo up")
    ip("link add switch up type bridge")
    ip(f"address add {HEAD}/24 dev switch")
    for host in OTHERS:
        ip(f"netns add {host}")
        ip(f"link add to-{host} up master switch type veth peer name eth0 netns {host}")
        ip(f"-n {host} address add {host}/24 dev eth0")
        ip(f"-n {host} link set eth0 up")
        ip(f"-n {host} link set lo up")


def stampflow(host, words, status=0):
    """Run a command on a host. Return its output, or its errors if it is meant to fail."""
    enter = [] if host == HEAD else ["ip", "netns", "exec", host]
    done = subprocess.run(
        [*enter, sys.executable, "-m", "stampflow", *words.split()],
        env=os.environ | {"STAMPFLOW_STATE_DIR": host},
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def read_events(name, log=Path("log")):
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == name]


def read_command_lines():
    """Return those of every process but this one."""
    lines = {}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            lines[int(pid)] = Path(f"/proc/{pid}/cmdline").read_text(errors="replace")
    return [line for pid, line in lines.items() if pid != os.getpid() and is_alive(pid)]


def kill_node(host):
    for pid in ip(f"netns pids {host}").split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


def cut_link(host):
    ip(f"link set to-{host} nomaster")  # Packets vanish, and neither end is told.


def train_through(fault, settings, cluster):
    """Train while `fault` hits a worker's host after the first commit. Return that host."""
    log = Path(f"{fault.__name__}.log")

    def inject():
        wait_until(lambda: read_events("committed", log), 150)
        hosts = {event["host"] for event in read_events("worker_started", log)}
        assert len(hosts) == 2, hosts  # Only Flight crosses between namespaces.
        fault(max(hosts))
        return max(hosts)

    with ThreadPoolExecutor(1) as thread:
        injecting = thread.submit(inject)
        model = sf.train("t.csv", "high", settings, cluster=cluster, log=log, quiet=True)
    lost, recovered = read_events("worker_lost", log), read_events("recovered", log)
    assert lost, log.read_text()
    assert recovered, log.read_text()
    commits = read_events("committed", log)
    assert commits[0]["time"] < lost[0]["time"] <= recovered[-1]["time"] < commits[-1]["time"]
    assert model.fingerprint == fit("t.csv", "high", settings).fingerprint
    return injecting.result()


def survive_faults():
    join = f"cluster start --address {ADDRESS} --cpus 1 --token-file"
    Path("wrong").write_text("0" * 64)
    assert "refused the token" in stampflow(OTHERS[0], f"{join} wrong", status=3)
    in_threads(lambda host: stampflow(host, f"{join} {TOKEN_FILE}"), OTHERS)
    about = json.loads(stampflow(OTHERS[0], "cluster status --json"))
    assert sorted(node["ip"] for node in about["nodes"] if node["alive"]) == [HEAD, *OTHERS]
    assert TOKEN_FILE.stat().st_mode & 0o777 == 0o600
    assert TOKEN_FILE.parent.stat().st_mode & 0o777 == 0o700
    assert TOKEN_FILE.read_text() not in "".join(read_command_lines())

    with sf.Cluster(workers=2, address=ADDRESS, timeout_s=5) as cluster:
        # The third node has room for the first replacement. For the second there is none.
        killed = train_through(kill_node, dataclasses.replace(SAMPLED, rounds=150), cluster)
        cut_off = train_through(cut_link, dataclasses.replace(BUSY_MLP, epochs=30), cluster)
    assert sorted([killed, cut_off]) == OTHERS

    assert "node has ended" in stampflow(killed, "cluster status", status=3)
    stampflow(cut_off, "cluster stop")
    assert ip(f"netns pids {cut_off}") == ""
    assert ADDRESS in stampflow(HEAD, "cluster status")


def submit_jobs():
    def describe(job):
        return json.loads(stampflow(HEAD, f"job status {job} --json"))["status"]

    train = "train t.csv --label high --out model --workers 1 --log log --rounds"
    job = stampflow(HEAD, f"submit {train} 3").strip()
    wait_until(lambda: describe(job) not in ("pending", "running"), 150)
    output = stampflow(HEAD, f"job logs {job}")
    assert describe(job) == "succeeded", output
    assert fit("t.csv", "high", sf.BoostedTrees(rounds=3)).fingerprint in output
    assert [event["host"] for event in read_events("worker_started")] == [HEAD]

    Path("log").unlink()
    remote = f"--url http://{HEAD}:8265 --token-file"
    words = f"submit {remote} {TOKEN_FILE} --folder {Path.cwd()} {train} 1000000"
    job = stampflow(OTHERS[0], words).strip()
    wait_until(lambda: read_events("committed"), 100)
    assert stampflow(HEAD, f"job cancel {job}").split() == [job, "stopped"]
    assert "there is no job" in stampflow(HEAD, "job logs other", status=2)
    Path("wrong").write_text("0" * 64)
    assert "missing or wrong" in stampflow(OTHERS[0], f"job status {remote} wrong", status=3)


def test_a_killed_node_and_a_cut_link_change_no_fingerprint(tmp_path):
    run_isolated(survive_faults, tmp_path)


@pytest.mark.skipif(not has_jobs_extra(), reason="needs the jobs extra, which is large")
def test_a_submitted_job_can_be_followed_and_cancelled(tmp_path):
    run_isolated(submit_jobs, tmp_path)


if __name__ == "__main__":
    make_network()
    # Ray's usage reports and metadata probes are HTTP requests, so they would come to this proxy.
    proxy = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
    test_hosts = ",".join(["localhost", "127.0.0.1", HEAD, *OTHERS])
    os.environ.update(http_proxy=url, https_proxy=url, no_proxy=test_hosts)
    try:
        stampflow(HEAD, f"cluster start --head --node-ip {HEAD} --cpus 1")
        globals()[sys.argv[1]]()
    finally:
        in_threads(lambda host: stampflow(host, "cluster stop"), [HEAD, *OTHERS])
    wait_until(lambda: not read_command_lines(), 10)
    assert not select.select([proxy], [], [], 0)[0], proxy.accept()[0].recv(200)
