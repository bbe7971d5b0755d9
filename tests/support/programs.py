import os
import shutil

import pytest


def absent(what):
    """Skip, except in CI, which installs everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need(program):
    return shutil.which(program) or absent(program)
