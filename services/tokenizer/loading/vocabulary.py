"""Each token's bytes. An answer's text is then those bytes, read as UTF-8, whatever the tokenizer."""

import re
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + index): byte for index, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class Vocabulary:
    def __init__(self, backend: Any) -> None:
        """`backend` is a `tokenizers.Tokenizer`."""
        self._backend = backend
        pieces = backend.get_vocab(with_added_tokens=True)
        self.size: int = max(pieces.values()) + 1
        self.longest_token: int = max(map(len, pieces))
        added = backend.get_added_tokens_decoder()
        self._added_ids = frozenset(added)
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self._anchor: list[int] = backend.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(self.decode(self._anchor))
        self._bytes_by_id: dict[int, bytes] = {}

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=skip_special_tokens))

    def find(self, marker: str) -> int | None:
        """The added token that is exactly this text."""
        token: int | None = self._backend.token_to_id(marker)
        if token is None or token not in self._added_ids:
            return None
        return token if self.token_bytes(token) == marker.encode() else None

    def token_bytes(self, token: int) -> bytes:
        """The bytes that the token adds in the middle of a text."""
        if (raw := self._bytes_by_id.get(token)) is None:
            text = self.decode([*self._anchor, token])[self._anchor_length :]
            raw = self._bytes_by_id[token] = self._exact_bytes(token, text)
        return raw

    def first_token_bytes(self, token: int) -> bytes:
        """The token's bytes at the very start of a text, where SentencePiece drops a leading space."""
        return self._exact_bytes(token, self.decode([token]))

    def _exact_bytes(self, token: int, text: str) -> bytes:
        """Decoding turns part of a character into U+FFFD. The token's own name still has the bytes."""
        if "\ufffd" in text:
            piece = self._backend.id_to_token(token)
            if byte := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(byte[1])
            if all(char in _ALPHABET for char in piece):
                return bytes(_ALPHABET[char] for char in piece)
        return text.encode()
