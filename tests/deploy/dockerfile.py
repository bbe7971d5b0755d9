"""What docker/Dockerfile declares, for the tests that compare other files with it."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATH = ROOT / "docker/Dockerfile"


def read_stages():
    """Each stage's instructions, after those of the stage that it starts from."""
    stages, steps = {}, []
    for line in PATH.read_text().replace("\\\n", " ").splitlines():
        keyword, _, rest = line.partition(" ")
        if keyword == "FROM":
            parent, _, name = rest.split()
            steps = stages[name] = list(stages.get(parent, []))
        elif keyword not in ("", "#"):
            steps.append((keyword, rest))
    return stages


def argument(name):
    """A build argument's default."""
    return re.search(rf"(?m)^ARG {name}=(.*)", PATH.read_text())[1]


def user(target):
    return dict(read_stages()[target])["USER"]


def variables(target):
    pairs = [pair for keyword, rest in read_stages()[target] if keyword == "ENV" for pair in shlex.split(rest)]
    return dict(pair.split("=", 1) for pair in pairs)
