"""The one path that both front doors lead to: admit a request, start its answers, and end their work."""

import asyncio
import contextlib
import itertools
import random
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence

from ..common.errors import Failure, RequestError, unavailable
from ..common.requests import limits
from ..common.settings.router import RouterSettings
from ..protocol import inference_pb2, tokenizer_pb2
from .answer import Generation, Prompt
from .checks import check_input, check_request
from .fleet import Fleet
from .media.images import Images
from .media.memory import Claim, Memory
from .model import Model
from .observation import Observation, Observer
from .preparation import Preparation
from .request_size import size_of
from .status import describe_fleet

_SHUTTING_DOWN = "this router is shutting down"
_BYTES_AN_ANSWER, _BYTES_A_TOKEN = 2048, 4


class Inference:
    def __init__(self, fleet: Fleet, observer: Observer, settings: RouterSettings) -> None:
        self.memory = Memory(limits.MAX_HELD_BYTES)
        self._fleet, self._observer, self._images = fleet, observer, Images(settings, self.memory)
        self._obeys_priority = settings.scheduling_policy == "priority"
        self._text_calls, self._most_text_calls = 0, settings.max_queued_requests
        self._ids = itertools.count(1)
        self._seeds = random.SystemRandom() if settings.seed is None else random.Random(str(settings.seed))
        self._live: set[Generation] = set()  # One has no answers while it is being prepared.
        self._preparing: set[asyncio.Timeout] = set()  # Each ends one request's wait for images and a tokenizer.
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
        """Take no more requests, and wait for those under way. Any that outlast `seconds` are told so."""
        self._closing = True
        self._fleet.changed.set()
        if self._live:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closed.wait(), seconds)
        self._cut_off = True
        for limit in self._preparing:
            if not limit.expired():
                limit.reschedule(0)
        for generation in self._live:
            self._fail(generation, unavailable(_SHUTTING_DOWN))

    def count_refusal(self, error: RequestError) -> None:
        """For a request that a door turned away by itself."""
        self._observer.failures[error.failure.name.lower()] += 1

    def log_refusal(self, id: str, call: str, error: RequestError) -> None:
        self._observer.log_refusal(id, call, error)

    def status(self) -> inference_pb2.GetStatusResponse:
        return describe_fleet(self._fleet, self.ready)

    def models(self) -> list[inference_pb2.GetModelInfoResponse]:
        served = self._fleet.served()
        usable = [each for each in served if not (each.text and each.text.given_up)] or served
        return [Model.of(each).describe() for each in usable]

    def model_info(self, name: str) -> inference_pb2.GetModelInfoResponse:
        return self._find(name).describe()

    async def tokenize(self, request: inference_pb2.TokenizeRequest) -> list[int]:
        model = self._find(request.model)
        check_input(request, ("prompt", "messages"))
        model.text("Tokenize")
        with self._admitted(_held_bytes(request)):
            asking = tokenizer_pb2.EncodeRequest(input=request, max_tokens=model.tokenize_limit, only_ids=True)
            async with self._images.loaded(asking.input.messages, model.max_images):
                return list((await model.encode(asking)).token_ids)

    def check_text(self, name: str, field: str) -> None:
        """Refuse a field that needs a tokenizer, if there is none."""
        self._find(name).text(field)

    async def token_bytes(self, name: str) -> Sequence[bytes]:
        return (await self._find(name).text("Tokenize").token_bytes()).tokens

    async def detokenize(self, request: inference_pb2.DetokenizeRequest) -> str:
        model = self._find(request.model)
        text = model.text("Detokenize")
        limits.check_count("token_ids", request.token_ids, model.tokenize_limit)
        limits.check_token_ids("token_ids", request.token_ids, model.vocab_size)
        with self._admitted(2 * _BYTES_A_TOKEN * len(request.token_ids)):
            return str((await text.call("Decode", request)).text)

    @contextlib.asynccontextmanager
    async def generate(
        self,
        requests: Sequence[inference_pb2.GenerateRequest],
        headers: Mapping[str, str],
        default_max_tokens: int | None = None,
        seconds: float | None = None,
        own_id: str = "",
    ) -> AsyncIterator[Generation]:
        """The first of `requests` has the settings, and the others only more prompts.

        All are served, or none: a bad one raises on entry. Leaving, for whatever reason, ends the answers' work, and so
        do `seconds`.
        """
        observation = Observation(self._observer, bool(requests[0].messages), headers, own_id)
        generation, loop, timer = Generation(observation, Claim(self.memory)), asyncio.get_running_loop(), None
        deadline = None if seconds is None else loop.time() + seconds
        self._live.add(generation)
        try:
            await self._admit(requests, generation, default_max_tokens, deadline)
            if deadline is not None:
                timer = loop.call_at(deadline, self._fail, generation, _too_late())
            yield generation
        except RequestError as error:
            generation.inbox.error = generation.inbox.error or RequestError(error.field, error.reason, error.failure)
            raise
        finally:
            if timer:
                timer.cancel()
            for answer in generation.answers:
                self._fleet.models[answer.prompt.model].release(answer)
            generation.claim.release()
            generation.end()
            self._live.remove(generation)
            if self._closing and not self._live:
                self._closed.set()

    @contextlib.contextmanager
    def _admitted(self, size: int) -> Iterator[None]:
        """For a call that needs only a tokenizer. Such calls have a queue of their own, of the same length."""
        if self._closing:
            raise unavailable(_SHUTTING_DOWN)
        if self._text_calls >= self._most_text_calls:
            reason = f"{self._most_text_calls} calls already wait for a tokenizer; try again in 1 s"
            raise RequestError("", reason, Failure.OVERLOADED, retry_after=1)
        (claim := Claim(self.memory)).grow(size)
        self._text_calls += 1
        try:
            yield
        finally:
            self._text_calls -= 1
            claim.release()

    def _find(self, name: str) -> Model:
        return Model.of(self._fleet.find(name))

    def _fail(self, generation: Generation, error: RequestError) -> None:
        for answer in generation.answers:
            self._fleet.models[answer.prompt.model].fail(answer, error)

    async def _admit(
        self,
        requests: Sequence[inference_pb2.GenerateRequest],
        generation: Generation,
        default_max_tokens: int | None,
        deadline: float | None,
    ) -> None:
        if self._closing:
            raise unavailable(_SHUTTING_DOWN)
        first, observation = requests[0], generation.observation
        if not self._obeys_priority:
            first.priority = 0
        dispatcher = self._fleet.find(first.model)
        observation.is_for(dispatcher.name, dispatcher.meters)
        dispatcher.check_room(first.priority)
        model = Model.of(dispatcher)
        n, claim = check_request(requests, model), generation.claim
        claim.grow(sum(map(_held_bytes, requests)) + _BYTES_AN_ANSWER * n * len(requests))
        # Before any wait, so that they go by the order of arrival.
        seeds = [self._seeds.getrandbits(63) for _ in requests]
        preparation = Preparation(first, n, model, self._images, claim, observation.traceparent, default_max_tokens)
        dispatcher.preparing += n * len(requests)
        self._preparing.add(limit := asyncio.timeout_at(deadline))
        try:
            async with limit:
                prompts: list[Prompt] = []
                for each, seed in zip(requests, seeds, strict=True):
                    if prompts:  # Those of token ids wait for nothing, and a thousand would hold up the streams.
                        await asyncio.sleep(0)
                    prompts.append(await preparation.prompt(each, seed))
        except TimeoutError:
            raise (unavailable(_SHUTTING_DOWN) if self._cut_off else _too_late()) from None
        finally:
            self._preparing.discard(limit)
            dispatcher.preparing -= n * len(requests)
        ready = generation.begin(prompts, n, self._ids)
        observation.queued(generation.sampling)
        for answer in ready:
            dispatcher.submit(answer)


def _held_bytes(request: inference_pb2.GenerateRequest | inference_pb2.TokenizeRequest) -> int:
    """Its door holds it until it is answered, and a tokenizer is sent a copy."""
    return 2 * sum(size_of(request))


def _too_late() -> RequestError:
    return RequestError("timeout", "it passed before the answer was whole", Failure.DEADLINE)
