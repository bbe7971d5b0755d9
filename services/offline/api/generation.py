"""One prompt's way through the router's routes: it is tokenized, then answered, and the answer put in vLLM's shape."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ...common.errors import RequestError
from ...common.requests.limits import check_length
from ..server.connection import Connection
from .calls import Json, post
from .outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from .sampling_params import SamplingParams


@dataclass
class Generation:
    request_id: str
    params: SamplingParams
    fields: Json  # Of the request's body, but for the prompt.
    source: Json  # What /tokenize takes: `prompt`, or `messages` with their options.
    token_ids: list[int] | None = None  # The prompt's, if the caller gave them.

    @property
    def is_chat(self) -> bool:
        return "messages" in self.source


class Generator:
    def __init__(self, max_model_len: int, has_tokenizer: bool) -> None:
        self._max_model_len, self._has_tokenizer = max_model_len, has_tokenizer
        self._token_texts: dict[int, str] = {}

    async def prepare(self, connection: Connection, generation: Generation) -> None:
        """Tokenize the prompt. As in vLLM's offline API, `max_tokens` is cut to the room that the prompt leaves."""
        fields, ids = generation.fields, generation.token_ids
        if ids is None:
            ids = (await post(connection, "/tokenize", generation.source))["tokens"]
        length, wanted = len(ids), fields.get("max_tokens", self._max_model_len)
        if (kept := fields.get("truncate_prompt_tokens")) == -1:  # The router keeps what leaves room for the answer.
            length = min(length, max(1, self._max_model_len - fields.get("max_tokens", 1)))
        elif kept and kept > 0:
            length = min(length, kept)
        try:
            check_length("prompt", length, 0 if wanted == 0 else None, self._max_model_len)
        except RequestError as error:
            raise ValueError(error.reason) from None
        room = self._max_model_len - length
        fields |= {"max_tokens": min(wanted, room), "min_tokens": min(fields.get("min_tokens", 0), room)}
        if not generation.is_chat:
            fields["prompt"] = ids

    async def answer(self, connection: Connection, generation: Generation) -> RequestOutput:
        body = generation.fields | {"return_token_ids": True, "return_tokens_as_token_ids": True}
        prompt: str | None
        if generation.is_chat:
            if "logprobs" in body:
                body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
            response = about_prompt = await post(connection, "/v1/chat/completions", body | generation.source)
            prompt = await self._text_of(connection, response["prompt_token_ids"])
        else:
            response = await post(connection, "/v1/completions", body)
            about_prompt, prompt = response["choices"][0], generation.source.get("prompt")
        scores = about_prompt.get("prompt_logprobs")
        output = RequestOutput(
            request_id=generation.request_id,
            prompt=prompt,
            prompt_token_ids=about_prompt["prompt_token_ids"],
            prompt_logprobs=scores and [entry and _prompt_logprobs(entry) for entry in scores],
            outputs=[await self._output(connection, generation.params, choice) for choice in response["choices"]],
            num_cached_tokens=response["usage"]["prompt_tokens_details"]["cached_tokens"],
        )
        if generation.params.detokenize and self._has_tokenizer:
            for entries in (output.prompt_logprobs, *(each.logprobs for each in output.outputs)):
                await self._name_tokens(connection, entries or ())
        return output

    async def _output(self, connection: Connection, params: SamplingParams, choice: Json) -> CompletionOutput:
        ids, logprobs, total = choice["token_ids"], None, None
        if choice["logprobs"] is not None:
            logprobs = _sampled_logprobs(choice["logprobs"], ids, params.logprobs or 0)
            total = sum(entry[token].logprob for token, entry in zip(ids, logprobs, strict=True))
        text = await self._whole_text(connection, params, choice) if params.detokenize else ""
        reason = "length" if choice["finish_reason"] == "length" else "stop"
        return CompletionOutput(choice["index"], text, ids, total, logprobs, reason, choice["stop_reason"])

    async def _whole_text(self, connection: Connection, params: SamplingParams, choice: Json) -> str:
        """vLLM's offline results are not parsed. So if a parser took anything out, the tokens are decoded again."""
        message = choice.get("message") or {"content": choice["text"]}
        if not (message.get("reasoning") or message.get("tool_calls")):
            return str(message["content"])
        ids, stop, keeps_stop = choice["token_ids"], choice["stop_reason"], params.include_stop_str_in_output
        ends_on_a_token = choice["finish_reason"] != "length" and not isinstance(stop, str)
        text = await self._text_of(
            connection, ids[:-1] if ends_on_a_token and not keeps_stop else ids, params.skip_special_tokens
        )
        return text[: text.rindex(stop) + len(stop) * keeps_stop] if isinstance(stop, str) and stop in text else text

    async def _name_tokens(self, connection: Connection, entries: Iterable[Logprobs | None]) -> None:
        for entry in filter(None, entries):
            for token, logprob in entry.items():
                if token not in self._token_texts:
                    self._token_texts[token] = await self._text_of(connection, [token])
                logprob.decoded_token = self._token_texts[token]

    async def _text_of(self, connection: Connection, ids: list[int], skips_special: bool = False) -> str:
        return str(
            (await post(connection, "/detokenize", {"tokens": ids, "skip_special_tokens": skips_special}))["prompt"]
        )


def _prompt_logprobs(entry: Json) -> Logprobs:
    return {int(token): Logprob(each["logprob"], each["rank"]) for token, each in entry.items()}


def _sampled_logprobs(given: Json, ids: list[int], alternatives: int) -> list[Logprobs]:
    """Each position's tokens come likeliest first, and are followed by the sampled one if it is not among them."""
    positions: list[dict[str, Any]] = given.get("top_logprobs") or [
        {each["token"]: each["logprob"] for each in (*entry["top_logprobs"], entry)}
        for entry in given.get("content", ())
    ]
    entries = []
    for sampled, position in zip(ids, positions, strict=True):
        entry = {
            int(name.removeprefix("token_id:")): Logprob(logprob, rank if rank <= alternatives else None)
            for rank, (name, logprob) in enumerate(position.items(), 1)
        }
        entries.append({sampled: entry[sampled]} | entry)
    return entries
