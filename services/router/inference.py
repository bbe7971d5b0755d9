"""The one path that both front doors lead to: check a request, settle its defaults, and start its answer."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

from ..common import request_limits as limits
from ..common.block_hashes import hash_salt
from ..common.errors import Failure, RequestError, unavailable
from ..protocol import common_pb2, inference_pb2, tokenizer_pb2, worker_pb2
from .answer import Answer
from .dispatcher import Dispatcher
from .fleet import Fleet
from .observation import Observation, Observer
from .status import describe_fleet
from .text_relay import TextRelay

_TEXT_FIELDS = ("stop", "skip_special_tokens", "include_stop_str_in_output")
_PROMPT_TAIL = 16  # Tokens: more than a character's bytes and a template's run of special tokens.
_SHUTTING_DOWN = "this router is shutting down"


@dataclass(frozen=True)
class _Model:
    """What the workers and the tokenizers say of it, put together."""

    dispatcher: Dispatcher
    worker: worker_pb2.WorkerInfo
    vocab_size: int
    eos_ids: list[int]

    @classmethod
    def of(cls, dispatcher: Dispatcher) -> "_Model":
        worker, text = dispatcher.info, dispatcher.text
        if text and text.given_up:
            raise unavailable("no tokenizer is ready")
        tokenizer = (text and text.info) or tokenizer_pb2.TokenizerInfo(vocab_size=worker.model.vocab_size)
        vocab_size = min(worker.model.vocab_size, tokenizer.vocab_size)
        eos_ids = [token for token in (*worker.eos_token_ids, *tokenizer.eos_token_ids) if token < vocab_size]
        return cls(dispatcher, worker, vocab_size, eos_ids)

    @property
    def tokenize_limit(self) -> int:
        return max(limits.MAX_TOKENIZE_TOKENS, self.worker.model.max_model_len)

    def describe(self) -> inference_pb2.GetModelInfoResponse:
        info = inference_pb2.GetModelInfoResponse()
        info.CopyFrom(self.worker.model)
        info.vocab_size = self.vocab_size
        return info

    def text(self, name: str, what: str = "it") -> TextRelay:
        if self.dispatcher.text is None:
            raise RequestError(name, f"{what} needs a tokenizer, and this server runs with --skip-tokenizer-init")
        return self.dispatcher.text

    async def encode(self, request: tokenizer_pb2.EncodeRequest) -> list[int]:
        reply = await self.text("Tokenize").call("Encode", request)
        if reply.HasField("refusal"):
            raise RequestError.from_proto(reply.refusal)
        return list(reply.token_ids)


class Inference:
    def __init__(self, fleet: Fleet, observer: Observer) -> None:
        self._fleet, self._observer = fleet, observer
        self._ids = itertools.count(1)
        self._live: dict[Observation, Answer | None] = {}  # None while it is being prepared.
        self._preparing: set[asyncio.Timeout] = set()  # Each ends one request's wait for a tokenizer.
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
        for answer in filter(None, self._live.values()):
            self._fleet.models[answer.model].fail(answer, unavailable(_SHUTTING_DOWN))

    def count_refusal(self, error: RequestError) -> None:
        """For a request that a door turned away by itself."""
        self._observer.failures[error.failure.name.lower()] += 1

    def status(self) -> inference_pb2.GetStatusResponse:
        return describe_fleet(self._fleet, self.ready)

    def models(self) -> list[inference_pb2.GetModelInfoResponse]:
        served = self._fleet.served()
        usable = [each for each in served if not (each.text and each.text.given_up)] or served
        return [_Model.of(each).describe() for each in usable]

    def model_info(self, name: str) -> inference_pb2.GetModelInfoResponse:
        return self._find(name).describe()

    async def tokenize(self, request: inference_pb2.TokenizeRequest) -> list[int]:
        model = self._find(request.model)
        _only_input(request, ("prompt", "messages"))
        return await model.encode(tokenizer_pb2.EncodeRequest(input=request, max_tokens=model.tokenize_limit))

    async def detokenize(self, request: inference_pb2.DetokenizeRequest) -> str:
        model = self._find(request.model)
        text = model.text("Detokenize")
        limits.check_count("token_ids", request.token_ids, model.tokenize_limit)
        limits.check_token_ids("token_ids", request.token_ids, model.vocab_size)
        return str((await text.call("Decode", request)).text)

    @contextlib.asynccontextmanager
    async def generate(
        self,
        request: inference_pb2.GenerateRequest,
        headers: Mapping[str, str],
        default_max_tokens: int | None = None,
        seconds: float | None = None,
    ) -> AsyncIterator[Answer]:
        """A bad request raises on entry. Leaving, for whatever reason, ends the answer's work, and so do `seconds`."""
        observation = Observation(self._observer, bool(request.messages), headers)
        loop, answer, timer, failure = asyncio.get_running_loop(), None, None, None
        deadline = None if seconds is None else loop.time() + seconds
        self._live[observation] = None
        try:
            dispatcher, answer = await self._admit(request, observation, default_max_tokens, deadline)
            self._live[observation] = answer
            observation.queued(answer.work.sampling)
            dispatcher.submit(answer)
            if deadline is not None:
                timer = loop.call_at(deadline, dispatcher.fail, answer, _too_late())
            yield answer
        except RequestError as error:
            failure = error.failure
            raise
        finally:
            if timer:
                timer.cancel()
            if answer:
                dispatcher.release(answer)
                observation.end(answer.usage, answer.finish_reason, answer.failure)
            else:
                observation.end(inference_pb2.Usage(), "", failure)
            del self._live[observation]
            if self._closing and not self._live:
                self._closed.set()

    def _find(self, name: str) -> _Model:
        return _Model.of(self._fleet.find(name))

    async def _admit(
        self,
        request: inference_pb2.GenerateRequest,
        observation: Observation,
        default_max_tokens: int | None,
        deadline: float | None,
    ) -> tuple[Dispatcher, Answer]:
        if self._closing:
            raise unavailable(_SHUTTING_DOWN)
        dispatcher = self._fleet.find(request.model)
        observation.is_for(dispatcher.name, dispatcher.meters)
        dispatcher.check_room(request.priority)
        dispatcher.preparing += 1
        self._preparing.add(limit := asyncio.timeout_at(deadline))
        try:
            async with limit:
                return dispatcher, await self._prepare(_Model.of(dispatcher), request, observation, default_max_tokens)
        except TimeoutError:
            raise (unavailable(_SHUTTING_DOWN) if self._cut_off else _too_late()) from None
        finally:
            self._preparing.discard(limit)
            dispatcher.preparing -= 1

    async def _prepare(
        self,
        model: _Model,
        request: inference_pb2.GenerateRequest,
        observation: Observation,
        default_max_tokens: int | None,
    ) -> Answer:
        asked, context, traceparent = request.sampling, model.worker.model.max_model_len, observation.traceparent
        field = _only_input(request, ("prompt", "messages", "token_ids"))
        _check_text_fields(model, request)
        limits.check_count("stop_token_ids", asked.stop_token_ids, limits.MAX_STOP_TOKEN_IDS)
        limits.check_sampling(asked, model.vocab_size)
        if len(request.cache_salt) > limits.MAX_SALT_LENGTH:
            raise RequestError("cache_salt", f"it has more than {limits.MAX_SALT_LENGTH} characters")
        prompt = request.token_ids or await model.encode(
            tokenizer_pb2.EncodeRequest(
                input=_text_of(request), max_tokens=context, is_context=True, traceparent=traceparent
            )
        )
        limits.check_length(field, len(prompt), asked.max_tokens if asked.HasField("max_tokens") else None, context)
        limits.check_token_ids(field, prompt, model.vocab_size)

        room = context - len(prompt)
        sampling = common_pb2.Sampling(max_tokens=min(room, default_max_tokens or room), seed=secrets.randbits(63))
        sampling.MergeFrom(model.worker.default_sampling)
        sampling.MergeFrom(asked)
        if not sampling.ignore_eos:
            sampling.stop_token_ids.extend(model.eos_ids)
        opening = tokenizer_pb2.OpenAnswer(
            id=next(self._ids),
            prompt_tail=prompt[-_PROMPT_TAIL:],
            stop=sampling.stop,
            stop_token_ids=sampling.stop_token_ids,
            skip_special_tokens=_skips_special_tokens(sampling),
            include_stop_str_in_output=sampling.include_stop_str_in_output,
            traceparent=traceparent,
        )
        for name in _TEXT_FIELDS:
            sampling.ClearField(name)
        work = worker_pb2.WorkRequest(
            id=opening.id,
            prompt_ids=prompt,
            sampling=sampling,
            vocab_size=model.vocab_size,
            priority=request.priority,
            cache_salt=hash_salt(request.cache_salt),
            traceparent=traceparent,
        )
        text = model.dispatcher.text
        return Answer(work, opening, model.dispatcher.name, text.text_rules if text else "", observation)


def _too_late() -> RequestError:
    return RequestError("timeout", "it passed before the answer was whole", Failure.DEADLINE)


def _check_text_fields(model: _Model, request: inference_pb2.GenerateRequest) -> None:
    asked = request.sampling
    for field, is_asked, what in (
        ("prompt", request.prompt, "give token ids; a text"),
        ("messages", request.messages, "give a prompt of token ids; a conversation"),
        ("stop", asked.stop, "give stop_token_ids; a stop string"),
        ("add_special_tokens", request.add_special_tokens, "adding them"),
        ("include_stop_str_in_output", asked.include_stop_str_in_output, "a stop token's text"),
        ("skip_special_tokens", not _skips_special_tokens(asked), "their text"),
    ):
        if is_asked:
            model.text(field, what)


def _only_input(request: inference_pb2.GenerateRequest | inference_pb2.TokenizeRequest, fields: tuple[str, ...]) -> str:
    given = [field for field in fields if getattr(request, field)]
    if len(given) != 1:
        found = f"this request has {' and '.join(given)}" if given else "all are empty"
        raise RequestError(given[1] if given else fields[0], f"give exactly one of {', '.join(fields)}; {found}")
    limits.check_count("messages", request.messages, limits.MAX_MESSAGES)
    return given[0]


def _skips_special_tokens(sampling: common_pb2.Sampling) -> bool:
    return sampling.skip_special_tokens or not sampling.HasField("skip_special_tokens")


def _text_of(request: inference_pb2.GenerateRequest) -> inference_pb2.TokenizeRequest:
    text = inference_pb2.TokenizeRequest(prompt=request.prompt, messages=request.messages)
    if request.HasField("add_special_tokens"):
        text.add_special_tokens = request.add_special_tokens
    return text
