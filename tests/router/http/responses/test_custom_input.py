import json

from hypothesis import given
from hypothesis import strategies as st

from tokenyard.router.http.responses.custom_input import CustomInput


@given(st.text(st.sampled_from('a"\\/\n\x01u木🌲')), st.booleans(), st.integers(1, 9))
def test_the_input_is_the_same_however_its_arguments_are_cut(text, is_ascii, step):
    arguments, reader = json.dumps({"input": text}, ensure_ascii=is_ascii, indent=step % 2), CustomInput()
    assert "".join(reader.push(arguments[start : start + step]) for start in range(0, len(arguments), step)) == text
    assert reader.text == text
