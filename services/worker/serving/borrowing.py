"""Where a request waits for its prefix to come from another worker, while the others run."""

from collections.abc import Callable
from concurrent.futures import Future

from ...common.requests.block_hashes import extend_hashes
from ...protocol import worker_pb2
from ..cache.manager import CacheManager
from ..cache.spec import BLOCK_SIZE
from ..engine.sequence import Sequence
from ..transfer.fetcher import Fetcher
from .streams import RouterStream


class Borrower:
    """Belongs to the step loop, to which `call_soon` hands a call."""

    def __init__(
        self, fetcher: Fetcher | None, cache: CacheManager, call_soon: Callable[[Callable[[], None]], None]
    ) -> None:
        self.fetcher, self._cache, self._call_soon = fetcher, cache, call_soon
        self.waiting: dict[Sequence, Future[None]] = {}

    def begin(self, sequence: Sequence, lender: worker_pb2.Lender, then: Callable[[Sequence], None]) -> None:
        if not (self.fetcher and lender.address):
            return then(sequence)

        def go_on() -> None:
            if self.waiting.pop(sequence, None):
                then(sequence)

        self._cache.refresh(hashes := self._cache.reusable_hashes(sequence))
        self.waiting[sequence] = fetch = self.fetcher.fetch(hashes, lender)
        fetch.add_done_callback(lambda _: self._call_soon(go_on))

    def cancel(self, sequence: Sequence) -> bool:
        """Return whether it was here."""
        if fetch := self.waiting.pop(sequence, None):
            fetch.cancel()
        return bool(fetch)

    def prefetch(self, stream: RouterStream, request: worker_pb2.WorkRequest) -> None:
        self.end_prefetch(stream, request.id)
        if self.fetcher:
            tokens, hashes = [*request.prompt_ids, *request.generated_ids], list[bytes]()
            blocks = len(tokens) // BLOCK_SIZE
            extend_hashes(hashes, tokens, blocks, BLOCK_SIZE, request.cache_salt, request.image_places)
            self._cache.refresh(hashes)
            stream.prefetches[request.id] = self.fetcher.follow(hashes, request.lender)

    @staticmethod
    def end_prefetch(stream: RouterStream, request_id: int) -> None:
        if prefetch := stream.prefetches.pop(request_id, None):
            prefetch.cancel()
