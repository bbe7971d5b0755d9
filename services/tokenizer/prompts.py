"""From a text or a conversation to token ids."""

from collections.abc import Sequence
from typing import Any

from ..common.errors import RequestError, brief, quoted
from ..protocol import common_pb2, inference_pb2

_ROLES = ("system", "developer", "user", "assistant", "tool")


class PromptEncoder:
    """Safe to use from several threads."""

    def __init__(self, tokenizer: Any, longest_token: int) -> None:
        self._tokenizer, self._longest_token = tokenizer, longest_token

    def encode(self, request: inference_pb2.TokenizeRequest, max_tokens: int = 0) -> list[int]:
        field = "messages" if request.messages else "prompt"
        text = self._render(request.messages) if request.messages else request.prompt
        if max_tokens and len(text) > max_tokens * self._longest_token:
            context = f"this model's maximum context length is {max_tokens} tokens"
            raise RequestError(field, f"{context}, and {len(text)} characters cannot fit in it")
        # A template writes its own BOS.
        special = request.add_special_tokens if request.HasField("add_special_tokens") else not request.messages
        # Unlike encode, this lets go of the GIL, so a long text stalls no answer.
        (encoding,) = self._tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=special)
        return list(encoding.ids)

    def _render(self, messages: Sequence[common_pb2.Message]) -> str:
        template = self._tokenizer.chat_template
        if not template:
            raise RequestError("messages", "this model has no chat template; send a plain prompt instead")
        turns = []
        for index, message in enumerate(messages):
            if message.role not in _ROLES:
                reason = f"it must be one of {', '.join(_ROLES)}, not {quoted(message.role)}"
                raise RequestError(f"messages[{index}].role", reason)
            # OpenAI's newer name for the system role, which few templates know.
            role = "system" if message.role == "developer" and "developer" not in str(template) else message.role
            named = {"name": message.name} if message.HasField("name") else {}
            turns.append({"role": role, "content": message.content, **named})
        try:
            return str(self._tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True))
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError("messages", f"the model's chat template refused them: {brief(error)}") from None
