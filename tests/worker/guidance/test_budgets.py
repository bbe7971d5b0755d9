"""llguidance's budgets never decide an answer: neither by the masks made before, nor by other requests."""

import random

import numpy as np
import pytest
import tokenizers

from tokenyard.common.errors import RequestError
from tokenyard.protocol.grammar_pb2 import TokenBytes
from tokenyard.tokenizer.grammars.checker import GrammarChecker, UncheckedGrammar
from tokenyard.tokenizer.grammars.lark import Lark
from tokenyard.tokenizer.grammars.loosening import Leniency
from tokenyard.tokenizer.loading.vocabulary import Vocabulary
from tokenyard.worker.guidance import grammar, matcher
from tokenyard.worker.guidance.grammar import Grammars

POEM = r"([^\n]{1,80}\n?){1,5}"
COSTLY = "(.{1,300} ?){1,300}"
MANY_OPTIONAL = {"type": "object", "properties": {f"p{index}": {"type": "integer"} for index in range(600)}}


@pytest.fixture(scope="module")
def token_bytes(smol):
    """A mask's cost comes of a real vocabulary's long tokens."""
    words = Vocabulary(tokenizers.Tokenizer.from_file(str(smol / "tokenizer.json")))
    return TokenBytes(tokens=map(words.token_bytes, range(words.size)), special_ids=sorted(words.special_ids))


@pytest.fixture(scope="module")
def checker(token_bytes):
    return GrammarChecker(lambda: token_bytes, 2)


def schema_grammar(schema, leniency=Leniency.STRICT):
    lark = Lark({})
    return UncheckedGrammar(lark.text(lark.json(schema, "field", leniency)), "", "field", lark.fields, lark.leniencies)


def wander(follower, most, seed=1):
    """Random tokens, and the mask that each was chosen from."""
    chance, tokens, masks = random.Random(seed), [], []
    while len(tokens) < most:
        masks.append(follower.mask())
        tokens.append(int(chance.choice(np.flatnonzero(np.unpackbits(masks[-1].view(np.uint8), bitorder="little")))))
        if follower.advance(tokens[-1:]):
            break
    return tokens, masks


def resumed_mask(grammars, text, tokens):
    follower = grammars.follow(text, b"")
    follower.advance(tokens)
    follower.prepare()
    return follower.mask()


@pytest.mark.parametrize(("regex", "length", "stride"), [(POEM, 60, 3), (r"([^\n]{1,200}\n?){1,20}", 40, 39)])
def test_an_answer_has_the_same_masks_wherever_it_is_resumed(token_bytes, regex, length, stride):
    text, other_worker = f"start: /{regex}/", Grammars(token_bytes)
    tokens, masks = wander(Grammars(token_bytes).follow(text, b""), length)
    for count in range(0, len(tokens), stride):
        assert (resumed_mask(other_worker, text, tokens[:count]) == masks[count]).all()


def test_a_full_automaton_is_begun_again_and_harms_no_other_answer(token_bytes, monkeypatch):
    text = "start: /[a-z]*[a-m][a-z]{14}/"  # Each mask visits hundreds of states that the answer does not.
    expected = wander(Grammars(token_bytes).follow(text, b""), 40)
    monkeypatch.setattr(matcher, "MAX_LEXER_STATES", 9000)
    grammars, restarts, restart = Grammars(token_bytes), [], grammar.RestartingMatcher._restart
    monkeypatch.setattr(grammar.RestartingMatcher, "_restart", lambda self: restarts.append(1) or restart(self))
    for _ in range(2):
        tokens, masks = wander(grammars.follow(text, b""), 40)
        assert tokens == expected[0] and np.array_equal(masks, expected[1])
    assert restarts


def test_an_object_of_600_optional_properties_is_finished(token_bytes, checker):
    follower, text = (
        Grammars(token_bytes).follow(checker.check(schema_grammar(MANY_OPTIONAL)), b""),
        b'{"p7":1,"p599":2}',
    )
    ids = {raw: token for token, raw in enumerate(token_bytes.tokens)}
    for token in (ids[bytes([byte])] for byte in text):
        assert follower.mask()[token // 32] >> token % 32 & 1
        is_whole = follower.advance([token])
    assert is_whole


def test_a_grammar_that_turns_costly_after_its_first_token_is_refused(checker):
    later = {"name": {"type": "string"}, "text": {"type": "string", "pattern": f"^{COSTLY}$"}}
    schema = {"type": "object", "properties": later, "required": [*later]}
    for unchecked in (UncheckedGrammar(f'start: "abc" /{COSTLY}/', "", "field", {}, {}), schema_grammar(schema)):
        with pytest.raises(RequestError, match="choosing a token would take too long"):
            checker.check(unchecked)
    assert COSTLY not in checker.check(schema_grammar(schema, Leniency.ALL))
    assert checker.check(UncheckedGrammar(f"start: /{POEM}/", "", "field", {}, {}))
