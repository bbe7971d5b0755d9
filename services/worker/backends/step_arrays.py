"""A step's inputs and results as arrays, in the form that every back end's kernels use."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..engine.step import Logprobs, Masks, Step, StepResult

# A sampled row's result, in int32 words: the token, its logprob and its rank. The likeliest ids and their logprobs
# follow in turn.
TOKEN, LOGPROB, RANK, TOP_IDS, TOP_VALUES = range(5)


class StepArrays(NamedTuple):
    slots: NDArray[np.int32]  # For each token.
    positions: NDArray[np.int32]  # For each token.
    sequence_starts: NDArray[np.int32]  # Each sequence's first row, and then the number of tokens.
    sampled_rows: NDArray[np.int32]


def flatten_step(step: Step) -> StepArrays:
    slots, starts, counts, samples = np.array([step.slots, step.starts, step.counts, step.samples], np.int32)
    if max(step.counts) == 1:
        rows = np.arange(len(slots) + 1, dtype=np.int32)
        return StepArrays(slots, starts, rows, rows[:-1][samples > 0])
    bounds = np.zeros(len(slots) + 1, np.int32)
    np.cumsum(counts, out=bounds[1:])
    rows = np.arange(bounds[-1], dtype=np.int32)
    positions = rows + np.repeat(starts - bounds[:-1], counts)
    return StepArrays(
        np.repeat(slots, counts), positions, bounds, rows[rows >= np.repeat(bounds[1:] - samples, counts)]
    )


def stack_masks(masks: Masks) -> NDArray[np.int32]:
    """A row for each: its slot, and then its words."""
    rows = np.zeros((len(masks), 1 + max(map(len, masks.values()), default=0)), np.int32)
    for row, (slot, mask) in zip(rows, masks.items(), strict=True):
        row[0], row[1 : 1 + len(mask)] = slot, mask
    return rows


def no_results(width: int) -> StepResult:
    return read_results(np.zeros((0, width), np.int32))


def read_results(results: NDArray[np.int32]) -> StepResult:
    def logprobs(row: int, top: int) -> Logprobs:
        words = results[row]
        floats = words.view(np.float32)
        ids, values = words[TOP_IDS::2][:top], floats[TOP_VALUES::2][:top]
        return Logprobs(float(floats[LOGPROB]), ids.tolist(), values.tolist(), int(words[RANK]))

    return StepResult(results[:, TOKEN].tolist(), logprobs, results)
