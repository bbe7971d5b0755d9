"""The manifests, as kustomize renders them."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import yaml

from tests.deploy.containers import Container
from tests.deploy.dockerfile import ROOT
from tests.support.programs import need

OVERLAYS = sorted(path.name for path in (ROOT / "k8s/overlays").iterdir())


def render(kustomization):
    """The objects of a kustomization that lies beside k8s/."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "k8s", Path(folder, "k8s"))
        Path(folder, "site").mkdir()
        Path(folder, "site/kustomization.yaml").write_text(kustomization)
        command = [need("kubectl"), f"--kubeconfig={os.devnull}", "kustomize", Path(folder, "site")]
        done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return list(yaml.safe_load_all(done.stdout))


@functools.cache
def overlay(name, scaled=False):
    """Copy an object before changing it."""
    components = ["../k8s/components/autoscaling"] * scaled
    return render(yaml.safe_dump({"resources": [f"../k8s/overlays/{name}"], "components": components}))


def of_kind(objects, *kinds):
    return [each for each in objects if each["kind"] in kinds]


def pods_of(objects):
    """By name, a pod for each template, with the labels that its controller would add."""
    templates = []
    for owner in of_kind(objects, "Deployment"):
        templates.append((owner, owner["metadata"]["name"], owner["spec"]["template"], {}))
    for owner in of_kind(objects, "LeaderWorkerSet"):
        for index, (suffix, key) in enumerate([("", "leaderTemplate"), ("-follower", "workerTemplate")]):
            added = {"leaderworkerset.sigs.k8s.io/worker-index": str(index)}
            templates.append(
                (owner, owner["metadata"]["name"] + suffix, owner["spec"]["leaderWorkerTemplate"][key], added)
            )
    pods = {}
    for owner, name, template, added in templates:
        own = {
            "name": name,
            "namespace": owner["metadata"]["namespace"],
            "labels": template["metadata"]["labels"] | added,
        }
        pods[name] = template | {"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"] | own}
    return pods


def selected(pods, labels):
    return {name for name, pod in pods.items() if labels.items() <= pod["metadata"]["labels"].items()}


def container_of(pod):
    (container,) = pod["spec"]["containers"]
    return container


def port_number(pod, port):
    """A port may be given by the name that a container has for it."""
    names = {each["name"]: each["containerPort"] for each in container_of(pod).get("ports", [])}
    return names.get(port, port)


def as_started(objects, pod):
    """The pod's container as the kubelet would start it with no Secret, under the name of its Service, if any."""
    container, name = container_of(pod), pod["metadata"]["name"]
    maps = {each["metadata"]["name"]: each.get("data", {}) for each in of_kind(objects, "ConfigMap")}
    environment = {}
    for source in container["envFrom"]:
        environment |= maps[source["configMapRef"]["name"]]
    environment |= {each["name"]: each["value"] for each in container["env"] if "value" in each}
    arguments = [re.sub(r"\$\((\w+)\)", lambda found: environment[found[1]], word) for word in container["args"]]
    services = [each for each in of_kind(objects, "Service") if selected({name: pod}, each["spec"]["selector"])]
    host = services[0]["metadata"]["name"] if services else name
    return Container(host, re.search(r"tokenyard-([\w-]+)", container["image"])[1], arguments, environment)
