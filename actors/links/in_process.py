"""The link between ranks that are threads of one process."""

from collections.abc import Mapping, Sequence

from .channel import Channel, MessageQueue, QueueChannel, TransportConfig


class InProcessTransport:
    """A transport whose address is its inboxes themselves, so it cannot leave the process."""

    remedy = "The two must be threads of one process"

    def __init__(self, config: TransportConfig, peers: Sequence[int]) -> None:
        self._rank = config.rank
        self.address = {peer: MessageQueue() for peer in peers}

    def connect(
        self, addresses: Mapping[int, Mapping[int, MessageQueue]], timeout_s: float
    ) -> dict[int, Channel]:
        return {
            peer: QueueChannel(inboxes[self._rank], self.address[peer])
            for peer, inboxes in addresses.items()
        }

    def close(self) -> None:
        for inbox in self.address.values():
            inbox.close()
