"""From a text or a conversation to token ids."""

import inspect
import itertools
import re
from collections.abc import Sequence
from typing import Any

from ..common.errors import RequestError, brief, quoted
from ..common.request_limits import MAX_TOKENIZE_TOKENS
from ..common.settings import TokenizerSettings
from ..protocol import common_pb2, inference_pb2
from .images import NO_IMAGES, PromptImages
from .json_text import load_object
from .parsing.formats import FORMATS
from .parsing.formats.mistral import mistral_id
from .tool_notes import describe_tools, write_calls
from .turns import Turn, read_tools, read_turns

_SLICE_CHARACTERS = 32 * 1024
_KWARGS = "chat_template_kwargs"
_READS_TOOLS = re.compile(r"\{[{%][^}]*?\btools\b")  # Within a tag: the word alone may be in a system prompt.
_WANTS_MISTRAL_IDS = re.compile(r"\| *length *!= *9")


class PromptEncoder:
    """Safe to use from several threads."""

    def __init__(self, tokenizer: Any, longest_token: int, settings: TokenizerSettings | None = None) -> None:
        self._tokenizer, self._longest_token = tokenizer, longest_token
        self._settings = settings or TokenizerSettings()

    def encode(
        self,
        request: inference_pb2.TokenizeRequest,
        max_tokens: int = 0,
        is_context: bool = False,
        will_cut: bool = False,
        images: PromptImages | None = None,
    ) -> list[int]:
        """With `will_cut`, the caller keeps only the end, so the whole may be longer than the context."""
        field = "messages" if request.messages else "prompt"
        images = NO_IMAGES.open(request.messages) if images is None else images
        text = self._prepare(request, images) if request.messages else request.prompt
        most = max_tokens or MAX_TOKENIZE_TOKENS
        limit = "this model's maximum context length" if is_context else "the limit of Tokenize"
        if will_cut:
            most, limit = max(2 * max_tokens, MAX_TOKENIZE_TOKENS), "the limit for a prompt before its truncation"
        if self._is_far_over(text, most):
            raise RequestError(field, f"{limit} is {most} tokens, and these {len(text)} characters cannot fit in it")
        # A template writes its own BOS.
        special = request.add_special_tokens if request.HasField("add_special_tokens") else not request.messages
        if len(encoding := self._encode_request(request, text, special, images)) > most:
            raise RequestError(field, f"{limit} is {most} tokens, and this text has {len(encoding)}")
        return self._ids(encoding)

    def encode_bad_words(self, words: Sequence[str]) -> list[tuple[int, ...]]:
        """Each word's tokens, with and without a space before it.

        SentencePiece adds that space at the start of a text, so each is also encoded after a line's end.
        """
        newline, runs = self._ids(self._encode("\n", special=False)), []
        for word in words:
            if not word:
                raise RequestError("bad_words", "a word cannot be empty")
            for form in {word.lstrip(" ") or word, " " + word.lstrip(" ") if word.strip(" ") else word}:
                ids = self._ids(self._encode("\n" + form, special=False))
                is_apart = ids[: len(newline)] == newline
                runs.append(ids[len(newline) :] if is_apart else self._ids(self._encode(form, special=False)))
        return sorted({tuple(run) for run in runs if run})

    def template_variables(self, text: str) -> dict[str, Any]:
        """A request's, over the server's. Null means absent."""
        variables = load_object(_KWARGS, self._settings.default_chat_template_kwargs or "")
        variables |= {name: value for name, value in load_object(_KWARGS, text).items() if value is not None}
        for name in variables:
            if not self._takes_variable(name):
                raise RequestError(_KWARGS, f"{quoted(name)} is not a variable that this model's chats can be given")
        return {name: value for name, value in variables.items() if value is not None}

    def _takes_variable(self, name: str) -> bool:
        """transformers' own arguments are not for clients: one of them replaces the template."""
        own = {"self", "messages", "conversations", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        return name == "documents" or name not in own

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

    def _encode_request(
        self, request: inference_pb2.TokenizeRequest, text: str, special: bool, images: PromptImages
    ) -> Any:
        return self._encode(text, special)

    def _ids(self, encoding: Any) -> list[int]:
        return list(encoding.ids)

    def _encode(self, text: str, special: bool) -> Any:
        # Unlike encode, this lets go of the GIL, so a long text stalls no answer.
        return self._tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=special)[0]

    def _prepare(self, request: inference_pb2.TokenizeRequest, images: PromptImages) -> str:
        """A conversation's text."""
        chat, tools = request.chat, read_tools(request.chat.tools)
        template = self._choose_template(has_tools=bool(tools))
        turns = read_turns(request.messages, knows_developer="developer" in template)
        template = images.adapt(turns, template)
        if "tool_calls" not in template:
            write_calls(turns, FORMATS[self._settings.tool_call_parser or "list"])
        if tools and not _READS_TOOLS.search(template):
            describe_tools(turns, tools, chat, self._settings.tool_call_parser)
        images.wrap_texts(turns)
        if _WANTS_MISTRAL_IDS.search(template):
            use_mistral_ids(turns)
        variables = self.template_variables(chat.chat_template_kwargs)
        try:
            text = self._tokenizer.apply_chat_template(
                turns,
                tools=tools or None,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=_starts_a_turn(chat),
                continue_final_message=chat.continue_final_message,
                **variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError("messages", f"the model's chat template refused them: {brief(error)}") from None
        return images.expand_text(str(text))

    def _choose_template(self, has_tools: bool) -> str:
        template = self._tokenizer.chat_template
        if isinstance(template, dict):  # Several, by name.
            template = (has_tools and template.get("tool_use")) or template.get("default")
        if not template:
            raise RequestError("messages", "this model has no chat template; send a plain prompt instead")
        return str(template)


def use_mistral_ids(turns: list[Turn]) -> None:
    for turn in turns:
        for call in turn.get("tool_calls", ()):
            call["id"] = mistral_id(call["id"])
        if turn["role"] == "tool":
            turn["tool_call_id"] = mistral_id(turn.get("tool_call_id", ""))


def _starts_a_turn(chat: common_pb2.ChatOptions) -> bool:
    return chat.add_generation_prompt if chat.HasField("add_generation_prompt") else not chat.continue_final_message
