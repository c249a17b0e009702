"""The checks that every node is fit for a job. A failure names the node and the remedy."""

from collections.abc import Sequence

from ..actors.job import describe_version
from ..actors.mesh import WorkerAddress
from ..core.errors import ClusterError, DataError
from ..tables.formats.files import find_files, find_sizes
from ..tables.formats.sources import list_locations
from ..tables.labelled import Labelled
from .worker_group import JobCalls


def check_nodes(job: JobCalls, places: Sequence[WorkerAddress], tables: Sequence[Labelled]) -> None:
    """That the nodes reach each other was shown when the job linked them."""
    if all(place.node == "local" for place in places):
        return
    locations = [location for table in tables for location in list_locations(table.data)]
    files = [file for location in locations for file in find_files(location)]
    firsts = {place.node: rank for rank, place in reversed(list(enumerate(places)))}
    asked = [(files if rank in firsts.values() else [],) for rank in range(job.size)]
    ours = find_sizes(files)
    for place, (version, sizes) in zip(places, job.each("preflight", asked), strict=True):
        if version != describe_version():
            raise ClusterError(
                f"node {place.host} has Stampflow {version}, and this one has "
                f"{describe_version()}; install the same on every node"
            )
        for file, size, theirs in zip(files, ours, sizes, strict=False):
            if theirs != size and size is not None:
                problem = (
                    "cannot read" if theirs is None else f"has {theirs:,} bytes, not {size:,}, in"
                )
                raise DataError(
                    f"node {place.host} {problem} {file.name}; put the same files at the same path "
                    "on every node, or on storage that they share"
                )
