"""Each image's dependencies, installed alone by the Dockerfile's own steps, and run by the deployments' commands."""

import json
import re

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.deploy import compose, images, manifests
from tests.support.servers import SMOL, free_port
from tokenyard.protocol import inference_pb2

QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
PROBES = ("startupProbe", "livenessProbe", "readinessProbe")
IMPORT_ALL = """
import importlib, pkgutil, sys
package = importlib.import_module(sys.argv[1])
for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
    print(importlib.import_module(module.name).__name__)
"""


def check_it_answers(front):
    status, reply = front.call("/v1/chat/completions", QUESTION | {"model": SMOL, "max_tokens": 12})
    assert status == 200, reply
    text = reply["choices"][0]["message"]["content"]
    assert "Paris" in text
    request = inference_pb2.GenerateRequest(
        messages=QUESTION["messages"], sampling={"max_tokens": 12, "temperature": 0}
    )
    assert "".join(answer.text for answer in front.grpc.Generate(request)) == text


@pytest.mark.parametrize("target", sorted(images.read_stages().keys() - {"base", "wheel"}))
def test_no_image_runs_as_root(target):
    user, group = map(int, images.last(target, "USER").split(":"))  # Kubernetes can check only a number.
    assert user > 0 and group > 0


def test_an_image_holds_only_what_its_service_needs(built):
    large = {"torch", "transformers", "numpy", "aiohttp"}
    assert {target: image.packages() & large for target, image in built.items()} == {
        "router": {"aiohttp"},
        "tokenizer": {"transformers", "numpy"},
        "worker": {"numpy"},
    }


@pytest.mark.parametrize("target", ["router", "tokenizer"])
def test_an_image_can_import_all_of_its_service(built, target):
    done = built[target].run("python", "-I", "-c", IMPORT_ALL, f"tokenyard.{target}")
    assert f"tokenyard.{target}.service" in done.stdout.split() and done.returncode == 0, done.stderr


def test_with_no_command_an_image_prints_its_services_help(built):
    for target, image in built.items():
        words = [word for keyword in ("ENTRYPOINT", "CMD") for word in json.loads(images.last(target, keyword))]
        assert image.run(*words).stdout.startswith(f"usage: tokenyard {target}")


def test_the_compose_files_commands_serve_the_default_model(smol, built, network):
    # Tracing is on, as under the monitoring profile, since the exporter is imported only then.
    services = compose.read_services(COMPOSE_PROFILES="monitoring")
    network.ports["jaeger", 4317] = free_port()
    containers = compose.containers_of(services)
    network.start(containers)
    published = {int(port["published"]): port["target"] for port in services["router"]["ports"]}
    check_it_answers(network.front("router", published[8000], published[50051]))

    def health_check(container):
        _, *words = services[container.host]["healthcheck"]["test"]
        return built[container.target].run(*(network.translate(container.host, word) for word in words))

    assert [health_check(container).returncode for container in containers] == [0, 0, 0]
    network.started["worker"].popen.kill()
    network.started["worker"].wait()
    worker = next(container for container in containers if container.host == "worker")
    assert (health_check(worker).returncode, health_check(worker).stderr) == (1, "no answer: UNAVAILABLE\n")


def test_the_health_check_fails_while_a_service_is_up_but_not_ready(built, processes):
    router = processes.router(None, f"127.0.0.1:{free_port()}")
    done = built["router"].run("python", "ready.py", router.grpc_address)
    assert (done.returncode, done.stderr) == (1, "not ready\n")


def test_the_cpu_overlays_commands_serve_the_default_model_its_probes_and_its_scaler(smol, network):
    objects = manifests.overlay("cpu")
    pods = manifests.pods_of(objects).values()
    containers = [manifests.as_started(objects, pod) for pod in pods]
    network.start(containers)
    front = network.front("router", 8000, 50051)
    check_it_answers(front)
    for pod, container in zip(pods, containers, strict=True):
        for probe in (manifests.container_of(pod)[name]["grpc"] for name in PROBES):
            with grpc.insecure_channel(f"127.0.0.1:{network.ports[container.host, probe['port']]}") as channel:
                request = health_pb2.HealthCheckRequest(service=probe.get("service", ""))
                reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30)
            assert reply.status == reply.SERVING, (container.host, probe)

    (scaler,) = manifests.of_kind(manifests.overlay("cpu", scaled=True), "ScaledObject")
    queries = " ".join(trigger["metadata"]["query"] for trigger in scaler["spec"]["triggers"])
    series = re.compile(r"([\w:]+)\{")
    assert (
        set()
        < set(series.findall(queries))
        <= set(series.findall(front.send("/metrics").getresponse().read().decode()))
    )
