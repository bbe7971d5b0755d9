"""Encodes the inputs of a pooling model: texts, conversations, and pairs of a query and a document."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...common.errors import RequestError, brief
from ...common.requests.limits import input_too_long
from ...protocol.inference_pb2 import Input, TokenizeRequest
from ...protocol.tokenizer_pb2 import EncodedInput, EncodeInputsRequest, EncodeInputsResponse
from .encoder import PromptEncoder

Render = Callable[[str, str], str]  # From a query and a document to a prompt.

_MARGIN = 128  # Cutting a text changes its last word's tokens, so that many more are read than are kept.
_CHARACTERS_PER_TOKEN, _MOST_CHARACTERS = 8, 1 << 20
_QUERY_ROLE = re.compile(r"""["']query["']""")
# The prompt that Qwen3-Reranker was trained with, from its model card.
_QWEN3_START = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_QWEN3_END = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


class _Frame(NamedTuple):
    """The special tokens that the tokenizer puts around one text or two."""

    gaps: list[list[int]]  # Before the first, after it, and after any second.
    second_segment: int | None = None  # How far into the middle gap that starts, if the tokenizer marks one.

    @property
    def size(self) -> int:
        return sum(map(len, self.gaps))


class _Tokens(NamedTuple):
    ids: list[int]
    is_whole: bool  # If not, the text has more.


class InputEncoder:
    """Safe to use from several threads."""

    def __init__(self, tokenizer: Any, chats: PromptEncoder) -> None:
        self._tokenizer, self._chats, self._frame = tokenizer, chats, functools.cache(self._find_frame)

    def encode(self, request: EncodeInputsRequest) -> EncodeInputsResponse:
        response, query = (
            EncodeInputsResponse(),
            functools.cache(lambda text: self._tokens(text, request, request.max_tokens_per_query)),
        )
        try:
            if not hasattr(self._tokenizer, "backend_tokenizer"):
                raise RequestError("", "pooling models need transformers' tokenizer files; try --tokenizer-mode hf")
            for given, asked in zip(request.inputs, itertools.cycle(request.queries or [None]), strict=False):
                if asked is None:
                    response.inputs.append(self._single(given, request))
                    continue
                asked, document = _prepared(request.format.prompt + asked, request), _prepared(given.text, request)
                if render := self._pair_prompt(asked, request):
                    response.inputs.append(self._within_prompt(render, asked, document, request))
                else:
                    tokens = query(asked), self._tokens(document, request, request.max_tokens_per_doc)
                    response.inputs.append(self._framed(tokens, request, usually_special=True))
        except RequestError as error:
            response.refusal.CopyFrom(error.to_proto())
        return response

    def _single(self, given: Input, request: EncodeInputsRequest) -> EncodedInput:
        if given.messages:
            text = self._chats.render(TokenizeRequest(messages=given.messages, chat={"add_generation_prompt": False}))
        else:
            text = request.format.prompt + given.text
        tokens = self._tokens(_prepared(text, request), request, request.max_tokens_per_doc)
        return self._framed([tokens], request, usually_special=not given.messages)

    def _framed(self, texts: Sequence[_Tokens], request: EncodeInputsRequest, usually_special: bool) -> EncodedInput:
        is_special = request.add_special_tokens if request.HasField("add_special_tokens") else usually_special
        frame = self._frame(len(texts), is_special)
        kept = _fit(texts, frame.size, request)
        ids = [*frame.gaps[0], *(token for own, gap in zip(kept, frame.gaps[1:], strict=True) for token in own + gap)]
        second = 0 if frame.second_segment is None else len(frame.gaps[0]) + len(kept[0]) + frame.second_segment
        return EncodedInput(token_ids=ids, second_segment=second if second < len(ids) else 0)

    def _find_frame(self, texts: int, is_special: bool) -> _Frame:
        sample = self._tokenizer.backend_tokenizer.encode(*"ab"[:texts], add_special_tokens=is_special)
        owners, gaps, after_first = sample.sequence_ids, [list[int]() for _ in range(texts + 1)], 0
        place = 0
        for index, (token, owner) in enumerate(zip(sample.ids, owners, strict=True)):
            if owner is None:
                gaps[place].append(token)
            else:
                place, after_first = owner + 1, after_first if owner else index + 1
        return _Frame(gaps, sample.type_ids.index(1) - after_first if texts > 1 and 1 in sample.type_ids else None)

    def _tokens(self, text: str, request: EncodeInputsRequest, most: int = 0) -> _Tokens:
        """It reads only as much of a long text as could be kept. `most` cuts it, if it is not 0."""
        wanted = min(most or request.max_tokens, request.max_tokens) + _MARGIN
        size, limit = _CHARACTERS_PER_TOKEN * wanted, max(_MOST_CHARACTERS, 8 * _CHARACTERS_PER_TOKEN * wanted)
        while len(ids := self._ids(text[-size:] if request.cuts_left else text[:size])) <= wanted and size < len(text):
            if size >= limit:
                raise RequestError("", f"it has over {limit:,} characters, which make almost no tokens")
            size = min(4 * size, limit)
        if 0 < most < len(ids):
            return _Tokens(_cut(ids, most, request), True)
        return _Tokens(ids, size >= len(text))

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def _pair_prompt(self, query: str, request: EncodeInputsRequest) -> Render | None:
        """None for a model that takes the two texts side by side."""
        template, instruction = self._tokenizer.chat_template, request.instruction
        if request.format.has_qwen3_prompt and query.startswith("<|im_start|>"):  # As vLLM's older example sends it.
            return lambda query, document: query + document.removesuffix(_QWEN3_END) + _QWEN3_END
        if isinstance(template, str) and _QUERY_ROLE.search(template):
            return functools.partial(self._by_template, instruction)
        if request.format.has_qwen3_prompt:
            start = f"{_QWEN3_START}<Instruct>: {instruction or _QWEN3_INSTRUCTION}"
            return lambda query, document: f"{start}\n<Query>: {query}\n<Document>: {document}{_QWEN3_END}"
        if instruction:
            raise RequestError("instruction", "this model has no place for it; put it in the query")
        return None

    def _by_template(self, instruction: str, query: str, document: str) -> str:
        """vLLM's templates read an instruction from a variable, and sentence-transformers' from a system message."""
        turns = [{"role": "query", "content": query}, {"role": "document", "content": document}]
        turns[:0] = [{"role": "system", "content": instruction}] * bool(instruction)
        variables = dict.fromkeys(("instruction", "instruct") * bool(instruction), instruction)
        try:
            text = str(self._tokenizer.apply_chat_template(turns, tokenize=False, **variables))
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError("", f"the chat template failed on this pair: {brief(error)}") from None
        if instruction.strip() not in text:
            raise RequestError("instruction", "this model's chat template has no place for it; put it in the query")
        return text

    def _within_prompt(self, render: Render, query: str, document: str, request: EncodeInputsRequest) -> EncodedInput:
        """Only the two texts are cut, since the model reads its score at the prompt's very end."""
        texts, limits = (query, document), (request.max_tokens_per_query, request.max_tokens_per_doc)
        whole = [self._tokens(text, request) for text in texts]
        tokens = [
            _Tokens(_cut(own.ids, most, request), True) if 0 < most < len(own.ids) else own
            for own, most in zip(whole, limits, strict=True)
        ]
        around = len(self._tokens(render("", ""), request).ids)
        if all(own.is_whole for own in whole) and tokens == whole:
            if len((prompt := self._tokens(render(*texts), request)).ids) <= request.max_tokens:
                return EncodedInput(token_ids=prompt.ids)
            around = max(around, len(prompt.ids) - sum(len(own.ids) for own in whole) if prompt.is_whole else 0)
        while True:  # Tokens may join differently within the prompt, so it may take a second try.
            kept = _fit(tokens, around, request)
            cut = (
                text if own == full.ids else self._tokenizer.backend_tokenizer.decode(own, False)
                for text, own, full in zip(texts, kept, whole, strict=True)
            )
            if (extra := len(ids := self._ids(render(*cut))) - request.max_tokens) <= 0:
                return EncodedInput(token_ids=ids)
            around += extra


def _prepared(text: str, request: EncodeInputsRequest) -> str:
    return text.lower() if request.format.lowercases else text


def _cut(ids: list[int], count: int, request: EncodeInputsRequest) -> list[int]:
    return ids[max(len(ids) - count, 0) :] if request.cuts_left else ids[:count]


def _fit(texts: Sequence[_Tokens], around: int, request: EncodeInputsRequest) -> list[list[int]]:
    """As transformers cuts a pair: the longer text loses tokens first, until each has half of the room."""
    lengths, room = [len(text.ids) for text in texts], request.max_tokens - around
    if sum(lengths) <= room:
        return [text.ids for text in texts]
    if not request.truncates:
        is_known = all(text.is_whole for text in texts)
        raise RequestError("", input_too_long(str(around + sum(lengths)) if is_known else "more", request.max_tokens))
    if room < len(texts):
        reason = f"the model's own tokens take {around} of the {request.max_tokens}, which leaves no room for the text"
        raise RequestError("truncate_prompt_tokens", reason)
    if len(texts) == 1:
        return [_cut(texts[0].ids, room, request)]
    of_shorter = min(*lengths, room // 2)
    counts = (of_shorter, room - of_shorter) if lengths[0] <= lengths[1] else (room - of_shorter, of_shorter)
    return [_cut(text.ids, count, request) for text, count in zip(texts, counts, strict=True)]
