"""Follows docker/Dockerfile without a container engine. Each image becomes a Python environment and a folder."""

import json
import os
import re
import shlex
import shutil
import string
import subprocess
import sys
import venv
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[2]
WORKDIR = "/app"
# These change the operating system, and are the only steps left out.
_SYSTEM_STEPS = ("apt-get ", "useradd ")


def read_stages():
    """Each stage's instructions, after those of the stage that it starts from."""
    stages = {}
    for line in (ROOT / "docker/Dockerfile").read_text().replace("\\\n", " ").splitlines():
        keyword, _, rest = line.partition(" ")
        if keyword == "FROM":
            parent, _, name = rest.split()
            steps = stages[name] = list(stages.get(parent, []))
        elif keyword not in ("", "#"):
            steps.append((keyword, rest))
    return stages


def last(target, keyword):
    return dict(read_stages()[target])[keyword]


def variables(target):
    pairs = [pair for keyword, rest in read_stages()[target] if keyword == "ENV" for pair in shlex.split(rest)]
    return dict(pair.split("=", 1) for pair in pairs)


def copy_context(destination):
    """What .dockerignore lets through. The last rule that matches a file, or a folder above it, decides."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    wildcards = {"**/": "(.*/)?", "*": "[^/]*", ".": r"\."}
    rules = [
        (re.sub(r"\*\*/|[*.]", lambda found: wildcards[found[0]], line.removeprefix("!")), line.startswith("!"))
        for line in lines
        if line and not line.startswith("#")
    ]
    for folder, folders, names in os.walk(ROOT):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(folder, name).relative_to(ROOT) for name in names):
            verdicts = [kept for pattern, kept in rules if re.fullmatch(f"{pattern}(/.*)?", path.as_posix())]
            if not verdicts or verdicts[-1]:
                (destination / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / path, destination / path)
    return destination


@dataclass(frozen=True)
class Image:
    target: str
    root: Path

    @property
    def workdir(self):
        return self.root / WORKDIR.lstrip("/")

    @property
    def entrypoint(self):
        return self.command(json.loads(last(self.target, "ENTRYPOINT")))

    def command(self, words):
        return [self.root / "bin" / words[0], *words[1:]]

    def run(self, *words):
        return subprocess.run(self.command(words), cwd=self.workdir, capture_output=True, text=True)

    def packages(self):
        return {path.name.partition("-")[0].lower() for path in self.root.glob("lib/*/site-packages/*.dist-info")}


@dataclass
class Builder:
    folder: Path
    context: Path
    stages: dict = field(default_factory=dict)  # A future for each stage that others copy from.

    def build(self, target, **arguments):
        image = Image(target, self.folder / "-".join([target, *arguments.values()]))
        venv.create(image.root, symlinks=True)
        image.workdir.mkdir()
        # Ours, aimed at the new environment. Compiling every module to bytecode would double the time.
        pip = f'pip() {{ {shlex.quote(sys.executable)} -m pip --python "$(command -v python)" "$@"; }}; '
        environment = os.environ | {"PATH": f"{image.root}/bin:{os.environ['PATH']}", "PIP_COMPILE": "0"}
        values = {}
        for keyword, rest in read_stages()[target]:
            if keyword == "ARG":
                name, _, default = rest.partition("=")
                values[name] = arguments.get(name, default)
            elif keyword == "COPY":
                self._copy(rest.split(), image)
            elif keyword == "RUN" and not rest.startswith(_SYSTEM_STEPS):
                step = pip + string.Template(rest).safe_substitute(values)
                done = subprocess.run(
                    step, shell=True, cwd=image.workdir, env=environment, capture_output=True, text=True
                )
                assert done.returncode == 0, f"{target}: RUN {rest}\n{done.stdout}{done.stderr}"
            elif keyword == "WORKDIR":
                assert rest == WORKDIR
            else:
                assert keyword in ("RUN", "ENV", "USER", "EXPOSE", "ENTRYPOINT", "CMD"), f"cannot follow {keyword}"
        return image

    def _copy(self, words, image):
        origin = self.context
        if words[0].startswith("--from="):
            origin = self.stages[words.pop(0).removeprefix("--from=")].result().root
        destination = image.workdir / words[-1]
        assert destination.is_relative_to(image.workdir), "only a path in the working folder can be followed"
        for source in (origin / word.lstrip("/") for word in words[:-1]):
            if source.is_dir():
                shutil.copytree(source, destination, dirs_exist_ok=True)
            else:
                shutil.copy(source, destination)
