import pytest

from tokenyard.common.json_types import convert


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [(4096.0, int, "4096"), (2, float, "2.0"), ([1.0], list[int], "[1]"), ({"a": 1.0}, dict[str, int], "{'a': 1}")],
)
def test_a_whole_number_may_be_written_with_or_without_a_point(value, kind, expected):
    assert repr(convert(value, kind, "a number")) == expected


@pytest.mark.parametrize("value", ["4096", True, 1.5, float("nan"), [1]])
def test_anything_else_is_refused_with_its_name_and_what_is_wanted(value):
    with pytest.raises(ValueError, match=r"^size is .+, and must be a whole number$"):
        convert(value, int, "a whole number", name="size")
