"""What an API server cannot know: that the objects fit each other, and the services that they run."""

import subprocess

import pytest
import yaml

from tests.deploy import dockerfile
from tests.deploy.containers import seconds_to_stop, settings_of
from tests.deploy.manifests import (
    OVERLAYS,
    as_started,
    container_of,
    of_kind,
    overlay,
    pods_of,
    port_number,
    render,
    selected,
)
from tests.support.programs import need

DNS_CACHE_SECONDS = 30  # In the CoreDNS that kubeadm sets up.
OUTSIDER = {"metadata": {"labels": {}}}
each_overlay = pytest.mark.parametrize("name", OVERLAYS)


def settings_by_pod(name):
    objects = overlay(name)
    return {key: settings_of(as_started(objects, pod).arguments) for key, pod in pods_of(objects).items()}


def where_it_listens(settings):
    return settings.get("WorkerServiceSettings") or settings["ServiceSettings"]


def pause_before_stopping(pod):
    return container_of(pod).get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0)


def may_connect(objects, source, target, port):
    """By NetworkPolicy's rules, within the namespace."""
    pods = pods_of(objects) | {"outsider": OUTSIDER}

    def picks(selector, name):
        return name in selected(pods, selector["podSelector"]["matchLabels"])

    def allows(rule):
        ports = [port_number(pods[target], each.get("port", port)) for each in rule["ports"]]
        return port in ports and ("from" not in rule or any(picks(peer, source) for peer in rule["from"]))

    policies = [each["spec"] for each in of_kind(objects, "NetworkPolicy") if picks(each["spec"], target)]
    return not policies or any(allows(rule) for policy in policies for rule in policy["ingress"])


@each_overlay
def test_the_routers_addresses_are_headless_services_of_pods_that_listen_there(name):
    pods, settings = pods_of(overlay(name)), settings_by_pod(name)
    services = {each["metadata"]["name"]: each["spec"] for each in of_kind(overlay(name), "Service")}
    for kind in ("tokenizer", "worker"):
        (address,) = getattr(settings["router"]["PeerSettings"], f"{kind}_address")
        host, port = address.split(":")
        assert services[host]["clusterIP"] == "None"
        assert selected(pods, services[host]["selector"]) == {
            kind,
            *["prefill"] * (name == "split" and kind == "worker"),
        }
        listening = where_it_listens(settings[kind])
        assert (listening.host, listening.port) == ("0.0.0.0", int(port))
        assert [port_number(pods[kind], each["targetPort"]) for each in services[host]["ports"]] == [listening.port]


@each_overlay
def test_the_routers_service_and_scraping_lead_to_its_ports(name):
    pods, router = pods_of(overlay(name)), settings_by_pod(name)["router"]["RouterSettings"]
    (service,) = (each["spec"] for each in of_kind(overlay(name), "Service") if each["metadata"]["name"] == "router")
    assert selected(pods, service["selector"]) == {"router"}
    targets = {each["name"]: port_number(pods["router"], each["targetPort"]) for each in service["ports"]}
    assert targets == {"http": router.port, "grpc": router.grpc_port}
    assert pods["router"]["metadata"]["annotations"]["prometheus.io/port"] == str(router.port)


@each_overlay
def test_every_pod_with_a_port_is_probed_there_and_no_other_is(name):
    for key, settings in settings_by_pod(name).items():
        container = container_of(pods_of(overlay(name))[key])
        port = settings["RouterSettings"].grpc_port if key == "router" else where_it_listens(settings).port
        live = {"port": port, "service": "liveness"}
        wanted = {"startupProbe": live, "livenessProbe": live, "readinessProbe": {"port": port}}
        probes = {field: value["grpc"] for field, value in container.items() if field.endswith("Probe")}
        assert probes == ({} if key == "worker-follower" else wanted)


@each_overlay
def test_every_pod_has_resources_a_budget_and_room_to_write(name):
    pods = pods_of(overlay(name))
    budgets = [each["spec"]["selector"]["matchLabels"] for each in of_kind(overlay(name), "PodDisruptionBudget")]
    # A pod under two budgets can never be evicted.
    assert sorted(key for labels in budgets for key in selected(pods, labels)) == sorted(pods)
    for key, pod in pods.items():
        container, target = container_of(pod), as_started(overlay(name), pod).target
        assert {"cpu", "memory"} <= container["resources"]["requests"].keys()
        assert "memory" in container["resources"]["limits"]
        assert key == "router" or "ephemeral-storage" in container["resources"]["requests"]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert dockerfile.user(target) == "{runAsUser}:{runAsGroup}".format(**pod["spec"]["securityContext"])
        volumes = {each["name"]: each for each in pod["spec"]["volumes"]}
        mounts = {each["mountPath"]: volumes[each["name"]] for each in container["volumeMounts"]}
        written = [dockerfile.variables(target)[variable] for variable in ("HOME", "HF_HOME", "XDG_CACHE_HOME")]
        assert all(path.startswith(tuple(mounts)) for path in [*written, "/tmp"])
        if key.startswith("worker"):
            assert mounts["/dev/shm"]["emptyDir"]["medium"] == "Memory"


@each_overlay
def test_a_pod_has_longer_to_stop_than_it_may_take(name):
    for key, pod in pods_of(overlay(name)).items():
        longest = pause_before_stopping(pod) + seconds_to_stop(as_started(overlay(name), pod).arguments)
        assert pod["spec"]["terminationGracePeriodSeconds"] > longest, key


@each_overlay
def test_an_update_keeps_an_old_pod_serving_until_the_routers_can_have_found_the_new_one(name):
    deployments = {each["metadata"]["name"]: each["spec"] for each in of_kind(overlay(name), "Deployment")}
    for key, pod in pods_of(overlay(name)).items():
        overlap = deployments.get(key, {}).get("minReadySeconds", 0) + pause_before_stopping(pod)
        assert key == "router" or overlap > DNS_CACHE_SECONDS, key


@each_overlay
def test_a_change_of_model_replaces_every_pod_but_the_routers(name):
    model = {"name": "model", "behavior": "merge", "literals": ["MODEL=other/model"]}
    changed = render(yaml.safe_dump({"resources": [f"../k8s/overlays/{name}"], "configMapGenerator": [model]}))
    before, after = pods_of(overlay(name)), pods_of(changed)
    assert [key for key in before if before[key] == after[key]] == ["router"]


@each_overlay
def test_the_api_key_guards_every_pod_and_the_sources_keys_reach_only_those_that_download(name):
    for key, pod in pods_of(overlay(name)).items():
        given = {each["name"]: each["valueFrom"]["secretKeyRef"] for each in container_of(pod)["env"]}
        wanted = ["VLLM_API_KEY", *["HF_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"] * (key != "router")]
        assert given == {variable: {"name": "tokenyard", "key": variable, "optional": True} for variable in wanted}


@each_overlay
def test_the_network_policies_let_in_the_connections_that_are_needed_and_no_others(name):
    objects = overlay(name)
    pods, ports = pods_of(objects), (8000, 50051, 50052, 50053, 29501, 43210)
    sources = [*pods, "outsider"]
    wanted = {(source, "router", port) for source in sources for port in (8000, 50051)}
    wanted |= {("router", "tokenizer", 50052), ("router", "worker", 50053)}
    workers = pods.keys() - {"router", "tokenizer"}
    wanted |= {("router", "prefill", 50053)} if name == "split" else set()
    wanted |= {(source, target, port) for source in workers for target in workers for port in ports}
    every = [(source, target, port) for source in sources for target in pods for port in ports]
    assert {connection for connection in every if may_connect(objects, *connection)} == wanted


@each_overlay
def test_a_worker_has_a_gpu_for_each_rank_or_none_at_all(name, monkeypatch):
    groups = [each["spec"]["leaderWorkerTemplate"] for each in of_kind(overlay(name), "LeaderWorkerSet")]
    monkeypatch.setenv("LWS_GROUP_SIZE", str(groups[0]["size"] if groups else 1))
    monkeypatch.setenv("LWS_LEADER_ADDRESS", "worker-0.worker")
    settings, container = settings_by_pod(name)["worker"], container_of(pods_of(overlay(name))["worker"])
    layout = settings["ParallelSettings"].resolved()
    gpus = container["resources"]["limits"].get("nvidia.com/gpu", 0) * layout.nnodes
    wanted = ("cpu", "tokenyard-worker", 0) if name == "cpu" else ("cuda", "tokenyard-worker-cuda", layout.ranks)
    assert (settings["WorkerSettings"].device, container["image"], gpus) == wanted


def test_the_split_overlay_gives_each_deployment_its_role_and_only_its_own_pods():
    settings, objects = settings_by_pod("split"), overlay("split")
    assert [settings[key]["WorkerServiceSettings"].role for key in ("worker", "prefill")] == ["decode", "prefill"]
    for each in of_kind(objects, "Deployment"):
        assert selected(pods_of(objects), each["spec"]["selector"]["matchLabels"]) == {each["metadata"]["name"]}


def test_a_groups_pods_differ_only_in_the_leaders_port_and_probes():
    pods = pods_of(overlay("multi-node"))
    leader, follower = pods["worker"], pods["worker-follower"]
    shared = {key: value for key, value in container_of(leader).items() if key != "ports" and "Probe" not in key}
    assert follower["spec"] == leader["spec"] | {"containers": [shared]}


def test_a_group_that_fails_keeps_its_pods_and_so_its_diagnosis_and_its_download():
    (group,) = of_kind(overlay("multi-node"), "LeaderWorkerSet")
    assert group["spec"]["leaderWorkerTemplate"]["restartPolicy"] == "None"
    assert container_of(pods_of(overlay("multi-node"))["worker"])["terminationMessagePolicy"] == "FallbackToLogsOnError"


def test_no_service_takes_the_name_that_a_group_needs_for_its_own():
    objects = overlay("multi-node")
    (group,) = of_kind(objects, "LeaderWorkerSet")
    assert group["metadata"]["name"] not in [each["metadata"]["name"] for each in of_kind(objects, "Service")]


@each_overlay
def test_the_scaler_alone_sets_the_number_of_workers(name):
    objects = overlay(name, scaled=True)
    (scaler,) = of_kind(objects, "ScaledObject")
    (unset,) = (each for each in of_kind(objects, "Deployment", "LeaderWorkerSet") if "replicas" not in each["spec"])
    assert unset["metadata"]["name"] == "worker"
    assert scaler["spec"]["scaleTargetRef"] == {
        "apiVersion": unset["apiVersion"],
        "kind": unset["kind"],
        "name": "worker",
    }


def test_the_scalers_queries_count_each_of_this_namespaces_requests_once(tmp_path):
    (scaler,) = of_kind(overlay("cpu", scaled=True), "ScaledObject")
    queries = {trigger["name"]: trigger["metadata"]["query"] for trigger in scaler["spec"]["triggers"]}
    # Two routers queue 3 and 4 requests, and share workers in which 10 wait and 50 run.
    counts = {
        "tokenyard_requests_queued": (3, 4, 100),
        "vllm:num_requests_waiting": (13, 14, 200),
        "vllm:num_requests_running": (50, 50, 100),
    }
    routers = ['namespace="tokenyard",pod="a"', 'namespace="tokenyard",pod="b"', 'namespace="other",pod="a"']
    test = {
        "interval": "1m",
        "input_series": [
            {"series": f"{metric}{{{labels}}}", "values": str(count)}
            for metric in counts
            for labels, count in zip(routers, counts[metric], strict=True)
        ],
        "promql_expr_test": [
            {"expr": queries[state], "eval_time": "0m", "exp_samples": [{"labels": "{}", "value": total}]}
            for state, total in {"waiting": 17, "running": 50}.items()
        ],
    }
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"tests": [test]}))
    subprocess.run([need("promtool"), "test", "rules", tmp_path / "test.yaml"], check=True)
