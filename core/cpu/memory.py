"""How much memory a process may have, and refusing work that needs more before it begins."""

import os
import resource

from ..errors import SettingError, StampflowError
from ..files import format_bytes
from .spill import current_limit
from .threads import CGROUP_PATHS, read_cgroups

#: Any process that has loaded Stampflow can have this much, so smaller needs skip the look-up.
_SMALL_BYTES = 1 << 26
#: The remedy for rows that do not fit.
SPILL_OR_SPREAD = "set memory_limit (--memory-limit) to spill rows to disk, or use more workers"


def machine_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_memory() -> int:
    """Return the least of the machine's memory, and the cgroup's, process's and job's limits."""
    limits = [machine_memory()]
    limits += [asked.n_bytes] if (asked := current_limit()) else []
    cgroups = read_cgroups(*CGROUP_PATHS, "memory", ["memory.max"], ["memory.limit_in_bytes"])
    limits += [limit for (limit,) in cgroups]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min(limit for limit in limits if limit > 0)


def check_memory(
    n_bytes: int,
    what: str,
    remedy: str,
    limit: int | None = None,
    error: type[StampflowError] = SettingError,
) -> None:
    """Raise if `what` cannot fit even with all else freed. `limit` is that of another process."""
    if n_bytes > _SMALL_BYTES and n_bytes > (most := limit or available_memory()):
        raise error(
            f"{what} would need {n_bytes:,} bytes ({format_bytes(n_bytes)}) of memory, and there "
            f"is {format_bytes(most)}; {remedy}"
        )
