"""From a checked request to the record of its prompt: tokens, images, constraints and settled defaults."""

from ..common.errors import RequestError
from ..common.requests import limits
from ..common.requests.block_hashes import hash_salt
from ..common.requests.chats import starts_a_turn
from ..common.requests.constraints import needs_token_bytes
from ..protocol import common_pb2, grammar_pb2, tokenizer_pb2, worker_pb2
from ..protocol.inference_pb2 import GenerateRequest
from .answer import Prompt, SharedConstraints
from .checks import has_thinking_budget, is_structured, skips_special_tokens
from .media.images import Images
from .media.memory import Claim
from .model import Model

_TEXT_FIELDS = ("skip_special_tokens", "include_stop_str_in_output")
_CONSTRAINT_FIELDS = ("bad_words", "structured_output", "thinking_token_budget")
_MOST_ALLOWED_IDS_A_CHOICE = 64
_BYTES_A_TOKEN, _BYTES_A_LOGPROB = 4, 64
_NO_SEED = -1  # As in vLLM and llama.cpp, whose clients send it to get a new answer each time.
_PROMPT_TAIL = 16  # Tokens: more than a character's bytes and a template's run of special tokens.


class Preparation:
    """For the prompts of one request, which share its settings."""

    def __init__(
        self,
        settings: GenerateRequest,
        n: int,
        model: Model,
        images: Images,
        claim: Claim,
        traceparent: str,
        default_max_tokens: int | None,
    ) -> None:
        self._settings, self._n = settings, n
        self._model, self._images, self._claim, self._traceparent = model, images, claim, traceparent
        self._context = model.max_model_len
        if cap := model.max_new_tokens:
            for name in ("max_tokens", "min_tokens"):
                if getattr(settings.sampling, name) > cap:
                    setattr(settings.sampling, name, cap)
        defaults = (default_max_tokens, model.worker.default_sampling.max_tokens, cap)
        self._default_max_tokens = min(filter(None, defaults), default=0)
        self._first: tokenizer_pb2.EncodeResponse | None = None  # Its constraints and its parsing hold for all.
        self._stops: tokenizer_pb2.OpenAnswer | None = None
        self._prompt_logprobs = 0
        self._shared: dict[bool, SharedConstraints] = {}  # By whether the prompt opens the reasoning.
        self._sampling = common_pb2.Sampling()  # Without what only a tokenizer reads, or a worker reads once.
        self._sampling.CopyFrom(settings.sampling)
        self._has_long_allowed_list = len(settings.sampling.allowed_token_ids) > _MOST_ALLOWED_IDS_A_CHOICE
        for name in ("stop", *_CONSTRAINT_FIELDS, *["allowed_token_ids"] * self._has_long_allowed_list):
            self._sampling.ClearField(name)

    async def prompt(self, request: GenerateRequest, seed: int) -> Prompt:
        """Only its prompt is read. `seed` is for a request that has none."""
        model, asked, kept = self._model, self._settings.sampling, self._kept_tokens()
        field = "token_ids" if request.token_ids else "messages" if request.messages else "prompt"
        encoded = await self._encode(request, kept)
        first = self._first = self._first or encoded
        ids = (request.token_ids[-kept:] if kept else request.token_ids) or encoded.token_ids
        limits.check_length(field, len(ids), asked.max_tokens if asked.HasField("max_tokens") else None, self._context)
        limits.check_token_ids(field, ids, model.vocab_size)
        if is_scored := asked.HasField("prompt_logprobs"):
            self._count_prompt_logprobs(self._n * len(ids) * (asked.prompt_logprobs + 1))
            self._claim.grow(_BYTES_A_LOGPROB * len(ids) * (asked.prompt_logprobs + 1))

        sampling = self._settle(self._sampling, self._context - len(ids), seed)
        if self._stops is None:
            self._stops = tokenizer_pb2.OpenAnswer(stop=asked.stop, stop_token_ids=sampling.stop_token_ids)
            self._claim.grow(2 * self._stops.ByteSize())
        opening = tokenizer_pb2.OpenAnswer(
            prompt_tail=ids[-_PROMPT_TAIL:],
            skip_special_tokens=skips_special_tokens(sampling),
            include_stop_str_in_output=sampling.include_stop_str_in_output,
            min_tokens=sampling.min_tokens,
            parsing=first.parsing if first.HasField("parsing") else None,
            traceparent=self._traceparent,
            starts_text=bool(request.messages) and starts_a_turn(request.chat) and not _spells_out_its_start(asked),
        )
        for name in _TEXT_FIELDS:
            sampling.ClearField(name)
        work = worker_pb2.WorkRequest(
            prompt_ids=ids,
            sampling=sampling,
            vocab_size=model.vocab_size,
            priority=self._settings.priority,
            cache_salt=hash_salt(self._settings.cache_salt),
            traceparent=self._traceparent,
            image_places=encoded.image_places,
        )
        self._claim.grow(_BYTES_A_TOKEN * len(ids) + 2 * (opening.ByteSize() + sampling.ByteSize()))
        shared = self._constraints(first.constraints, encoded.constraints)
        text = model.dispatcher.text
        images = {image.hash: self._claim.keep(image.hash, image.SerializeToString) for image in encoded.images}
        token_bytes = (
            await text.token_bytes() if text and (is_scored or (shared and needs_token_bytes(shared.message))) else None
        )
        rules = text.text_rules if text else ""
        named = frozenset(sampling.stop_token_ids).difference(model.usual_end_ids)
        name, is_cut = model.dispatcher.name, len(ids) == kept
        return Prompt(work, opening, name, rules, images, token_bytes, is_cut, named, shared, self._stops)

    def _constraints(self, first: grammar_pb2.Constraints, own: grammar_pb2.Constraints) -> SharedConstraints | None:
        """Only the thinking budget can differ from the first prompt's."""
        if (is_open := own.thinking_budget.markers.is_open) not in self._shared:
            message = grammar_pb2.Constraints()
            message.CopyFrom(first)
            if own.HasField("thinking_budget"):
                message.thinking_budget.CopyFrom(own.thinking_budget)
            if self._has_long_allowed_list:
                message.allowed_token_ids.extend(self._settings.sampling.allowed_token_ids)
            if not (size := message.ByteSize()):
                return None
            self._claim.grow(2 * _BYTES_A_TOKEN * size)
            self._shared[is_open] = SharedConstraints(message)
        return self._shared[is_open]

    def _kept_tokens(self) -> int:
        """0 for all."""
        if (kept := self._settings.truncate_prompt_tokens) != -1:
            return kept
        asked = self._settings.sampling
        answer = asked.max_tokens if asked.HasField("max_tokens") else max(1, asked.min_tokens)
        if not asked.HasField("max_tokens") and self._default_max_tokens < self._context:
            answer = max(answer, self._default_max_tokens)
        return max(1, self._context - answer)

    async def _encode(self, request: GenerateRequest, kept: int) -> tokenizer_pb2.EncodeResponse:
        asked = self._settings.sampling
        asks_constraints = self._first is None and (is_structured(asked) or bool(asked.bad_words))
        if request.token_ids and not (asks_constraints or has_thinking_budget(asked)):
            return tokenizer_pb2.EncodeResponse()
        asking = tokenizer_pb2.EncodeRequest(
            max_tokens=self._context, is_context=True, truncate_to=kept, traceparent=self._traceparent
        )
        if asks_constraints:
            asking.bad_words.extend(asked.bad_words)
            if is_structured(asked):
                asking.structured_output.CopyFrom(asked.structured_output)
        if has_thinking_budget(asked):
            asking.thinking_token_budget = asked.thinking_token_budget
        if request.token_ids:
            limits.check_token_ids("token_ids", tail := request.token_ids[-_PROMPT_TAIL:], self._model.vocab_size)
            asking.prompt_tail.extend(tail)
        else:
            asking.input.prompt = request.prompt
            for message in request.messages:  # `extend` would serialize their images, and parse them again.
                asking.input.messages.add().CopyFrom(message)
            if request.HasField("chat"):
                asking.input.chat.CopyFrom(request.chat)
            if self._settings.HasField("add_special_tokens"):
                asking.input.add_special_tokens = self._settings.add_special_tokens
        async with self._images.loaded(asking.input.messages, self._model.max_images):
            return await self._model.encode(asking)

    def _settle(self, asked: common_pb2.Sampling, room: int, seed: int) -> common_pb2.Sampling:
        sampling = common_pb2.Sampling(seed=seed)
        sampling.MergeFrom(self._model.worker.default_sampling)
        sampling.max_tokens = min(room, max(self._default_max_tokens or room, asked.min_tokens))
        sampling.MergeFrom(asked)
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


def _spells_out_its_start(sampling: common_pb2.Sampling) -> bool:
    """Then a leading space was asked for, and must be kept."""
    return sampling.structured_output.WhichOneof("constraint") in ("regex", "choice", "grammar")
