"""Turns a validated request into prompts that can run: with tokens, images, constraints and all defaults filled in."""

from collections.abc import Sequence

from ...common.errors import RequestError
from ...common.requests import limits
from ...common.requests.block_hashes import hash_salt
from ...common.requests.chats import starts_a_turn
from ...common.requests.constraints import needs_token_bytes
from ...protocol import common_pb2, grammar_pb2, tokenizer_pb2, worker_pb2
from ...protocol.inference_pb2 import GenerateRequest
from ..records.memory import Reservation
from ..records.prompt import Prompt, SharedConstraints
from .media.images import Images
from .served_model import ServedModel
from .validation import has_thinking_budget, is_structured, skips_special_tokens

_DETOKENIZER_FIELDS = ("skip_special_tokens", "include_stop_str_in_output")
_CONSTRAINT_FIELDS = ("bad_words", "structured_output", "thinking_token_budget")
_MAX_ALLOWED_IDS_PER_ANSWER = 64  # A longer list is sent once, with the constraints.
_BYTES_PER_TOKEN, _BYTES_PER_LOGPROB = 4, 64
_AS_MANY_AS_FIT = -1
_NO_SEED = -1  # As in vLLM and llama.cpp, whose clients send it to get a new answer each time.
# How many of a prompt's last tokens a tokenizer gets as context. They cover a character that is split into bytes, and a
# chat template's run of special tokens.
_PROMPT_TAIL = 16


class Preparation:
    """Prepares the prompts of one request, which share its settings."""

    def __init__(
        self,
        settings: GenerateRequest,
        n: int,
        model: ServedModel,
        images: Images,
        reservation: Reservation,
        traceparent: str,
        default_max_tokens: int | None,
    ) -> None:
        self._settings, self._n = settings, n
        self._model, self._images, self._reservation, self._traceparent = model, images, reservation, traceparent
        self._max_model_len = model.max_model_len
        if cap := model.max_new_tokens:
            for name in ("max_tokens", "min_tokens"):
                if getattr(settings.sampling, name) > cap:
                    setattr(settings.sampling, name, cap)
        if settings.fit_limits and not model.parses_reasoning:
            settings.sampling.ClearField("thinking_token_budget")
        defaults = (default_max_tokens, model.worker.default_sampling.max_tokens, cap)
        self._default_max_tokens = min(filter(None, defaults), default=0)
        self._first: tokenizer_pb2.EncodeResponse | None = None  # Its constraints and parsers serve every prompt.
        self._stops: tokenizer_pb2.OpenAnswer | None = None
        self._prompt_logprobs = 0
        self._shared: dict[bool, SharedConstraints] = {}  # By whether the prompt opens the reasoning.
        # This is sent with every answer, so it leaves out the stop strings and the constraints, which can be large.
        self._sampling = common_pb2.Sampling()
        self._sampling.CopyFrom(settings.sampling)
        self._has_long_allowed_list = len(settings.sampling.allowed_token_ids) > _MAX_ALLOWED_IDS_PER_ANSWER
        for name in ("stop", *_CONSTRAINT_FIELDS):
            self._sampling.ClearField(name)
        if self._has_long_allowed_list:
            self._sampling.ClearField("allowed_token_ids")

    async def prompt(self, request: GenerateRequest, seed: int) -> Prompt:
        """Only the prompt of `request` is read. `seed` is used if the settings have none."""
        model, kept = self._model, self._kept_tokens()
        encoded = await self._encode(request, kept)
        first = self._first = self._first or encoded
        ids = (request.token_ids[-kept:] if kept else request.token_ids) or encoded.token_ids
        self._check_tokens(request, ids)

        sampling = self._with_defaults(self._max_model_len - len(ids), seed)
        stops = self._shared_stops(sampling)
        opening = self._opening(request, ids, sampling, first)
        for name in _DETOKENIZER_FIELDS:
            sampling.ClearField(name)
        work = worker_pb2.WorkRequest(
            prompt_ids=ids,
            sampling=sampling,
            vocab_size=model.vocab_size,
            priority=self._settings.priority,
            cache_salt=hash_salt(self._settings.cache_salt, model.adapter),
            adapter=model.adapter,
            traceparent=self._traceparent,
            image_places=encoded.image_places,
        )
        self._reservation.grow(_BYTES_PER_TOKEN * len(ids) + 2 * (opening.ByteSize() + sampling.ByteSize()))
        constraints = self._constraints(first.constraints, encoded.constraints)
        images = {image.hash: self._reservation.keep(image.hash, image.SerializeToString) for image in encoded.images}
        vocabulary = await self._vocabulary(constraints)
        tokenizers = model.dispatcher.tokenizers
        return Prompt(
            work=work,
            opening=opening,
            model=model.dispatcher.name,
            decoding_fingerprint=tokenizers.decoding_fingerprint if tokenizers else "",
            images=images,
            vocabulary=vocabulary,
            is_truncated=len(ids) == kept,
            reported_stop_ids=frozenset(sampling.stop_token_ids).difference(model.usual_end_ids),
            constraints=constraints,
            stops=stops,
            adapter_name=model.adapter_name,
        )

    def _check_tokens(self, request: GenerateRequest, ids: Sequence[int]) -> None:
        """Check the limits that depend on the prompt's length, and reserve memory for its logprobs."""
        asked = self._settings.sampling
        field = "token_ids" if request.token_ids else "messages" if request.messages else "prompt"
        max_tokens = asked.max_tokens if asked.HasField("max_tokens") else None
        if self._settings.fit_limits:
            max_tokens = max_tokens and 1  # Any room will do.
        limits.check_length(field, len(ids), max_tokens, self._max_model_len)
        limits.check_token_ids(field, ids, self._model.vocab_size)
        if asked.HasField("prompt_logprobs"):
            logprobs = len(ids) * (asked.prompt_logprobs + 1)
            self._count_prompt_logprobs(self._n * logprobs)
            self._reservation.grow(_BYTES_PER_LOGPROB * logprobs)

    def _shared_stops(self, sampling: common_pb2.Sampling) -> tokenizer_pb2.OpenAnswer:
        if self._stops is None:
            strings = self._settings.sampling.stop
            self._stops = tokenizer_pb2.OpenAnswer(stop=strings, stop_token_ids=sampling.stop_token_ids)
            self._reservation.grow(2 * self._stops.ByteSize())
        return self._stops

    def _opening(
        self,
        request: GenerateRequest,
        ids: Sequence[int],
        sampling: common_pb2.Sampling,
        first: tokenizer_pb2.EncodeResponse,
    ) -> tokenizer_pb2.OpenAnswer:
        """What a tokenizer needs to decode this prompt's answers."""
        is_new_turn = bool(request.messages) and starts_a_turn(request.chat)
        return tokenizer_pb2.OpenAnswer(
            prompt_tail=ids[-_PROMPT_TAIL:],
            skip_special_tokens=skips_special_tokens(sampling),
            include_stop_str_in_output=sampling.include_stop_str_in_output,
            min_tokens=sampling.min_tokens,
            parsing=first.parsing if first.HasField("parsing") else None,
            traceparent=self._traceparent,
            starts_text=is_new_turn and not _dictates_exact_text(self._settings.sampling),
        )

    async def _vocabulary(self, constraints: SharedConstraints | None) -> grammar_pb2.TokenBytes | None:
        """The bytes of every token, if the prompt's logprobs need them for their text or a worker for a grammar."""
        tokenizers, is_scored = self._model.dispatcher.tokenizers, self._settings.sampling.HasField("prompt_logprobs")
        if tokenizers and (is_scored or (constraints and needs_token_bytes(constraints.message))):
            return await tokenizers.token_bytes()
        return None

    def _constraints(self, first: grammar_pb2.Constraints, own: grammar_pb2.Constraints) -> SharedConstraints | None:
        """Prompts share the first one's constraints. Only the thinking budget differs, if a prompt opens reasoning."""
        if (is_open := own.thinking_budget.markers.is_open) not in self._shared:
            message = grammar_pb2.Constraints()
            message.CopyFrom(first)
            if own.HasField("thinking_budget"):
                message.thinking_budget.CopyFrom(own.thinking_budget)
            if self._has_long_allowed_list:
                message.allowed_token_ids.extend(self._settings.sampling.allowed_token_ids)
            if not (size := message.ByteSize()):
                return None
            self._reservation.grow(2 * _BYTES_PER_TOKEN * size)
            self._shared[is_open] = SharedConstraints(message)
        return self._shared[is_open]

    def _kept_tokens(self) -> int:
        """How many of the prompt's last tokens `truncate_prompt_tokens` keeps, or 0 for all."""
        if (kept := self._settings.truncate_prompt_tokens) != _AS_MANY_AS_FIT:
            return kept
        asked = self._settings.sampling
        answer_room = asked.max_tokens if asked.HasField("max_tokens") else max(1, asked.min_tokens)
        if not asked.HasField("max_tokens") and self._default_max_tokens < self._max_model_len:
            answer_room = max(answer_room, self._default_max_tokens)
        return max(1, self._max_model_len - answer_room)

    async def _encode(self, request: GenerateRequest, kept: int) -> tokenizer_pb2.EncodeResponse:
        asked = self._settings.sampling
        asks_constraints = self._first is None and (is_structured(asked) or bool(asked.bad_words))
        if request.token_ids and not (asks_constraints or has_thinking_budget(asked)):
            return tokenizer_pb2.EncodeResponse()
        encoding = tokenizer_pb2.EncodeRequest(
            max_tokens=self._max_model_len, is_context=True, truncate_to=kept, traceparent=self._traceparent
        )
        if asks_constraints:
            encoding.bad_words.extend(asked.bad_words)
            if is_structured(asked):
                encoding.structured_output.CopyFrom(asked.structured_output)
        if has_thinking_budget(asked):
            encoding.thinking_token_budget = asked.thinking_token_budget
        if request.token_ids:
            limits.check_token_ids("token_ids", tail := request.token_ids[-_PROMPT_TAIL:], self._model.vocab_size)
            encoding.prompt_tail.extend(tail)
        else:
            encoding.input.prompt = request.prompt
            for message in request.messages:  # `extend` would serialize their images, and parse them again.
                encoding.input.messages.add().CopyFrom(message)
            if request.HasField("chat"):
                encoding.input.chat.CopyFrom(request.chat)
            if self._settings.HasField("add_special_tokens"):
                encoding.input.add_special_tokens = self._settings.add_special_tokens
        async with self._images.loaded(encoding.input.messages, self._model.max_images):
            return await self._model.encode(encoding)

    def _with_defaults(self, room: int, seed: int) -> common_pb2.Sampling:
        """The request's sampling settings over the model's. `room` is what the prompt leaves of the context."""
        asked = self._sampling
        sampling = common_pb2.Sampling(seed=seed)
        sampling.MergeFrom(self._model.worker.default_sampling)
        sampling.max_tokens = min(room, max(self._default_max_tokens or room, asked.min_tokens))
        sampling.MergeFrom(asked)
        sampling.max_tokens = min(room, sampling.max_tokens)  # It is more only under `fit_limits`.
        if asked.seed == _NO_SEED:
            sampling.seed = seed
        if sampling.min_tokens > sampling.max_tokens:
            raise RequestError("min_tokens", f"it is {sampling.min_tokens}, and the context has room for only {room}")
        if not sampling.ignore_eos:
            sampling.stop_token_ids.extend(self._model.eos_ids)
        return sampling

    def _count_prompt_logprobs(self, count: int) -> None:
        self._prompt_logprobs += count
        if self._prompt_logprobs > limits.MAX_PROMPT_LOGPROBS:
            reason = f"over all tokens, alternatives and choices, they would pass {limits.MAX_PROMPT_LOGPROBS}"
            raise RequestError("prompt_logprobs", reason)


def _dictates_exact_text(sampling: common_pb2.Sampling) -> bool:
    """If such an answer starts with a space, the constraint asked for it, so the tokenizer must not strip it."""
    return sampling.structured_output.WhichOneof("constraint") in ("regex", "choice", "grammar")
