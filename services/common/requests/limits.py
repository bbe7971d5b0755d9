"""What a request may ask for. The router checks it for the client's sake, and the worker for its own."""

import math
import struct
from collections.abc import Collection, Sized

from ...protocol.common_pb2 import Sampling
from ...protocol.worker_pb2 import WorkerInfo
from ..errors import RequestError, too_long

MAX_TEXT_BYTES = 16 * 1024 * 1024  # A request without its images.
MAX_REQUEST_BYTES = 96 * 1024 * 1024  # Room for ten photos of 6 MiB, in base64.
MAX_IMAGE_BYTES = 20 * 1024 * 1024  # One file.
MAX_IMAGES = 256
MAX_IMAGE_TOKENS = 16384  # Of an image that a tower takes whole, in its own shape.
MAX_FETCH_SECONDS = 20  # For all of a request's images.
MAX_REDIRECTS = 5
MAX_HELD_BYTES = 2 * 1024 * 1024 * 1024  # The bodies, images and whole responses of all of a router's requests.
MAX_RESPONSE_BYTES = 256 * 1024 * 1024  # What the router holds of answers that are not streamed.
MAX_BODY_SILENCE_SECONDS = 10
MAX_JSON_STRUCTURES = 128 * 1024  # Strings, arrays and objects.
MAX_JSON_ITEMS = 2 * 1024 * 1024  # Room for a long context's token ids.
MAX_JSON_DEPTH = 64
MAX_PROTOBUF_FIELDS = 128 * 1024  # A packed list of numbers is one.
MAX_SALT_LENGTH = 1024
MAX_REQUEST_ID_LENGTH = 256
MAX_MESSAGES = 4096
MAX_TOKENIZE_TOKENS = 128 * 1024  # For Detokenize too. A longer context raises it.
SHORT_PROMPT_BYTES = 32 * 1024  # Longer prompts are encoded one at a time.
MAX_LOGIT_BIASES = 1024
DEFAULT_MAX_LOGPROBS = 20  # Alternatives for each token.
MAX_LOGPROBS = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 256
MAX_N = 128
MAX_CHOICES = 1024  # Prompts times n.
MAX_INPUTS = 2048  # Of one request to a pooling model.
MAX_PROMPT_LOGPROBS = 1024 * 1024  # Over all of a request's choices, alternatives included.
MAX_TOOLS = 512
MAX_SCHEMA_BYTES = 512 * 1024  # A structured output's, and those of all tools together.
MAX_INPUT_GRAMMAR_BYTES = 32 * 1024  # Those of all custom tools together.

# Each field's lowest and highest value, and whether the lowest is itself allowed.
RANGES: dict[str, tuple[float, float, bool]] = {
    "max_tokens": (1, math.inf, True),
    "temperature": (0, math.inf, True),
    "top_k": (-1, math.inf, True),
    "top_p": (0, 1, False),
    "min_p": (0, 1, True),
    "presence_penalty": (-2, 2, True),
    "frequency_penalty": (-2, 2, True),
    "repetition_penalty": (0, math.inf, False),
    **dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs"), (0, math.inf, True)),
    "min_tokens": (0, math.inf, True),
    "thinking_token_budget": (-1, math.inf, True),
    "n": (1, MAX_N, True),
}
_FLOAT32 = struct.Struct("f")


def check_count(field: str, entries: Sized, most: int) -> None:
    if len(entries) > most:
        raise RequestError(field, f"it has {len(entries)} entries, and the limit is {most}")


def check_token_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < vocab_size:
            raise RequestError(field, f"{token} is not a token id of this model, whose ids are 0 to {vocab_size - 1}")


def check_range(field: str, value: float) -> None:
    _check_bounds(field, value, *RANGES[field])


def check_sampling(sampling: Sampling, vocab_size: int, max_logprobs: int = DEFAULT_MAX_LOGPROBS) -> None:
    only_scores = sampling.HasField("prompt_logprobs") and not sampling.max_tokens
    for field in ("logprobs", "prompt_logprobs"):
        if not 0 <= (asked := getattr(sampling, field)) <= max_logprobs:
            reason = f"it must be at least 0 and at most {max_logprobs}, not {asked}; --max-logprobs sets that limit"
            raise RequestError(field, reason)
    for descriptor, value in sampling.ListFields():
        if descriptor.name in RANGES and not (descriptor.name == "max_tokens" and only_scores):
            check_range(descriptor.name, value)
    if sampling.HasField("max_tokens") and sampling.min_tokens > sampling.max_tokens:
        raise RequestError("min_tokens", f"it is {sampling.min_tokens}, and max_tokens is only {sampling.max_tokens}")
    for field, most in (
        ("logit_bias", MAX_LOGIT_BIASES),
        ("stop", MAX_STOP_STRINGS),
        ("allowed_token_ids", vocab_size),
    ):
        check_count(field, getattr(sampling, field), most)
    check_token_ids("logit_bias", biased := list(sampling.logit_bias), vocab_size)
    for field in ("stop_token_ids", "allowed_token_ids"):
        check_token_ids(field, getattr(sampling, field)[:], vocab_size)
    for bias in map(sampling.logit_bias.__getitem__, biased):
        if not -100 <= bias <= 100:
            _check_bounds("logit_bias", bias, -100, 100, True)
    for stop in sampling.stop:
        if not 0 < len(stop) <= MAX_STOP_LENGTH:
            raise RequestError("stop", f"a stop string must have 1 to {MAX_STOP_LENGTH} characters, not {len(stop)}")


def max_logprobs_of(worker: WorkerInfo) -> int:
    return worker.max_logprobs if worker.HasField("max_logprobs") else DEFAULT_MAX_LOGPROBS


def check_length(prompt_field: str, prompt_tokens: int, max_tokens: int | None, max_model_len: int) -> None:
    if prompt_tokens == 0:
        raise RequestError(prompt_field, "it has no tokens")
    context = f"this model's maximum context length is {max_model_len} tokens"
    if prompt_tokens + (max_tokens != 0) > max_model_len:
        reason = f"{context}, and a prompt of {prompt_tokens} leaves no room for an answer"
        raise too_long(prompt_field, reason, prompt_tokens, max_model_len)
    if max_tokens is not None and prompt_tokens + max_tokens > max_model_len:
        raise RequestError(
            "max_tokens",
            f"{context}, and the request needs {prompt_tokens + max_tokens} ({prompt_tokens} in the prompt and "
            f"{max_tokens} in the answer); ask for at most {max_model_len - prompt_tokens}",
        )


def input_too_long(tokens: str, max_model_len: int) -> str:
    """For a pooling model."""
    context = f"this model's maximum context length is {max_model_len} tokens, and this input has {tokens}"
    return f"{context}; shorten it, or set truncate_prompt_tokens to -1"


def _check_bounds(field: str, value: float, low: float, high: float, low_is_allowed: bool) -> None:
    if value < math.inf and value <= high and (value >= low if low_is_allowed else value > low):
        return
    wanted = f"at least {low}" if low_is_allowed else f"above {low}"
    wanted += f" and at most {high}" if math.isfinite(high) else "" if abs(value) < math.inf else " and finite"
    raise RequestError(field, f"it must be {wanted}, not {_as_typed(value)}")


def _as_typed(value: float) -> str:
    """Print a value as the client typed it, although protobuf has rounded it to a 32-bit float."""
    if isinstance(value, int):
        return str(value)
    texts = (f"{value:.{digits}g}" for digits in range(6, 10))
    return next((text for text in texts if _FLOAT32.unpack(_FLOAT32.pack(float(text)))[0] == value), str(value))
