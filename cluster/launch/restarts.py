"""The entry point of a submitted job that has checkpoints: it runs the command again if it dies."""

import signal
import subprocess
import sys
import time
from collections.abc import Sequence

MOST_RESTARTS = 5
#: Ray needs a moment to end the workers of a driver that has died, and to free their CPUs.
_PAUSE_S = 1.0


def run_with_restarts(command: Sequence[str]) -> int:
    """Return the command's exit status. Only a death by a signal is retried, and never an error."""
    is_cancelled = False

    def cancel(_number: int, _frame: object) -> None:
        nonlocal is_cancelled
        is_cancelled = True  # Ray signals the whole group, so the command has had it too.

    signal.signal(signal.SIGTERM, cancel)
    for restart in range(1, MOST_RESTARTS + 2):
        status = subprocess.call(command)
        if status >= 0 or is_cancelled or restart > MOST_RESTARTS:
            break
        how = f"The driver died of {signal.Signals(-status).name}"
        print(f"{how}. Restart {restart} of {MOST_RESTARTS}.", file=sys.stderr, flush=True)
        time.sleep(_PAUSE_S)
        if is_cancelled:
            break
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(run_with_restarts([sys.executable, "-m", "stampflow", *sys.argv[1:]]))
