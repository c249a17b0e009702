"""Running a test on a network that has no route out, in namespaces that end with it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import REPOSITORY, for_label, make_table, write

ISOLATE = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
HEAD, OTHERS = "10.7.0.1", ["10.7.0.2", "10.7.0.3"]
ADDRESS = f"{HEAD}:6379"
HEAD_V6 = "fd07::1"
TOKEN_FILE = Path(HEAD, "token")


def run_isolated(scenario, folder, **variables):
    """Run the scenario's file as a program, with its name as the argument. Return its errors."""
    if not all(map(shutil.which, ("unshare", "ip"))):
        pytest.skip("needs unshare and ip")
    probe = "mount -t tmpfs none /run && ip netns add host && ip link add switch type bridge"
    if subprocess.run([*ISOLATE, "sh", "-c", probe], capture_output=True).returncode:
        pytest.skip("network namespaces are not allowed here")
    (folder / "home").mkdir()
    table = for_label(make_table(2000), "high")
    for host in (".", *(f"{host}-disk" for host in OTHERS)):
        write(table, folder / host / "data" / "t.csv")
        write(table if host == "." else table[::-1], folder / host / "data" / "stale.csv")
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    paths = filter(None, [env.get("PYTHONPATH"), str(REPOSITORY / "tests")])
    env |= {"HOME": str(folder / "home"), "STAMPFLOW_STATE_DIR": str(folder / HEAD)}
    env |= {"PYTHONPATH": os.pathsep.join(paths), **variables}
    command = [*ISOLATE, sys.executable, scenario.__code__.co_filename, scenario.__name__]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    assert os.listdir(folder / "home") == []
    return done.stderr


def ip(words):
    return subprocess.check_output(["ip", *words.split()], text=True, timeout=30)


def read_events(name, log=Path("log")):
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == name]
