"""The package, installed in a new environment and run outside the checkout.

The environment borrows this one's dependencies, so nothing is downloaded.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import urllib.request
import venv
from pathlib import Path

import pytest

from tests.support.programs import need
from tokenyard.worker.backends.cuda import programs

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


@pytest.fixture
def source(tmp_path):
    left_out = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=left_out)


def install(requirement, source, **env):
    """Return the options that run the installed command, with the source gone."""
    home = source.parent / "environment"
    venv.create(home)
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-cache-dir", "--no-index"]
    subprocess.run(
        [*pip, "--no-deps", "--no-build-isolation", "--ignore-installed", requirement], check=True, env=os.environ | env
    )
    shutil.rmtree(source)
    return {"program": [home / "bin/tokenyard"], "cwd": source.parent}


def check_it_serves_from_its_own_kernels(processes, tiny, tiny_server, options):
    server = processes.serve(tiny, **options)
    assert server.complete(prompt="Oak")["choices"] == tiny_server.complete(prompt="Oak")["choices"]
    with urllib.request.urlopen(server.url.removesuffix("v1")) as page:
        assert b"<title>Tokenyard</title>" in page.read(), "the page must ship"
    assert any(options["cwd"].glob("environment/**/page/vendor/marked/LICENSE")), "and its library's licence with it"
    kernels = [each.path for each in server.process.children()["worker"].memory_maps() if "backends/cpu" in each.path]
    assert kernels and all(path.startswith(str(options["cwd"])) for path in kernels)


def test_from_a_wheel_built_from_the_source_archive(processes, tiny, tiny_server, source, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source], check=True)
    check_it_serves_from_its_own_kernels(processes, tiny, tiny_server, install(next(tmp_path.glob("*.whl")), source))
    digest = "from tokenyard.worker.backends.cuda import programs; print(programs.sources_digest(), programs.KERNELS)"
    printed = subprocess.check_output([tmp_path / "environment/bin/python", "-I", "-c", digest], text=True)
    assert printed.startswith(f"{programs.sources_digest()} {tmp_path}"), "the CUDA kernels must ship"


def test_from_a_git_url(processes, tiny, tiny_server, source):
    git = [need("git"), "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Everything"]):
        subprocess.run([*git, *arguments], check=True)
    check_it_serves_from_its_own_kernels(processes, tiny, tiny_server, install(f"git+file://{source}", source))


def test_with_no_compiler_it_runs_on_the_reference_and_says_so(processes, tiny, source):
    options = install(source, source, CC="/absent/cc", CXX="/absent/c++")
    server = processes.serve(tiny, **options)
    assert "Using the reference back end, because the CPU kernels were not compiled" in server.process.output
    assert server.complete(prompt="Oak", ignore_eos=True)["usage"]["completion_tokens"] == 16
    assert "install a C++ compiler" in processes.diagnosis("worker", tiny, "--backend=cpu", **options)
