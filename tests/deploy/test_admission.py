"""What a real kube-apiserver says of the manifests, in their own namespace."""

import copy
import re

import pytest

from tests.deploy.api_server import ApiServer
from tests.deploy.dockerfile import ROOT
from tests.deploy.manifests import OVERLAYS, as_started, container_of, of_kind, overlay, pods_of, render
from tests.support.servers import Processes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Processes() as processes:
        server = ApiServer(processes, tmp_path_factory.mktemp("cluster"))
        assert server.complaints(of_kind(overlay("cpu"), "Namespace"), keep=True) == ""
        server.declare("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet")
        server.declare("keda.sh/v1alpha1", "ScaledObject")
        yield server


def check_it_accepts(server, objects):
    assert of_kind(objects, "Namespace") == of_kind(overlay("cpu"), "Namespace")
    inside = [each for each in objects if each["kind"] != "Namespace"]
    assert {each["metadata"]["namespace"] for each in inside} == {"tokenyard"}
    assert server.complaints([*inside, *pods_of(objects).values()]) == ""


@pytest.mark.parametrize("scaled", [False, True], ids=["fixed", "scaled"])
@pytest.mark.parametrize("name", OVERLAYS)
def test_it_accepts_each_object_and_each_pod_with_no_warning(server, name, scaled):
    check_it_accepts(server, overlay(name, scaled))


@pytest.mark.parametrize("name", OVERLAYS)
def test_the_manuals_kustomization_works_on_each_overlay(server, name):
    example = re.search(r"(?s)```yaml\n(# site/.*?)```", (ROOT / "docs/deploying.md").read_text())[1]
    objects = render(example.replace("overlays/gpu", f"overlays/{name}"))
    check_it_accepts(server, objects)
    for key, pod in pods_of(objects).items():
        assert key == "router" or "Qwen/Qwen3-0.6B" in as_started(objects, pod).arguments
        assert container_of(pod)["image"].startswith("registry.example.com/")


def test_it_accepts_the_autoscaler_that_keda_would_make(server):
    (scaler,) = of_kind(overlay("cpu", scaled=True), "ScaledObject")
    given = scaler["spec"]
    spec = {
        "scaleTargetRef": given["scaleTargetRef"],
        "minReplicas": given["minReplicaCount"],
        "maxReplicas": given["maxReplicaCount"],
        "behavior": given["advanced"]["horizontalPodAutoscalerConfig"]["behavior"],
    }
    autoscaler = scaler | {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "spec": spec}
    assert server.complaints([autoscaler]) == ""


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"runAsUser": 0}, "runAsUser=0"),
        ({"allowPrivilegeEscalation": True}, "allowPrivilegeEscalation != false"),
        ({"capabilities": {}}, "unrestricted capabilities"),
    ],
)
def test_it_refuses_a_pod_that_only_the_restricted_level_forbids(server, change, complaint):
    pod = copy.deepcopy(pods_of(overlay("multi-node"))["worker-follower"])
    container_of(pod)["securityContext"] |= change
    said = server.complaints([pod])
    assert 'is forbidden: violates PodSecurity "restricted:latest"' in said and complaint in said


def test_it_warns_of_a_deployment_whose_pods_it_would_refuse(server):
    deployment = copy.deepcopy(of_kind(overlay("cpu"), "Deployment")[0])
    del deployment["spec"]["template"]["spec"]["securityContext"]["seccompProfile"]
    assert 'would violate PodSecurity "restricted:latest": seccompProfile' in server.complaints([deployment])


def test_it_refuses_a_misspelt_field(server):
    pod = copy.deepcopy(pods_of(overlay("cpu"))["worker"])
    container_of(pod)["readinesProbe"] = container_of(pod).pop("readinessProbe")
    assert 'unknown field "spec.containers[0].readinesProbe"' in server.complaints([pod])
