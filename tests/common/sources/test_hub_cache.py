"""What the hub's cache holds between starts, and repositories of other kinds, by the real client on loopback."""

import collections
import contextlib
import hashlib
import json
import os
import re
import shutil
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from tests.support.engines import SILENT, load
from tests.support.saving import pickled_copy, save_pickle, save_tensors, tensors_of, without_weights
from tests.support.servers import wait_for
from tokenyard.common.errors import Diagnosis
from tokenyard.common.lifecycle.heartbeat import WAITING, heart
from tokenyard.common.lifecycle.reporter import Reporter
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.common.sources import hub_cache, open_source
from tokenyard.worker.startup.description import describe

NAME, WEIGHTS = "acme/tiny", "model.safetensors"
pytestmark = pytest.mark.filterwarnings("ignore:Not enough free disk space")


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        if self.path.startswith("/api/"):
            siblings = [{"rfilename": path.name} for path in hub.folder.iterdir()]
            return self.answer(200, json.dumps({"id": NAME, "siblings": siblings}).encode())
        path = hub.folder / self.path.rpartition("/")[2]
        if hub.refusals[path.name]:
            hub.refusals[path.name] -= 1
            return self.answer(429, headers={"RateLimit": f'"resolvers";r=0;t={hub.pause}'})
        if not path.is_file():
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        body = path.read_bytes()
        headers = {"ETag": hashlib.sha256(body).hexdigest()}
        if asked := re.match(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            part = body[int(asked[1]) : int(asked[2]) + 1]
            headers["Content-Range"] = f"bytes {asked[1]}-{int(asked[1]) + len(part) - 1}/{len(body)}"
            return self.answer(206, part, headers)
        hub.downloads += [path.name] * (self.command == "GET")
        self.answer(200, body, headers, stalls=path.name == hub.stalling)

    do_GET = do_HEAD

    def answer(self, status, body=b"", headers=(), stalls=False):
        self.send_response(status)
        for key, value in (dict(headers) | {"X-Repo-Commit": self.server.commit, "Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.rfile.read() if stalls else self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, folder, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.commit, self.downloads, self.stalling = folder, "a" * 40, [], None
        self.refusals, self.pause = collections.Counter(), 0  # How many 429s each file gets, and the wait they ask for.
        self.endpoint, self.blobs = f"http://127.0.0.1:{self.server_port}", cache / "models--acme--tiny" / "blobs"
        self.env = {"HF_ENDPOINT": self.endpoint, "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        self.env |= dict.fromkeys(["HF_HOME", "HF_HUB_CACHE"], str(cache))


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with Hub(shutil.copytree(tiny, tmp_path / "repository"), tmp_path / "cache") as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        constants, template = huggingface_hub.constants, "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.endpoint + template)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield server
        server.shutdown()


@pytest.fixture
def leave_free(monkeypatch):
    real = shutil.disk_usage
    return lambda size: monkeypatch.setattr(shutil, "disk_usage", lambda path: real(path)._replace(free=size))


def checked():
    described = describe(open_source(NAME, SILENT), WorkerSettings())
    assert described.load_plan
    described.source.check_room()
    return described


def refusal(attempt, *arguments):
    with pytest.raises(Diagnosis) as caught:
        attempt(*arguments)
    return str(caught.value)


def fingerprint(model):
    return load(model).info.model.fingerprint


def stalled_download(hub, processes, filename):
    """Another process's, and its partial file, which is made to look an hour old and 5,000 bytes long."""
    hub.stalling = filename
    code = f"import huggingface_hub; huggingface_hub.hf_hub_download({NAME!r}, {filename!r})"
    process = processes.start("-c", code, program=[sys.executable], env=hub.env | {"HF_HUB_DOWNLOAD_TIMEOUT": "600"})
    wait_for(lambda: filename in hub.downloads, "the download")
    (partial,) = hub.blobs.glob("*.incomplete")
    partial.write_bytes(b"x" * 5000)
    os.utime(partial, (time.time() - 3600,) * 2)
    hub.stalling = None
    return process, partial


def test_a_partial_file_is_progress_while_it_is_written_and_is_removed_once_abandoned(hub, processes, leave_free):
    process, partial = stalled_download(hub, processes, WEIGHTS)
    leave_free((hub.folder / WEIGHTS).stat().st_size - 5000)
    checked()
    process.popen.kill()
    process.wait()
    checked()
    assert partial.exists(), "a check changes nothing"
    load(NAME)
    assert not list(hub.blobs.glob("*.incomplete"))


def test_another_files_download_is_neither_progress_nor_removed(hub, processes, leave_free):
    (hub.folder / "other.bin").write_bytes(b"x" * 9000)
    _, partial = stalled_download(hub, processes, "other.bin")
    leave_free((hub.folder / WEIGHTS).stat().st_size - 1)
    assert "no room" in refusal(checked)
    load(NAME)
    assert partial.exists()


def test_a_partial_file_that_grows_is_kept_though_no_lock_is_seen(hub, monkeypatch):
    """As when another machine writes it, on a file system whose locks are local."""
    source = checked().source
    growing, still = (hub.blobs / f"{etag}.0123abcd.incomplete" for etag in "ef")
    for path in (growing, still):
        path.write_bytes(b"x")
    monkeypatch.setattr(hub_cache.time, "sleep", lambda _: os.utime(growing, (time.time() + 1,) * 2))
    source.fetch()
    assert growing.exists() and not still.exists()


def test_after_a_new_commit_only_the_files_that_changed_need_room(hub, tiny, leave_free):
    load(NAME)
    hub.commit, hub.downloads = "b" * 40, []
    leave_free(0)
    checked()
    assert fingerprint(NAME) == fingerprint(tiny) and not hub.downloads
    hub.commit = "c" * 40
    save_tensors({name: -each for name, each in tensors_of(tiny).items()}, hub.folder)
    assert "no room" in refusal(checked)


@pytest.mark.parametrize("filename", ["config.json", WEIGHTS])
def test_through_a_rate_limits_pause_the_heartbeat_says_that_it_waits(hub, monkeypatch, filename):
    hub.refusals[filename], hub.pause, beats, pauses = 2, 280, [], []
    monkeypatch.setattr(heart, "listener", lambda report: beats.append(report.heartbeat))
    monkeypatch.setattr(time, "sleep", lambda seconds: heart.beat() or pauses.append((seconds, beats[-1].activity)))
    load(NAME)
    assert set(pauses) == {(281, WAITING)}


@pytest.mark.parametrize("filename", ["config.json", "generation_config.json", WEIGHTS])
def test_a_rate_limit_that_lasts_is_named(hub, monkeypatch, filename):
    hub.refusals[filename], reports = 100, []
    monkeypatch.setattr(time, "sleep", lambda _: None)
    said = refusal(load, NAME, Reporter(reports.append))
    assert "status 429" in said and "set HF_TOKEN" in said
    assert sum("status 429" in each.notice for each in reports) == 1


@pytest.mark.parametrize("options", [None, {}, {"_use_new_zipfile_serialization": False}], ids=str)
def test_pickles_are_checked_by_ranges_and_downloaded_afterwards(hub, tiny, tmp_path, monkeypatch, options):
    single = {} if options is None else {"save": lambda tensors, folder: save_pickle(tensors, folder, **options)}
    hub.folder = pickled_copy(tiny, tmp_path / "pickled", **single)
    checked()
    assert all(name.endswith(".json") for name in hub.downloads)
    assert fingerprint(NAME) == fingerprint(tiny)
    hub.refusals.update(dict.fromkeys(os.listdir(hub.folder), 100))
    assert fingerprint(NAME) == fingerprint(tiny), "from the cache"


def test_a_stored_head_is_compared_by_a_sample_before_any_download(hub, tiny):
    tensors = tensors_of(tiny)
    save_tensors(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}, hub.folder)
    config = json.loads((hub.folder / "config.json").read_text()) | {"tie_word_embeddings": True}
    (hub.folder / "config.json").write_text(json.dumps(config))
    assert checked().ties.unconfirmed and WEIGHTS not in hub.downloads
    assert fingerprint(NAME) == fingerprint(hub.folder)


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize(("name", "said"), [("adapter_config.json", "PEFT adapter"), ("Q4_0.gguf", "GGUF format")])
def test_a_repository_is_named_for_what_it_holds(hub, tiny, tmp_path, name, said, has_config):
    hub.folder = without_weights(tiny, tmp_path / "other")
    (hub.folder / name).write_text("{}")
    if not has_config:
        (hub.folder / "config.json").unlink()
    assert said in refusal(load, NAME) and name not in hub.downloads
