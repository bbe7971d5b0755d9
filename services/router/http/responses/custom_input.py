"""Takes a custom tool's input out of the arguments that the model writes, {"input": "..."}, as they arrive."""

import json
import re

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# As much of a JSON string as can be decoded: it stops before an unfinished escape, or the first half of a pair.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?:d[89ab][\da-f]{2}\\u|(?!d[89ab]))[\da-f]{4})*', re.IGNORECASE
)


class CustomInput:
    """The tool is strict, so a grammar holds the arguments to that shape."""

    def __init__(self) -> None:
        self._unread, self._is_open = "", False
        self._texts: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def push(self, arguments: str) -> str:
        """Return the text that these add."""
        self._unread += arguments
        if not self._is_open:
            if not (opening := _OPENING.match(self._unread)):
                return ""
            self._unread, self._is_open = self._unread[opening.end() :], True
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        self._texts.append(json.loads(f'"{whole[0]}"', strict=False).encode(errors="replace").decode())
        return self._texts[-1]
