"""Real Ray nodes, started by `stampflow cluster`, on a network that has no route out.

Each test runs a function of this file as a program, in namespaces that end with it.
"""

import contextlib
import dataclasses
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from namespaces import ADDRESS, HEAD, HEAD_V6, OTHERS, TOKEN_FILE, ip, read_events, run_isolated

import stampflow as sf
from stampflow.cluster.ray.jobs import has_jobs_extra
from stampflow.progress import ProgressLogger
from support import (
    BUSY_MLP,
    REPOSITORY,
    SAMPLED,
    fit,
    in_threads,
    is_alive,
    list_pids,
    read_proc,
    wait_until,
)

pytestmark = pytest.mark.slow


def make_network():
    """Put the head on a bridge here, and each other host in a namespace named by its address."""
    subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True, timeout=30)
    ip("link set lo up")
    ip("link add switch up type bridge")
    ip(f"address add {HEAD}/24 dev switch")
    ip(f"address add {HEAD_V6}/64 dev switch nodad")
    for host in OTHERS:
        ip(f"netns add {host}")
        ip(f"link add to-{host} up master switch type veth peer name eth0 netns {host}")
        ip(f"-n {host} address add {host}/24 dev eth0")
        ip(f"-n {host} address add fd07::{host[-1]}/64 dev eth0 nodad")
        ip(f"-n {host} link set eth0 up")
        ip(f"-n {host} link set lo up")


def stampflow(host, words, status=0):
    """Run a command on a host. Return its output, or its errors if it is meant to fail.

    Each host has its own copy of the folder `data`.
    """
    own_disk = ["sh", "-c", f'mount --bind {host}-disk/data data && exec "$@"', "-"]
    enter = [] if host == HEAD else ["ip", "netns", "exec", host, *own_disk]
    done = subprocess.run(
        [*enter, sys.executable, "-m", "stampflow", *words.split()],
        env=os.environ | {"STAMPFLOW_STATE_DIR": host},
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


@contextlib.contextmanager
def assert_encrypted():
    """Check that the token and the table's words are in no packet between the test's hosts."""
    packets, is_done = [], threading.Event()

    def record(tap):
        while not is_done.is_set():
            if select.select([tap], [], [], 0.1)[0]:
                packet, (interface, *_) = tap.recvfrom(1 << 17)
                packets.append(packet * interface.startswith("to-"))

    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as tap:
        (thread := threading.Thread(target=record, args=[tap])).start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()
    traffic = b"".join(packets)
    assert len(traffic) > 10_000
    for secret in (TOKEN_FILE.read_bytes(), b"town ", b"t.csv", b"x-stampflow-secret"):
        assert secret not in traffic, secret


def read_command_lines():
    """Return those of every process but this one."""
    lines = {pid: read_proc(pid, "cmdline").decode(errors="replace") for pid in list_pids()}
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
        assert len(hosts) == 2, hosts  # Shared memory does not cross between namespaces.
        fault(max(hosts))
        return max(hosts)

    def hold_back(logger, name, **fields):
        """On a busy machine, the job could otherwise end before the fault comes."""
        write_event(logger, name, **fields)
        if name == "committed" and len(read_events(name, log)) == 3:
            injecting.result(150)

    write_event = ProgressLogger.event
    with ThreadPoolExecutor(1) as thread, mock.patch.object(ProgressLogger, "event", hold_back):
        injecting = thread.submit(inject)
        model = sf.train("data/t.csv", "high", settings, cluster=cluster, log=log, quiet=True)
    lost, recovered = read_events("worker_lost", log), read_events("recovered", log)
    assert lost, log.read_text()
    assert recovered, log.read_text()
    commits = read_events("committed", log)
    assert commits[0]["time"] < lost[0]["time"] <= recovered[-1]["time"] < commits[-1]["time"]
    assert model.fingerprint == fit("data/t.csv", "high", settings).fingerprint
    return injecting.result()


def survive_faults():
    join = f"cluster start --address {ADDRESS} --cpus 1 --token-file"
    Path("wrong").write_text("0" * 64)
    assert "refused the token" in stampflow(OTHERS[0], f"{join} wrong", status=3)
    assert "has TLS on" in stampflow(OTHERS[0], f"{join} {TOKEN_FILE} --no-tls", status=3)
    in_threads(lambda host: stampflow(host, f"{join} {TOKEN_FILE}"), OTHERS)
    about = json.loads(stampflow(OTHERS[0], "cluster status --json"))
    assert sorted(node["ip"] for node in about["nodes"] if node["alive"]) == [HEAD, *OTHERS]
    assert TOKEN_FILE.stat().st_mode & 0o777 == 0o600
    assert TOKEN_FILE.parent.stat().st_mode & 0o777 == 0o700
    assert TOKEN_FILE.read_text() not in "".join(read_command_lines())

    with sf.Cluster(workers=2, address=ADDRESS, timeout_s=5) as cluster:
        with pytest.raises(
            sf.DataError, match="node 10.7.0.. has other contents in data/stale.csv"
        ):
            sf.train("data/stale.csv", "high", cluster=cluster)
        # The third node has room for the first replacement. For the second there is none.
        killed = train_through(kill_node, dataclasses.replace(SAMPLED, rounds=150), cluster)
        cut_off = train_through(cut_link, dataclasses.replace(BUSY_MLP, epochs=30), cluster)
    assert sorted([killed, cut_off]) == OTHERS

    assert "node has ended" in stampflow(killed, "cluster status", status=3)
    stampflow(cut_off, "cluster stop")
    assert ip(f"netns pids {cut_off}") == ""
    assert ADDRESS in stampflow(HEAD, "cluster status")


def kill_driver():
    for pid in list_pids():
        if b"-m\0stampflow\0train" in read_proc(pid, "cmdline"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def scrape_metrics():
    """Return what the head's agent gives Prometheus."""
    folder = Path(json.loads(Path(HEAD, "node.json").read_text())["ray_folder"])
    (listed,) = json.loads((folder / "prom_metrics_service_discovery.json").read_text())
    headers = {"Authorization": f"Bearer {TOKEN_FILE.read_text()}"}
    request = urllib.request.Request(f"http://{listed['targets'][0]}", headers=headers)
    with urllib.request.urlopen(request, timeout=30) as reply:
        return reply.read().decode()


def submit_jobs():
    def describe(job):
        return json.loads(stampflow(HEAD, f"job status {job} --json"))["status"]

    train = "train data/t.csv --label high --out model --workers 1 --log log --rounds"
    job = stampflow(HEAD, f"submit {train} 3").strip()
    wait_until(lambda: describe(job) not in ("pending", "running"), 150)
    output = stampflow(HEAD, f"job logs {job}")
    assert describe(job) == "succeeded", output
    assert fit("data/t.csv", "high", sf.BoostedTrees(rounds=3)).fingerprint in output
    assert [event["host"] for event in read_events("worker_started")] == [HEAD]

    job = stampflow(HEAD, "submit train data/t.csv --label high --out model --rounds 1").strip()
    wait_until(lambda: describe(job) not in ("pending", "running"), 150)
    assert "1 worker(s) of 2 thread(s)" in stampflow(HEAD, f"job logs {job}")
    assert "hush" not in stampflow(HEAD, "submit train s4://key:hush@bucket --label y", status=2)

    Path("log").unlink()
    remote = f"--url http://{HEAD}:8265 --token-file"
    words = f"submit {remote} {TOKEN_FILE} --folder {Path.cwd()} {train} 99999"
    job = stampflow(OTHERS[0], f"{words} --checkpoint-dir run --checkpoint-every 99").strip()
    wait_until(lambda: len(read_events("checkpointed")) > 1, 100)
    kill_driver()
    wait_until(lambda: read_events("resumed"), 100)
    scraped = wait_until(lambda: re.findall(r"(?m)^ray_stampflow_step{.*} (.+)", scrape_metrics()))
    assert 0 < float(scraped[0]) <= 99999
    assert stampflow(HEAD, f"job cancel {job}").split() == [job, "stopped"]
    assert stampflow(HEAD, f"job logs {job}").count("The driver died of SIGKILL") == 1
    assert "there is no job" in stampflow(HEAD, "job logs other", status=2)
    Path("wrong").write_text("0" * 64)
    assert "missing or wrong" in stampflow(OTHERS[0], f"job status {remote} wrong", status=3)


def share_a_node_with_a_slurm_job():
    """Run the manual's script as job 2, beside the head of job 1."""
    page = (REPOSITORY / "docs" / "launching.md").read_text()
    (script,) = [
        block for block in re.findall(r"```sh\n(.*?)```", page, re.S) if "#SBATCH" in block
    ]
    script = script.replace("--head", f"--head --node-ip {HEAD}")  # There is no default route.
    script = script.replace("/data/flights --label late", "data/t.csv --label high --rounds 3")
    Path("srun").write_text(
        f"#!/bin/sh\nshift 4\nexec ip netns exec {OTHERS[0]} unshare --uts "
        """sh -c 'hostname other && exec "$@"' - "$@"\n"""
    )
    Path("srun").chmod(0o755)
    env = {name: value for name, value in os.environ.items() if name != "STAMPFLOW_STATE_DIR"}
    env |= {"SLURM_JOB_ID": "2", "SLURM_JOB_NUM_NODES": "2", "SLURM_CPUS_PER_TASK": "1"}
    env["PATH"] = os.pathsep.join([os.getcwd(), os.path.dirname(sys.executable), env["PATH"]])
    subprocess.run(["bash", "-c", script], env=env, check=True, timeout=200)
    assert sf.load("late.stampflow").inspect()["rounds"] == 3
    os.environ["SLURM_JOB_ID"] = "2"
    assert "belongs to Slurm job 1" in stampflow(HEAD, "cluster stop", status=3)
    del os.environ["SLURM_JOB_ID"]
    assert "alive, head" in stampflow(HEAD, "cluster status")


def link_by_ipv6():
    join = f"cluster start --address [{HEAD_V6}]:6379 --cpus 1 --token-file {TOKEN_FILE}"
    assert "as fd07::2 " in stampflow(OTHERS[0], join)
    train = "train data/t.csv --label high --out model --rounds 3 --workers 2 --address auto"
    output = stampflow(OTHERS[0], f"{train} --log log")
    assert fit("data/t.csv", "high", sf.BoostedTrees(rounds=3)).fingerprint in output
    assert sorted(event["host"] for event in read_events("worker_started")) == [HEAD_V6, "fd07::2"]


def test_nodes_with_ipv6_addresses_train_together(tmp_path):
    run_isolated(link_by_ipv6, tmp_path)


def test_two_slurm_jobs_on_a_node_leave_each_other_alone(tmp_path):
    run_isolated(share_a_node_with_a_slurm_job, tmp_path)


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
    test_hosts = ",".join(["localhost", "127.0.0.1", "::1", HEAD, HEAD_V6, "fd07::2", *OTHERS])
    os.environ.update(http_proxy=url, https_proxy=url, no_proxy=test_hosts)
    try:
        os.environ["SLURM_JOB_ID"] = "1"
        n_cpus = 2 if sys.argv[1] == "submit_jobs" else 1
        head_ip = HEAD_V6 if sys.argv[1] == "link_by_ipv6" else HEAD
        stampflow(HEAD, f"cluster start --head --node-ip {head_ip} --cpus {n_cpus}")
        with assert_encrypted():
            globals()[sys.argv[1]]()
    finally:
        in_threads(lambda host: stampflow(host, "cluster stop"), [HEAD, *OTHERS])
    wait_until(lambda: not read_command_lines(), 10)
    assert not select.select([proxy], [], [], 0)[0], proxy.accept()[0].recv(200)
