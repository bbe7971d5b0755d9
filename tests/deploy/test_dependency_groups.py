"""An image installs a group and then the wheel alone, so nothing but these tests ties the groups to the package."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.deploy.dockerfile import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
DEPENDENCIES = set(PYPROJECT["project"]["dependencies"])
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
GPU_EXTRAS = ["cuda12", "cuda13"]


def group(name):
    entries = PYPROJECT["dependency-groups"][name]
    return set().union(*({each} if isinstance(each, str) else group(each["include-group"]) for each in entries))


def pins(filename):
    found = {}
    for line in (ROOT / "constraints" / filename).read_text().splitlines():
        if line.startswith("-c "):
            found |= pins(line.removeprefix("-c "))
        elif not line.startswith("#"):
            name, version = re.split("===?", line)
            found[canonicalize_name(name)] = version
    return found


def test_the_services_groups_add_up_to_the_dependencies():
    assert group("router") | group("tokenizer") | group("worker-torch") == DEPENDENCIES


@pytest.mark.parametrize("extra", GPU_EXTRAS)
def test_a_gpu_group_is_the_worker_with_its_extra(extra):
    assert group(f"worker-{extra}") == group("worker-torch") | set(EXTRAS[extra])


@pytest.mark.parametrize(
    ("name", "constraints"),
    [(name, "default.txt") for name in ("router", "tokenizer", "worker")]
    + [(f"worker-{extra}", f"{extra}.txt") for extra in GPU_EXTRAS],
)
def test_what_an_image_asks_for_is_pinned_within_its_range(name, constraints):
    pinned = pins(constraints)
    for requirement in map(Requirement, group(name)):
        assert pinned[canonicalize_name(requirement.name)] in requirement.specifier, requirement
