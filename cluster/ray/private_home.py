"""A temporary home, in which a Ray that we start contacts no one and leaves no files."""

import contextlib
import os
import secrets
import shutil
import signal
import site
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..launch.node_state import token_environment

#: Ray puts Unix sockets under its folder, and their whole path is limited to about 100 bytes.
_MAX_TEMP_PATH = 16

#: Waits for the end of a pipe, and so for the death of the process that holds it. Most of Ray ends
#: by itself then, but the raylet's agents go on for a minute. They are known by their open logs,
#: since their process titles overwrite a random part of their environment.
_CLEANUP_SCRIPT = """
read -r _
sleep 3
for pid in $(find /proc/[0-9]*/fd -lname "$0/*" | cut -d/ -f3 | uniq); do
    grep -qE '^ray::|/ray/.*agent(/main)?[.]py' "/proc/$pid/comm" "/proc/$pid/cmdline" &&
        kill -9 "$pid"
done
rm -rf -- "$0"
"""


class PrivateHome:
    """Stands in for `HOME` while Ray starts, and holds Ray's token, logs and sockets."""

    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        is_short = len(os.fsencode(parent)) <= _MAX_TEMP_PATH
        self.path = Path(tempfile.mkdtemp(prefix="stampflow-", dir=parent if is_short else "/tmp"))
        # Without this file a Ray head asks three cloud metadata services where it is running.
        (self.path / "ray_bootstrap_config.yaml").write_text("{}\n")
        (self.path / "token").write_text(secrets.token_hex(32))
        self._cleanup_process = subprocess.Popen(
            ["/bin/sh", "-c", _CLEANUP_SCRIPT, self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def environment(self) -> dict[str, str | None]:
        """Return the variables to set, or to remove if None, while Ray's processes start."""
        return {
            "HOME": str(self.path),
            "PYTHONUSERBASE": site.getuserbase(),  # Ray itself may be installed in the real home.
            "RAY_ADDRESS": None,
            **token_environment(self.path / "token"),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",  # Or a lasting head reports that they are off.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system, this means loopback only.
            "RAY_enable_worker_prestart": "0",  # Workers have their own environment, so none fits.
            "RAY_worker_niceness": "0",  # Or any other busy process would starve them.
        }

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._cleanup_process.kill()
        self._cleanup_process.communicate(timeout=10)


@contextlib.contextmanager
def override_environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Set variables for the block, or remove those that are None."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in changes}
    apply(changes)
    try:
        yield
    finally:
        apply(before)


@contextlib.contextmanager
def deferring_interrupts() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends. Ray cannot clean up after half a start or stop."""
    before = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or before is None:
        yield
        return
    caught: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _frame: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        if caught:
            signal.raise_signal(signal.SIGINT)
