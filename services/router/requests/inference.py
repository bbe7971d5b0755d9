"""The calls behind both APIs. To follow a request through the router, start at `Inference.generate`."""

import asyncio
import contextlib
import itertools
import random
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence

from ...common.errors import Failure, RequestError, unavailable
from ...common.requests import limits
from ...common.settings.router import RouterSettings
from ...protocol import inference_pb2, tokenizer_pb2
from ..records.memory import MemoryBudget, Reservation
from ..records.prompt import Prompt
from ..records.request import RequestRecord
from ..scheduling.fleet import Fleet
from ..scheduling.status import describe_fleet
from ..telemetry.request_telemetry import RequestTelemetry, Telemetry
from .media.images import Images
from .preparation import Preparation
from .served_model import ServedModel
from .size import size_of
from .validation import check_input, check_request

_SHUTTING_DOWN = "this router is shutting down"
_BYTES_PER_ANSWER, _BYTES_PER_TOKEN = 2048, 4


class Inference:
    def __init__(self, fleet: Fleet, telemetry: Telemetry, settings: RouterSettings) -> None:
        self.memory = MemoryBudget(limits.MAX_HELD_BYTES)
        self._fleet, self.telemetry, self._images = fleet, telemetry, Images(settings, self.memory)
        self._obeys_priority = settings.scheduling_policy == "priority"
        self._tokenizer_calls, self._max_tokenizer_calls = 0, settings.max_queued_requests
        self._ids = itertools.count(1)
        self._seeds = random.SystemRandom() if settings.seed is None else random.Random(str(settings.seed))
        self._live: set[RequestRecord] = set()  # A record has no answers while its prompts are being prepared.
        self._preparing: set[asyncio.Timeout] = set()  # Each can end a request's wait for its images and tokens.
        self._closing, self._cut_off, self._closed = False, False, asyncio.Event()

    @property
    def ready(self) -> bool:
        return not self._closing and any(model.ready for model in self._fleet.models.values())

    def check_ready(self) -> None:
        if not self.ready:
            has_worker = any(worker.open for worker in self._fleet.workers.links.values())
            lacking = f"no {'tokenizer' if has_worker else 'worker'} is ready"
            raise unavailable(_SHUTTING_DOWN if self._closing else lacking)

    async def close(self, seconds: float) -> None:
        """Take no more requests, and wait for those under way. Any that take longer than `seconds` get an error."""
        self._closing = True
        self._fleet.changed.set()
        if self._live:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closed.wait(), seconds)
        self._cut_off = True
        for limit in self._preparing:
            if not limit.expired():
                limit.reschedule(0)
        for record in self._live:
            self._fail(record, unavailable(_SHUTTING_DOWN))

    def status(self) -> inference_pb2.GetStatusResponse:
        return describe_fleet(self._fleet, self.ready)

    def models(self) -> list[inference_pb2.GetModelInfoResponse]:
        served = self._fleet.served()
        usable = [each for each in served if not (each.tokenizers and each.tokenizers.given_up)] or served
        return [ServedModel.of(each).describe() for each in usable]

    def model_info(self, name: str) -> inference_pb2.GetModelInfoResponse:
        return self._find(name).describe()

    async def tokenize(self, request: inference_pb2.TokenizeRequest) -> list[int]:
        model = self._find(request.model)
        check_input(request, ("prompt", "messages"))
        model.require_tokenizers("Tokenize")
        with self._tokenizer_call(_held_bytes(request)):
            encoding = tokenizer_pb2.EncodeRequest(input=request, max_tokens=model.tokenize_limit, only_ids=True)
            async with self._images.loaded(encoding.input.messages, model.max_images):
                return list((await model.encode(encoding)).token_ids)

    def require_tokenizer(self, name: str, field: str) -> None:
        """Refuse a field that needs a tokenizer, if there is none."""
        self._find(name).require_tokenizers(field)

    async def token_bytes(self, name: str) -> Sequence[bytes]:
        return (await self._find(name).require_tokenizers("Tokenize").token_bytes()).tokens

    async def detokenize(self, request: inference_pb2.DetokenizeRequest) -> str:
        model = self._find(request.model)
        tokenizers = model.require_tokenizers("Detokenize")
        limits.check_count("token_ids", request.token_ids, model.tokenize_limit)
        limits.check_token_ids("token_ids", request.token_ids, model.vocab_size)
        with self._tokenizer_call(2 * _BYTES_PER_TOKEN * len(request.token_ids)):
            return str((await tokenizers.call("Decode", request)).text)

    @contextlib.asynccontextmanager
    async def generate(
        self,
        requests: Sequence[inference_pb2.GenerateRequest],
        request_id: str,
        headers: Mapping[str, str],
        default_max_tokens: int | None = None,
        seconds: float | None = None,
    ) -> AsyncIterator[RequestRecord]:
        """Admit a request and queue its answers. The caller then reads them from the record's `deltas`.

        The first of `requests` has the settings, and each of the others only one more prompt. If any is refused,
        entering the block raises. Leaving it, for whatever reason, cancels the answers that have not finished.
        `seconds` is the request's timeout.
        """
        telemetry = RequestTelemetry(self.telemetry, request_id, bool(requests[0].messages), headers)
        record = RequestRecord(telemetry, Reservation(self.memory))
        loop, timer = asyncio.get_running_loop(), None
        deadline = None if seconds is None else loop.time() + seconds
        self._live.add(record)
        try:
            await self._admit(requests, record, default_max_tokens, deadline)
            if deadline is not None:
                timer = loop.call_at(deadline, self._fail, record, _timed_out())
            yield record
        except RequestError as error:
            record.note_failure(error)
            raise
        finally:
            if timer:
                timer.cancel()
            for answer in record.answers:
                self._fleet.models[answer.prompt.model].release(answer)
            record.reservation.release()
            record.end()
            self._live.remove(record)
            if self._closing and not self._live:
                self._closed.set()

    @contextlib.contextmanager
    def _tokenizer_call(self, size: int) -> Iterator[None]:
        """Admit a call that needs only a tokenizer. Such calls have their own queue, of --max-queued-requests."""
        if self._closing:
            raise unavailable(_SHUTTING_DOWN)
        if self._tokenizer_calls >= self._max_tokenizer_calls:
            reason = f"{self._max_tokenizer_calls} calls already wait for a tokenizer; try again in 1 s"
            raise RequestError("", reason, Failure.OVERLOADED, retry_after=1)
        (reservation := Reservation(self.memory)).grow(size)
        self._tokenizer_calls += 1
        try:
            yield
        finally:
            self._tokenizer_calls -= 1
            reservation.release()

    def _find(self, name: str) -> ServedModel:
        return ServedModel.of(self._fleet.find(name))

    def _fail(self, record: RequestRecord, error: RequestError) -> None:
        for answer in record.answers:
            self._fleet.models[answer.prompt.model].fail(answer, error)

    async def _admit(
        self,
        requests: Sequence[inference_pb2.GenerateRequest],
        record: RequestRecord,
        default_max_tokens: int | None,
        deadline: float | None,
    ) -> None:
        """Check that there is room and that the request is valid, prepare its prompts, and queue its answers."""
        if self._closing:
            raise unavailable(_SHUTTING_DOWN)
        settings, telemetry, reservation = requests[0], record.telemetry, record.reservation
        if not self._obeys_priority:
            settings.priority = 0
        dispatcher = self._fleet.find(settings.model)
        telemetry.set_model(dispatcher.name, dispatcher.stats)
        dispatcher.check_room(settings.priority)
        model = ServedModel.of(dispatcher)
        n = check_request(requests, model)
        answer_count = n * len(requests)
        reservation.grow(sum(map(_held_bytes, requests)) + _BYTES_PER_ANSWER * answer_count)

        traceparent = telemetry.traceparent
        preparation = Preparation(settings, n, model, self._images, reservation, traceparent, default_max_tokens)
        dispatcher.preparing += answer_count
        try:
            prompts = await self._prepare(requests, preparation, deadline)
        finally:
            dispatcher.preparing -= answer_count

        ready = record.begin(prompts, n, self._ids)
        telemetry.queued(record.sampling)
        for answer in ready:
            dispatcher.submit(answer)

    async def _prepare(
        self, requests: Sequence[inference_pb2.GenerateRequest], preparation: Preparation, deadline: float | None
    ) -> list[Prompt]:
        # Seeds are drawn before any wait, so that under --seed they depend only on the order of arrival.
        seeds = [self._seeds.getrandbits(63) for _ in requests]
        prompts: list[Prompt] = []
        self._preparing.add(limit := asyncio.timeout_at(deadline))
        try:
            async with limit:
                for request, seed in zip(requests, seeds, strict=True):
                    if prompts:  # Prompts of token ids wait for nothing, so a thousand would hold up every stream.
                        await asyncio.sleep(0)
                    prompts.append(await preparation.prompt(request, seed))
        except TimeoutError:
            raise (unavailable(_SHUTTING_DOWN) if self._cut_off else _timed_out()) from None
        finally:
            self._preparing.discard(limit)
        return prompts


def _held_bytes(request: inference_pb2.GenerateRequest | inference_pb2.TokenizeRequest) -> int:
    """It counts twice: the API holds it until it is answered, and a tokenizer is sent a copy."""
    return 2 * sum(size_of(request))


def _timed_out() -> RequestError:
    return RequestError("timeout", "it passed before the answer was whole", Failure.DEADLINE)
