"""Decides when a worker fetches a prefix from another, and when a prefill worker computes one for it."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...common.settings.router import RouterSettings
from ..peers.worker_link import WorkerLink
from ..records.answer import Answer
from .placement import cached_tokens

PREFILL, DECODE = "prefill", "decode"

_USUAL_FETCH_RATE = 500e6  # In bytes a second for each rank, until a worker has timed a fetch.
_FETCH_LATENCY = 0.05  # In seconds. A parcel waits for a step on both workers.
_SECONDS_TO_HAND_OVER = 60  # A worker that is leaving stays for so long to lend an answer's blocks.

Choose = Callable[[Answer, Sequence[WorkerLink]], WorkerLink]


class _Handover(NamedTuple):
    prefiller: WorkerLink
    decoder: WorkerLink


class Transfers:
    """The transfers between one model's workers. A prefiller computes a prompt, and a decoder goes on from there."""

    def __init__(self, settings: RouterSettings, choose: Choose) -> None:
        self._mode, self._threshold, self._choose = settings.kv_transfer, settings.prefill_threshold, choose
        self.decoders: dict[Answer, WorkerLink] = {}  # For each on a prefill worker: the one that fetches its blocks.
        self._handovers: dict[Answer, _Handover] = {}  # For each that has left one, and is queued.
        self._loans: dict[Answer, tuple[WorkerLink, int, float]] = {}  # A lender, the answer's length then, and when.

    def answering(self, workers: list[WorkerLink]) -> list[WorkerLink]:
        """A prefill worker is kept for prompts only while some other worker can use its blocks."""
        if self._mode == "never" or not any(each.info.role == PREFILL for each in workers):
            return workers
        formats = {each.info.block_format for each in workers if each.info.role != PREFILL} - {""}
        return [each for each in workers if each.info.role != PREFILL or each.info.block_format not in formats]

    def send(
        self, answer: Answer, candidates: list[WorkerLink], able: list[WorkerLink], everyone: list[WorkerLink]
    ) -> WorkerLink:
        """Send it to one of `candidates`, or first to another of `able` for its prompt. Return the one that has it."""
        prefiller, decoder = self._handovers.pop(answer, (None, None))
        worker = decoder if decoder and decoder in candidates else self._choose(answer, candidates)
        # The index may not show a prefill worker's last step yet.
        has_prefilled = prefiller and prefiller.connected and _can_lend(prefiller, worker)
        lender = prefiller if has_prefilled else self.lender_for(answer, worker, everyone)
        if not prefiller and (prefillers := self._prefillers_for(answer, worker, lender, able)):
            decoder, worker = worker, self._choose(answer, prefillers)
            lender = self.lender_for(answer, worker, everyone)
            if answer.max_length - answer.length > 1:
                self.decoders[answer] = decoder
                decoder.prefetch(answer, worker)
        worker.send(answer, lender)
        if lender:
            self.note_loan(answer, lender)
        return worker

    def hand_over(self, answer: Answer, prefiller: WorkerLink) -> None:
        """It has left that worker with its first token, and is about to be queued."""
        self._handovers[answer] = _Handover(prefiller, self.decoders[answer])
        self.note_loan(answer, prefiller)

    def lender_for(self, answer: Answer, borrower: WorkerLink, workers: Sequence[WorkerLink]) -> WorkerLink | None:
        """The worker with the most of its prefix, if fetching from there should be quicker than computing."""
        if self._mode == "never" or not (others := [each for each in workers if _can_lend(each, borrower)]):
            return None
        hits = {each: cached_tokens(answer, each) for each in others}
        lender = max(others, key=lambda each: (hits[each], -each.requests))
        if not hits[lender] or (gain := hits[lender] - cached_tokens(answer, borrower)) <= 0:
            return None
        size = gain * borrower.info.bytes_per_token + borrower.info.bytes_per_prefix
        to_fetch = _FETCH_LATENCY + size / (borrower.load.fetch_rate or _USUAL_FETCH_RATE)
        rate = borrower.load.prefill_rate or lender.load.prefill_rate
        return lender if self._mode == "always" or to_fetch * rate < gain else None

    def note_loan(self, answer: Answer, lender: WorkerLink) -> None:
        self._loans[answer] = lender, answer.length, time.monotonic()

    def is_lending(self, worker: WorkerLink) -> bool:
        """Whether some answer may still be waiting for its blocks."""
        earliest = time.monotonic() - _SECONDS_TO_HAND_OVER
        loans = self._loans.items()
        return any(own is worker and each.length == length and at > earliest for each, (own, length, at) in loans)

    def end_prefetch(self, answer: Answer) -> None:
        if decoder := self.decoders.pop(answer, None):
            decoder.end_prefetch(answer)

    def forget(self, answer: Answer) -> None:
        self.end_prefetch(answer)
        self._loans.pop(answer, None)
        self._handovers.pop(answer, None)

    def _prefillers_for(
        self, answer: Answer, decoder: WorkerLink, lender: WorkerLink | None, able: list[WorkerLink]
    ) -> list[WorkerLink]:
        """If they are all full, it is quicker for the decoder to compute the prompt than to wait."""
        if self._mode == "never" or decoder.info.role == PREFILL or answer.suspicion.group:
            return []
        others = [each for each in able if each.open and _can_lend(each, decoder)]
        fit = [each for each in others if each.info.role == PREFILL]
        if not fit and decoder.info.role == DECODE:
            fit = [each for each in others if each.info.role != DECODE]
        is_long = bool(fit) and answer.length - cached_tokens(answer, lender or decoder) >= self._threshold
        return [each for each in fit if each.credit] if is_long else []


def _can_lend(lender: WorkerLink, borrower: WorkerLink) -> bool:
    return lender is not borrower and lender.info.block_format == borrower.info.block_format != ""
