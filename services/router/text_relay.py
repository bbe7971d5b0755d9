"""One model's tokenizers, used as if they were one that never fails."""

import asyncio
import contextlib
from typing import Any

from ..common.errors import Failure, RequestError, unavailable
from ..protocol import grammar_pb2, tokenizer_pb2
from .absences import Absences
from .answer import Answer, Piece
from .tokenizer_link import CRASHES_BEFORE_TRIAL, TokenizerLink, TokenizerLost

_SECONDS_TO_NOTICE_A_LOSS = 0.05


class TextRelay:
    def __init__(self, patience: float) -> None:
        self.info: tokenizer_pb2.TokenizerInfo | None = None  # That of the last tokenizers that it had.
        self.text_rules = ""
        self.links: list[TokenizerLink] = []  # Those that take work.
        self._absences = Absences(patience)
        self._link_of: dict[int, TokenizerLink] = {}
        self._stranded: dict[Answer, Piece] = {}  # Tokens for which there is no tokenizer.
        self._settled = asyncio.Event()  # There is a tokenizer, or no more hope of one.
        self._trial = asyncio.Lock()
        self._token_bytes: tuple[str, grammar_pb2.TokenBytes] | None = None  # With the text rules that they are of.
        self._asking_for_token_bytes = asyncio.Lock()

    @property
    def given_up(self) -> bool:
        return self._absences.is_too_long(self.text_rules)

    def use(self, links: list[TokenizerLink]) -> None:
        self.links = links
        if links:
            self.info, self.text_rules = links[0].info, links[0].text_rules
        self._absences.note_present({link.text_rules for link in links})
        self._settle()
        stranded, self._stranded = self._stranded, {}
        for answer, piece in stranded.items():
            self.push(answer, piece)
        for answer_id, link in list(self._link_of.items()):
            if link not in links and (held := link.answers.get(answer_id)) and self._choose(held):
                self.move(held, link.drop(held))

    def overdue(self) -> list[Answer]:
        """Those that have waited too long for a tokenizer. Call it regularly."""
        self._settle()
        return [answer for answer in self._stranded if self._absences.is_too_long(answer.prompt.text_rules)]

    async def call(self, method: str, request: Any) -> Any:
        """A call that has outlived two tokenizers goes without the others that have, and fails if a third dies."""
        crashes: set[object] = set()
        while len(crashes) <= CRASHES_BEFORE_TRIAL:
            async with self._trial if len(crashes) == CRASHES_BEFORE_TRIAL else contextlib.nullcontext():
                while not self.links:
                    if self.given_up:
                        raise unavailable("no tokenizer is ready")
                    await self._settled.wait()
                try:
                    return await min(self.links, key=lambda link: link.load).call(method, request)
                except TokenizerLost as lost:
                    crashes |= {lost.crash} - {None}
                await asyncio.sleep(_SECONDS_TO_NOTICE_A_LOSS)
        raise RequestError("", "three tokenizers crashed or hung on this request", Failure.INTERNAL)

    async def token_bytes(self) -> grammar_pb2.TokenBytes:
        """The same object each time, for as long as the tokenizers' rules stay the same."""
        async with self._asking_for_token_bytes:
            if self._token_bytes is None or self._token_bytes[0] != self.text_rules:
                token_bytes = await self.call("GetSpellings", tokenizer_pb2.TokenBytesRequest())
                self._token_bytes = (self.text_rules, token_bytes)
            return self._token_bytes[1]

    def push(self, answer: Answer, piece: Piece) -> None:
        if link := self._link_of.get(answer.id):
            link.push(answer, piece)
        elif answer in self._stranded:
            self._stranded[answer].extend(piece)
        elif link := self._choose(answer):
            self._link_of[answer.id] = link
            link.push(answer, piece)
        else:
            self._stranded[answer] = piece

    def move(self, answer: Answer, textless: Piece | None) -> None:
        """Its tokenizer has let go of it."""
        del self._link_of[answer.id]
        if textless:
            self.push(answer, textless)

    def drop(self, answer: Answer) -> None:
        self._stranded.pop(answer, None)
        if link := self._link_of.pop(answer.id, None):
            link.drop(answer)

    def _choose(self, answer: Answer) -> TokenizerLink | None:
        able = [link for link in self.links if link.open and link.text_rules == answer.prompt.text_rules]
        return min(able, key=lambda link: link.load, default=None)

    def _settle(self) -> None:
        if self.links or self.given_up:
            self._settled.set()
        else:
            self._settled.clear()
