"""What grammars, bad words and min_tokens allow, alone and together. The toy model picks among it at random."""

import json
import re
import subprocess
import sys
import threading

import jsonschema
import pytest

from tests.support.bare_router import EOS, TOKEN_BYTES, BareRouter, spell, token_of, work
from tests.worker.engine.toy_model import toy_router
from tokenyard.protocol.grammar_pb2 import TokenBytes
from tokenyard.worker.guidance.grammar import Grammars
from tokenyard.worker.guidance.matcher import Vocabulary

A, B, C = b"abc"
SCHEMAS = [
    {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False},
    {"type": "array", "items": {"$ref": "#/$defs/n"}, "maxItems": 3, "$defs": {"n": {"enum": [1, "é", None]}}},
    {"type": "string", "minLength": 2, "maxLength": 6},
    {"type": "integer", "minimum": -5, "maximum": 1200},
]


def ask(grammar="", max_tokens=30, starts_after=b"", bad_words=(), **sampling):
    constraints = {"grammar": grammar, "starts_after": starts_after, "bad_words": [{"token_ids": w} for w in bad_words]}
    return toy_router().ask(work([1], max_tokens, constraints=constraints, **sampling))[0]


def allowed(grammar, marker, *pieces):
    """The token_bytes of the tokens that may follow these."""
    router, constraints = toy_router(), {"grammar": grammar, "starts_after": marker}
    generated = [token_of(piece) for piece in pieces]
    router.ask(work([1], len(pieces) + 1, generated=generated, constraints=constraints, stop_token_ids=[EOS]))
    return {TOKEN_BYTES.tokens[token] for token in router.runner.allowed[0]}


@pytest.mark.parametrize("stops", [[EOS], []], ids=["eos", "ignore_eos"])
@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_answer_fits_its_schema(schema, stops):
    grammar = json.dumps({"grammars": [{"json_schema": schema | {"x-guidance": {"whitespace_flexible": False}}}]})
    requests = [work([seed], 200, constraints={"grammar": grammar}, stop_token_ids=stops) for seed in range(25)]
    replies = toy_router().ask(*requests)
    for reply in replies:
        assert reply.ending == "stop"
        jsonschema.validate(json.loads(spell(token for token in reply.tokens if token not in stops)), schema)
    assert len({tuple(reply.tokens) for reply in replies}) > 2


def test_fixed_text_may_be_split_in_any_way_and_never_matches_a_special_or_empty_token():
    assert allowed('start: "abc"', b"") == {b"a", b"ab"}
    assert allowed('start: "</think>"', b"") == {b"<", b"</"}
    assert allowed('start: <[258]> "a"', b"") == {b"</think>"}
    assert not allowed("start: /(?s:.*)/", b"") & {b"", b"<s>", b"</think>"}


def test_a_stop_token_is_allowed_exactly_where_the_grammar_accepts():
    assert allowed("start: /c{2,3}/", b"", b"c") == {b"c"}
    assert allowed("start: /c{2,3}/", b"", b"c", b"c") == {b"c", b"</s>"}
    assert spell(ask("start: /[bc]{5}b*/", stop_token_ids=[C], logit_bias={C: 9}).tokens) == b"bbbbbc"


def test_a_grammar_starts_after_its_marker_however_tokens_split_that():
    grammar, marker, everything = r'start: /\s*/ "{}"', b"</think>", set(TOKEN_BYTES.tokens)
    assert allowed(grammar, marker, b"a") == everything - {b"</s>"}
    assert allowed(grammar, marker, b"<", b"</", b"think") == everything - {b"</s>", b">no"}
    for pieces in ([b"</think>"], [b"</", b"think", b">"], [b"</", b"t", b"h", b"i", b"n", b"k>\n\n"]):
        assert {b"{", b" "} <= (after := allowed(grammar, marker, b"a", *pieces)) and b"a" not in after
    assert allowed(grammar, marker, b"</", b"think", b">{") == {b"}"}
    assert allowed('start: "c"', b"aab", b"a", b"a", b"ab") == {b"c"}


def test_an_answer_reasons_freely_and_then_follows_its_grammar():
    some = [token_of(piece) for piece in (b"a", b"</", b"think", b">", b">{", b">no", b"{", b"}", b"</s>")]
    constraints = {"grammar": 'start: "{}"', "starts_after": b"think>"}
    requests = [
        work([s], 500, constraints=constraints, allowed_token_ids=some, stop_token_ids=[EOS]) for s in range(20)
    ]
    for reply in toy_router(blocks=200).ask(*requests):
        assert (spell(reply.tokens).partition(b"think>")[2], reply.ending) == (b"{}", "stop")


def test_a_whole_answer_ends_with_stop_whatever_else_is_asked():
    for settings in ({"min_tokens": 9, "stop_token_ids": [EOS]}, {"max_tokens": 2}, {"allowed_token_ids": [C]}):
        reply = ask('start: "cc"', **settings)
        assert (reply.tokens, reply.ending) == ([C, C], "stop")
    for grammar, tokens in (('start: ""', []), ("start: /c(b+)?/", [C])):
        reply = ask(grammar, allowed_token_ids=[C])
        assert (reply.tokens, reply.ending) == (tokens, "stop")


def test_min_tokens_holds_back_every_stop_token():
    reply = ask(min_tokens=4, stop_token_ids=[EOS, A], logit_bias={EOS: 9, A: 8, B: 7})
    assert (reply.tokens, reply.ending) == ([B, B, B, B, EOS], "stop")
    assert ask("start: /c+/", min_tokens=3, stop_token_ids=[EOS], logit_bias={EOS: 9}).tokens == [C, C, C, EOS]


def test_only_the_last_token_of_a_bad_word_is_banned_and_the_prompt_does_not_count():
    reply = ask(max_tokens=6, bad_words=[[C], [A, A, A], [1, A]], logit_bias={C: 9, A: 8, B: 7})
    assert spell(reply.tokens) == b"aabaab"


@pytest.mark.parametrize(
    ("settings", "tokens", "said"),
    [
        ({"grammar": 'start: "cb"', "allowed_token_ids": [C]}, [C], "allowed_token_ids: together with structured_o"),
        ({"grammar": 'start: "cb"', "bad_words": [[C, B]]}, [C], "bad_words: together with structured_output, it"),
        ({"grammar": 'start: "cb"', "stop_token_ids": [C]}, [], "stop_token_ids: together with structured_output"),
        ({"allowed_token_ids": [A], "bad_words": [[A]]}, [], "bad_words: together with allowed_token_ids"),
        ({"allowed_token_ids": [A], "stop_token_ids": [A], "min_tokens": 1}, [], "min_tokens: together with allowed"),
        ({"grammar": "start: nothing"}, [], "structured_output: the grammar cannot be followed: .*nothing"),
        ({"grammar": 'start: "\0"'}, [], "structured_output: .*NUL"),
        ({"grammar": 'start: "cb"', "generated": [A]}, [], "structured_output: the grammar cannot be followed"),
        ({"bad_words": [[]]}, [], "bad_words: one of them has no tokens"),
        ({"bad_words": [[-1]]}, [], "bad_words: -1 is not a token id"),
    ],
)
def test_a_request_that_cannot_go_on_is_told_why(settings, tokens, said):
    reply = ask(**settings)
    assert reply.tokens == tokens and re.match(said, reply.ending), reply.ending


def test_a_grammar_without_token_bytes_is_refused():
    (reply,) = toy_router(token_bytes=None).ask(work([1], constraints={"grammar": 'start: "a"'}))
    assert "before the tokens' bytes" in reply.ending


def test_each_router_has_its_own_token_bytes():
    first, request = toy_router(), work([1], constraints={"grammar": 'start: "c"'})
    second = BareRouter(first.engine, first.info, token_bytes=TokenBytes(tokens=[b"x", b"c"]), loop=first.loop)
    assert [router.ask(request)[0].tokens for router in (first, second, first)] == [[C], [1], [C]]


def test_others_are_served_while_a_grammar_compiles_and_a_cancel_leaves_nothing(monkeypatch):
    router, go_on, follow = toy_router(), threading.Event(), Grammars.follow

    def slow_follow(self, grammar, marker):
        assert "slow" not in grammar or go_on.wait(60)
        return follow(self, grammar, marker)

    monkeypatch.setattr(Grammars, "follow", slow_follow)
    slow, _ = router.send(*[work([1], constraints={"grammar": 'start: "slow"'})] * 2)
    others = router.ask(work([1]), work([1], constraints={"grammar": 'start: "c"'}))
    assert [reply.ending for reply in others] == ["length", "stop"] and router.load.waiting == 2
    router.cancel(1)
    go_on.set()
    while router.live:
        router.turn()
    assert spell(slow.tokens) == b"slow" and (router.load.waiting, router.stream.sequences) == (0, {})


def test_indexing_a_vocabulary_and_compiling_let_other_threads_run():
    """No thread is made to hand over the GIL here, so the waiting one runs only if a call gives it up."""
    token_bytes, interval = [b"%d" % number for number in range(20_000)], sys.getswitchinterval()
    vocabulary, grammar = Vocabulary(token_bytes, []), "start: " + " | ".join(f'"{n}"' for n in range(3000))
    sys.setswitchinterval(100)
    try:
        for slow in (lambda: Vocabulary(token_bytes, []), lambda: vocabulary.compile(grammar)):
            (other := threading.Thread(target=(start := threading.Event()).wait)).start()
            start.set()
            assert any(slow() and not other.is_alive() for _ in range(100))
    finally:
        sys.setswitchinterval(interval)


def test_a_worker_that_is_asked_for_no_grammar_needs_no_llguidance():
    script = """
import sys
sys.modules["llguidance"] = None
from tests.support.bare_router import work
from tests.worker.engine.toy_model import toy_router
for reply in toy_router().ask(work([1], min_tokens=2), work([1], constraints={"grammar": 'start: "a"'})):
    print(reply.ending)
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert said.startswith("length\n") and "install llguidance" in said
