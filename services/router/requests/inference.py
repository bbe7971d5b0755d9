"""The calls behind both APIs. To follow a request through the router, start at `Inference.generate`."""

import asyncio
import contextlib
import itertools
import random
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence

from ...common.errors import Failure, RequestError, quoted, unavailable
from ...common.requests import limits
from ...common.requests.adapters import NOT_ALLOWED
from ...common.settings.adapters import check_adapter_name
from ...common.settings.router import RouterSettings
from ...protocol import inference_pb2, tokenizer_pb2
from ..records.memory import MemoryBudget, Reservation
from ..records.prompt import Prompt
from ..records.request import RequestRecord
from ..scheduling.dispatcher import Dispatcher
from ..scheduling.fleet import Fleet
from ..scheduling.status import describe_fleet
from ..telemetry.request_telemetry import RequestTelemetry, Telemetry
from .media.images import Images
from .pooled_inputs import PooledInputs, PoolingRequest, count_inputs
from .pooled_results import PooledResults
from .preparation import Preparation
from .served_model import ServedModel
from .size import size_of
from .validation import check_input, check_request

_SHUTTING_DOWN = "this router is shutting down"
_BYTES_PER_ANSWER, _BYTES_PER_TOKEN = 2048, 4
_INPUTS_AT_ONCE = 256  # Of one request to a pooling model. Requests that come later take turns with the rest.
# For each kind of request to one: its task, and OpenTelemetry's name for it.
_POOLING = {
    inference_pb2.EmbedRequest: ("embed", "embeddings"),
    inference_pb2.ScoreRequest: ("score", "score"),
    inference_pb2.ClassifyRequest: ("classify", "classify"),
}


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
        usable.sort(key=lambda each: "generate" not in each.tasks)  # Chat clients take the first.
        adapters = [ServedModel.of(each, name) for each in usable for name in each.adapter_names]
        return [model.describe() for model in (*map(ServedModel.of, usable), *adapters)]

    def model_info(self, name: str) -> inference_pb2.GetModelInfoResponse:
        return self._find(name).describe()

    async def load_adapter(self, name: str, source: str, base: str, in_place: bool) -> list[str]:
        """`base` may be empty if only one model takes adapters. Return what the caller should hear."""
        served = self._fleet.served()
        if not (able := [model for model in served if model.info.loads_adapters]):
            raise RequestError("", NOT_ALLOWED)
        dispatcher = able[0] if len(able) == 1 and not base else self._fleet.find(base)
        try:
            check_adapter_name(name)
        except ValueError as error:
            raise RequestError("lora_name", str(error)) from None
        if any(name in each.info.model.names or (each is not dispatcher and each.has_adapter(name)) for each in served):
            raise RequestError("lora_name", f"{quoted(name)} is the name of a model, or of another model's adapter")
        if dispatcher.has_adapter(name) and not in_place:
            raise RequestError("lora_name", f"{quoted(name)} has already been loaded; set load_inplace to replace it")
        if not source:
            raise RequestError("lora_path", "it is empty")
        return await dispatcher.adapters.put(name, source)

    async def unload_adapter(self, name: str) -> list[str]:
        if not (owners := [model for model in self._fleet.served() if model.adapters.digest_of(name)]):
            raise RequestError("lora_name", f"there is no adapter called {quoted(name)}", Failure.NOT_FOUND)
        return await owners[0].adapters.put(name, "")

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
        operation = "chat" if requests[0].messages else "text_completion"
        with self._recorded(RequestTelemetry(self.telemetry, request_id, operation, headers)) as record:
            deadline = _deadline(seconds)
            await self._admit(requests, record, default_max_tokens, deadline)
            with self._failing_at(deadline, record):
                yield record

    async def pool(
        self, request: PoolingRequest, request_id: str, headers: Mapping[str, str], seconds: float | None = None
    ) -> PooledResults:
        """Run a request to a pooling model. Each input is an answer of no tokens, and is carried as any other is."""
        (task, operation), deadline = _POOLING[type(request)], _deadline(seconds)
        with self._recorded(telemetry := RequestTelemetry(self.telemetry, request_id, operation, headers)) as record:
            request.options.priority *= self._obeys_priority
            model = self._model_with_room(request.model, task, request.options.priority, telemetry)
            dispatcher, count = model.dispatcher, count_inputs(request, model)
            async with self._preparation(dispatcher, min(count, _INPUTS_AT_ONCE), deadline):
                prompts = await PooledInputs(request, model, record.reservation, telemetry.traceparent).prompts()
            unsent = iter(record.begin(prompts, 1, self._ids))
            telemetry.queued(record.sampling)

            def submit(count: int) -> None:
                for answer in itertools.islice(unsent, count):
                    answer.queue_order = answer.priority, next(self._ids)
                    dispatcher.submit(answer)

            with self._failing_at(deadline, record):
                submit(_INPUTS_AT_ONCE)
                async for _ in record.deltas(are_shown=False):
                    submit(1)
            rows = [answer.pooled for answer in record.answers]
            return PooledResults(request_id, prompts[0].served_name, model.worker.model, rows, record.usage)

    @contextlib.contextmanager
    def _failing_at(self, deadline: float | None, record: RequestRecord) -> Iterator[None]:
        timer = deadline and asyncio.get_running_loop().call_at(deadline, self._fail, record, _timed_out())
        try:
            yield
        finally:
            if timer:
                timer.cancel()

    @contextlib.contextmanager
    def _recorded(self, telemetry: RequestTelemetry) -> Iterator[RequestRecord]:
        """A live request. However it ends, what is left of its work is cancelled."""
        self._live.add(record := RequestRecord(telemetry, Reservation(self.memory)))
        try:
            yield record
        except RequestError as error:
            record.note_failure(error)
            raise
        finally:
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
        return ServedModel.of(self._fleet.find(name, "generate"), name)

    def _model_with_room(self, name: str, task: str, priority: int, telemetry: RequestTelemetry) -> ServedModel:
        if self._closing:
            raise unavailable(_SHUTTING_DOWN)
        dispatcher = self._fleet.find(name, task)
        telemetry.set_model(dispatcher.name, dispatcher.stats)
        dispatcher.check_room(priority)
        (model := ServedModel.of(dispatcher, name)).require_task(task)
        return model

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
        settings, telemetry, reservation = requests[0], record.telemetry, record.reservation
        settings.priority *= self._obeys_priority
        model = self._model_with_room(settings.model, "generate", settings.priority, telemetry)
        dispatcher, n = model.dispatcher, check_request(requests, model)
        answer_count = n * len(requests)
        reservation.grow(sum(map(_held_bytes, requests)) + _BYTES_PER_ANSWER * answer_count)

        traceparent = telemetry.traceparent
        preparation = Preparation(settings, n, model, self._images, reservation, traceparent, default_max_tokens)
        # Seeds are drawn before any wait, so that under --seed they depend only on the order of arrival.
        seeds, prompts = [self._seeds.getrandbits(63) for _ in requests], list[Prompt]()
        async with self._preparation(dispatcher, answer_count, deadline):
            for request, seed in zip(requests, seeds, strict=True):
                if prompts:  # Prompts of token ids wait for nothing, so a thousand would hold up every stream.
                    await asyncio.sleep(0)
                prompts.append(await preparation.prompt(request, seed))

        ready = record.begin(prompts, n, self._ids)
        telemetry.queued(record.sampling)
        for answer in ready:
            dispatcher.submit(answer)

    @contextlib.asynccontextmanager
    async def _preparation(self, dispatcher: Dispatcher, answers: int, deadline: float | None) -> AsyncIterator[None]:
        """A wait for images and tokens, during which so many answers count as queued."""
        self._preparing.add(limit := asyncio.timeout_at(deadline))
        dispatcher.preparing += answers
        try:
            async with limit:
                yield
        except TimeoutError:
            raise (unavailable(_SHUTTING_DOWN) if self._cut_off else _timed_out()) from None
        finally:
            dispatcher.preparing -= answers
            self._preparing.discard(limit)


def _deadline(seconds: float | None) -> float | None:
    return None if seconds is None else asyncio.get_running_loop().time() + seconds


def _held_bytes(request: inference_pb2.GenerateRequest | inference_pb2.TokenizeRequest) -> int:
    """It counts twice: the API holds it until it is answered, and a tokenizer is sent a copy."""
    return 2 * sum(size_of(request))


def _timed_out() -> RequestError:
    return RequestError("timeout", "it passed before the answer was whole", Failure.DEADLINE)
