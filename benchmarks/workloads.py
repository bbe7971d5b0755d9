"""What the contenders are timed on. Decoding is greedy, and prompts are random token ids that no cache has seen."""

import functools
import random
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub.utils

from .downloads import download
from .limits import Limits

MODEL, VOCAB_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@functools.cache
def model_folder(model: str = MODEL) -> Path:
    huggingface_hub.utils.disable_progress_bars()
    return download(model, ["*.json", "model.safetensors", "merges.txt"])


@dataclass(frozen=True)
class Workload:
    streams: int
    prompt_tokens: int
    output_tokens: int
    decoding_only: bool = False  # Timed from the first token on, so the prompt may come from a cache.

    def prompts(self) -> list[list[int]]:
        return [random.choices(range(256, VOCAB_SIZE), k=self.prompt_tokens) for _ in range(self.streams)]

    def rate(self, seconds: float) -> float:
        return self.streams * (self.output_tokens - self.decoding_only) / seconds

    def show(self, seconds: float) -> str:
        return f"{seconds:.2f} s" if self.output_tokens == 1 else f"{self.rate(seconds):.0f} tokens/s"

    def least_seconds(self, limits: Limits) -> float:
        prefill = 0 if self.decoding_only else limits.step_seconds(self.streams, 0, self.prompt_tokens)
        return prefill + limits.decoding_seconds(self.streams, self.prompt_tokens, self.output_tokens - 1)


ONE_STREAM = Workload(1, 32, 128)
SIXTEEN_STREAMS = Workload(16, 128, 128)
FIRST_TOKEN = Workload(1, 1024, 1)
LONG_CONTEXT = Workload(1, 4096, 65, decoding_only=True)
