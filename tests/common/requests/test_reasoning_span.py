import itertools

from hypothesis import given
from hypothesis import strategies as st

from tokenyard.common.requests.reasoning_span import ReasoningSpan
from tokenyard.protocol.grammar_pb2 import ReasoningMarkers, ThinkingBudget
from tokenyard.worker.guidance.budget import Budget

START, END = b"<think>", b"</think>"
TOKENS = [START, END, b"<", b"</", b"think", b">", b">\n", b".</", b"\n", b"so", b"<think>\n", b"so</think>so"]
END_IDS = [3, 4, 5]
ANSWERS = st.lists(st.sampled_from(range(len(TOKENS))), max_size=12)


def counted(tokens, is_open):
    """By where each token begins in the whole text."""
    text = b"".join(TOKENS[token] for token in tokens)
    has_start = text.lstrip().startswith(START)
    first = text.index(START) + len(START) if has_start else 0
    last = text.find(END, first) % (len(text) + 1)
    places = itertools.accumulate((len(TOKENS[token]) for token in tokens[:-1]), initial=0)
    return sum(first <= place < last for place in places) if has_start or is_open else 0


@given(st.sampled_from([[], [0], [8, 2, 4, 6]]), ANSWERS, st.booleans())
def test_the_count_is_that_of_the_whole_text_wherever_the_markers_are_cut(start, tokens, is_open):
    span = ReasoningSpan(ReasoningMarkers(is_open=is_open, start=START, end=END))
    for token in start + tokens:
        span.push(TOKENS[token])
    assert span.tokens == counted(start + tokens, is_open)


@given(ANSWERS, st.integers(0, 6))
def test_a_budget_is_never_passed_and_another_worker_would_force_the_same(wishes, most):
    given = ThinkingBudget(tokens=most, markers={"is_open": True, "start": START, "end": END}, end_ids=END_IDS)
    budget, answer = Budget(given, TOKENS), []
    for wish in [*wishes, *[9] * 10]:
        (resumed := Budget(given, TOKENS)).advance(answer)
        assert resumed.forced == budget.forced
        answer.append(wish if budget.forced is None else budget.forced)
        budget.advance(answer[-1:])
    assert counted(answer, True) <= most and END in b"".join(TOKENS[token] for token in answer)
