"""The results of `generate` and `chat`, in vLLM's shapes."""

from dataclasses import dataclass


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # 1 for the likeliest token. None for a sampled token that is not among the alternatives.
    decoded_token: str | None = None


Logprobs = dict[int, Logprob]  # For one position, by token id. The token that stands there comes first.


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None  # Like `logprobs`, it is None unless logprobs were asked for.
    logprobs: list[Logprobs] | None
    finish_reason: str | None = None  # "stop" or "length".
    stop_reason: int | str | None = None
    lora_request: None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None  # Nothing predicts the first token, so its entry is None.
    outputs: list[CompletionOutput]
    finished: bool = True
    num_cached_tokens: int = 0
    # Programs that were written for vLLM read these.
    metrics: None = None
    lora_request: None = None
    encoder_prompt: None = None
    encoder_prompt_token_ids: None = None
