import os
import signal

from stampflow.core.files import write_atomically
from support import run_python

DIES_WHILE_WRITING = """
import os, sys
from stampflow.core.files import write_atomically
with write_atomically(sys.argv[1]):
    os.kill(os.getpid(), 9)
"""


def test_a_save_removes_the_drafts_of_dead_processes_and_no_others(tmp_path):
    (tmp_path / ".stampflow-notes.tmp").touch()
    with write_atomically(tmp_path / "slow") as slow:
        done = run_python("-c", DIES_WHILE_WRITING, tmp_path / "killed", check=False)
        assert (done.returncode, len(os.listdir(tmp_path))) == (-signal.SIGKILL, 3)
        with write_atomically(tmp_path / "next"):
            pass
        slow.write(b"whole")
    assert sorted(os.listdir(tmp_path)) == [".stampflow-notes.tmp", "next", "slow"]
    assert (tmp_path / "slow").read_bytes() == b"whole"


def test_a_private_file_stays_private(tmp_path):
    (tmp_path / "model").touch(0o600)
    with write_atomically(tmp_path / "model") as file:
        file.write(b"new")
    assert (tmp_path / "model").stat().st_mode & 0o777 == 0o600
