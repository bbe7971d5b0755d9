"""The plan that `tokenyard check` prints, here and for other hardware."""

import collections
import json
import os
import re
import resource
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.engines import load
from tests.support.programs import need
from tests.support.real_shapes import write_qwen
from tokenyard.cli.main import main
from tokenyard.common import host
from tokenyard.common.settings.parallel import ParallelSettings
from tokenyard.worker.backends.cuda import packages
from tokenyard.worker.startup import host_checks
from tokenyard.worker.startup.hardware import Hardware

GIB = 1 << 30
QWEN_PARAMETERS = 72_706_203_648


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def check(capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(model, flags="", as_json=True):
        with pytest.raises(SystemExit) as ending:
            main(["check", str(model), "--port=0", "--skip-tokenizer-init", *flags.split(), *["--json"] * as_json])
        output = capsys.readouterr().out
        report = json.loads(output) if as_json else output
        assert ending.value.code == (not report["ok"] if as_json else "error:" in output)
        return report

    return run


def test_the_plan_is_what_a_worker_then_does(check, tiny):
    plan = check(tiny, "--kv-cache-memory-bytes 200K")["plan"]
    loaded = load(tiny, kv_cache_memory_bytes=200 << 10)
    assert plan["max_model_len"] == loaded.info.model.max_model_len < 1024
    assert f"a KV cache for {plan['kv_cache_tokens']:,}" in loaded.summary
    assert loaded.summary.startswith(f"{plan['ranks'][0]['weight_bytes'] / 1024:.0f} KiB")


def test_eight_gpus_each_hold_an_eighth_of_qwen(check, qwen):
    plan = check(qwen, "--plan-for 8x80GiB -tp 8 --gpu-memory-utilization 0.5")["plan"]
    for rank in plan["ranks"]:
        assert rank["layers"] == 80 and rank["weight_bytes"] == pytest.approx(QWEN_PARAMETERS * 2 / 8, rel=0.02)
        assert rank["kv_cache_bytes"] == plan["kv_cache_tokens"] * 80 * 2 * 128 * 2
        assert 39 * GIB < rank["total_bytes"] < 42 * GIB
    assert plan["max_model_len"] == 131072 and plan["full_length_sequences"] == plan["kv_cache_tokens"] // 131072 == 4
    table = check(qwen, "--plan-for 8x80GiB -tp 8", as_json=False)
    assert re.search(r"(?m)^ +6 +0-79 +17\.0 GiB", table) and table.endswith("No problem was found.\n")


def test_unequal_gpus_get_layers_by_their_memory(check, qwen):
    layers = [rank["layers"] for rank in check(qwen, "--plan-for 2x48GB,1x96GiB -pp 3")["plan"]["ranks"]]
    assert sum(layers) == 80 and 1.9 < layers[2] / layers[1] < 2.1


@pytest.mark.parametrize("hardware", ["8x80GiB", "2x48GiB,1x96GiB", "4x40GiB,4x40GiB --nnodes 2 --master-addr a -tp 2"])
def test_a_layout_that_does_not_fit_is_answered_with_those_that_do(check, qwen, hardware):
    (problem,) = check(qwen, f"--plan-for {hardware}")["problems"]
    suggestions = re.findall(r"((?:-[tp]p \d+ )+)\(a KV cache for ([\d,]+)", problem["fix"])
    assert problem["error"] == "the weights do not fit in memory" and suggestions
    for layout, tokens in suggestions:
        assert f"{check(qwen, f'--plan-for {hardware} -tp 1 {layout}')['plan']['kv_cache_tokens']:,}" == tokens


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--plan-for 2x24GiB -tp 2", "the weights take 135.4 GiB, and these have 48.0 GiB in all"),
        ("--plan-for 2x24GiB,1x96GiB", "the weights take 135.4 GiB, and these have 144.0 GiB in all"),
        ("--plan-for 2x80GiB -tp 4", "it needs 4 GPUs"),
        ("--plan-for 2x80GiB -tp 2 --max-model-len 100K", "cannot hold one sequence of 102400 tokens"),
        ("--plan-for 8x80GiB -tp 8 --gpu-memory-utilization 0.2", "raise --gpu-memory-utilization"),
        ("--plan-for 8x80", "as in 8x80GiB"),
        ("--plan-for 0x80GiB", "as in 8x80GiB"),
        ("--plan-for 8x80GiB -tp 8 --device cpu", "another flag asks for the CPU"),
    ],
)
def test_what_other_hardware_cannot_do_is_explained(check, qwen, flags, said):
    assert said in check(qwen, flags, as_json=False)


def test_what_only_the_router_or_the_ranks_would_trip_over_is_found(check, tiny, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "pigeon")
    with socket.create_server(("127.0.0.1", 0)) as other:
        flags = f"-tp 2 --master-port {other.getsockname()[1]} --allowed-local-media-path absent"
        problems = check(tiny, f"{flags} --otlp-traces-endpoint http://127.0.0.1:1")["problems"]
    starts = ["cannot send traces", "absent is not a folder", "cannot listen on 127.0.0.1"]
    assert all(each["error"].startswith(start) for each, start in zip(problems, starts, strict=True))


def test_flags_for_a_tokenizer_that_will_not_run_get_a_notice(check, tiny):
    (notice,) = check(tiny, "--chat-template a.jinja --reasoning-parser qwen3 --trust-remote-code")["notices"]
    assert notice.startswith("--chat-template and --reasoning-parser change nothing here")


def test_a_misspelt_override_gets_a_suggestion(check, tiny):
    (notice,) = check(tiny, "--hf-overrides.max_position_embedings 64 --hf-overrides.rope_theta 99")["notices"]
    assert notice.count("--hf-overrides") == 1 and notice.endswith("Did you mean `max_position_embeddings`?")


def test_an_exception_that_nobody_foresaw_is_a_diagnosis_too(check, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("tokenyard.worker.startup.preflight.describe", lambda *_: 1 / 0)
    said = check(tiny, as_json=False)
    assert "because: ZeroDivisionError" in said and "Traceback" not in said
    assert "Traceback" in Path(re.search("log: (.*)", said)[1]).read_text()
    assert check(tiny)["problems"][0]["error"] == "the command failed"


def test_a_cgroup_that_is_too_small_is_named_with_the_limit_needed(check, qwen, monkeypatch):
    monkeypatch.setattr(host, "_memory_limits", lambda _: [(GIB, 0)])
    said = check(qwen, as_json=False)
    assert "under the cgroup's limit of 1.0 GiB" in said and "memory limit above 135.5 GiB" in said


@pytest.fixture(scope="module")
def gpu_host(tmp_path_factory):
    """A driver with two cards of 24 GiB, and what the metadata of a torch for CUDA 13 would say."""
    folder = tmp_path_factory.mktemp("gpu")
    source = Path(__file__).parents[1] / "worker/backends/cuda/fake_driver.c"
    subprocess.run([need("gcc"), "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)
    for name, text in {
        "torch/__init__.py": "raise SystemExit('checks must not import torch')",
        "torch/version.py": "cuda: Optional[str] = '13.0'",
        "stray/cupy_cuda12x-14.dist-info/METADATA": "Name: cupy-cuda12x\nVersion: 14",
    }.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize(
    ("flags", "env", "status", "said"),
    [
        (
            "-tp 2",
            {"NCCL_SOCKET_IFNAME": "ib9"},
            0,
            r"(?s)on Made-up GPU.* 24\.0 GiB.*warning: NCCL_SOCKET_IFNAME.* lo",
        ),
        ("-tp 3", {}, 1, "needs 3 GPUs on this machine, and 2 are visible"),
        ("", {"VERSION": "12080"}, 1, "the GPU driver is too old"),
        ("", {"PYTHONPATH": "stray"}, 1, "two versions of CUDA"),
    ],
)
def test_a_gpu_host_is_checked_without_torch(processes, tiny, gpu_host, flags, env, status, said):
    path = os.pathsep.join([env.get("PYTHONPATH", "."), ".", os.environ.get("PYTHONPATH", ".")])
    env = (
        {"LD_LIBRARY_PATH": str(gpu_host), "STATUS": "0", "VERSION": "13000", "CARD": "80"} | env | {"PYTHONPATH": path}
    )
    process = processes.start("check", tiny, "--port=0", "--skip-tokenizer-init", *flags.split(), env=env, cwd=gpu_host)
    assert process.wait() == status and re.search(said, process.output), process.output


def warnings(root, **parallel):
    settings = ParallelSettings(**{"tensor_parallel_size": 4} | parallel).resolved()
    return [each.message.error for each in host_checks.warnings(settings, Hardware(True, [], ""), root)]


@pytest.mark.parametrize(
    ("value", "matches"),
    [("l", True), ("=l", False), ("=lo", True), ("ib9,lo", True), ("^ib9", True), ("ib9", False), ("^=l", True)],
)
def test_nccls_list_of_interfaces_is_read_as_nccl_reads_it(tmp_path, monkeypatch, value, matches):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", value)
    assert ("NCCL_SOCKET_IFNAME matches no interface" not in warnings(tmp_path)) == matches


def test_a_containers_usual_limits_draw_warnings_only_where_they_matter(tmp_path, monkeypatch):
    for name, text in {"dev/infiniband/uverbs0": "", "dev/shm/.": None, "sys/fs/cgroup/memory.max": str(GIB)}.items():
        (tmp_path / os.path.dirname(name)).mkdir(parents=True)
        if text is not None:
            (tmp_path / name).write_text(text)
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (64 << 10, 64 << 10))
    monkeypatch.setattr("shutil.disk_usage", lambda _: collections.namedtuple("Usage", "free")(64 << 20))
    low_memory = "the cgroup's memory limit is low"
    assert warnings(tmp_path) == [low_memory, "/dev/shm is small", "the limit on locked memory is low"]
    assert warnings(tmp_path, collectives="gloo") == warnings(tmp_path, tensor_parallel_size=1) == [low_memory]


def test_stray_packages_are_named_for_removal():
    (both,) = packages.warnings(["nvidia-nccl-cu12", "vllm-nccl-cu12", "torch"], on_rocm=False)
    (nvidias,) = packages.warnings(["nvidia-cublas-cu12", "cupy-cuda12x", "torch"], on_rocm=True)
    assert "vllm-nccl-cu12" in both.message.fix and "uninstall cupy-cuda12x nvidia-cublas-cu12," in nvidias.message.fix
    assert not list(packages.warnings(["nvidia-nccl-cu12", "cupy-cuda12x"], on_rocm=False))


def test_env_gives_versions_and_switches_and_no_secret(monkeypatch, capsys):
    secrets = ["HF_TOKEN", "VLLM_API_KEY", "AWS_ACCESS_KEY_ID", "AWS_ENDPOINT_URL", "https_proxy", "NCCL_X_TOKEN"]
    for name in [*secrets, "OTEL_EXPORTER_OTLP_HEADERS", "UNRELATED"]:
        monkeypatch.setenv(name, "swordfish")
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1\nforged")
    main(["env"])
    output = capsys.readouterr().out
    assert "swordfish" not in output and "UNRELATED" not in output and all(name in output for name in secrets)
    assert re.search(r"(?m)^NCCL_P2P_DISABLE +1\\nforged$", output) and re.search(r"(?m)^torch +2\.", output)
