from hypothesis import given
from hypothesis import strategies as st

from tokenyard.worker.guidance.bad_words import BadWords

TOKENS = st.sampled_from([0, 1, 256, 70000])


@given(
    st.lists(st.lists(TOKENS, min_size=2, max_size=5), max_size=6), st.lists(st.lists(TOKENS, max_size=7), max_size=5)
)
def test_the_banned_tokens_are_those_that_would_complete_a_word_however_the_answer_came(words, runs):
    bad_words, begun, answer = BadWords(words), [], []
    for run in runs:
        begun, answer = bad_words.advance(begun, run), answer + run
        assert set(bad_words.banned(begun)) == {last for *start, last in words if answer[-len(start) :] == start}
