"""llguidance's matcher, through the C interface (llguidance.h) of the library that its Python package holds.

The Python classes would keep the GIL while they index a vocabulary, which takes up to a second. They would also force
one tokenization of a grammar's fixed text, which needs a real tokenizer. The C calls do neither.

llguidance builds its lexer's automaton as masks need it, and counts that work against limits. So what a mask costs
depends on the masks before it, which a worker that resumes an answer has not made. The tokenizer refuses costly
grammars (`grammars/cost.py`), and the limits here only guard the worker against one that it misjudged.
"""

import ctypes
import functools
import importlib.util
import weakref
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...common.errors import RequestError, internal
from ...common.units import ceil_div

_SPECIAL = b"\xff"  # No UTF-8 has it, so no text matches a token that starts with it.
_ERROR_LENGTH = 500
_LATER_FIELDS = ("later", c_size_t * 64)  # The library's structs grow at their ends, where zero means the default.

# The limits for one mask. Each is several times what the tokenizer's check allows.
MAX_LEXER_FUEL = 16_000_000
MAX_ITEMS = 4_000_000
MAX_ITEMS_IN_ROW = 100_000
# An answer's automaton is dropped and begun again at this size.
MAX_LEXER_STATES = 500_000
# Tokens consumed before the first mask count against the compiler's fuel, and a resumed answer has many.
_UNLIMITED = 1 << 62


class _TokenizerInit(ctypes.Structure):
    _fields_ = (
        ("vocab_size", c_uint32),
        ("tok_eos", c_uint32),
        ("token_lens", c_void_p),
        ("token_bytes", c_char_p),
        ("tokenizer_json", c_char_p),
        ("tokenize_assumes_string", c_bool),
        ("tokenize_fn", c_void_p),
        ("use_approximate_greedy_tokenize_fn", c_bool),
        _LATER_FIELDS,
    )


class _ParserLimits(ctypes.Structure):
    _fields_ = (
        ("max_items_in_row", c_size_t),
        ("initial_lexer_fuel", c_uint64),
        ("step_lexer_fuel", c_uint64),
        ("step_max_items", c_size_t),
        ("max_lexer_states", c_size_t),
        _LATER_FIELDS,
    )


class _ConstraintInit(ctypes.Structure):
    _fields_ = (
        ("tokenizer", c_void_p),
        ("log_buffer_level", c_uint32),
        ("log_stderr_level", c_uint32),
        ("ff_tokens_ok", c_bool),
        ("backtrack_ok", c_bool),
        ("limits", _ParserLimits),
    )


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # The result, and then the arguments.
    "new_tokenizer": (c_void_p, ctypes.POINTER(_TokenizerInit), c_char_p, c_size_t),
    "free_tokenizer": (None, c_void_p),
    "constraint_init_set_defaults": (None, ctypes.POINTER(_ConstraintInit), c_void_p),
    "new_matcher": (c_void_p, ctypes.POINTER(_ConstraintInit), c_char_p, c_char_p),
    "clone_matcher": (c_void_p, c_void_p),
    "free_matcher": (None, c_void_p),
    "matcher_get_error": (c_char_p, c_void_p),
    "matcher_compute_mask_into": (c_int32, c_void_p, c_void_p, c_size_t),
    "matcher_consume_tokens": (c_int32, c_void_p, c_void_p, c_size_t),
    "matcher_validate_tokens": (c_int32, c_void_p, c_void_p, c_size_t),
    "matcher_rollback": (c_int32, c_void_p, c_size_t),
    "matcher_is_accepting": (c_bool, c_void_p),
    "matcher_is_stopped": (c_bool, c_void_p),
}


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        spec = importlib.util.find_spec("llguidance._lib")
        library = ctypes.CDLL(spec.origin if spec else None)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(library, f"llg_{name}")
            function.restype, function.argtypes = result, arguments
    except (ImportError, OSError, AttributeError) as error:
        raise internal(f"the worker cannot follow a grammar: install llguidance there ({error})") from None
    return library


class Vocabulary:
    """Any thread may use it. llguidance's end of sequence is one more id, after the last."""

    def __init__(self, token_bytes: Sequence[bytes], special_ids: Sequence[int]) -> None:
        marked, library = [*token_bytes, _SPECIAL + b"<end of the grammar>"], _library()
        for token in special_ids:
            marked[token] = _SPECIAL + token_bytes[token]
        self.size = len(token_bytes)
        lengths, error = np.fromiter(map(len, marked), np.uint32), ctypes.create_string_buffer(_ERROR_LENGTH)
        init = _TokenizerInit(len(marked), self.size, lengths.ctypes.data, b"".join(marked))
        init.use_approximate_greedy_tokenize_fn = True
        if not (handle := library.llg_new_tokenizer(init, error, len(error))):
            raise internal(f"llguidance does not take the vocabulary: {error.value.decode(errors='replace')}")
        weakref.finalize(self, library.llg_free_tokenizer, handle).atexit = False
        self._init = _ConstraintInit()
        library.llg_constraint_init_set_defaults(self._init, handle)
        self._init.log_buffer_level = self._init.log_stderr_level = 0
        limits = self._init.limits
        limits.initial_lexer_fuel, limits.step_lexer_fuel = _UNLIMITED, MAX_LEXER_FUEL
        limits.step_max_items, limits.max_items_in_row = MAX_ITEMS, MAX_ITEMS_IN_ROW
        limits.max_lexer_states = MAX_LEXER_STATES

    def compile(self, grammar: str) -> "Matcher":
        if "\0" in grammar:
            raise RequestError("structured_output", "the grammar holds a NUL character; write it as an escape")
        matcher = Matcher(_library().llg_new_matcher(self._init, b"llguidance", grammar.encode()), self.size)
        matcher.check()
        return matcher


class Matcher:
    """One answer's place in a grammar. After an error it takes nothing more, and `check` and `mask` raise."""

    def __init__(self, handle: int, vocab_size: int) -> None:
        self._library, self._handle, self._vocab_size = _library(), handle, vocab_size
        weakref.finalize(self, self._library.llg_free_matcher, handle).atexit = False

    def copy(self) -> "Matcher":
        """The copy shares no automaton and no fuel with this matcher."""
        return Matcher(self._library.llg_clone_matcher(self._handle), self._vocab_size)

    @property
    def has_failed(self) -> bool:
        return self._library.llg_matcher_get_error(self._handle) is not None

    def check(self) -> None:
        if (error := self._library.llg_matcher_get_error(self._handle)) is not None:
            reason = error.decode(errors="replace").partition("\n<state>")[0][:_ERROR_LENGTH]
            raise RequestError("structured_output", f"the grammar cannot be followed: {reason}")

    def mask(self) -> NDArray[np.int32]:
        """A bit for each token that may come next."""
        words = np.empty(ceil_div(self._vocab_size + 1, 32), np.uint32)
        if self._library.llg_matcher_compute_mask_into(self._handle, words.ctypes.data, words.nbytes):
            self.check()
            raise internal("llguidance gave no mask")
        words[-1] &= (1 << self._vocab_size % 32) - 1
        return words.view(np.int32)

    def consume(self, tokens: Sequence[int]) -> bool:
        """Return whether the text is now whole, and can take nothing more."""
        failed = self._library.llg_matcher_consume_tokens(self._handle, (c_uint32 * len(tokens))(*tokens), len(tokens))
        return not failed and bool(self._library.llg_matcher_is_stopped(self._handle))

    def roll_back(self, count: int) -> bool:
        """Forget its last tokens. False means that it cannot, as in a grammar with `stop` or `max_tokens`."""
        return not self._library.llg_matcher_rollback(self._handle, count)

    def would_take(self, tokens: Sequence[int]) -> bool:
        taken = self._library.llg_matcher_validate_tokens(self._handle, (c_uint32 * len(tokens))(*tokens), len(tokens))
        return bool(taken == len(tokens))

    @property
    def accepts(self) -> bool:
        """Whether the text may end here."""
        return bool(self._library.llg_matcher_is_accepting(self._handle))
