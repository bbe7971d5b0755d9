import gc
import os
import shutil
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.published import published
from tests.support.scripted import KEY, write_scripted
from tests.support.servers import SMOL, Processes

# By default, a third of Python's time goes to walking over torch's and transformers' objects.
gc.set_threshold(100_000)
gc.freeze()
# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
os.environ["no_proxy"] = "127.0.0.1,localhost"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the CUDA tests on a real GPU, and not on the emulator")


@pytest.fixture(scope="session")
def smol():
    return published(SMOL)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny Llama with random weights and a byte-level tokenizer. Copy it before changing it."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), "Llama")


@pytest.fixture(scope="session")
def long_model(tiny, tmp_path_factory):
    """`tiny`, with room for answers that would take hours."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("long") / "model")
    edit_json(folder / "config.json", max_position_embeddings=1 << 20)
    return folder


@pytest.fixture(scope="session")
def tiny_tokenizer(tiny):
    """The address of a tokenizer for the workers of `tiny`, and for those that are named tiny. Leave it running."""
    with Processes() as processes:
        tokenizer = processes.service("tokenizer", tiny, "--served-model-name", tiny, "tiny")
        tokenizer.expect("is ready")
        yield tokenizer.address


@pytest.fixture(scope="session")
def smol_server(smol):
    with Processes() as processes:
        yield processes.serve(SMOL, "--served-model-name", "smol", "alias", "--max-model-len=2048")


@pytest.fixture(scope="session")
def tiny_server(tiny):
    # As in a pod, beside a Service of either name.
    env = dict.fromkeys(("VLLM_PORT", "TOKENYARD_PORT"), "tcp://service.invalid:8000")
    with Processes() as processes:
        yield processes.serve(tiny, "--served-model-name=tiny", "--max-model-len=64", env=env)


@pytest.fixture(scope="session")
def scripted_server(tmp_path_factory):
    """It wants `scripted.KEY`, and parses reasoning and tool calls."""
    flags = "--served-model-name=scripted --reasoning-parser=qwen3 --enable-auto-tool-choice --tool-call-parser=hermes"
    with Processes() as processes:
        yield processes.serve(write_scripted(tmp_path_factory.mktemp("scripted")), f"--api-key={KEY}", *flags.split())


@pytest.fixture
def brake(tmp_path, monkeypatch):
    """While this file exists, the test's rigged workers take seconds over a short answer."""
    monkeypatch.setenv("BRAKE", str(tmp_path / "brake"))
    return tmp_path / "brake"


@pytest.fixture
def processes():
    with Processes() as processes:
        yield processes
