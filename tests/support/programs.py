import os
import shutil
from pathlib import Path

import pytest


def absent(what):
    """Skip, except in CI, which installs everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def clients():
    """The environment that holds other people's clients."""
    folder = Path(__file__).parents[2] / ".cache/clients"
    return folder if (folder / ".ready").exists() else absent("other people's clients: make .cache/clients/.ready")


def need(program):
    return shutil.which(program) or absent(program)
