"""The checks that every node is fit for a job. A failure names the node and the remedy."""

from typing import Any

from ..actors.job import Job, describe_version
from ..core.errors import ClusterError, DataError
from ..core.events import EventLogger
from ..tables.formats.files import find_files, find_sizes
from ..tables.formats.sources import list_locations
from .worker_group import JobProxy


def check_nodes(job: JobProxy, data: Any) -> None:
    """Check that each node has this version of Stampflow, and sees a table's files as we do."""
    addresses = job.workers.addresses
    if all(address.node == "local" for address in addresses):
        return
    files = [file for location in list_locations(data) for file in find_files(location)]
    one_per_node = {address.node: rank for rank, address in enumerate(addresses)}.values()
    arguments = {rank: (files if rank in one_per_node else [],) for rank in range(len(job))}
    sizes, answers = find_sizes(files), job.call(Job.preflight, arguments)
    for address, (version, node_sizes) in zip(addresses, answers, strict=True):
        if version != describe_version():
            raise ClusterError(
                f"node {address.host} has Stampflow {version}, and this one has "
                f"{describe_version()}; install the same on every node"
            )
        for file, size, theirs in zip(files, sizes, node_sizes, strict=False):
            if theirs != size and size is not None:
                problem = (
                    "cannot read" if theirs is None else f"has {theirs:,} bytes, not {size:,}, in"
                )
                raise DataError(
                    f"node {address.host} {problem} {file.name}; put the same files at the same "
                    "path on every node, or on storage that they share"
                )


def check_arithmetic(job: JobProxy, family: str, logger: EventLogger) -> None:
    """Warn if the workers' CPUs would give a model of this family different bits."""
    kinds = sorted(set(job.call_all(Job.describe_arithmetic, family))) if len(job) > 1 else ()
    if len(kinds) > 1:
        logger.warn(
            f"the workers' CPUs round differently ({'; '.join(kinds)}), so the last bits of a "
            "network's weights and predictions depend on which worker gets a row"
        )
