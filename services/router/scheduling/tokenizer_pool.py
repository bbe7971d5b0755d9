"""One model's tokenizers, used as if they were one that never fails."""

import asyncio
import contextlib
from typing import Any

from ...common.errors import internal, unavailable
from ...protocol import grammar_pb2, tokenizer_pb2
from ..peers.tokenizer_link import CRASHES_BEFORE_QUARANTINE, TokenizerLink, TokenizerLost
from ..records.answer import Answer
from ..records.delta import Delta
from .outages import Outages

_SECONDS_TO_NOTICE_A_LOSS = 0.05


class TokenizerPool:
    def __init__(self, failover_timeout: float) -> None:
        self.info: tokenizer_pb2.TokenizerInfo | None = None  # It is kept after the last tokenizer has gone.
        self.decoding_fingerprint = ""
        self.links: list[TokenizerLink] = []  # Those that take work.
        self._outages = Outages(failover_timeout)
        self._link_of: dict[int, TokenizerLink] = {}
        self._stranded: dict[Answer, Delta] = {}  # Tokens that wait because no tokenizer can decode them.
        self._wait_is_over = asyncio.Event()  # Set while there is a tokenizer, or the wait for one has timed out.
        self._quarantine = asyncio.Lock()
        self._token_bytes: tuple[str, grammar_pb2.TokenBytes] | None = None  # With their decoding fingerprint.
        self._asking_for_token_bytes = asyncio.Lock()

    @property
    def given_up(self) -> bool:
        return self._outages.has_timed_out(self.decoding_fingerprint)

    def set_links(self, links: list[TokenizerLink]) -> None:
        self.links = links
        if links:
            self.info, self.decoding_fingerprint = links[0].info, links[0].decoding_fingerprint
        self._outages.note_present({link.decoding_fingerprint for link in links})
        self._update_waiters()
        stranded, self._stranded = self._stranded, {}
        for answer, delta in stranded.items():
            self.push(answer, delta)
        for answer_id, link in list(self._link_of.items()):
            if link not in links and (held := link.answers.get(answer_id)) and self._choose(held):
                self.move(held, link.drop(held))

    def overdue(self) -> list[Answer]:
        """The answers that have waited too long for a tokenizer. Call it regularly."""
        self._update_waiters()
        return [answer for answer in self._stranded if self._outages.has_timed_out(answer.prompt.decoding_fingerprint)]

    async def call(self, method: str, request: Any) -> Any:
        """Make a unary call to the least loaded tokenizer, and repeat it on another if that one is lost.

        A call that two crashes have cut off is a suspect. Suspects run one at a time, and fail at a third crash.
        """
        crashes: set[object] = set()
        while len(crashes) <= CRASHES_BEFORE_QUARANTINE:
            async with self._quarantine if len(crashes) == CRASHES_BEFORE_QUARANTINE else contextlib.nullcontext():
                while not self.links:
                    if self.given_up:
                        raise unavailable("no tokenizer is ready")
                    await self._wait_is_over.wait()
                try:
                    return await min(self.links, key=lambda link: link.load).call(method, request)
                except TokenizerLost as lost:
                    if lost.crash is not None:
                        crashes.add(lost.crash)
                await asyncio.sleep(_SECONDS_TO_NOTICE_A_LOSS)
        raise internal("three tokenizers crashed or hung on this request")

    async def token_bytes(self) -> grammar_pb2.TokenBytes:
        """The bytes of every token. It is the same object each time, until the decoding fingerprint changes."""
        async with self._asking_for_token_bytes:
            if self._token_bytes is None or self._token_bytes[0] != self.decoding_fingerprint:
                token_bytes = await self.call("GetSpellings", tokenizer_pb2.TokenBytesRequest())
                self._token_bytes = (self.decoding_fingerprint, token_bytes)
            return self._token_bytes[1]

    def push(self, answer: Answer, delta: Delta) -> None:
        """Have a delta detokenized and delivered. An answer stays with one tokenizer, which holds its state."""
        if link := self._link_of.get(answer.id):
            link.push(answer, delta)
        elif answer in self._stranded:
            self._stranded[answer].extend(delta)
        elif link := self._choose(answer):
            self._link_of[answer.id] = link
            link.push(answer, delta)
        else:
            self._stranded[answer] = delta

    def move(self, answer: Answer, undecoded: Delta | None) -> None:
        """Find another tokenizer for an answer that its own has given back, with any tokens that got no text."""
        del self._link_of[answer.id]
        if undecoded:
            self.push(answer, undecoded)

    def drop(self, answer: Answer) -> None:
        self._stranded.pop(answer, None)
        if link := self._link_of.pop(answer.id, None):
            link.drop(answer)

    def _choose(self, answer: Answer) -> TokenizerLink | None:
        compatible = [
            link for link in self.links if link.open and link.decoding_fingerprint == answer.prompt.decoding_fingerprint
        ]
        return min(compatible, key=lambda link: link.load, default=None)

    def _update_waiters(self) -> None:
        if self.links or self.given_up:
            self._wait_is_over.set()
        else:
            self._wait_is_over.clear()
