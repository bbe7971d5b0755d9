"""Carries one model's answers from the queue to a worker, through a tokenizer, and on to their clients."""

import math
import time

from ...common.errors import Failure, RequestError, internal, unavailable
from ...common.settings.router import RouterSettings
from ...protocol import worker_pb2
from ..peers.worker_link import WorkerLink
from ..records.answer import Answer
from ..records.delta import Delta
from ..records.logprobs import add_token_text
from ..records.requirement import ANY_WORKER, requirement, split_requirement
from ..telemetry.model_stats import ModelStats
from .adapters import AdapterDirectory
from .answer_queue import AnswerQueue
from .outages import Outages
from .placement import POLICIES
from .quarantine import CrashHistory, clear_if_advanced
from .tokenizer_pool import TokenizerPool
from .transfers import Transfers

_MAX_RETRY_AFTER_SECONDS = 30


class Dispatcher:
    """A live answer is queued, or on one worker, or paused, or has all its tokens and waits for their text.

    It enters by `submit`, goes to a worker in `dispatch`, gains tokens in `on_tokens`, and leaves by `release`.
    A crash, a drain, a slow client and the end of its prompt on a prefill worker all just put it back in the queue.
    """

    def __init__(self, info: worker_pb2.WorkerInfo, settings: RouterSettings) -> None:
        self.info = info  # From its workers. It is kept after the last one has gone.
        self.sources: set[str] = set()  # The MODEL arguments that its workers were started with.
        self.workers: list[WorkerLink] = []  # Those that are connected, even if they are draining.
        self.tokenizers = None if settings.skip_tokenizer_init else TokenizerPool(settings.failover_timeout)
        self.queue, self.adapters = AnswerQueue(), AdapterDirectory()
        self.paused: set[Answer] = set()  # Taken off their workers until their clients catch up.
        self.preparing = 0  # Answers that are admitted, but whose prompts are not tokenized yet.
        self.stats = ModelStats()
        self._settings, self._transfers = settings, Transfers(settings, POLICIES[settings.placement])
        self._crashes = CrashHistory()
        self._outages = Outages(settings.failover_timeout)

    @property
    def name(self) -> str:
        return self.info.model.names[0]

    @property
    def tasks(self) -> list[str]:
        return list(self.info.model.tasks) or ["generate"]  # A worker of an earlier release names none.

    @property
    def adapter_names(self) -> list[str]:
        """Those that a worker has, or had until lately."""
        return [name for name in self.adapters.names() if self.has_adapter(name)]

    @property
    def ready(self) -> bool:
        return bool(self._workers_for(ANY_WORKER)) and (self.tokenizers is None or self.ready_tokenizers > 0)

    @property
    def ready_tokenizers(self) -> int:
        return len(self.tokenizers.links) if self.tokenizers else 0

    @property
    def waiting(self) -> int:
        return len(self.queue) + self.preparing

    @property
    def given_up(self) -> bool:
        """Whether it has had no worker for longer than --failover-timeout."""
        return self._outages.has_timed_out(ANY_WORKER)

    def has_adapter(self, name: str) -> bool:
        digest = self.adapters.digest_of(name)
        return bool(digest) and not self._outages.has_timed_out(requirement(ANY_WORKER, digest))

    def check_room(self, priority: int) -> None:
        """Refuse a new request if the queue is full, and holds nothing less urgent that could make way for it.

        Room for one of its answers is enough, or a request with many would never find room.
        """
        room = self._settings.max_queued_requests + sum(worker.credit for worker in self._workers_for(ANY_WORKER))
        if self.waiting >= room and (self.preparing >= room or not self.queue.evictable_for(priority)):
            raise self._overloaded()

    def submit(self, answer: Answer) -> None:
        self.queue.add(answer)
        self.dispatch()
        is_overfull = len(self.queue) > self._settings.max_queued_requests
        if is_overfull and (evicted := self.queue.evictable_for(answer.priority)):
            self.fail(evicted, self._overloaded())

    def dispatch(self) -> None:
        """Send queued answers to workers, in order, for as long as the workers' credit lasts."""
        blocked_subqueues: set[str] = set()
        while answer := self.queue.first(blocked_subqueues):
            compatible = self._workers_for(answer.required_fingerprint)
            long_enough = _with_context_for(answer, compatible)
            if candidates := _with_room_for(answer, self._transfers.answering(long_enough)):
                self.queue.discard(answer)
                answer.telemetry.placed(self._transfers.send(answer, candidates, long_enough, self.workers).address)
            elif compatible and not long_enough:
                self.fail(answer, unavailable(f"no worker that is left has a context for {answer.length + 1} tokens"))
            else:
                blocked_subqueues.add(answer.required_fingerprint)

    def on_tokens(self, answer: Answer, delta: Delta) -> None:
        """Pass a worker's new tokens to a tokenizer, which delivers them with their text."""
        if answer.siblings:
            self._start_siblings(answer)
        if answer in self._transfers.decoders:
            self._leave_prefill(answer)
        if self.tokenizers and not answer.prompt.is_pooled:
            return self.tokenizers.push(answer, delta)
        add_token_text(delta.logprobs, None)
        if answer.deliver(delta):
            self.finish_or_pause(answer)

    def finish_or_pause(self, answer: Answer) -> None:
        """A paused answer holds nothing on a worker. It resumes like any other, mostly from the prefix cache."""
        if answer.finish_reason:
            self.release(answer)
        elif self._withdraw(answer):
            self.paused.add(answer)
            answer.when_read = self._resume

    def release(self, answer: Answer) -> None:
        """End an answer's work, wherever it has got to. Calling it twice does no harm."""
        self._withdraw(answer)
        self.paused.discard(answer)
        self._transfers.forget(answer)
        answer.when_read, answer.siblings = None, []
        if self.tokenizers:
            self.tokenizers.drop(answer)

    def fail(self, answer: Answer, error: RequestError) -> None:
        answer.fail(error)
        self.release(answer)

    def set_workers(self, workers: list[WorkerLink]) -> None:
        """Call it whenever a worker connects, starts to drain or goes."""
        self.workers = workers
        self.adapters.follow(workers)
        met = ((worker, each) for worker in workers for each in worker.requirements_met)
        self._outages.note_present({each for worker, each in met if worker.open or split_requirement(each)[0]})
        for worker in workers:
            if worker.leaving:
                self._drain(worker)
        if self._workers_for(ANY_WORKER):
            self._restart_unresumable()
        self.dispatch()

    def on_adapters_changed(self) -> None:
        self.set_workers(self.workers)

    def still_needs(self, leaving: WorkerLink) -> bool:
        """Whether this draining worker lends blocks, or a queued or paused answer could continue only on it."""
        required = {*self.queue.subqueues, *(answer.required_fingerprint for answer in self.paused)}
        return self._transfers.is_lending(leaving) or any(leaving in self._workers_for(each) for each in required)

    def on_worker_lost(self, address: str, answers: list[Answer], crashed: bool) -> None:
        guilty = self._crashes.judge(answers) if crashed else []
        for answer in answers:
            if answer in guilty:
                reason = f"workers crashed {answer.suspicion.crashes} times on this request, at last while it ran alone"
                self.fail(answer, internal(reason))
            else:
                self._requeue(answer, "crash" if crashed else "drain", address)

    def fail_overdue(self) -> None:
        """Fail the answers that have waited --failover-timeout for a worker or a tokenizer. Call it regularly."""
        waited = f"within {self._settings.failover_timeout:g} s"
        for fingerprint in [each for each in self.queue.subqueues if self._outages.has_timed_out(each)]:
            same, adapter = split_requirement(fingerprint)
            did = "with the same weights and kernels took over this answer" if same else "was ready"
            did = "had this request's adapter" if adapter and not same else did
            for answer in self.queue.subqueues[fingerprint].copy():
                self.fail(answer, unavailable(f"no worker {did} {waited}"))
        for answer in self.tokenizers.overdue() if self.tokenizers else ():
            self.fail(answer, unavailable(f"no tokenizer took over this answer {waited}"))

    def _workers_for(self, required: str) -> list[WorkerLink]:
        """A draining worker is offered only the answers that no other worker can take."""
        fingerprint, adapter = split_requirement(required)
        able = [worker for worker in self.workers if adapter in worker.held_adapters] if adapter else self.workers
        serving = [worker for worker in able if worker.open and fingerprint in (ANY_WORKER, worker.fingerprint)]
        return serving or [worker for worker in able if worker.fingerprint == fingerprint]

    def _drain(self, leaving: WorkerLink) -> None:
        """Move the answers that another worker can continue. The rest stay, and may yet finish where they are."""
        for answer in list(leaving.answers.values()):
            others = self._workers_for(answer.required_fingerprint)
            if able := [other for other in others if other.open and other.max_model_len >= answer.max_length]:
                leaving.cancel(answer)
                self._requeue(answer, "drain", leaving.address)
                if self._transfers.lender_for(answer, able[0], [leaving]):  # It may have to wait in the queue.
                    self._transfers.note_loan(answer, leaving)

    def _leave_prefill(self, answer: Answer) -> None:
        """It has its first token from a prefill worker. It stays there only if no other can go on with it."""
        prefiller = next((each for each in self.workers if answer.id in each.answers), None)
        able = _with_context_for(answer, self._workers_for(answer.required_fingerprint))
        if prefiller and any(each is not prefiller for each in self._transfers.answering(able)):
            prefiller.cancel(answer)
            self._transfers.hand_over(answer, prefiller)
            self._requeue(answer, "prefill", prefiller.address)
            self.dispatch()
        else:
            self._transfers.end_prefetch(answer)

    def _restart_unresumable(self) -> None:
        """No worker has the fingerprint that these need. If the client has seen nothing, any worker can start again."""
        begun = (each for each in self.queue.subqueues if split_requirement(each)[0])
        for fingerprint in [each for each in begun if not self._workers_for(each)]:
            for answer in [answer for answer in self.queue.subqueues[fingerprint] if not answer.is_shown]:
                self.release(answer)
                answer.telemetry.started_over()
                self.queue.add(answer.start_over())

    def _start_siblings(self, first: Answer) -> None:
        """The prompt's logprobs have arrived with its first answer, so its other answers can start."""
        siblings, first.siblings = first.siblings, []
        for answer in siblings:
            answer.prompt_logprobs, answer.fingerprint = first.prompt_logprobs, first.fingerprint
            if answer.length < answer.max_length:
                self.queue.add(answer)
            else:  # The request asked only for the prompt's logprobs.
                answer.deliver(Delta(finish_reason="length"))
        self.dispatch()

    def _withdraw(self, answer: Answer) -> bool:
        """Take it off its worker or out of the queue. Return whether it was in either."""
        self._transfers.end_prefetch(answer)
        return any(worker.cancel(answer) for worker in self.workers) or self.queue.discard(answer)

    def _requeue(self, answer: Answer, cause: str, worker: str) -> None:
        self._transfers.end_prefetch(answer)
        clear_if_advanced(answer)
        answer.suspicion.is_quarantined = False
        answer.telemetry.moved(cause, worker)
        self.queue.add(answer)

    def _resume(self, answer: Answer) -> None:
        self.paused.discard(answer)
        self._requeue(answer, "slow_reader", "")
        self.dispatch()

    def _overloaded(self) -> RequestError:
        """The time to retry is how long the first in the queue has waited, which is about how long the queue takes."""
        first = self.queue.first()
        waited = time.monotonic() - first.telemetry.arrived_at if first else 0
        seconds = min(max(1, math.ceil(waited)), _MAX_RETRY_AFTER_SECONDS)
        reason = f"the queue of {self._settings.max_queued_requests} requests is full; try again in {seconds} s"
        return RequestError("", reason, Failure.OVERLOADED, seconds)


def _with_context_for(answer: Answer, workers: list[WorkerLink]) -> list[WorkerLink]:
    """Workers with a shorter context may have come since admission. If only those are left, the answer is cut short."""
    for_all_of_it = [worker for worker in workers if worker.max_model_len >= answer.max_length]
    return for_all_of_it or [worker for worker in workers if worker.max_model_len > answer.length]


def _with_room_for(answer: Answer, workers: list[WorkerLink]) -> list[WorkerLink]:
    """Those with credit, or else those that would preempt a less urgent request."""
    with_credit = [worker for worker in workers if worker.credit]
    return with_credit or [worker for worker in workers if worker.would_preempt_for(answer)]
