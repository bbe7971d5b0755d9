"""Carries one model's answers from the queue to a worker, through a tokenizer, and to their readers."""

import math
import time

from ..common.errors import Failure, RequestError, unavailable
from ..common.settings.router import RouterSettings
from ..protocol import worker_pb2
from .absences import Absences
from .answer import Answer, Piece
from .answer_queue import AnswerQueue
from .logprobs import spell
from .meters import Meters
from .placement import POLICIES
from .suspects import CrashHistory, acquit_if_further
from .text_relay import TextRelay
from .worker_link import WorkerLink

_LONGEST_RETRY_AFTER = 30


class Dispatcher:
    """A live answer is queued, or on one worker, or paused, or has all its tokens and waits for their text."""

    def __init__(self, info: worker_pb2.WorkerInfo, settings: RouterSettings) -> None:
        self.info = info  # That of the last workers that it had.
        self.sources: set[str] = set()
        self.workers: list[WorkerLink] = []  # Those that are connected, even if they are leaving.
        self.text = None if settings.skip_tokenizer_init else TextRelay(settings.failover_timeout)
        self.queue = AnswerQueue()
        self.paused: set[Answer] = set()
        self.preparing = 0  # Answers on their way to the queue.
        self.meters = Meters()
        self._settings, self._choose = settings, POLICIES[settings.placement]
        self._crashes = CrashHistory()
        self._absences = Absences(settings.failover_timeout)

    @property
    def name(self) -> str:
        return self.info.model.names[0]

    @property
    def ready(self) -> bool:
        return bool(self._able("")) and (self.text is None or bool(self.text.links))

    @property
    def waiting(self) -> int:
        return len(self.queue) + self.preparing

    @property
    def given_up(self) -> bool:
        return self._absences.is_too_long("")

    def use(self, workers: list[WorkerLink]) -> None:
        """A leaving worker keeps the answers that no other could go on with: they may yet finish there."""
        self.workers = workers
        self._absences.note_present({worker.fingerprint for worker in workers} | {"" for each in workers if each.open})
        for worker in workers:
            for answer in list(worker.answers.values()) if worker.leaving else ():
                if any(each.open and each.context >= answer.max_length for each in self._able(answer.needs)):
                    worker.cancel(answer)
                    self._requeue(answer, "drain", worker.address)
        if self._able(""):
            self._start_orphans_over()
        self.on_credit()

    def needs(self, leaving: WorkerLink) -> bool:
        """Whether an answer that is queued or paused could go on nowhere else."""
        kind = leaving.fingerprint
        is_wanted = kind in self.queue.lanes or any(answer.needs == kind for answer in self.paused)
        return is_wanted and leaving in self._able(kind)

    def fail_overdue(self) -> None:
        """Call it regularly."""
        waited = f"within {self._settings.failover_timeout:g} s"
        for needs in [needs for needs in self.queue.lanes if self._absences.is_too_long(needs)]:
            which = "with the same weights and kernels took over this answer" if needs else "was ready"
            for answer in self.queue.lanes[needs].copy():
                self.fail(answer, unavailable(f"no worker {which} {waited}"))
        for answer in self.text.overdue() if self.text else ():
            self.fail(answer, unavailable(f"no tokenizer took over this answer {waited}"))

    def check_room(self, priority: int) -> None:
        """Refuse a new request if the queue is full, and holds none that is less urgent.

        Room for one of its answers is enough, or a request with many would never find room.
        """
        room = self._settings.max_queued_requests + sum(worker.credit for worker in self._able(""))
        if self.waiting >= room and (self.preparing >= room or not self.queue.least_urgent(than=priority)):
            raise self._overloaded()

    def submit(self, answer: Answer) -> None:
        self.queue.add(answer)
        self.on_credit()
        is_full = len(self.queue) > self._settings.max_queued_requests
        if is_full and (last := self.queue.least_urgent(than=answer.rank[0])):
            self.fail(last, self._overloaded())

    def release(self, answer: Answer) -> None:
        """End an answer's work, wherever it has got to. It does no harm to do so twice."""
        self._withdraw(answer)
        self.paused.discard(answer)
        answer.when_read, answer.followers = None, []
        if self.text:
            self.text.drop(answer)

    def fail(self, answer: Answer, error: RequestError) -> None:
        answer.fail(error)
        self.release(answer)

    def on_credit(self) -> None:
        blocked: set[str] = set()
        while answer := self.queue.first(but_for=blocked):
            able = self._able(answer.needs)
            # It may have been admitted before a worker with a shorter context came.
            fit = [each for each in able if each.context >= answer.max_length]
            fit = fit or [each for each in able if each.context > answer.length]
            if willing := [each for each in fit if each.credit] or [each for each in fit if each.yields_to(answer)]:
                self.queue.discard(answer)
                worker = self._choose(answer, willing)
                worker.send(answer)
                answer.observation.placed(worker.address)
            elif able and not fit:
                self.fail(answer, unavailable(f"no worker that is left has a context for {answer.length + 1} tokens"))
            else:
                blocked.add(answer.needs)

    def on_tokens(self, answer: Answer, piece: Piece) -> None:
        if answer.followers:
            self._start_followers(answer)
        if self.text:
            return self.text.push(answer, piece)
        spell(piece.logprobs, None)
        if answer.deliver(piece):
            self.on_enough(answer)

    def on_enough(self, answer: Answer) -> None:
        """A paused answer holds nothing on a worker. It resumes like any other, mostly from the prefix cache."""
        if answer.finish_reason:
            self.release(answer)
        elif self._withdraw(answer):
            self.paused.add(answer)
            answer.when_read = self._resume

    def on_worker_lost(self, address: str, answers: list[Answer], crashed: bool) -> None:
        guilty = self._crashes.judge(answers) if crashed else []
        for answer in answers:
            if answer in guilty:
                reason = f"workers crashed {answer.suspicion.crashes} times on this request, at last while it ran alone"
                self.fail(answer, RequestError("", reason, Failure.INTERNAL))
            else:
                self._requeue(answer, "crash" if crashed else "drain", address)

    def _able(self, needs: str) -> list[WorkerLink]:
        """A leaving worker takes only what no other can."""
        able = [worker for worker in self.workers if worker.open and needs in ("", worker.fingerprint)]
        return able or [worker for worker in self.workers if worker.fingerprint == needs]

    def _start_orphans_over(self) -> None:
        """No worker can go on with these. Where the client has seen nothing, any can make another answer."""
        for needs in [needs for needs in self.queue.lanes if not self._able(needs)]:
            for answer in [answer for answer in self.queue.lanes[needs] if not answer.is_shown]:
                self.release(answer)
                answer.observation.started_over()
                self.queue.add(answer.start_over())

    def _start_followers(self, first: Answer) -> None:
        followers, first.followers = first.followers, []
        for answer in followers:
            answer.prompt_logprobs, answer.fingerprint = first.prompt_logprobs, first.fingerprint
            if answer.length < answer.max_length:
                self.queue.add(answer)
            else:  # Only the scores were asked for.
                answer.deliver(Piece(finish_reason="length"))
        self.on_credit()

    def _withdraw(self, answer: Answer) -> bool:
        return any(worker.cancel(answer) for worker in self.workers) or self.queue.discard(answer)

    def _requeue(self, answer: Answer, cause: str, worker: str) -> None:
        acquit_if_further(answer)
        answer.suspicion.is_quarantined = False
        answer.observation.moved(cause, worker)
        self.queue.add(answer)

    def _resume(self, answer: Answer) -> None:
        self.paused.discard(answer)
        self._requeue(answer, "slow_reader", "")
        self.on_credit()

    def _overloaded(self) -> RequestError:
        """The time to retry is how long the queue's first has waited, which is about how long the queue is."""
        first = self.queue.first()
        waited = time.monotonic() - first.observation.arrived_at if first else 0
        seconds = min(max(1, math.ceil(waited)), _LONGEST_RETRY_AFTER)
        reason = f"the queue of {self._settings.max_queued_requests} requests is full; try again in {seconds} s"
        return RequestError("", reason, Failure.OVERLOADED, seconds)
