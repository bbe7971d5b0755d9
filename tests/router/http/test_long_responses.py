"""Responses that are written a little at a time, and what a request's choices share."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.servers import Processes
from tokenyard.router.http.writing.lazy_json import fragments

pytestmark = pytest.mark.slow

COMPLETIONS = "/v1/completions"
PROMPT = [token % 250 for token in range(900)]
JSON = st.recursive(
    st.none() | st.integers(0, 9) | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
)


@pytest.fixture(scope="module")
def server(tiny):
    with Processes() as processes:
        yield processes.serve(tiny, "--served-model-name=tiny")


@given(JSON, st.randoms())
def test_a_list_reads_the_same_as_an_iterator(value, chance):
    def lazily(value):
        if isinstance(value, dict):
            return {key: lazily(item) for key, item in value.items()}
        return chance.choice([iter, list])(list(map(lazily, value))) if isinstance(value, list) else value

    assert json.loads(b"".join(fragments(lazily(value)))) == value


@pytest.mark.parametrize("max_tokens", [0, 40])
def test_choices_share_their_prompts_scores_and_each_gets_them_whole(server, max_tokens):
    body = {"prompt": PROMPT, "echo": True, "logprobs": 3, "max_tokens": max_tokens, "temperature": 0}
    (alone,) = server.complete(**body, ignore_eos=True)["choices"]
    assert len(alone["logprobs"]["top_logprobs"]) == len(alone["logprobs"]["text_offset"]) == 900 + max_tokens
    assert server.complete(**body, ignore_eos=True, n=8)["choices"] == [alone | {"index": index} for index in range(8)]
    chunks = server.call(COMPLETIONS, body | {"ignore_eos": True, "n": 3, "stream": True})[1]
    for index in range(3):
        own = [choice["logprobs"] for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        assert {name: [value for each in own for value in each[name]] for name in own[0]} == alone["logprobs"]


def test_a_long_response_takes_little_of_the_routers_memory(server):
    router = server.process.children()["router"]
    before = router.memory_info().rss
    reply = server.complete(prompt=PROMPT, echo=True, logprobs=20, max_tokens=1, n=48)
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in reply["choices"]] == [901] * 48
    with open(f"/proc/{router.pid}/status") as status:
        peak = next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
    assert peak - before < 40 << 20


def test_shared_constraints_hold_for_every_choice_of_every_prompt(server):
    allowed = list(range(64, 64 + 26)) + list(range(200, 258))
    words = [a + b for a in "abcdefghijklmnopqrstuvwxyz" for b in "abcdefghijklm"]
    body = {"prompt": ["a", "b"], "n": 16, "max_tokens": 30, "temperature": 5, "ignore_eos": True}
    for choice in server.complete(**body, allowed_token_ids=allowed, bad_words=words)["choices"]:
        assert set(choice["token_ids"]) <= set(allowed)
        assert not any(64 <= a < 90 and 64 <= b < 77 for a, b in itertools.pairwise(choice["token_ids"]))


def test_each_choice_has_its_own_requests_stops_when_several_start_together(server):
    def ask(letter):
        body = {"prompt": ["a", "b"], "n": 8, "max_tokens": 400, "temperature": 5, "ignore_eos": True}
        choices = server.complete(**body, stop=[letter], allowed_token_ids=list(range(64, 68)))["choices"]
        return {choice["stop_reason"] for choice in choices}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, "abcd")) == [{letter} for letter in "abcd"]
