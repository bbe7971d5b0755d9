"""transformers copies a model's own code to a cache, and imports it from there."""

import contextlib
import sys

import pytest
import transformers.dynamic_module_utils


@contextlib.contextmanager
def remote_code_in(folder):
    """Afterwards the modules are forgotten, or the next cache's would be looked for in this one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_MODULES_CACHE", str(folder))
        patch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(folder))
        patch.setattr(sys, "path", sys.path.copy())
        yield
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]
