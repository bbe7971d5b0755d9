"""How far an engine's predictions are from the 16-bit model's: the mean KL divergence for a token of real text.

The 16-bit model is transformers', computing in float32. The text is stretches of the help texts that come with Python.
"""

import re
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers
from numpy.typing import NDArray

from tests.support.engines import load, make_sequence
from tokenyard.worker.backends.cpu.recording import Recording, as_array

_STRETCH, _STRETCHES = 512, 8

Predict = Callable[[list[int]], NDArray[np.float32]]  # The logits after each of the tokens.


def help_text_tokens(folder: Path) -> list[int]:
    text = re.sub(r"[ \t]+", " ", "\n".join(topics[name] for name in sorted(topics)))
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


class Divergence:
    def __init__(self, folder: Path) -> None:
        tokens = help_text_tokens(folder)
        self._texts = [tokens[len(tokens) // _STRETCHES * index :][:_STRETCH] for index in range(_STRETCHES)]
        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        with torch.no_grad():
            self._expected = [model(torch.tensor([text])).logits[0].log_softmax(-1) for text in self._texts]

    def of(self, predict: Predict) -> float:
        total = 0.0
        for text, expected in zip(self._texts, self._expected, strict=True):
            found = torch.from_numpy(predict(text)).log_softmax(-1)
            total += float((expected.exp() * (expected - found)).sum(dtype=torch.float64))
        return total / (_STRETCH * _STRETCHES)


def our_predictions(folder: Path, **settings: Any) -> Predict:
    """No API gives whole rows of logits, so they are read from the CPU back end while it scores a prompt."""
    with mock.patch.object(Recording, "record_sampling", autospec=True, side_effect=Recording.record_sampling) as spy:
        model = load(folder, **settings)
    logits = spy.call_args.args[1].rows

    def predict(tokens: list[int]) -> NDArray[np.float32]:
        sequence, rows = make_sequence(model, tokens, 1, prompt_logprobs=0), []
        sequence.unscored = len(tokens) - 1
        model.engine.scheduler.add(sequence)
        while model.engine.busy:
            model.engine.step()
            rows.append(as_array(logits).copy())
        return np.concatenate(rows)

    return predict
