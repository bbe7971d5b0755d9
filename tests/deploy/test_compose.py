import json
import re
import subprocess

import pytest
import yaml

from tests.deploy import dockerfile
from tests.deploy.compose import CPU, GPU, containers_of, read_services
from tests.deploy.containers import seconds_to_stop, settings_of
from tests.support.programs import need
from tests.support.servers import SMOL

OURS = {"router", "tokenizer", "worker"}


@pytest.mark.parametrize(("files", "device", "target"), [(CPU, "cpu", "worker"), (GPU, "cuda", "worker-cuda")])
def test_each_service_has_a_valid_command_and_its_own_image(files, device, target):
    services = read_services(files)
    assert services.keys() == OURS
    settings = {name: settings_of(service["command"]) for name, service in services.items()}
    assert settings["tokenizer"]["model"] == settings["worker"]["model"] == SMOL
    assert settings["worker"]["WorkerSettings"].device == device
    targets = {name: service["build"]["target"] for name, service in services.items()}
    assert targets == {"router": "router", "tokenizer": "tokenizer", "worker": target}
    assert set(targets.values()) <= dockerfile.read_stages().keys()
    assert ("nvidia" in json.dumps(services)) == (device == "cuda")


@pytest.mark.parametrize("target", sorted(dockerfile.read_stages().keys() - {"service", "wheel"}))
def test_no_image_runs_as_root(target):
    user, group = map(int, dockerfile.user(target).split(":"))  # Kubernetes can check only a number.
    assert user > 0 and group > 0


def test_the_gpu_file_changes_nothing_in_the_command_but_the_device():
    given = {"MODEL": "some/model", "WORKER_ARGS": "-tp 2"}
    cpu, gpu = (read_services(files, **given)["worker"]["command"] for files in (CPU, GPU))
    assert gpu == [word.replace("--device=cpu", "--device=cuda") for word in cpu]


def test_the_retrieval_file_gives_one_router_three_models_from_the_same_images():
    services = read_services((*CPU, "docker-compose.retrieval.yml"), EMBEDDER="some/model")
    settings = {name: settings_of(service["command"]) for name, service in services.items()}
    peers = settings.pop("router")["PeerSettings"]
    ports = {
        name: f"{name}:{own.get('ServiceSettings', own.get('WorkerServiceSettings')).port}"
        for name, own in settings.items()
    }
    assert sorted([*peers.worker_address, *peers.tokenizer_address]) == sorted(ports.values()) and len(ports) == 6
    assert settings["embedder"]["model"] == settings["embedder-tokenizer"]["model"] == "some/model"
    assert {name for name, service in services.items() if "build" in service} == OURS
    assert all(services[name]["image"] == f"tokenyard-{services[name]['command'][0]}" for name in ports)
    assert services["reranker"]["read_only"] and services["reranker"]["volumes"] == services["worker"]["volumes"]


def test_the_gpu_image_is_for_cuda12_unless_told():
    assert dockerfile.argument("EXTRA") == "cuda12"
    assert read_services(GPU)["worker"]["build"]["args"] == {"EXTRA": "cuda12"}
    assert read_services(GPU, EXTRA="cuda13")["worker"]["build"]["args"] == {"EXTRA": "cuda13"}


def test_variables_choose_the_model_and_add_flags():
    services = read_services(
        MODEL="some/model",
        WORKER_ARGS="--max-model-len 4K --served-model-name 'a b'",
        TOKENIZER_ARGS="--tokenizer other/model",
        ROUTER_ARGS="--max-queued-requests 7",
    )
    router, tokenizer, worker = (settings_of(services[name]["command"]) for name in sorted(OURS))
    assert tokenizer["model"] == worker["model"] == "some/model"
    assert (worker["WorkerSettings"].max_model_len, worker["WorkerSettings"].served_model_name) == (4096, ("a b",))
    assert tokenizer["TokenizerSettings"].tokenizer == "other/model"
    assert router["RouterSettings"].max_queued_requests == 7


@pytest.mark.parametrize("files", [CPU, GPU])
def test_a_service_has_longer_to_stop_than_it_may_take(files):
    for name, service in read_services(files).items():
        minutes, seconds = re.fullmatch(r"(?:(\d+)m)?(\d+)s", service["stop_grace_period"]).groups("0")
        assert 60 * int(minutes) + int(seconds) > seconds_to_stop(service["command"]), name


@pytest.mark.parametrize("files", [CPU, GPU])
def test_a_local_model_is_mounted_read_only_in_the_services_that_load_it(files):
    def mounted(**variables):
        services = read_services(files, **variables).items()
        mounts = [(name, mount) for name, service in services for mount in service.get("volumes", [])]
        return {name: (mount["source"], mount["read_only"]) for name, mount in mounts if mount["target"] == "/model"}

    loaders = ("tokenizer", "worker")
    assert mounted(MODEL_DIR="weights") == dict.fromkeys(loaders, (str(dockerfile.ROOT / "weights"), True))
    assert mounted() == dict.fromkeys(loaders, ("/dev/null", True))


def test_the_api_key_guards_every_service_and_the_hubs_token_reaches_only_those_that_download():
    containers = containers_of(read_services(HF_TOKEN="token", VLLM_API_KEY="key"))
    given = {each.host: (each.environment["VLLM_API_KEY"], each.environment.get("HF_TOKEN")) for each in containers}
    assert given == {"router": ("key", None), "tokenizer": ("key", "token"), "worker": ("key", "token")}


def test_only_the_routers_ports_can_be_opened_to_other_machines():
    def opened(**variables):
        services = read_services(COMPOSE_PROFILES="monitoring", **variables).items()
        ports = [(name, port) for name, service in services for port in service.get("ports", [])]
        return {(name, port["published"]) for name, port in ports if port.get("host_ip") != "127.0.0.1"}

    assert opened() == set()
    assert opened(PUBLISH_ON="0.0.0.0", HTTP_PORT="80", GRPC_PORT="81") == {("router", "80"), ("router", "81")}


def test_traces_are_sent_only_where_something_receives_them():
    def endpoints(**variables):
        return {each.environment["OTEL_EXPORTER_OTLP_ENDPOINT"] for each in containers_of(read_services(**variables))}

    assert endpoints() == {""}
    assert endpoints(COMPOSE_PROFILES="monitoring") == {"http://jaeger:4317"}
    assert endpoints(OTEL_EXPORTER_OTLP_ENDPOINT="http://collector:4317") == {"http://collector:4317"}


def test_the_monitoring_profile_scrapes_the_router():
    services = read_services(COMPOSE_PROFILES="monitoring")
    assert services.keys() == OURS | {"prometheus", "jaeger"}
    (mount,) = services["prometheus"]["volumes"]
    subprocess.run([need("promtool"), "check", "config", mount["source"]], check=True)
    with open(mount["source"]) as config:
        (job,) = yaml.safe_load(config)["scrape_configs"]
    port = settings_of(services["router"]["command"])["RouterSettings"].port
    assert job["static_configs"] == [{"targets": [f"router:{port}"]}]
