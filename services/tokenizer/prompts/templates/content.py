"""A turn's content, which is a string or, where there are images, a list of parts."""

from typing import Any

Content = str | list[dict[str, Any]]


def as_parts(content: Content) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def join(*contents: Content, gap: str = "\n\n") -> Content:
    given = [content for content in contents if content]
    if len(texts := [content for content in given if isinstance(content, str)]) == len(given):
        return gap.join(texts)
    spaced = [each for content in given for each in (gap, content)][1:]
    return [part for content in spaced for part in as_parts(content)]
