"""The link between ranks that are threads of one process."""

from collections.abc import Mapping, Sequence

from .channel import Channel, Identity, Mailbox, MailboxChannel


class InProcessPort:
    """Its address is its inboxes themselves, so it cannot leave the process."""

    def __init__(self, identity: Identity, peers: Sequence[int]) -> None:
        self._rank = identity.rank
        self.address = {peer: Mailbox() for peer in peers}

    def connect(
        self, addresses: Mapping[int, Mapping[int, Mailbox]], timeout_s: float
    ) -> dict[int, Channel]:
        return {
            peer: MailboxChannel(inboxes[self._rank], self.address[peer])
            for peer, inboxes in addresses.items()
        }

    def close(self) -> None:
        for inbox in self.address.values():
            inbox.close()
