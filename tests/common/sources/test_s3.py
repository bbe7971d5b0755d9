"""Loading from a real S3 server, directly and through a proxy that fails."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.engines import SILENT, generate, load
from tests.support.mistral_layout import TOKENIZERS, write_mistral
from tests.support.random_adapters import write_adapter
from tests.support.s3 import BUCKET, SECRET, STRANGER, Proxy, aws_environment, seaweedfs, use_endpoint
from tests.support.saving import pickled_copy
from tests.support.servers import free_port
from tokenyard.common.errors import Diagnosis
from tokenyard.common.settings.adapters import NamedAdapter
from tokenyard.common.settings.loader import LoaderOptions
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.common.sources import open_pinned, open_source
from tokenyard.protocol.worker_pb2 import AdapterEntry
from tokenyard.tokenizer.loading import load_tokenizer
from tokenyard.worker.parallel.group import Group
from tokenyard.worker.startup import handover
from tokenyard.worker.startup.build_engine import build_engine
from tokenyard.worker.startup.description import describe

TINY = f"s3://{BUCKET}/models/tiny"
QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 16}


@pytest.fixture(scope="module")
def server(tiny):
    with pytest.MonkeyPatch.context() as patch:
        use_endpoint(patch, f"http://127.0.0.1:{free_port()}")
        with seaweedfs() as store:
            store.upload(tiny, "models/tiny")
            yield store


@pytest.fixture(autouse=True)
def store(server, monkeypatch):
    use_endpoint(monkeypatch, server.endpoint)
    return server


def fingerprint(model, **settings):
    """It covers every byte of every weight."""
    return load(model, **settings).info.model.fingerprint


def diagnosis(model, **settings):
    with pytest.raises(Diagnosis) as caught:
        load(model, **settings)
    assert SECRET not in str(caught.value)
    return str(caught.value)


def test_an_adapter_in_s3_is_the_one_in_its_folder(store, tiny, tmp_path):
    store.upload(write_adapter(tiny, tmp_path), "loras/sql")
    model = load(
        TINY, lora_modules=(NamedAdapter("local", str(tmp_path)),), allowed_lora_sources=(f"s3://{BUCKET}/loras",)
    )
    entry = model.adapters.put(AdapterEntry(name="sql", source=f"s3://{BUCKET}/loras/sql", changed_at=1))
    assert list(model.adapters.snapshot.by_digest) == [entry.digest]


@pytest.mark.slow
def test_two_ranks_stream_smollm2_directly_and_through_a_proxy_that_cuts(store, smol, processes, tmp_path):
    model, size = store.upload(smol, "llama-3.1-8B"), (smol / "model.safetensors").stat().st_size
    flags = ["--load-format", "runai_streamer", "--tensor-parallel-size", "2"]
    flags += ["--model-loader-extra-config", '{"concurrency":2}']

    def ask(endpoint):
        env = aws_environment(endpoint, **dict.fromkeys(["HOME", "TMPDIR", "HF_HOME"], str(tmp_path)))
        front = processes.serve(model, *flags, env=env)
        status, reply = front.call("/v1/chat/completions", QUESTION | {"temperature": 0, "logprobs": True})
        front.process.popen.terminate()
        assert status == 200, reply
        return reply["choices"]

    direct = ask(store.endpoint)
    assert "Paris" in direct[0]["message"]["content"]
    with Proxy(store, lambda number, _: {0: "cut", 3: "drop", 5: "cut"}.get(number % 17)) as proxy:
        assert ask(proxy.endpoint) == direct
    assert proxy.faults.count("cut") > 10 and "drop" in proxy.faults
    assert size < proxy.bytes_sent < 1.7 * size, "each rank reads its own rows, and the matrices split by column"
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 1 << 20


def test_pickled_shards_are_read_by_ranges_too(store, tiny, tmp_path):
    assert fingerprint(store.upload(pickled_copy(tiny, tmp_path), "models-pickled")) == fingerprint(tiny)


def test_gguf_is_named_as_an_object_and_under_a_prefix(store, tmp_path):
    (tmp_path / "tiny.gguf").write_bytes(b"GGUF")
    prefix = store.upload(tmp_path, "models-gguf")
    assert all("is in GGUF format" in diagnosis(model) for model in (prefix, f"{prefix}/tiny.gguf"))


@pytest.mark.slow
def test_a_reported_command_line_serves_a_bare_bucket_on_four_ranks(store, tiny, tiny_server, processes):
    store.client.create_bucket(Bucket="bare")
    flags = ["--load-format", "runai_streamer", "--tensor-parallel-size", "4", "--max-num-seqs", "8"]
    flags += ["--model-loader-extra-config", '{"concurrency":2}']
    front = processes.serve(store.upload(tiny, "", "bare"), *flags)
    ours, alone = (each.complete(prompt="Oak", max_tokens=1, logprobs=0)["choices"][0] for each in (front, tiny_server))
    assert ours["logprobs"]["token_logprobs"] == pytest.approx(alone["logprobs"]["token_logprobs"], abs=0.02)


def test_shards_in_a_folder_of_a_bare_public_bucket_need_no_credentials(store, monkeypatch, tmp_path):
    folder = write_checkpoint(tmp_path, "Llama", shard_size="60KB")
    index, shard = folder / "model.safetensors.index.json", min(folder.glob("model-*"))
    index.write_text(index.read_text().replace(shard.name, f"more/{shard.name}"))
    (folder / "more").mkdir()
    shard.rename(folder / "more" / shard.name)
    store.client.create_bucket(Bucket="public")
    assert store.upload(folder, "", "public") == "s3://public"
    use_endpoint(monkeypatch, store.endpoint, AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="")
    assert fingerprint("s3://public") == fingerprint("s3://public/") == fingerprint(folder)


def test_mistrals_format_and_tokenizer_load_from_s3(store, tiny, tmp_path):
    folder = write_mistral(tiny, tmp_path, shards=2)
    shutil.copy(TOKENIZERS / "tokenizer.model.v1", folder)
    model = store.upload(folder, "mistral 7B+é")
    assert generate(load(model), [1, 2, 3]) == generate(load(tiny), [1, 2, 3])
    assert load_tokenizer(model, SILENT).size == 32000


@pytest.mark.slow
def test_a_model_is_found_past_the_first_page_of_a_listing(store, tiny, monkeypatch):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: store.put(f"crowded/a-{number}", b""), range(1000)))
    with Proxy(store) as proxy:
        use_endpoint(monkeypatch, proxy.endpoint)
        assert fingerprint(store.upload(tiny, "crowded")) == fingerprint(tiny)
    assert any("continuation-token" in path for path in proxy.requests)


@pytest.mark.slow
def test_throttling_is_waited_out_and_concurrency_is_kept(store, tiny, monkeypatch):
    options = LoaderOptions(concurrency=3, memory_limit=100_000)
    with Proxy(store, lambda number, _: "throttle" if number % 4 == 1 else None) as proxy:
        use_endpoint(monkeypatch, proxy.endpoint)
        assert fingerprint(TINY, model_loader_extra_config=options) == fingerprint(tiny)
    assert len(proxy.faults) > 3 and proxy.most_under_way <= 3


@pytest.mark.parametrize(
    ("fault", "said", "attempts"),
    [
        ("throttle", "503 SlowDown", 3),
        ("drop", "broke or stalled", 3),
        ("no range", "ignores the range", 1),
        ("other version", "changed or deleted", 1),
    ],
)
def test_a_lasting_fault_is_named_and_retried_only_if_it_may_pass(store, monkeypatch, fault, said, attempts):
    with Proxy(store, lambda _, path: fault if path.endswith(".safetensors") else None) as proxy:
        use_endpoint(monkeypatch, proxy.endpoint, AWS_MAX_ATTEMPTS="3")
        message = diagnosis(TINY)
    assert f"cannot read {TINY}/model.safetensors" in message and said in message and len(proxy.faults) == attempts


def test_a_body_that_keeps_breaking_is_resumed_for_as_long_as_it_gains_bytes(store, monkeypatch):
    store.put("halves/file", bytes(16))
    with Proxy(store, lambda _, path: "cut" if path.endswith("/file") else None) as proxy:
        use_endpoint(monkeypatch, proxy.endpoint, AWS_MAX_ATTEMPTS="3")
        with pytest.raises(Diagnosis) as caught:
            open_source(f"s3://{BUCKET}/halves", SILENT).open("file").read()
    assert "broke or stalled" in str(caught.value)
    assert len(proxy.faults) == 4 + 3, "8, 4, 2 and 1 bytes arrive, and then three attempts gain nothing"


def test_an_endpoint_that_has_never_answered_gets_two_attempts(monkeypatch, caplog):
    use_endpoint(monkeypatch, f"http://127.0.0.1:{free_port()}")
    with caplog.at_level("DEBUG", "botocore.endpoint"):
        assert "cannot connect" in diagnosis(TINY)
    assert caplog.text.count("Sending http request") == 2


@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_a_rank_notices_an_object_that_changed_after_its_machine_checked_it(store, tiny, change):
    model, raw = store.upload(tiny, change), (tiny / "model.safetensors").read_bytes()
    described = describe(source := open_source(model, SILENT), WorkerSettings(device="cpu"))
    build_engine(described, SILENT, Group())
    if change == "replaced":
        store.put(f"{change}/model.safetensors", raw[:-1] + bytes([raw[-1] ^ 1]))
    else:
        store.client.delete_object(Bucket=BUCKET, Key=f"{change}/model.safetensors")
    with pytest.raises(Diagnosis) as caught:
        build_engine(handover.unpack(handover.pack(described), open_pinned(model, source.pin())), SILENT, Group())
    assert "changed or deleted" in str(caught.value) and "model.safetensors" in str(caught.value)


def test_an_object_that_changes_between_a_cut_and_its_retry_is_noticed(store, monkeypatch):
    store.put("moving/file", bytes(1 << 20))

    def fault(number, _):
        if number == 3:
            store.put("moving/file", b"1" * (1 << 20))
        return "cut" if number == 2 else None

    with Proxy(store, fault) as proxy, pytest.raises(Diagnosis) as caught:
        use_endpoint(monkeypatch, proxy.endpoint)
        open_source(f"s3://{BUCKET}/moving", SILENT).open("file").read()
    assert "changed or deleted" in str(caught.value)


@pytest.mark.parametrize(
    ("model", "changes", "said"),
    [
        (TINY, {"AWS_ACCESS_KEY_ID": "WRONG"}, ["access key is unknown", "403", "from the environment"]),
        (TINY, {"AWS_SECRET_ACCESS_KEY": f"{SECRET}?"}, ["secret key does not fit", "AWS_SECRET_ACCESS_KEY"]),
        (TINY, {"AWS_ACCESS_KEY_ID": STRANGER}, ["access is denied", "s3:ListBucket"]),
        (TINY, {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, ["no credentials were found"]),
        (TINY, {"AWS_SECRET_ACCESS_KEY": ""}, ["AWS settings cannot be used", "AWS_SECRET_ACCESS_KEY"]),
        (TINY, {"AWS_SESSION_TOKEN": f"{SECRET}\n"}, ["stray line end"]),
        (TINY, {"AWS_PROFILE": "absent"}, ["profile (absent)"]),
        ("s3://lama/models/tiny", {}, ["no such bucket", "404"]),
        ("s3:///tiny", {}, ["not a bucket's name"]),
        (f"s3://{BUCKET}/models/tin", {}, ["no files under the prefix 'models/tin/'", "the bucket has models/tiny/"]),
        (f"s3://{BUCKET}/models", {}, ["the bucket has models/tiny/"]),
        (f"{TINY}/model.safetensors", {}, ["it is one object"]),
        (f"s3://{BUCKET}/ready", {}, [f"no config.json or params.json in s3://{BUCKET}/ready"]),
    ],
)
def test_a_wrong_key_bucket_or_prefix_is_named(store, monkeypatch, model, changes, said):
    use_endpoint(monkeypatch, store.endpoint, **changes)
    message = diagnosis(model)
    assert all(words in message for words in said), message


def test_a_wrong_endpoint_is_named(store, monkeypatch):
    closed = f"127.0.0.1:{free_port()}"
    with Proxy(store, lambda *_: "web page") as website:
        for endpoint, said in {
            f"http://user:{SECRET}@{closed}": f"cannot connect to the endpoint http://{closed}",
            f"https://127.0.0.1:{store.port}": "TLS with https://127.0.0.1",
            website.endpoint: "does not answer as S3 does",
            closed: f"Invalid endpoint: {closed}",
        }.items():
            use_endpoint(monkeypatch, endpoint)
            assert said in diagnosis(TINY)


def test_serve_prints_one_diagnosis_for_several_ranks(store, processes):
    env = aws_environment(store.endpoint, AWS_ACCESS_KEY_ID="WRONG")
    said = processes.diagnosis("serve", TINY, "--port=0", "--grpc-port=0", "-tp", "2", env=env)
    assert "access key is unknown" in said and store.endpoint in said


def test_an_upload_that_was_cut_short_is_found_from_its_header(store, tiny):
    model = store.upload(tiny, "cut")
    store.put("cut/model.safetensors", (tiny / "model.safetensors").read_bytes()[:-1])
    assert "model.safetensors is cut short" in diagnosis(model)


@pytest.mark.parametrize(
    ("model", "endpoint"), [("s3://key:top/secret@llama/m", "http://{}"), ("s3://llama/m", "http://user:top/secret@{}")]
)
def test_a_secret_in_a_url_is_not_printed(monkeypatch, model, endpoint):
    use_endpoint(monkeypatch, endpoint.format(f"127.0.0.1:{free_port()}"))
    with pytest.raises(Diagnosis) as caught:
        fingerprint(model)
    assert "top" not in str(caught.value) and "secret@" not in str(caught.value)
