"""Starts pods' containers on an engine, as their specs say. Unlike a kubelet, it probes and limits nothing."""

import os
import secrets

from tests.deploy.manifests import as_started, container_of


class Pods:
    """On a network of their own, where a Service's name leads to its pod."""

    def __init__(self, engine, images, folder):
        self._engine, self._images, self._folder = engine, images, folder
        self._network, self.started = f"tokenyard-test-{secrets.token_hex(4)}", []
        engine("network", "create", self._network)

    def close(self):
        for container in self.started:
            self._engine.attempt(self._engine.program, "kill", container)
            self._engine("rm", "--force", container)
        self._engine("network", "rm", self._network)

    def run(self, host, *arguments):
        joining = (f"--network={self._network}", f"--network-alias={host}")
        self.started.append(self._engine("run", "--detach", "--pull=never", *joining, *arguments).strip())
        return self.started[-1]

    def start(self, objects, pod, *options):
        described = as_started(objects, pod)
        assert "command" not in container_of(pod), "the image's entry point is what runs"
        variables = [f"--env={name}={value}" for name, value in described.environment.items()]
        flags = [*self._security(pod), *self._volumes(pod), *variables, *options]
        return self.run(described.host, *flags, self._images[described.target], *described.arguments)

    def _security(self, pod):
        whole, own = pod["spec"]["securityContext"], container_of(pod)["securityContext"]
        yield f"--user={whole['runAsUser']}:{whole['runAsGroup']}"
        yield f"--group-add={whole['fsGroup']}"
        yield from (f"--cap-drop={name}" for name in own["capabilities"]["drop"])
        if own["readOnlyRootFilesystem"]:
            yield from self._engine.bare_read_only
        if not own["allowPrivilegeEscalation"]:
            yield "--security-opt=no-new-privileges"

    def _volumes(self, pod):
        """An emptyDir hides what the image has there, and belongs to root, who lets anyone write to it."""
        volumes = {each["name"]: each["emptyDir"] for each in pod["spec"]["volumes"]}
        for mount in container_of(pod)["volumeMounts"]:
            volume, path = volumes[mount["name"]], mount["mountPath"]
            if volume.get("medium") == "Memory":
                yield f"--tmpfs={path}:mode=1777,size={volume['sizeLimit'].removesuffix('i')}"
            else:
                folder = self.volume(pod, mount["name"])
                os.makedirs(folder)
                folder.chmod(0o777)
                yield f"--volume={folder}:{path}"

    def volume(self, pod, name):
        return self._folder / pod["metadata"]["name"] / name
