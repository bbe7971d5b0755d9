"""Sampling, written for clarity: the definition that the kernels are tested against."""

import numpy as np
from numpy.typing import NDArray

from ...engine.step import FAILED_TOKEN
from ..slot_table import BIAS_IDS, BIAS_VALUES, MASK, SlotLayout, SlotSettings, read_settings
from ..step_arrays import LOGPROB, RANK, TOKEN, TOP_IDS, TOP_VALUES

_LOGIT_LIMIT = 1e30


def sample_row(
    logits: NDArray[np.float32], slot: NDArray[np.int32], layout: SlotLayout, position: int, result: NDArray[np.int32]
) -> None:
    """Choose the token at `position` for a row of the slot table, or score the prompt's own, and fill in `result`."""
    settings, tokens = read_settings(slot), slot[layout.tokens :]
    in_prompt = position < settings.prompt_length
    if not np.isfinite(logits).all():
        result[TOKEN] = tokens[position] if in_prompt else FAILED_TOKEN
        return
    if in_prompt:
        token, top = int(tokens[position]), settings.prompt_logprobs
        result[RANK] = 1 + np.count_nonzero(logits[: settings.vocab_size] > logits[token])
    else:
        scores = _adjust(logits[: settings.vocab_size].copy(), settings, slot, tokens[:position])
        token = _draw(scores, settings, position) if settings.temperature else int(scores.argmax())
        top = settings.logprobs
    result[TOKEN] = token
    if top >= 0:
        shifted = logits.astype(np.float64) - logits.max()
        logprobs = shifted - np.log(np.exp(shifted).sum())
        likeliest = np.argsort(-logits[: settings.vocab_size], kind="stable")[:top]
        result[TOP_IDS::2][:top] = likeliest
        result.view(np.float32)[TOP_VALUES::2][:top] = logprobs[likeliest]
        result.view(np.float32)[LOGPROB] = logprobs[token]


def _adjust(
    scores: NDArray[np.float32], settings: SlotSettings, slot: NDArray[np.int32], history: NDArray[np.int32]
) -> NDArray[np.float32]:
    scores[slot[BIAS_IDS:][: settings.biases]] += slot[BIAS_VALUES:][: settings.biases].view(np.float32)
    seen = np.unique(history[history < len(scores)])
    counts = np.bincount(history[settings.prompt_length :], minlength=len(scores))[seen].astype(np.float32)
    with np.errstate(over="ignore"):
        old, repetition = scores[seen], settings.repetition_penalty
        new = np.where(old > 0, old / repetition, old * repetition)
    new -= np.where(counts > 0, settings.frequency_penalty * counts + settings.presence_penalty, 0)
    scores[seen] = np.clip(new, -_LOGIT_LIMIT, _LOGIT_LIMIT)
    if settings.masked:
        scores[np.unpackbits(slot[MASK:].view(np.uint8), count=len(scores), bitorder="little") == 0] = -np.inf
    return scores


def _draw(scores: NDArray[np.float32], settings: SlotSettings, position: int) -> int:
    weights = np.exp((scores.astype(np.float64) - scores.max()) / settings.temperature)  # The likeliest has 1.
    weights[weights < settings.min_p] = 0
    order = np.argsort(-scores)
    if settings.top_k:
        weights[scores < scores[order[settings.top_k - 1]]] = 0
    if settings.top_p < 1:
        running = np.cumsum(weights[order])
        weights[scores < scores[order[np.searchsorted(running, settings.top_p * running[-1])]]] = 0
    return int((weights / -np.log1p(-noise(settings.seed, position, len(scores)))).argmax())


def noise(seed: int, position: int, tokens: int) -> NDArray[np.float64]:
    """Each token's noise, as `slot_table.h` defines it."""
    key = _split_mix(_split_mix(np.array([seed], np.uint64), [0]), [position])
    words = (_split_mix(key, np.arange(tokens)) >> np.uint64(32)).astype(np.float32)
    return np.minimum((words + np.float32(0.5)) / np.float32(2**32), np.float32(0.99999994)).astype(np.float64)


def _split_mix(seed: NDArray[np.uint64], index: list[int] | NDArray[np.int_]) -> NDArray[np.uint64]:
    z = seed + (np.array(index, np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))
