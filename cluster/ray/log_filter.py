"""Filtering Ray's notices of dead workers and nodes."""

import re
from typing import Any

from ray._private import worker as ray_worker


class _RayLogFilter:
    """Keeps Ray's notices of dead workers and nodes off standard output, which is for results.

    While a pool is open, such notices go to standard error. Those of our own workers are dropped,
    since the job tells of them in its own words.
    """

    def __init__(self) -> None:
        self._print = ray_worker.print_to_stdstream
        #: The pids that each open `RayWorkerPool` has had.
        self._pids: dict[object, set[int]] = {}

    def divert(self, pool: object, pids: set[int]) -> None:
        self._pids[pool] = pids
        vars(ray_worker)["print_to_stdstream"] = self._relay

    def restore(self, pool: object) -> None:
        self._pids.pop(pool, None)
        if not self._pids:
            ray_worker.print_to_stdstream = self._print

    def _relay(self, data: dict[str, Any], ignore_prefix: bool) -> None:
        if data.get("pid") == "raylet":
            match = re.search(r"Worker PID: (\d+)", "".join(data["lines"]))
            if match and any(int(match[1]) in pids for pids in list(self._pids.values())):
                return
            data = data | {"is_err": True}
        self._print(data, ignore_prefix)


LOG_FILTER = _RayLogFilter()
