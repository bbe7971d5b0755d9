"""Kimi's tokenizer, which is published as tiktoken.model and a Python class, with no tokenizer.json."""

import base64
import contextlib
from collections.abc import Callable
from typing import Any

from tokenizers import AddedToken, Tokenizer

from ...common.sources import ModelSource, StoredFile
from ...common.sources.remote_code import remote_class
from .files import TOKENIZER_CONFIG

TIKTOKEN = "tiktoken.model"
DECLARATIONS = "tool_declaration_ts"  # The module in which Kimi K2.5 and later write their tools as TypeScript.
_CLASS = "tokenization_kimi.TikTokenTokenizer"
_RESERVED_TOKENS = 256
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# How a text is cut into words before BPE. No file of data has it.
PATTERN = "|".join(
    (
        r"\p{Han}+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    )
)


def is_kimis(source: ModelSource) -> bool:
    return _CLASS in str((source.read_json(TOKENIZER_CONFIG) or {}).get("auto_map"))


def convert_tiktoken(source: ModelSource, file: StoredFile) -> Tokenizer:
    """The ids after the file's are added tokens, of which tokenizer_config.json names some."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    ranks = {
        base64.b64decode(token): int(rank) for token, rank in map(bytes.split, filter(None, file.read().splitlines()))
    }

    class Converter(TikTokenConverter):
        @staticmethod
        def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
            """tiktoken's own loader takes only a path, and keeps a copy of each file that it reads."""
            return ranks

    rules: Tokenizer = Converter(pattern=PATTERN).converted()
    named = (source.read_json(TOKENIZER_CONFIG) or {}).get("added_tokens_decoder") or {}
    end = max([len(ranks) + _RESERVED_TOKENS, *(int(index) + 1 for index in named)])
    added = (named.get(str(i), {"content": f"<|reserved_token_{i}|>", "special": True}) for i in range(len(ranks), end))
    rules.add_tokens(
        [AddedToken(each["content"], special=each.get("special", False), normalized=False) for each in added]
    )
    return rules


class KimiTools:
    """Prepares tools for the chat template, as Kimi's class does before it renders."""

    def __init__(self, source: ModelSource, trusted: bool) -> None:
        self._declare: Callable[[Any], str] | None = None
        has_code = source.open(f"{DECLARATIONS}.py") is not None
        if has_code and trusted:
            self._declare = remote_class(source, f"{DECLARATIONS}.encode_tools_to_typescript_style", trusted)
        self.lacks_trust, self.writes_typescript = has_code and not trusted, has_code and trusted

    def prepare(self, tools: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], dict[str, str]]:
        """The tools with their keys sorted, and more variables. Without those, the template writes JSON."""
        tools = _with_sorted_keys(tools)
        if tools and self._declare:
            with contextlib.suppress(
                Exception
            ):  # The model's code may raise anything for a schema that it cannot write.
                return tools, {"tools_ts_str": self._declare(tools)}
        return tools, {}


def kimi_tools_of(tokenizer: Any) -> KimiTools | None:
    return getattr(tokenizer, "kimi_tools", None)


def _with_sorted_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_sorted_keys(value[key]) for key in sorted(value)}
    return list(map(_with_sorted_keys, value)) if isinstance(value, list) else value
