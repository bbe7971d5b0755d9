"""The CPU images, built from the Dockerfile and run. These share one file, so that xdist builds the images once."""

import contextlib
import json
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from tests.deploy import hub, manifests
from tests.deploy.dockerfile import ROOT
from tests.deploy.engines import Docker, Podman, PublishedRouter
from tests.deploy.pods import Pods
from tests.deploy.stack import Stack
from tests.deploy.traffic import LongAnswer, short_answers, tokens_of
from tests.support.checkpoints import write_checkpoint
from tests.support.servers import SMOL, Processes, free_port, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]  # The first test builds the images.

TARGETS = ("router", "tokenizer", "worker")
SHORT = 24
QUESTION = {"messages": [{"role": "user", "content": "Oak"}], "temperature": 0, "max_tokens": SHORT, "ignore_eos": True}
IMPORT_ALL = """
import importlib, pkgutil, sys
package = importlib.import_module(sys.argv[1])
for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
    print(importlib.import_module(module.name).__name__)
"""
PROBE = """
import json, sys, grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
for probe in json.loads(sys.argv[1]):
    stub = health_pb2_grpc.HealthStub(grpc.insecure_channel(f"{sys.argv[2]}:{probe['port']}"))
    reply = stub.Check(health_pb2.HealthCheckRequest(service=probe.get("service", "")), timeout=60)
    print(reply.ServingStatus.Name(reply.status))
"""


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    if (docker := Docker()).is_usable():
        yield docker
        return
    kept = os.environ.get("KEEP_IMAGES_IN")
    folder = Path(kept).resolve() if kept else tmp_path_factory.mktemp("podman")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(Podman(folder)) as podman:
        yield podman
    if not kept:
        shutil.rmtree(folder)


@pytest.fixture(scope="module")
def images(engine):
    names = {target: f"tokenyard-{target}:test" for target in TARGETS}
    for target, name in names.items():
        engine.build(target, name)
    yield names
    if isinstance(engine, Docker):
        engine("rmi", *names.values())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two tiny ones that differ only in their weights, and that the images' user can read."""
    folders = {}
    for seed, name in enumerate(["old", "new"]):
        folder = write_checkpoint(tmp_path_factory.mktemp(name), "Llama", seed=seed, max_position_embeddings=1 << 18)
        for path in (folder, *folder.iterdir()):
            path.chmod(0o755)
        folders[name] = str(folder)
    return folders


@pytest.fixture
def stack(engine, images, models, tmp_path):
    """Not yet up."""
    flags = "--cpu-threads=1 --kv-cache-memory-bytes=256M"
    stack = Stack(engine, images, tmp_path, MODEL="/model", MODEL_DIR=models["old"], WORKER_ARGS=flags)
    yield stack
    for container in stack.containers():
        print(engine.logs(container)[-4000:])
    stack.compose("down", "--volumes", "--timeout=0")


@pytest.fixture
def pods(engine, images, tmp_path):
    with contextlib.closing(Pods(engine, images, tmp_path)) as pods:
        yield pods
        for container in pods.started:
            print(engine.logs(container)[-4000:])


@pytest.fixture(scope="module")
def answer_outside(models):
    """What the old model says with no container."""
    with Processes() as processes:
        return chat(processes.serve(models["old"], "--max-model-len=64"))


def chat(router):
    status, reply = router.call("/v1/chat/completions", QUESTION | {"return_token_ids": True})
    assert status == 200, reply
    (choice,) = reply["choices"]
    return choice["message"]["content"], choice["token_ids"]


def run_once(engine, image, *words):
    entrypoint = [f"--entrypoint={words[0]}"] if words else []
    return engine(
        "run", "--rm", "--network=none", *engine.bare_read_only, "--tmpfs=/tmp", *entrypoint, image, *words[1:]
    )


def holder_of_the_answer(router):
    (address,) = (address for address, peer in router.peers().items() if peer.get("answers"))
    return address


def exit_status(engine, container):
    return int(engine("wait", container))


def test_an_image_holds_only_what_its_service_needs(engine, images):
    code = "import importlib.util, sys; print(*filter(importlib.util.find_spec, sys.argv[1:]))"
    large = ["aiohttp", "numpy", "torch", "transformers"]
    held = {target: run_once(engine, image, "python", "-c", code, *large).split() for target, image in images.items()}
    assert held == {"router": ["aiohttp"], "tokenizer": ["numpy", "transformers"], "worker": ["numpy"]}


@pytest.mark.parametrize("target", ["router", "tokenizer"])
def test_an_image_can_import_all_of_its_service(engine, images, target):
    imported = run_once(engine, images[target], "python", "-c", IMPORT_ALL, f"tokenyard.{target}")
    assert f"tokenyard.{target}.service" in imported.split()


@pytest.mark.parametrize("target", TARGETS)
def test_with_no_command_an_image_prints_its_services_help(engine, images, target):
    assert run_once(engine, images[target]).startswith(f"usage: tokenyard {target}")


def test_compose_serves_a_local_model_and_its_health_checks_tell_the_truth(engine, stack, answer_outside):
    # Tracing is on, as under the monitoring profile, since the exporter is imported only then.
    stack.variables["OTEL_EXPORTER_OTLP_ENDPOINT"] = "http://127.0.0.1:4317"
    stack.up()
    stack.router.await_ready()
    assert chat(stack.router) == answer_outside
    engine.run(sys.executable, ROOT / "docker/ready.py", f"127.0.0.1:{stack.grpc_port}")
    for container in stack.containers():
        assert stack.health_check(container) == (0, "")
        assert engine("exec", container, "id", "-u") == "10001\n"

    stack.compose("kill", "worker")
    stack.router.await_health(503)
    (router,) = stack.containers("router")
    assert stack.health_check(router) == (1, "not ready")
    silent = engine.attempt(engine.program, "exec", router, "python", "ready.py", "127.0.0.1:50053")
    assert silent.returncode == 1 and silent.stderr.startswith("no answer: UNAVAILABLE")


def test_an_answer_goes_on_unchanged_when_one_of_two_workers_is_killed(engine, stack):
    stack.up("--scale=worker=2")
    stack.router.await_ready()
    stack.router.await_peers(2)
    workers = stack.workers()
    with LongAnswer(stack.router) as answer:
        victim = holder_of_the_answer(stack.router)
        engine("kill", workers[victim])
        assert exit_status(engine, workers[victim]) == 137
        answer.check_it_goes_on()
        assert holder_of_the_answer(stack.router) != victim
    assert answer.token_ids == tokens_of(stack.router, len(answer.token_ids))


def test_the_model_changes_under_load_and_no_answer_is_lost_or_mixed(engine, stack, models):
    stack.up()
    stack.router.await_ready()
    ((address, old_worker),) = stack.workers().items()
    old_answer = tokens_of(stack.router, SHORT)
    with ThreadPoolExecutor(1) as pool, short_answers(stack.router, SHORT) as answers:
        with LongAnswer(stack.router) as long_answer:
            stack.variables["MODEL_DIR"] = models["new"]
            stack.up("--no-recreate", "--scale=worker=2")
            stack.router.await_peers(2)
            stopping = pool.submit(engine, "stop", old_worker)
            wait_for(lambda: address in stack.router.peers(state="leaving"), "the old worker to be leaving")
            long_answer.check_it_goes_on()
            assert stack.router.peers(state="leaving")[address]["answers"] > 0
        stopping.result()
        assert exit_status(engine, old_worker) == 0
        before = len(answers)
        wait_for(lambda: len(answers) > before + 1, "an answer that began after the old worker had gone")
    assert answers[0] == old_answer != answers[-1]
    assert all(each in (old_answer, answers[-1]) for each in answers)


def test_compose_stops_the_router_first_and_every_service_ends_cleanly(engine, stack):
    stack.variables["ROUTER_ARGS"] = "--shutdown-timeout=600"
    stack.up()
    stack.router.await_ready()
    with ThreadPoolExecutor(1) as pool:
        with LongAnswer(stack.router) as answer:
            stopping = pool.submit(stack.compose, "stop", "--timeout=600")
            stack.router.await_health(503)
            answer.check_it_goes_on()
            assert len(stack.router.peers("workers")) == len(stack.router.peers("tokenizers")) == 1
        stopping.result()
    assert [exit_status(engine, container) for container in stack.containers()] == [0, 0, 0]


def test_the_cpu_overlays_pods_download_a_model_and_serve_it(engine, images, models, pods, answer_outside):
    script = f"--volume={hub.__file__}:/hub.py:ro"
    weights = f"--volume={models['old']}:{hub.FOLDER}:ro"
    stand_in = pods.run("hub", script, weights, "--entrypoint=python", images["router"], "/hub.py")
    wait_for(lambda: "listening" in engine.logs(stand_in), "the hub")
    settings = {"name": "settings", "behavior": "merge", "literals": [f"HF_ENDPOINT=http://hub:{hub.PORT}"]}
    objects = manifests.render(yaml.safe_dump({"resources": ["../k8s/overlays/cpu"], "configMapGenerator": [settings]}))
    specs, port = manifests.pods_of(objects), free_port()
    for name, pod in specs.items():
        pods.start(objects, pod, *[f"--publish=127.0.0.1:{port}:8000"] * (name == "router"))

    router = PublishedRouter(engine, port)
    router.await_ready()
    assert chat(router) == answer_outside
    assert [model["id"] for model in router.call("/v1/models")[1]["data"]] == [SMOL]
    assert list(pods.volume(specs["worker"], "cache").rglob("model.safetensors"))
    for pod in specs.values():
        probes = [value["grpc"] for field, value in manifests.container_of(pod).items() if field.endswith("Probe")]
        host = manifests.as_started(objects, pod).host
        assert engine("exec", stand_in, "python", "-c", PROBE, json.dumps(probes), host).split() == ["SERVING"] * 3

    (scaler,) = manifests.of_kind(manifests.overlay("cpu", scaled=True), "ScaledObject")
    for trigger in scaler["spec"]["triggers"]:
        series = re.findall(r"([\w:]+)\{", trigger["metadata"]["query"])
        assert series and all(router.metric(name) == 0 for name in series)
