"""What is left of the credit that one worker has granted this router."""

from collections import deque

from ...protocol import worker_pb2


class CreditBalance:
    """A credit is so many sequences and KV cache blocks. Each grant replaces the last. It lasts for one stream."""

    def __init__(self) -> None:
        self.unacknowledged: deque[int] = deque()  # The blocks of each request that the last grant did not count.
        self._sent = 0  # How many requests the stream has carried.
        self._sequences = self._blocks = 0
        self._yields_below: int | None = None

    @property
    def requests(self) -> int:
        """How many more may be sent, at most."""
        return max(0, self._sequences) if self._blocks > 0 else 0

    def may_preempt(self, priority: int) -> bool:
        """Whether a request may be sent without credit, because it is more urgent than one that the worker holds."""
        return self._yields_below is not None and priority < self._yields_below and not self.unacknowledged

    def spend(self, blocks: int) -> None:
        """For one request."""
        self.unacknowledged.append(blocks)
        self._sent, self._sequences, self._blocks = self._sent + 1, self._sequences - 1, self._blocks - blocks

    def renew(self, grant: worker_pb2.Credit) -> None:
        """Requests that were still on their way when the worker made the grant are taken off it."""
        while len(self.unacknowledged) > self._sent - grant.received:
            self.unacknowledged.popleft()
        self._sequences = grant.sequences - len(self.unacknowledged)
        self._blocks = grant.blocks - sum(self.unacknowledged)
        self._yields_below = grant.yields_below if grant.HasField("yields_below") else None
