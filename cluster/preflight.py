"""The checks that every node is fit for a job. A failure names the node and the remedy."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..actors.job import Job, describe_version
from ..core.errors import ClusterError, DataError
from ..core.events import EventLogger
from ..tables.formats.files import File, accept_copies, find_versions
from ..tables.formats.listing import find_files
from ..tables.formats.sources import list_locations
from .worker_group import JobProxy

_SHARE = "put the same files at the same path on every node, or on storage that they share"


def check_nodes(job: JobProxy, data: Any) -> None:
    """Check that each node has this version of Stampflow, and sees a table's files as we do."""
    addresses = job.workers.addresses
    if all(address.node == "local" for address in addresses):
        return
    for address, version in zip(addresses, job.call_all(Job.describe_version), strict=True):
        if version != describe_version():
            raise ClusterError(
                f"node {address.host} has Stampflow {version}, and this one has "
                f"{describe_version()}; install the same on every node"
            )
    found = find_files(*list_locations(data))
    # A remote store is the same for all nodes, so one of its files shows whether they can read it.
    remote = list({id(file.filesystem): file for file in found if not file.is_local}.values())
    files = [replace(f, version=v) for f, v in zip(remote, find_versions(remote), strict=True)]
    files = [file for file in (*found, *files) if file.version]
    ranks = {address.node: rank for rank, address in enumerate(addresses)}.values()
    answers = job.call(Job.map, dict.fromkeys(ranks, (find_versions, [files])))
    copies = {
        rank: _list_copies(addresses[rank].host, files, versions)
        for rank, (versions,) in zip(ranks, answers, strict=True)
    }
    if any(copies.values()):
        _compare_copies(job, copies)


def _list_copies(host: str, files: Sequence[File], versions: Sequence[Any]) -> list[Any]:
    """Return the files that a node sees in another version of the same size, with that version."""
    for file, theirs in zip(files, versions, strict=True):
        assert file.version is not None
        if theirs is None:
            raise DataError(f"node {host} cannot read {file.name}; {_SHARE}")
        if theirs[0] != file.version[0]:
            sizes = f"{theirs[0]:,} bytes, not {file.version[0]:,}"
            raise DataError(f"node {host} has {sizes}, in {file.name}; {_SHARE}")
    return [pair for pair in zip(files, versions, strict=True) if pair[0].version != pair[1]]


def _compare_copies(job: JobProxy, copies: dict[int, list[Any]]) -> None:
    """Let workers read their node's own copies of files, if those have the bytes of ours."""
    addresses = job.workers.addresses
    calls = {
        rank: (File.hash_bytes, [replace(file, version=version) for file, version in pairs])
        for rank, pairs in copies.items()
    }
    for (rank, pairs), digests in zip(copies.items(), job.call(Job.map, calls), strict=True):
        for (file, _), digest in zip(pairs, digests, strict=True):
            if digest != _hash_once(file, file.version):
                raise DataError(
                    f"node {addresses[rank].host} has other contents in {file.name}; {_SHARE}"
                )
    by_node = {addresses[rank].node: pairs for rank, pairs in copies.items()}
    job.call(Job.map, {r: (accept_copies, [by_node[at.node]]) for r, at in enumerate(addresses)})


@functools.lru_cache(1 << 16)
def _hash_once(file: File, _version: object) -> str:
    return file.hash_bytes()


def open_devices(job: JobProxy, family: str, logger: EventLogger, *, is_under_way: bool) -> None:
    """Have workers with a GPU check it and use it. Once a job is under way, a CPU can stand in."""
    if not job.workers.pool.has_gpus:
        return
    if family != "trees":
        logger.say("Only BoostedTrees use a GPU, so this job runs on the workers' CPUs.")
        return
    for notice, is_warning in job.call_all(Job.open_device, is_under_way):
        (logger.warn if is_warning else logger.say)(notice)


def check_arithmetic(job: JobProxy, family: str, logger: EventLogger) -> None:
    """Warn if the workers' CPUs would give a model of this family different bits."""
    kinds = sorted(set(job.call_all(Job.describe_arithmetic, family))) if len(job) > 1 else ()
    if len(kinds) > 1:
        logger.warn(
            f"the workers' CPUs round differently ({'; '.join(kinds)}), so the last bits of a "
            "network's weights and predictions depend on which worker gets a row"
        )
