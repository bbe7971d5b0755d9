"""From a text or a conversation to token ids."""

import itertools
from collections.abc import Sequence
from typing import Any

from ..common.errors import RequestError, brief, quoted
from ..common.request_limits import MAX_TOKENIZE_TOKENS
from ..protocol import common_pb2, inference_pb2

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SLICE_CHARACTERS = 32 * 1024


class PromptEncoder:
    """Safe to use from several threads."""

    def __init__(self, tokenizer: Any, longest_token: int) -> None:
        self._tokenizer, self._longest_token = tokenizer, longest_token

    def encode(
        self, request: inference_pb2.TokenizeRequest, max_tokens: int = 0, is_context: bool = False
    ) -> list[int]:
        field = "messages" if request.messages else "prompt"
        text = self._prepare(request.messages) if request.messages else request.prompt
        most = max_tokens or MAX_TOKENIZE_TOKENS
        limit = "this model's maximum context length" if is_context else "the limit of Tokenize"
        if self._is_far_over(text, most):
            raise RequestError(field, f"{limit} is {most} tokens, and these {len(text)} characters cannot fit in it")
        # A template writes its own BOS.
        special = request.add_special_tokens if request.HasField("add_special_tokens") else not request.messages
        if len(encoding := self._encode_request(request, text, special)) > most:
            raise RequestError(field, f"{limit} is {most} tokens, and this text has {len(encoding)}")
        return self._ids(encoding)

    def _is_far_over(self, text: str, most: int) -> bool:
        """Encoding takes some 600 bytes a token, so a long text is first counted a slice at a time.

        A cut adds a few tokens. Twice the limit leaves room for those, so no text that fits is refused.
        """
        if len(text) > most * self._longest_token:
            return True
        if len(text) <= max(most, _SLICE_CHARACTERS):
            return False
        slices = (text[start : start + _SLICE_CHARACTERS] for start in range(0, len(text), _SLICE_CHARACTERS))
        counts = (len(self._encode(each, special=False)) for each in slices)
        return any(total > 2 * most for total in itertools.accumulate(counts))

    def _encode_request(self, request: inference_pb2.TokenizeRequest, text: str, special: bool) -> Any:
        return self._encode(text, special)

    def _ids(self, encoding: Any) -> list[int]:
        return list(encoding.ids)

    def _encode(self, text: str, special: bool) -> Any:
        # Unlike encode, this lets go of the GIL, so a long text stalls no answer.
        return self._tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=special)[0]

    def _prepare(self, messages: Sequence[common_pb2.Message]) -> str:
        """A conversation's text."""
        template = self._tokenizer.chat_template
        if not template:
            raise RequestError("messages", "this model has no chat template; send a plain prompt instead")
        turns = read_turns(messages, knows_developer="developer" in str(template))
        try:
            return str(self._tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True))
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError("messages", f"the model's chat template refused them: {brief(error)}") from None


def read_turns(messages: Sequence[common_pb2.Message], knows_developer: bool) -> list[dict[str, str]]:
    turns = []
    for index, message in enumerate(messages):
        if message.role not in _ROLES:
            reason = f"it must be one of {', '.join(_ROLES)}, not {quoted(message.role)}"
            raise RequestError(f"messages[{index}].role", reason)
        # OpenAI's newer name for the system role, which few templates know.
        role = "system" if message.role == "developer" and not knows_developer else message.role
        named = {"name": message.name} if message.HasField("name") else {}
        turns.append({"role": role, "content": message.content, **named})
    return turns
