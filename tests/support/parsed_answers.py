"""The tokenizer's parsers and grammars, in this process, over a vocabulary of bytes and markers."""

import dataclasses
import functools
import json
import types

import llguidance
import tokenizers

from tokenyard.common.settings.tokenizer import TokenizerSettings
from tokenyard.protocol.grammar_pb2 import TokenBytes
from tokenyard.protocol.tokenizer_pb2 import EncodeRequest, OpenAnswer
from tokenyard.tokenizer.answer_rules import AnswerRules
from tokenyard.tokenizer.detokenizing.answer_text import AnswerText
from tokenyard.tokenizer.grammars.checker import GrammarChecker
from tokenyard.tokenizer.loading.vocabulary import Vocabulary
from tokenyard.tokenizer.parsing.answer_parser import AnswerParser, Ending, markers_of

MARKERS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<minimax:tool_call>", "</minimax:tool_call>"),
    *("<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
]
EOS = 256
# With hermes, llama3_json, minimax_m2, minimax_m3, mistral and the channels, each way of reading calls is here once.
OTHER_SYNTAXES = (
    *("qwen3_coder", "glm47", "hy_v3", "deepseek_v32", "kimi_k2", "deepseek_v3", "gemma4"),
    *("pythonic", "lfm2", "olmo3", "internlm", "granite", "phi4_mini_json"),
)


def tool(name, schema=None, strict=False):
    return {"name": name, "parameters": json.dumps(schema) if schema else "", "strict": strict}


def closed(optional=(), **properties):
    required = [key for key in properties if key not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


@dataclasses.dataclass
class Joined:
    """An answer's pieces, put together as a client does."""

    content: str = ""
    reasoning: str = ""
    calls: list = dataclasses.field(default_factory=list)  # Each is an id, a name and arguments.
    ends_with_calls: bool = False

    def add(self, content, parsed):
        self.content += content
        if parsed:
            self.reasoning += parsed.reasoning
            self.ends_with_calls |= parsed.ends_with_calls
            for piece in parsed.tool_calls:
                assert bool(piece.id) == bool(piece.name) == (piece.index == len(self.calls))
                if piece.id:
                    self.calls.append([piece.id, piece.name, ""])
                self.calls[piece.index][2] += piece.arguments

    @property
    def values(self):
        return [(name, json.loads(arguments)) for _, name, arguments in self.calls]


def parse(parsing, pieces, ending=Ending.STOP_TOKEN):
    parser, joined = AnswerParser(parsing, 7), Joined()
    for number, piece in enumerate(pieces, 1):
        joined.add(*parser.push(piece, ending if number == len(pieces) else None))
    return joined


class Language:
    """`markers` is "text", "added" or "special": what `strings`, the parsers' markers, are to the tokenizer."""

    def __init__(self, markers, strings=tuple(MARKERS)):
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        backend = tokenizers.Tokenizer(tokenizers.models.BPE({char: i for i, char in enumerate(alphabet)}, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens(["</s>"])
        if markers != "text":
            (backend.add_special_tokens if markers == "special" else backend.add_tokens)([*strings])
        self.backend, self.vocabulary = backend, Vocabulary(backend)
        tokens = [self.vocabulary.token_bytes(token) for token in range(self.vocabulary.size)]
        self.token_bytes = TokenBytes(tokens=tokens, special_ids=range(EOS, len(tokens)))
        self._ids = {raw: token for token, raw in enumerate(tokens)}
        self.checker = GrammarChecker(lambda: self.token_bytes, EOS)
        wrapped = types.new_class("Tokens", exec_body=lambda body: body.update(__call__=self._encode_bytes))()
        vars(wrapped).update(
            tokens=tokens, eos_token_id=EOS, bos_token_id=None, special_token_ids=range(EOS, len(tokens))
        )
        self._for_grammars = llguidance.LLTokenizer(llguidance.TokenizerWrapper(wrapped))

    def _encode_bytes(self, text):
        return [self._ids[bytes([byte])] for byte in text]

    def encode(self, text):
        return self.backend.encode(text).ids

    def plan(self, parser=None, reasoning=None, prompt_end="assistant:", output=None, last="Hi", **chat):
        flags = {"tool_call_parser": parser, "reasoning_parser": reasoning, "enable_auto_tool_choice": bool(parser)}
        asked = {"messages": [{"role": "user", "content": last}], "chat": chat}
        request = EncodeRequest(input=asked, structured_output=output)
        return AnswerRules(TokenizerSettings(**flags), self.vocabulary).plan(request, self.encode(prompt_end))

    def matcher(self, plan):
        grammar = self.checker.check(plan.grammar) if self.checker else plan.grammar.lark
        return llguidance.LLMatcher(self._for_grammars, grammar, log_level=0)

    def accepts(self, plan, text):
        matcher = self.matcher(plan)
        return matcher.consume_tokens(self.encode(text)) and matcher.is_accepting()

    def wander(self, matcher, random, more_tricks=()):
        """The tokens of a model that writes at random, with a taste for what could confuse a parser."""
        matcher, tokens = matcher.deep_copy(), []
        tricks = [
            *MARKERS,
            "</parameter>",
            "</parameter>\n<",
            "</invoke>",
            "null",
            "12",
            "\\",
            "\n",
            "é🦩",
            *more_tricks,
        ]
        closers = self.encode('"]},<')
        while not (matcher.is_accepting() and (matcher.is_stopped() or random.random() < 0.2)):
            assert len(tokens) < 20_000 and not matcher.is_error(), matcher.get_error()
            trick = self.encode(random.choice(tricks))
            if random.random() > 0.15 or matcher.validate_tokens(trick) < len(trick):
                allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias and token != EOS]
                closing = [token for token in closers if token in allowed]
                trick = [random.choice(closing if closing and random.random() < 0.3 else allowed)]
            assert matcher.consume_tokens(trick)
            tokens += trick
        return tokens

    def read(self, parsing, tokens, moved_at=0, **opened):
        """As the service does, a token at a time. Another tokenizer takes over after `moved_at` tokens."""
        joined = Joined()
        for index, token in enumerate(tokens):
            if index in (0, moved_at):
                parser = AnswerParser(parsing, 7)
                opening = OpenAnswer(**{"skip_special_tokens": True} | opened, replayed_ids=tokens[:index])
                answer = AnswerText(self.vocabulary, opening, parser)
            is_last = index == len(tokens) - 1
            text, stopped = answer.push([token], is_last)
            joined.add(*parser.push(text, Ending.STOP_STRING if stopped else Ending.STOP_TOKEN if is_last else None))
            if stopped:
                break
        return joined


language = functools.cache(Language)


@functools.cache
def language_of(markers, parser, reasoning=None):
    """One with these parsers' markers. Its grammars are not checked, which spares a process for each."""
    words = Language(markers, dict.fromkeys(markers_of(parser, reasoning)))
    words.checker = None
    return words


def however_cut(how, text, ending=Ending.STOP_TOKEN, stride=3):
    whole = parse(how, [text], ending)
    assert parse(how, list(text), ending) == whole
    assert all(parse(how, [text[:cut], text[cut:]], ending) == whole for cut in range(0, len(text), stride))
    return whole
