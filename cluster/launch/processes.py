"""Finding and signalling Linux processes, safely against the reuse of process ids."""

import contextlib
import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

POLL_S = 0.05


class Process(NamedTuple):
    """One process. Unlike a clock time, its start does not move when the clock is set."""

    pid: int
    #: The boot, and the clock tick since then, in which it started.
    started_at: str

    def is_alive(self) -> bool:
        return find_process(self.pid) == self

    def send_signal(self, number: signal.Signals) -> None:
        if self.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _read_stat(pid: int) -> list[str] | None:
    """Return a live process's fields of proc_pid_stat(5), from the third on."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].decode().split()
    except OSError:
        return None
    return fields if fields and fields[0] not in "ZX" else None


def find_process(pid: int) -> Process | None:
    """Return the live process with this id, if there is one."""
    if (fields := _read_stat(pid)) is None:
        return None
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return Process(pid, f"{boot}/{fields[19]}")


def current_process() -> Process:
    process = find_process(os.getpid())
    assert process is not None
    return process


def list_process_tree(roots: Iterable[Process]) -> list[Process]:
    """Return those of `roots` that are alive, followed by their descendants."""
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        if fields := _read_stat(pid):
            children.setdefault(int(fields[1]), []).append(pid)
    tree = [root for root in roots if root.is_alive()]
    for member in tree:
        living = filter(None, map(find_process, children.get(member.pid, ())))
        tree += [child for child in living if child not in tree]
    return tree


def wait_for_exit(processes: list[Process], timeout_s: float) -> list[Process]:
    """Return those that are still alive after at most `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while (alive := [p for p in processes if p.is_alive()]) and time.monotonic() < deadline:
        time.sleep(POLL_S)
    return alive
