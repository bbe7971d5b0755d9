"""From a router's request to a sequence. The kernels index memory with its values, so nothing is taken on trust."""

from collections.abc import Iterable, Mapping

from ...common.errors import RequestError, internal, unavailable
from ...common.requests.limits import check_length, check_sampling, check_token_ids, max_logprobs_of
from ...protocol import common_pb2, worker_pb2
from ...protocol.image_pb2 import ImagePlace
from ..cache.adapter_slots import Adapter
from ..engine.sequence import Sequence
from ..guidance.rules import Rules
from ..models.pooling.config import PoolingConfig
from ..models.pooling.results import PooledInput
from .streams import RouterStream

_NO_SAMPLING = common_pb2.Sampling()


def to_sequence(
    request: worker_pb2.WorkRequest,
    info: worker_pb2.WorkerInfo,
    has_encoder: bool,
    stream: RouterStream,
    whole_image_tokens: int = 0,
) -> Sequence:
    model = info.model
    sampling, prompt, generated = request.sampling, list(request.prompt_ids), list(request.generated_ids)
    if not 0 < request.vocab_size <= model.vocab_size:
        raise RequestError("vocab_size", f"it must be from 1 to {model.vocab_size}")
    check_token_ids("prompt_ids", prompt, model.vocab_size)
    check_token_ids("generated_ids", generated, model.vocab_size)
    check_sampling(sampling, request.vocab_size, max_logprobs_of(info))
    check_length("prompt_ids", len(prompt), sampling.max_tokens, model.max_model_len)
    scored = sampling.HasField("prompt_logprobs") and not generated
    if sampling.max_tokens <= len(generated) and not scored:
        raise RequestError("max_tokens", f"it must be above the {len(generated)} tokens that the answer already has")
    rules = stream.rules.get(request.constraints_id) if request.constraints_id else Rules(request.constraints)
    if rules is None or (rules.needs_token_bytes and not stream.grammars):
        raise internal("the router sent a request before its constraints, or before the tokens' bytes")
    if request.image_places and not has_encoder:
        raise RequestError("messages", "this worker's model takes no images")
    _check_places(request.image_places, len(prompt), whole_image_tokens)
    guided = sampling.max_tokens and (sampling.min_tokens or not rules.is_empty)
    return Sequence(
        key=None,
        tokens=prompt + generated,
        prompt_length=len(prompt),
        max_length=len(prompt) + sampling.max_tokens,
        sampling=sampling,
        vocab_size=request.vocab_size,
        stop_ids=frozenset(sampling.stop_token_ids),
        priority=request.priority,
        cache_salt=request.cache_salt,
        rules=rules if guided else None,
        images=list(request.image_places),
        unscored=len(prompt) - 1 if scored else 0,
    )


def to_pooled_sequence(request: worker_pb2.WorkRequest, info: worker_pb2.WorkerInfo, config: PoolingConfig) -> Sequence:
    model, work, prompt = info.model, request.pooling, list(request.prompt_ids)
    if not request.HasField("pooling"):
        raise RequestError("model", "it is a pooling model, which generates no text")
    check_token_ids("prompt_ids", prompt, model.vocab_size)
    if not 0 <= work.second_segment < len(prompt) <= model.max_model_len:
        raise RequestError("prompt_ids", f"an input must have from 1 to {model.max_model_len} tokens")
    if not 0 <= work.dimensions <= model.dimensions:
        raise RequestError("dimensions", f"it must be from 1 to {model.dimensions}")
    sequence = Sequence(None, prompt, len(prompt), len(prompt), _NO_SAMPLING, model.vocab_size)
    sequence.priority, sequence.cache_salt = request.priority, request.cache_salt
    sequence.pooling = PooledInput(config, work)
    return sequence


def find_adapter(digest: str, held: Mapping[str, Adapter]) -> Adapter | None:
    if digest and digest not in held:
        raise unavailable("the adapter was unloaded while this request waited")
    return held.get(digest)


def _check_places(places: Iterable[ImagePlace], prompt_length: int, whole_image_tokens: int) -> None:
    end = 0
    for number, place in enumerate(places, 1):
        if not place.hash or not 0 < len(place.starts) == len(place.counts):
            raise RequestError("image_places", f"image {number} needs a hash, and a count for each of its starts")
        if place.columns and (place.columns < 0 or len(place.counts) > 1 or place.counts[0] % place.columns):
            raise RequestError("image_places", f"image {number}'s tokens are not a grid of {place.columns} columns")
        if 0 < whole_image_tokens < max(place.counts):
            reason = f"image {number} has {max(place.counts)} tokens, and this worker takes {whole_image_tokens}"
            raise RequestError("messages", f"{reason}; give it the tokenizer's --mm-processor-kwargs")
        for start, count in zip(place.starts, place.counts, strict=True):
            if not end <= start < start + count <= prompt_length:
                raise RequestError("image_places", f"image {number}'s runs are not in order within the prompt")
            end = start + count
