"""Hosts for a benchmark: network namespaces with no route out, which end with it. It needs root."""

import collections
import ctypes
import fcntl
import os
import select
import struct
import subprocess
import sys
import tempfile
import threading
import time

#: The first is the script's own. Each other has a namespace named by its address.
HOSTS = [f"10.7.0.{number}" for number in range(1, 5)]
ADDRESS = f"{HOSTS[0]}:6379"
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def run(words):
    return subprocess.check_output(words.split(), text=True, timeout=30)


def isolate():
    """Run this script again in namespaces and a folder of its own, and return only there."""
    if os.getpid() != 1:
        unshare = "unshare --net --mount --pid --fork --mount-proc --kill-child"
        with tempfile.TemporaryDirectory() as folder:
            command = [
                *unshare.split(),
                sys.executable,
                os.path.abspath(sys.argv[0]),
                *sys.argv[1:],
            ]
            sys.exit(subprocess.call(command, cwd=folder))
    run("mount -t tmpfs none /run")
    run("ip link set lo up")
    os.environ["STAMPFLOW_STATE_DIR"] = os.path.abspath(HOSTS[0])


def enter(host):
    """Move this process to a host."""
    if host != HOSTS[0]:
        with open(f"/run/netns/{host}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def _add_host(host):
    run(f"ip netns add {host}")
    run(f"ip -n {host} link set lo up")


def join_by_switch(n_hosts):
    """Give each host an `eth0`. That of the first is a switch, whose ports are called to-HOST."""
    run("ip link add eth0 up type bridge")
    run(f"ip address add {HOSTS[0]}/24 dev eth0")
    for host in HOSTS[1:n_hosts]:
        _add_host(host)
        run(f"ip link add to-{host} up master eth0 type veth peer name eth0 netns {host}")
        run(f"ip -n {host} address add {host}/24 dev eth0")
        run(f"ip -n {host} link set eth0 up")


def join_by_slow_link(rate, delay_s):
    """Join two hosts at a rate that `tc` keeps, with a delay each way.

    Many kernels lack netem, so a thread holds the packets. They are large, which keeps that cheap.
    """
    _add_host(HOSTS[1])
    ends = []
    for host, there in ((HOSTS[1], f"-n {HOSTS[1]}"), (HOSTS[0], "")):
        ends.append(os.open("/dev/net/tun", os.O_RDWR))
        fcntl.ioctl(ends[-1], _TUNSETIFF, struct.pack("16sH", b"eth0", _TUN_WITHOUT_HEADER))
        if there:
            run(f"ip link set eth0 netns {host}")
        run(f"ip {there} address add {host}/24 dev eth0")
        run(f"ip {there} link set eth0 mtu 65000 up")
        run(f"tc {there} qdisc add dev eth0 root tbf rate {rate} burst 128k latency 50ms")

    def relay():
        held = collections.deque()
        while True:
            wait_s = max(held[0][0] - time.monotonic(), 0) if held else 1
            for end in select.select(ends, [], [], wait_s)[0]:
                held.append((time.monotonic() + delay_s, sum(ends) - end, os.read(end, 1 << 16)))
            while held and held[0][0] <= time.monotonic():
                os.write(*held.popleft()[1:])

    threading.Thread(target=relay, daemon=True).start()


def command_on(host, words):
    """Run a command of `stampflow` on a host."""
    inside = [] if host == HOSTS[0] else ["ip", "netns", "exec", host]
    command = [*inside, sys.executable, "-m", "stampflow", *words.split()]
    env = os.environ | {"STAMPFLOW_STATE_DIR": os.path.abspath(host)}
    subprocess.run(command, env=env, check=True, timeout=300, stdout=subprocess.DEVNULL)


def start_node(host, n_cpus):
    role = "--head" if host == HOSTS[0] else f"--address {ADDRESS} --token-file {HOSTS[0]}/token"
    command_on(host, f"cluster start {role} --node-ip {host} --cpus {n_cpus}")
