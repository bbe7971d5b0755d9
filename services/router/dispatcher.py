"""Carries each answer from the queue to a worker, through a tokenizer, and to its reader."""

import asyncio
from collections import OrderedDict

from ..common.errors import Failure, RequestError, unavailable
from ..common.reporter import Reporter
from ..common.settings import PeerSettings
from ..protocol import tokenizer_pb2, worker_pb2
from .agreement import check_tokenizers_agree, check_workers_agree
from .answer import Answer, Piece
from .tokenizer_link import TokenizerLink
from .worker_link import WorkerLink


class Dispatcher:
    def __init__(self, peers: PeerSettings, max_queued: int, reporter: Reporter) -> None:
        self.changed = asyncio.Event()  # Set when a worker or a tokenizer comes or goes.
        self._workers = [WorkerLink(a, reporter, self._on_change, self) for a in dict.fromkeys(peers.worker_address)]
        self._tokenizers = [
            TokenizerLink(a, reporter, self._on_change, self) for a in dict.fromkeys(peers.tokenizer_address)
        ]
        self.has_tokenizer = bool(self._tokenizers)
        self._max_queued, self._reporter = max_queued, reporter
        self._queue: OrderedDict[int, Answer] = OrderedDict()
        self._tokenizer_of: dict[int, TokenizerLink] = {}

    async def run(self) -> None:
        await asyncio.gather(*(link.run() for link in (*self._workers, *self._tokenizers)))

    @property
    def ready(self) -> bool:
        return all(any(link.connected for link in links) for links in (self._workers, self._tokenizers) if links)

    def worker_info(self) -> worker_pb2.WorkerInfo:
        for link in self._workers:
            if link.connected:
                return link.info
        raise unavailable("no worker is ready")

    def tokenizer(self) -> TokenizerLink:
        """The least busy one."""
        if connected := [link for link in self._tokenizers if link.connected]:
            return min(connected, key=lambda link: len(link.answers))
        raise unavailable("no tokenizer is ready")

    def check_room(self, ahead: int) -> None:
        """Refuse a new request if the queue would overflow, counting `ahead` others that are on their way to it."""
        if len(self._queue) + ahead >= self._max_queued + sum(link.credit for link in self._workers):
            reason = f"the queue of {self._max_queued} requests is full; try again shortly"
            raise RequestError("", reason, Failure.OVERLOADED)

    def submit(self, answer: Answer) -> None:
        self._queue[answer.id] = answer
        self.on_credit()

    def release(self, answer: Answer) -> None:
        """End an answer's work, wherever it has got to. It does no harm to do so twice."""
        self._queue.pop(answer.id, None)
        for worker in self._workers:
            worker.cancel(answer)
        if tokenizer := self._tokenizer_of.pop(answer.id, None):
            tokenizer.drop(answer)

    def check_worker(self, address: str, info: worker_pb2.WorkerInfo) -> None:
        others = [link for link in self._workers if link.connected]
        for other in others:
            check_workers_agree(info, other.info)
        if unlike := [link.address for link in others if link.info.model.fingerprint != info.model.fingerprint]:
            self._reporter.notice(
                f"The worker at {address} has another fingerprint than the one at {unlike[0]}: their weights, types "
                "or kernels differ. Both are used, so the same request may get different tokens."
            )

    def check_tokenizer(self, info: tokenizer_pb2.TokenizerInfo) -> None:
        for other in (link.info for link in self._tokenizers if link.connected):
            check_tokenizers_agree(info, other)

    def on_credit(self) -> None:
        while self._queue and (willing := [link for link in self._workers if link.credit]):
            min(willing, key=lambda link: len(link.answers)).send(self._queue.popitem(last=False)[1])

    def on_tokens(self, answer: Answer, piece: Piece) -> None:
        if not self.has_tokenizer:
            for logprob in piece.each_logprob():
                logprob.token = f"token_id:{logprob.token_id}"
            return self.on_text(answer, piece)
        try:
            if answer.id not in self._tokenizer_of:
                self._tokenizer_of[answer.id] = self.tokenizer()
        except RequestError as error:
            self.on_failure(answer, error)
        else:
            self._tokenizer_of[answer.id].push(answer, piece)

    def on_text(self, answer: Answer, piece: Piece) -> None:
        answer.deliver(piece)
        if piece.finish_reason:
            self.release(answer)

    def on_failure(self, answer: Answer, error: RequestError) -> None:
        answer.fail(error)
        self.release(answer)

    def _on_change(self) -> None:
        self.changed.set()
        if not any(link.connected for link in self._workers):
            for answer in list(self._queue.values()):
                self.on_failure(answer, unavailable("the last worker was lost"))
