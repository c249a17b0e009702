"""What a worker keeps of each `Dataset` between jobs, and the moving of parsed rows to it."""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..accumulators.exchange import Exchange
from ..core.cpu.threads import ThreadPool
from ..core.tensors import table_from_buffer
from ..tables.index import Piece
from ..tables.shards.shard import Shard
from ..tables.shards.spool import Block, Spool


class TableId(NamedTuple):
    """Names one index of a dataset. A dataset has several if models read it in different ways."""

    dataset: str
    serial: str


@dataclass
class StoredTable:
    """One worker's parsed rows of a table, and the shards that it has made of them."""

    spool: Spool = field(default_factory=Spool)
    #: For each use, such as "train" or "valid": the latest shard, after all that decided its rows.
    shards: dict[str, tuple[Hashable, Shard]] = field(default_factory=dict)


class TableStore:
    """One worker's part of the open datasets. Each stays until it is released."""

    def __init__(self) -> None:
        self._datasets: dict[str, dict[str, StoredTable]] = {}

    def __getitem__(self, table: TableId) -> StoredTable:
        return self._datasets.setdefault(table.dataset, {}).setdefault(table.serial, StoredTable())

    def release(self, dataset: str) -> None:
        """Free a dataset. It takes no lock, since the garbage collector may call it."""
        self._datasets.pop(dataset, None)


#: That of the jobs that run in this process, each of which has a worker of its own.
LOCAL_TABLES = TableStore()


def spool_pieces(
    pieces: Sequence[Piece], spool: Spool, exchange: Exchange, pool: ThreadPool
) -> None:
    """Bring the rows of this rank's pieces into its spool.

    All ranks call this together. Each chunk is parsed by one rank only, which sends its blocks to
    the others that need them. So a compressed file, which is one chunk, is decompressed once.
    """
    by_rows = {Block(piece.number, piece.start, piece.stop): piece for piece in pieces}
    lacking = np.array([rows for rows in by_rows if not spool.find_blocks(rows)], np.int64)
    # Each rank that lacks some rows, with those rows.
    requests = [
        (rank, Block(*rows))
        for rank, listed in enumerate(exchange.all_gather(lacking.reshape(-1, 3)))
        for rows in listed.tolist()
    ]

    def find_senders() -> list[int | None]:
        """Return for each request a rank that has its rows, if one does."""
        has_rows = [bool(spool.find_blocks(rows)) for _, rows in requests]
        ranks = exchange.max(np.where(has_rows, exchange.rank, -1))
        return [None if rank < 0 else rank for rank in ranks.tolist()]

    if requests:
        parsers: dict[int, tuple[int, Block]] = {}
        for request, sender in zip(requests, find_senders(), strict=True):
            if sender is None:
                parsers.setdefault(request[1].chunk, request)
        pool.map(spool.fill, [by_rows[b] for rank, b in parsers.values() if rank == exchange.rank])
        outboxes: dict[int, deque[Block]] = defaultdict(deque)
        for (rank, rows), sender in zip(requests, find_senders(), strict=True):
            if sender == exchange.rank != rank:
                outboxes[rank].extend(spool.find_blocks(rows))
        _send_blocks(outboxes, spool, exchange)


def _send_blocks(outboxes: dict[int, deque[Block]], spool: Spool, exchange: Exchange) -> None:
    """Send each rank its blocks, one at a time, and keep those that arrive."""
    while exchange.max(np.array([any(outboxes.values())]))[0]:
        blocks = [outboxes[r].popleft() if outboxes[r] else None for r in range(exchange.size)]
        names = exchange.all_to_all([np.array(block or (), np.int64) for block in blocks])
        streams = [np.frombuffer(spool.read(block) if block else b"", np.uint8) for block in blocks]
        for name, stream in zip(names, exchange.all_to_all(streams), strict=True):
            if len(name):
                spool.write(Block(*name.tolist()), table_from_buffer(pa.py_buffer(stream)))
