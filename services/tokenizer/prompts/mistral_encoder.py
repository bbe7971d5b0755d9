"""Prompts for Mistral's own tokenizers. mistral-common turns a chat into token ids, with no template."""

import functools
from collections.abc import Callable
from typing import Any

from ...common.errors import RequestError, brief
from ...protocol import common_pb2, inference_pb2
from ..images import PromptImages
from ..messages.turns import Turn, read_tools, read_turns, text_of
from .encoder import PromptEncoder
from .templates.adapter import render_whole
from .templates.content import as_parts
from .templates.probing import find_style
from .templates.rewriting import Conversation
from .templates.style import Style

_FIRST_WITH_REASONING_EFFORT = 15


class MistralPromptEncoder(PromptEncoder):
    def _prepare(self, request: inference_pb2.TokenizeRequest, images: PromptImages) -> str:
        """This text is only used to refuse a prompt that is far too long. mistral-common builds the real one."""
        calls = (call.arguments for message in request.messages for call in message.tool_calls)
        return "".join([*map(text_of, request.messages), *calls, *(tool.description for tool in request.chat.tools)])

    @functools.cached_property
    def _reserved_names(self) -> set[str]:
        return set()

    def _encode_request(
        self, request: inference_pb2.TokenizeRequest, text: str, special: bool, images: PromptImages
    ) -> Any:
        if not request.messages:
            return self._encode(text, special)
        chat, conversation = request.chat, Conversation(read_turns(request.messages), read_tools(request.chat.tools))
        if chat.continue_final_message and conversation.turns[-1]["role"] != "assistant":
            raise RequestError("continue_final_message", "Mistral's tokenizer can only continue an assistant's turn")
        images.adapt(conversation.turns, "")
        encode, decode = self._chat_encoder(chat), self._tokenizer.decode
        ids = render_whole(conversation, self._style_of(""), self._tool_text(chat), encode, decode)
        return self._encode("", special) + images.expand_ids(ids)

    def _find_style(self, template: str) -> Style:
        encode = self._chat_encoder(common_pb2.ChatOptions())
        return find_style(lambda conversation: self._tokenizer.decode(encode(conversation)))

    def _chat_encoder(self, chat: common_pb2.ChatOptions) -> Callable[[Conversation], list[int]]:
        """mistral-common reads one variable, reasoning_effort, and only from tokenizer version 15 on."""
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        effort = self.template_variables(chat).get("reasoning_effort")
        takes_effort = int(self._tokenizer.text.version.value.removeprefix("v")) >= _FIRST_WITH_REASONING_EFFORT

        def encode(conversation: Conversation) -> list[int]:
            turns: Any = [self._adapt(turn) for turn in conversation.turns]
            tools: Any = conversation.tools or None
            if chat.continue_final_message:
                turns[-1]["prefix"] = True
            whole: Any = ChatCompletionRequest(
                messages=turns, tools=tools, reasoning_effort=effort if takes_effort else None
            )
            return list(self._tokenizer.chat.encode_chat_completion(whole).tokens)

        return encode

    def _adapt(self, turn: Turn) -> Turn:
        """Mistral's chats have no place for a speaker's name, and hold reasoning as a part of the content."""
        kept = ("role", "content", "tool_calls", "tool_call_id", *["name"] * (turn["role"] == "tool"))
        adapted = {key: turn[key] for key in kept if key in turn}
        if (reasoning := turn.get("reasoning")) and self._tokenizer.find("[THINK]") is not None:
            adapted["content"] = [{"type": "thinking", "thinking": reasoning}, *as_parts(turn["content"] or [])]
        return adapted

    def _encode(self, text: str, special: bool) -> Any:
        try:
            return self._tokenizer.text.encode(text, bos=special, eos=False)
        except ValueError as error:  # tekken's pattern gives up on a very long run of spaces.
            raise RequestError("prompt", f"Mistral's tokenizer refused it: {brief(error)}") from None

    def _ids(self, encoding: Any) -> list[int]:
        return list(encoding)
