"""Downloading, by the real hub client, from a small stand-in for the hub on loopback."""

import contextlib
import hashlib
import json
import os
import pty
import re
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.mistral_layout import TOKENIZERS, write_mistral
from tests.support.servers import free_port, wait_for


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("hub"), "Llama", intermediate_size=16000, shard_size="6MB")

    older = write_checkpoint(tmp_path_factory.mktemp("older"), "Llama", max_position_embeddings=96, vocab_size=32000)
    own = write_mistral(older, tmp_path_factory.mktemp("own"))
    shutil.copy(TOKENIZERS / "tokenizer.model.v1", own)
    commits = {"main": "a" * 40, "a" * 40: "a" * 40, "v1": "c" * 40, "c" * 40: "c" * 40}

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, owner, name, *_, revision, filename = self.path.split("/")
            if name == f"busy-{filename}" or (name == "mirrored" and not (folder / filename).is_file()):
                self.send_response(404 if name == "mirrored" else 503)
                self.send_header("Retry-After", "0")
                self.end_headers()
                return b""
            commit, token = commits.get(revision), self.headers.get("Authorization", "").removeprefix("Bearer ")
            path = (own if name == "mistral" else older if commit == commits["v1"] else folder) / filename
            problem = {"gated": token != "hf_granted" and "GatedRepo", "absent": "RepoNotFound"}.get(name)
            problem = problem or (None if commit else "RevisionNotFound")
            problem = problem or (None if owner == "acme" and path.is_file() else "EntryNotFound")
            body = b"" if problem else path.read_bytes()
            status = (403 if token else 401) if problem == "GatedRepo" else 404 if problem else 200
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}
            if body and name != "mirrored" and (asked := re.match(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
                size, first = 1 << 50 if name == "huge" else len(body), int(asked[1])
                status, body = 206, body[first : int(asked[2]) + 1]
                headers["Content-Range"] = f"bytes {first}-{first + len(body) - 1}/{size}"
            self.send_response(status)
            headers["Content-Length"] = len(body)
            for key, value in (headers | ({"X-Error-Code": problem} if problem else {})).items():
                self.send_header(key, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            if not self.path.startswith("/api/"):
                with contextlib.suppress(ConnectionError):  # It wanted only the start.
                    self.wfile.write(self.do_HEAD())
                return
            files = [
                {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": "b" * 40} for f in folder.iterdir()
            ]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps(files if "/tree/" in self.path else {"id": "acme/tiny", "sha": "a" * 40}).encode()
            )

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
    shutil.rmtree(folder)


@pytest.fixture
def env(endpoint, tmp_path):
    cache = dict.fromkeys(["HF_HOME", "HF_HUB_CACHE"], str(tmp_path))
    return {"HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "", **cache}


@pytest.mark.slow
def test_a_model_is_downloaded_once_and_then_serves_offline(processes, env):
    first = processes.serve("acme/tiny", env=env)
    assert "downloading model-00001-of-00002.safetensors: 100%" in first.process.output
    offline = processes.serve("acme/tiny", env=env | {"HF_HUB_OFFLINE": "1"})
    assert "downloading" not in offline.process.output
    assert offline.complete(prompt="Oak")["choices"] == first.complete(prompt="Oak")["choices"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "status", "said"),
    [
        ("check acme/gated --hf-token hf_granted", 0, "No problem was found"),
        ("check acme/mirrored", 0, "No problem was found"),
        ("serve acme/huge", 1, "the disk has no room for the model"),
        ('serve acme/tiny --hf-overrides {"hidden_size":120}', 1, "has the wrong shape"),
    ],
)
def test_checks_download_no_weights(processes, env, tmp_path, command, status, said):
    process = processes.start(*command.split(), "--port=0", "--skip-tokenizer-init", env=env)
    assert process.wait() == status and said in process.output, process.output
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 1 << 16


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "filename"),
    [
        ("worker", "generation_config.json"),
        ("worker", "model.safetensors.index.json"),
        ("tokenizer", "chat_template.jinja"),
    ],
)
def test_a_file_that_the_hub_fails_to_give_is_not_taken_as_absent(processes, env, command, filename):
    said = processes.diagnosis(command, f"acme/busy-{filename}", env=env)
    assert f"cannot download {filename}" in said and "status 503" in said


@pytest.mark.slow
@pytest.mark.parametrize("filled_by", ["serve", "snapshot_download"])
def test_a_cached_model_starts_when_the_hub_is_out_of_reach(processes, env, filled_by):
    if filled_by == "serve":
        processes.serve("acme/mirrored", env=env)
    else:
        code = "import huggingface_hub; huggingface_hub.snapshot_download('acme/mirrored')"
        download = processes.start("-c", code, program=[sys.executable], env=env)
        assert download.wait() == 0, download.output
    server = processes.serve("acme/mirrored", env=env | {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"})
    assert server.complete(prompt="Oak")["choices"]


def test_a_terminal_gets_progress_bars(processes, env):
    screen, terminal = pty.openpty()
    processes.start("worker", "acme/tiny", env=env | {"TERM": "xterm", "COLUMNS": "120"}, stdout=terminal)
    os.close(terminal)
    seen = bytearray()
    wait_for(lambda: seen.extend(os.read(screen, 1 << 16)) or b"is ready" in seen, "the worker")
    os.close(screen)
    assert all(text.encode() in seen for text in ("downloading model-", "loading weights", "━"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("acme/gated", "accept its terms"),
        ("acme/absent", "no such model"),
        ("other/thing", "no config.json"),
        ("a b", "not a valid"),
    ],
)
def test_the_hubs_refusals_are_diagnosed(processes, env, name, said):
    assert said in processes.diagnosis("serve", name, "--port=0", env=env)


@pytest.mark.slow
def test_a_gated_models_revision_goes_to_the_download_dir_and_serves_from_there_offline(processes, env, tmp_path):
    flags = ["--revision=v1", f"--download-dir={tmp_path / 'elsewhere'}"]
    server = processes.serve("acme/gated", *flags, env=env | {"HF_TOKEN": "hf_granted"})
    assert server.call("/v1/models")[1]["data"][0]["max_model_len"] == 96
    snapshots = {path.parent.relative_to(tmp_path).as_posix() for path in tmp_path.glob("**/snapshots/*/*")}
    assert snapshots == {f"elsewhere/models--acme--gated/snapshots/{'c' * 40}"}
    offline = env | {"HF_HUB_OFFLINE": "1"}
    processes.start("worker", "acme/gated", *flags, env=offline).expect("a context of 96 tokens")
    said = processes.diagnosis("worker", "acme/gated", flags[1], env=offline)
    assert "not in the hub's cache, and HF_HUB_OFFLINE is set" in said


@pytest.mark.slow
def test_a_model_that_has_only_mistrals_files_is_downloaded_and_starts_without_the_hub(processes, env):
    for endpoint in (env["HF_ENDPOINT"], f"http://127.0.0.1:{free_port()}"):
        options = {"env": env | {"HF_ENDPOINT": endpoint}}
        worker, tokenizer = (processes.start(name, "acme/mistral", **options) for name in ("worker", "tokenizer"))
        assert worker.expect("is ready") and tokenizer.expect("32,000 tokens")


@pytest.mark.slow
def test_a_token_without_access_and_a_wrong_revision_are_diagnosed(processes, env, tiny):
    said = processes.diagnosis("worker", "acme/gated", env=env | {"HF_TOKEN": "hf_stranger"})
    assert "the token has no access" in said and "hf_stranger" not in said
    assert "no revision 'v9'" in processes.diagnosis("worker", "acme/tiny", "--revision=v9", env=env)
    assert "only a hub model has revisions" in processes.diagnosis("worker", tiny, "--revision=v1", env=env)
