import pytest

from tests.support.remote_code import remote_code_in
from tests.worker.models.transformers.remote_model import write_remote_model


@pytest.fixture(scope="package", autouse=True)
def modules_cache(tmp_path_factory):
    with remote_code_in(tmp_path_factory.mktemp("modules")):
        yield


@pytest.fixture
def heron(tmp_path):
    (folder := tmp_path / "heron").mkdir()
    return write_remote_model(folder)
