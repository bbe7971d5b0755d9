"""Reading a batch's lines, however the file was saved."""

import json

import pytest

from tokenyard.offline.batch import requests
from tokenyard.offline.batch.requests import BadLine, read_requests

BODY = {"messages": [{"role": "user", "content": "Ærø\u2028木 \x85"}]}  # Python counts both of those as line ends.
LINES = [
    json.dumps({"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": BODY}, ensure_ascii=False)
    for name in "ab"
]
CLEAN = "".join(f"{line}\n" for line in LINES)


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "in").write_bytes(content)
        with open(tmp_path / "in", "rb") as file:
            first = list(read_requests(file))
            assert list(read_requests(file)) == first
        return first

    return read


@pytest.mark.parametrize(
    ("content", "numbers"),
    [
        (CLEAN.encode("utf-8-sig"), [1, 2]),
        (CLEAN.replace("\n", "\r\n").encode(), [1, 2]),
        (CLEAN.replace("\n", "\r").encode(), [1, 2]),
        (CLEAN.replace("\n", "\r\n").encode("utf-16"), [1, 2]),
        (CLEAN.rstrip().encode(), [1, 2]),
        (f"\n \t\r\n{LINES[0]} \n\n\xa0{LINES[1]}\n\n".encode(), [3, 5]),
        (b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES), [1, 2]),
    ],
    ids=["bom", "crlf", "cr", "utf-16", "no last line end", "empty lines", "joined files"],
)
def test_a_file_reads_like_a_clean_one(read, content, numbers):
    clean = read(CLEAN.encode())
    assert [json.loads(bytes(each.body["messages"])) for each in clean] == [BODY["messages"]] * 2
    assert read(content) == [each._replace(line=number) for each, number in zip(clean, numbers, strict=True)]


@pytest.mark.parametrize(
    ("line", "custom_id", "said"),
    [
        (b'{"custom_id": "x", "url": "/v1/comp', None, "not valid JSON"),
        (b"[1, 2]", None, "must be an object"),
        (b'{"url": "/", "body": {}}', None, "missing required field `custom_id`"),
        (b'{"custom_id": 7, "url": "/"}', 7, "missing required field `body`"),
        (b'{"custom_id": "x", "url": "/", "body": "Hi"}', "x", "$.body"),
        (b'{"custom_id": "x", "method": "GET", "url": "/", "body": {}}', "x", "must be POST, not 'GET'"),
        (b'{"custom_id": "x", "url": "/", "body": {"prompt": "caf\xe9"}}', "x", "not UTF-8, at column 55"),
        (b'{"custom_id": "x", "url": "/", "body": {"a": ' + b"[" * 100_000, None, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_fails_alone(read, line, custom_id, said):
    before, bad, after = read(b"\n".join([LINES[0].encode(), line, LINES[1].encode()]))
    assert (before.custom_id, after.custom_id, after.line) == ("a", "b", 3)
    assert bad[:2] == (2, custom_id) and said in bad.reason


@pytest.mark.parametrize("length", [1 << 20, (5 << 19) + 1, 2 << 20])
def test_a_line_over_the_limit_is_skipped_to_its_end(read, monkeypatch, length):
    monkeypatch.setattr(requests, "MAX_REQUEST_BYTES", 1 << 20)
    bad, after = read(f"{'x' * length}\n{LINES[0]}".encode())
    assert bad == BadLine(1, None, "it is over the limit of 1 MiB") and after[:2] == (2, "a")
