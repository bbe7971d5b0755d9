"""Mistral's own tokenizers, tekken and SentencePiece, as mistral-common reads them."""

import hashlib
import re
from pathlib import Path
from typing import Any, cast

# In order of preference. A SentencePiece file's name says which form of chat the model knows.
FILENAMES = ("tekken.json", *(f"tokenizer.model.{version}" for version in ("v7m1", "v7", "v3m1", "v3", "v2", "v1")))


class MistralTokenizer:
    """It has the same members as `Vocabulary`, so it serves as its own."""

    def __init__(self, path: Path) -> None:
        from mistral_common.tokens.tokenizers import base, mistral, tekken

        self.chat = cast(Any, mistral.MistralTokenizer.from_file(path))
        self.text = self.chat.instruct_tokenizer.tokenizer
        self.size: int = self.text.n_words
        self.eos_token_id: int = self.text.eos_id
        self.special_ids = frozenset[int](self.text.special_ids)
        self._is_tekken = tekken.is_tekken(path)
        if self._is_tekken:
            self._bytes_by_id = [self.text.id_to_byte_piece(i, base.SpecialTokenPolicy.KEEP) for i in range(self.size)]
        else:
            self._bytes_by_id = [_piece_bytes(piece) for piece in self.text.vocab()]
        self._special_names = {self._bytes_by_id[token]: token for token in self.special_ids}
        self.longest_token = max(map(len, self._bytes_by_id))
        self.fingerprint = {
            "vocabulary": hashlib.sha256(path.read_bytes()).hexdigest(),
            "chat template": f"mistral-common {self.text.version.value}",
        }

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        kept = [token for token in ids if not (skip_special_tokens and token in self.special_ids)]
        return b"".join([*map(self.first_token_bytes, kept[:1]), *map(self.token_bytes, kept[1:])]).decode(
            errors="replace"
        )

    def find(self, marker: str) -> int | None:
        return self._special_names.get(marker.encode())

    def token_bytes(self, token: int) -> bytes:
        """An id beyond the vocabulary has no bytes. A model can sample one, since its embeddings may be padded."""
        return bytes(self._bytes_by_id[token]) if 0 <= token < self.size else b""

    def first_token_bytes(self, token: int) -> bytes:
        raw = self.token_bytes(token)
        has_mark = raw and not self._is_tekken and self.text.id_to_piece(token).startswith("▁")
        return raw[1:] if has_mark else raw


def _piece_bytes(piece: str) -> bytes:
    byte = re.fullmatch(r"<0x([0-9A-F]{2})>", piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()
