"""The one path that both front doors lead to: check a request, settle its defaults, and start its answer."""

import contextlib
import itertools
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass

from ..common import request_limits as limits
from ..common.errors import Failure, RequestError, quoted
from ..protocol import common_pb2, inference_pb2, tokenizer_pb2, worker_pb2
from .answer import Answer
from .dispatcher import Dispatcher

_TEXT_FIELDS = ("stop", "skip_special_tokens", "include_stop_str_in_output")
_PROMPT_TAIL = 16  # Tokens: more than a character's bytes and a template's run of special tokens.


@dataclass(frozen=True)
class _Model:
    """What the worker and the tokenizer say of it, put together."""

    worker: worker_pb2.WorkerInfo
    vocab_size: int
    eos_ids: list[int]

    @property
    def tokenize_limit(self) -> int:
        return max(limits.MAX_TOKENIZE_TOKENS, self.worker.model.max_model_len)


class Inference:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._ids = itertools.count(1)
        self._preparing = 0

    @property
    def ready(self) -> bool:
        return self._dispatcher.ready

    def model_info(self, name: str = "") -> inference_pb2.GetModelInfoResponse:
        model, info = self._find(name), inference_pb2.GetModelInfoResponse()
        info.CopyFrom(model.worker.model)
        info.vocab_size = model.vocab_size
        return info

    async def tokenize(self, request: inference_pb2.TokenizeRequest) -> list[int]:
        model = self._find(request.model)
        self._need_tokenizer("Tokenize")
        _only_input(request, ("prompt", "messages"))
        return await self._dispatcher.tokenizer().encode(request, model.tokenize_limit, is_context=False)

    async def detokenize(self, request: inference_pb2.DetokenizeRequest) -> str:
        model = self._find(request.model)
        self._need_tokenizer("Detokenize")
        limits.check_count("token_ids", request.token_ids, model.tokenize_limit)
        limits.check_token_ids("token_ids", request.token_ids, model.vocab_size)
        return await self._dispatcher.tokenizer().decode(request)

    @contextlib.asynccontextmanager
    async def generate(
        self, request: inference_pb2.GenerateRequest, default_max_tokens: int | None = None
    ) -> AsyncIterator[Answer]:
        """A bad request raises on entry. Leaving, for whatever reason, ends the answer's work."""
        self._dispatcher.check_room(self._preparing)
        self._preparing += 1
        try:
            answer = await self._prepare(request, default_max_tokens)
        finally:
            self._preparing -= 1
        self._dispatcher.worker_info()  # The last worker may have gone meanwhile.
        self._dispatcher.submit(answer)
        try:
            yield answer
        finally:
            self._dispatcher.release(answer)

    def _find(self, name: str) -> _Model:
        worker = self._dispatcher.worker_info()
        if self._dispatcher.has_tokenizer:
            tokenizer = self._dispatcher.tokenizer().info
        else:
            tokenizer = tokenizer_pb2.TokenizerInfo(vocab_size=worker.model.vocab_size)
        if name and name not in worker.model.names:
            reason = f"{quoted(name)} is not served here; this server has {', '.join(worker.model.names)}"
            raise RequestError("model", reason, Failure.NOT_FOUND)
        vocab_size = min(worker.model.vocab_size, tokenizer.vocab_size)
        eos_ids = [token for token in (*worker.eos_token_ids, *tokenizer.eos_token_ids) if token < vocab_size]
        return _Model(worker, vocab_size, eos_ids)

    def _need_tokenizer(self, name: str, what: str = "it") -> None:
        if not self._dispatcher.has_tokenizer:
            raise RequestError(name, f"{what} needs a tokenizer, and this server runs with --skip-tokenizer-init")

    def _check_text_fields(self, request: inference_pb2.GenerateRequest) -> None:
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
                self._need_tokenizer(field, what)

    async def _prepare(self, request: inference_pb2.GenerateRequest, default_max_tokens: int | None) -> Answer:
        model, asked = self._find(request.model), request.sampling
        context = model.worker.model.max_model_len
        field = _only_input(request, ("prompt", "messages", "token_ids"))
        self._check_text_fields(request)
        limits.check_count("stop_token_ids", asked.stop_token_ids, limits.MAX_STOP_TOKEN_IDS)
        limits.check_sampling(asked, model.vocab_size)
        prompt = request.token_ids or await self._dispatcher.tokenizer().encode(
            _text_of(request), context, is_context=True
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
        )
        for name in _TEXT_FIELDS:
            sampling.ClearField(name)
        work = worker_pb2.WorkRequest(id=opening.id, prompt_ids=prompt, sampling=sampling, vocab_size=model.vocab_size)
        return Answer(work, opening, model.worker.model.names[0])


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
