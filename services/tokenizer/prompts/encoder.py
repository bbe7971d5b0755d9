"""Encodes a text, or a chat through its template, as token ids."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

from ...common.errors import RequestError, quoted, too_long
from ...common.requests.chats import starts_a_turn
from ...common.requests.limits import MAX_TOKENIZE_TOKENS
from ...common.settings.tokenizer import TokenizerSettings
from ...protocol import common_pb2, inference_pb2
from ..images import NO_IMAGES, PromptImages
from ..loading.kimi import kimi_tools_of
from ..messages.json_text import load_object
from ..messages.turns import Turn, read_tools, read_turns, tool_choice
from ..parsing.formats import FORMATS
from ..parsing.reasoning import REASONING_PARSERS
from .efforts import EFFORTS, nearest_effort
from .templates.adapter import render_whole
from .templates.mentions import render_with_mentions
from .templates.probing import find_style
from .templates.rewriting import Conversation
from .templates.style import Style
from .templates.tool_text import ToolText

_SLICE_CHARACTERS = 32 * 1024
_KWARGS = "chat_template_kwargs"


class PromptEncoder:
    """Safe to use from several threads."""

    def __init__(self, tokenizer: Any, longest_token: int, settings: TokenizerSettings | None = None) -> None:
        self._tokenizer, self._longest_token = tokenizer, longest_token
        self._settings = settings or TokenizerSettings()
        self._style_of = functools.cache(self._find_style)  # By template, of which a model has few.
        self._takes_effort = functools.cache(self._try_effort)

    def use_parsers(self, settings: TokenizerSettings) -> None:
        """Take the settings again once `auto` is resolved, before any request."""
        self._settings = settings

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
        if least := self._count_if_far_over(text, most):
            reason = f"{limit} is {most} tokens, and these {len(text)} characters cannot fit in it"
            raise too_long(field, reason, least, most)
        # A template writes its own BOS.
        special = request.add_special_tokens if request.HasField("add_special_tokens") else not request.messages
        if len(encoding := self._encode_request(request, text, special, images)) > most:
            raise too_long(field, f"{limit} is {most} tokens, and this text has {len(encoding)}", len(encoding), most)
        return self._ids(encoding)

    def render(self, request: inference_pb2.TokenizeRequest) -> str:
        """The text of a chat that may have no image."""
        return self._prepare(request, NO_IMAGES.open(request.messages))

    def encode_bad_words(self, words: Sequence[str]) -> list[tuple[int, ...]]:
        """Each word's tokens, with and without a space before it."""
        runs = []
        for word in words:
            if not word:
                raise RequestError("bad_words", "a word cannot be empty")
            for form in {word.lstrip(" ") or word, " " + word.lstrip(" ") if word.strip(" ") else word}:
                runs.append(self.encode_fragment(form))
        return sorted({tuple(run) for run in runs if run})

    def template_variables(self, chat: common_pb2.ChatOptions) -> dict[str, Any]:
        """The request's variables override the server's defaults. A null counts as not given."""
        variables = self._with_switch(load_object(_KWARGS, self._settings.default_chat_template_kwargs or ""))
        if effort := chat.reasoning_effort:
            if chat.fit_effort and effort in EFFORTS:
                effort = nearest_effort(effort, self._takes_effort)
            variables |= self._with_switch({"enable_thinking": effort != "none"})
        given = load_object(_KWARGS, chat.chat_template_kwargs) | ({"reasoning_effort": effort} if effort else {})
        variables |= self._with_switch({name: value for name, value in given.items() if value is not None})
        if taken := variables.keys() & self._reserved_names:
            raise RequestError(_KWARGS, f"{quoted(min(taken))} is not a variable that this model's chats can be given")
        return {name: value for name, value in variables.items() if value is not None}

    def encode_fragment(self, text: str) -> list[int]:
        """The tokens that `text` has in the middle of a prompt. On its own, SentencePiece would add a space to it."""
        newline, ids = self._newline, self._ids(self._encode("\n" + text, special=False))
        return ids[len(newline) :] if ids[: len(newline)] == newline else self._ids(self._encode(text, special=False))

    @functools.cached_property
    def _newline(self) -> list[int]:
        return self._ids(self._encode("\n", special=False))

    @functools.cached_property
    def _reserved_names(self) -> set[str]:
        """A client may not set apply_chat_template's own arguments, since one of them replaces the template."""
        own = {"self", "messages", "conversations", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        return own - {"documents"}

    def _try_effort(self, effort: str) -> bool:
        hello, chat = common_pb2.Message(role="user", content="Hi."), common_pb2.ChatOptions(reasoning_effort=effort)
        with contextlib.suppress(RequestError):
            return bool(self.encode(inference_pb2.TokenizeRequest(messages=[hello], chat=chat)))
        return False

    def _with_switch(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Give the value of `enable_thinking` to the variable that the reasoning parser's family has for it."""
        reasoning = REASONING_PARSERS.get(self._settings.reasoning_parser or "")
        if reasoning and reasoning.switch and "enable_thinking" in variables:
            return {reasoning.switch: variables["enable_thinking"]} | variables
        return variables

    def _count_if_far_over(self, text: str, most: int) -> int:
        """Return 0, or the tokens that were counted before the text was found to be far too long.

        Encoding takes some 600 bytes a token, so a long text is first counted a slice at a time.
        A cut adds a few tokens. Twice the limit leaves room for those, so no text that fits is refused.
        """
        if len(text) > most * self._longest_token:
            return -(-len(text) // self._longest_token)
        if len(text) <= max(most, _SLICE_CHARACTERS):
            return 0
        slices = (text[start : start + _SLICE_CHARACTERS] for start in range(0, len(text), _SLICE_CHARACTERS))
        counts = (len(self._encode(each, special=False)) for each in slices)
        return next((total for total in itertools.accumulate(counts) if total > 2 * most), 0)

    def _encode_request(
        self, request: inference_pb2.TokenizeRequest, text: str, special: bool, images: PromptImages
    ) -> Any:
        return self._encode(text, special)

    def _ids(self, encoding: Any) -> list[int]:
        return list(encoding.ids)

    def _encode(self, text: str, special: bool) -> Any:
        # Unlike encode, this releases the GIL, so a long prompt does not stall the answers that are streaming.
        return self._tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=special)[0]

    def _prepare(self, request: inference_pb2.TokenizeRequest, images: PromptImages) -> str:
        """Render a chat as the text of its prompt."""
        chat, conversation = request.chat, Conversation(read_turns(request.messages), read_tools(request.chat.tools))
        template = self._choose_template(has_tools=bool(conversation.tools))
        render = self._renderer(images.adapt(conversation.turns, template), chat)
        return images.expand_text(render_whole(conversation, self._style_of(template), self._tool_text(chat), render))

    def _find_style(self, template: str) -> Style:
        return find_style(self._renderer(template, common_pb2.ChatOptions()))

    def _tool_text(self, chat: common_pb2.ChatOptions) -> ToolText:
        parser = self._settings.tool_call_parser  # It may still be `auto`.
        return ToolText(parser if parser in FORMATS else None, tool_choice(chat), chat.tool_name)

    def _renderer(self, template: str, chat: common_pb2.ChatOptions) -> Callable[[Conversation], str]:
        """apply_chat_template would drop a content of None, by which DeepSeek's templates know a turn with calls."""
        from transformers.utils.chat_template_utils import render_jinja_template

        kimi = kimi_tools_of(self._tokenizer)
        variables = self._tokenizer.special_tokens_map | self.template_variables(chat)
        variables |= {
            "add_generation_prompt": starts_a_turn(chat),
            "continue_final_message": chat.continue_final_message,
        }

        def render(tools: list[dict[str, Any]], turns: list[Turn]) -> str:
            tools, more = kimi.prepare(tools) if kimi else (tools, {})
            prompts, _ = cast(
                Any, render_jinja_template([turns], [*tools] or None, chat_template=template, **variables | more)
            )
            return str(prompts[0])

        return lambda given: render_with_mentions(given.turns, functools.partial(render, given.tools))

    def _choose_template(self, has_tools: bool) -> str:
        template = self._tokenizer.chat_template
        if isinstance(template, dict):  # Several, by name.
            template = (has_tools and template.get("tool_use")) or template.get("default")
        if not template:
            raise RequestError("messages", "this model has no chat template; send a plain prompt instead")
        return str(template)
