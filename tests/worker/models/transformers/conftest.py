import sys

import pytest
import transformers.dynamic_module_utils

from tests.worker.models.transformers.remote_model import write_remote_model


@pytest.fixture(scope="package", autouse=True)
def modules_cache(tmp_path_factory):
    """Where transformers copies remote code."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_MODULES_CACHE", folder := str(tmp_path_factory.mktemp("modules")))
        patch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", folder)
        yield
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


@pytest.fixture
def heron(tmp_path):
    (folder := tmp_path / "heron").mkdir()
    return write_remote_model(folder)
