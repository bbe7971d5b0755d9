from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.deploy.containers import Network
from tests.deploy.images import Builder, copy_context
from tests.support.programs import need


@pytest.fixture(scope="session")
def builder(tmp_path_factory):
    """The wheel compiles while the images install their dependencies."""
    need("g++")
    folder = tmp_path_factory.mktemp("images")
    builder = Builder(folder, copy_context(folder / "context"))
    with ThreadPoolExecutor() as pool:
        builder.stages["wheel"] = pool.submit(builder.build, "wheel")
        yield builder


@pytest.fixture(scope="session")
def built(builder):
    """The images that need no GPU, by target."""
    targets = ("router", "tokenizer", "worker")
    with ThreadPoolExecutor() as pool:
        return dict(zip(targets, pool.map(builder.build, targets), strict=True))


@pytest.fixture
def network(processes, built, tmp_path):
    return Network(processes, built, tmp_path)
