"""The files in snapshot/, and what it takes for today's product to keep what they list.

A line is `SUBJECT: WORD WORD …`, and each word is something that a user may rely on. Subjects and words may be added,
and none may go. A word such as `needs:prompt` is a demand on the user, so it may go, and none may be added.
"""

from pathlib import Path

FOLDER = Path(__file__).with_name("snapshot")
NEEDS = "needs:"


def write(name, heading, surface):
    lines = (" ".join([f"{subject}:", *sorted(words)]) for subject, words in sorted(surface.items()))
    (FOLDER / f"{name}.txt").write_text("\n".join([f"# {heading}", *lines, ""]))


def read(name):
    lines = (FOLDER / f"{name}.txt").read_text().splitlines()
    pairs = (f"{line} ".partition(": ") for line in lines if not line.startswith("#"))
    return {subject: set(words.split()) for subject, _, words in pairs}


def breaks(released, today):
    """A sentence for each thing that worked in the release, and would not today."""
    found = []
    for subject, words in released.items():
        if subject not in today:
            found.append(f"{subject} is gone")
            continue
        now = today[subject]
        found += [f"{subject} has lost {word}" for word in sorted(words - now) if not _may_go(word, now)]
        found += [f"{subject} now {word}" for word in sorted(now - words) if word.startswith(NEEDS)]
    return found


def _may_go(word, now):
    """A demand may, and so may a value or a type that a wider type has replaced."""
    is_text = word.startswith('"') and word.endswith('"')
    return word.startswith(NEEDS) or (is_text and "string" in now) or (word == "integer" and "number" in now)
