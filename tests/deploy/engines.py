"""Docker and podman, behind the few calls that the tests make."""

import contextlib
import json
import os
import resource
import shutil
import subprocess
from pathlib import Path

from tests.deploy import base_image, dockerfile
from tests.deploy.namespaces import Namespaces
from tests.support.programs import need
from tests.support.servers import Front, wait_for


class Engine:
    def __init__(self, environment):
        self.environment = environment  # All that its clients need, and none of the compose file's variables.

    def command(self, *words):
        """The command that runs these words where the engine's published ports are on loopback."""
        return list(words)

    def on_network(self, function, *arguments):
        """Likewise, for a function that opens sockets."""
        return function(*arguments)

    def attempt(self, *words, **variables):
        return _capture(self.command(*words), self.environment | variables)

    def run(self, *words, **variables):
        return _output_of(self.attempt(*words, **variables))

    def __call__(self, *arguments):
        return self.run(self.program, *arguments)

    def inspect(self, container):
        return json.loads(self("container", "inspect", container))[0]

    def logs(self, container):
        done = self.attempt(self.program, "logs", container)
        return done.stdout + done.stderr

    def close(self):
        pass


class Docker(Engine):
    program = "docker"
    bare_read_only = ("--read-only",)

    def __init__(self):
        super().__init__(_inherited("PATH", "HOME", "DOCKER_"))

    def is_usable(self):
        """Whether an engine runs on this machine, and has the base image or can pull it."""
        address = self.environment.get("DOCKER_HOST", "unix:///var/run/docker.sock")
        if not shutil.which("docker") or not Path(address.removeprefix("unix://")).is_socket():
            return False
        base = dockerfile.argument("BASE")
        return any(self.attempt("docker", "image", verb, base).returncode == 0 for verb in ("inspect", "pull"))

    def build(self, target, tag, *options):
        self("build", f"--file={dockerfile.PATH}", f"--target={target}", f"--tag={tag}", *options, dockerfile.ROOT)


class Podman(Engine):
    """In namespaces of its own. Its settings and images are in `folder`, where a later run can reuse the layers."""

    program = "podman"
    bare_read_only = ("--read-only", "--read-only-tmpfs=false")
    _SOCKET = "unix:///run/podman.sock"

    def __init__(self, folder):
        for program in ("podman", "buildah", "crun", "iptables"):
            need(program)
        self._folder, self._namespaces = folder, Namespaces()
        super().__init__(_inherited("PATH") | _write_settings(folder) | {"DOCKER_HOST": self._SOCKET})
        service = self.command("podman", "system", "service", "--time=0", self._SOCKET)
        self._service = subprocess.Popen(service, env=self.environment, stdin=subprocess.DEVNULL)
        wait_for(lambda: self.attempt("podman", f"--url={self._SOCKET}", "version").returncode == 0, "podman")

    def command(self, *words):
        return self._namespaces.command(*words)

    def on_network(self, function, *arguments):
        return self._namespaces.on_network(function, *arguments)

    def run_online(self, *words):
        """For the steps that download packages."""
        proxies = _inherited("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
        return _output_of(_capture(self._namespaces.command(*words, online=True), self.environment | proxies))

    def build(self, target, tag, *options):
        if self.attempt("podman", "image", "exists", base_image.NAME).returncode:
            base_image.make(self, self._folder)
        limits = [f"--ulimit={limit}" for limit in _own_limits()]
        how = ["--isolation=chroot", "--layers", "--pull-never", "--format=docker", *limits]
        what = [f"--file={dockerfile.PATH}", f"--target={target}", *options]
        # Under the name that compose looks for.
        name = f"--tag=docker.io/library/{tag}"
        self.run_online("buildah", "build", *how, *base_image.build_options(), *what, name, dockerfile.ROOT)

    def close(self):
        self._namespaces.close()
        self._service.wait()


class PublishedRouter(Front):
    """A router's HTTP port, as the engine publishes it."""

    def __init__(self, engine, http_port):
        self._engine, self.http_port = engine, http_port

    def send(self, *request):
        return self._engine.on_network(super().send, *request)

    def await_ready(self):
        def is_ready():
            with contextlib.suppress(ConnectionError):  # The port is published before the router listens.
                return self.call("/health")[0] == 200

        wait_for(is_ready, "the router")


def _inherited(*prefixes):
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}


def _capture(command, environment):
    return subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def _output_of(done):
    assert done.returncode == 0, f"{done.args}\n{done.stdout}{done.stderr}"
    return done.stdout


def _own_limits():
    """podman's defaults are higher, and root in a sandbox may be unable to raise its own."""
    kinds = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    hard = {name: resource.getrlimit(kind)[1] for name, kind in kinds.items()}
    return [f"{name}={limit}:{limit}" for name, limit in hard.items()]


def _write_settings(folder):
    """Return the variables that lead podman to them."""
    (folder / "storage.conf").write_text(f"""
        [storage]
        driver = "overlay"
        graphroot = "{folder}/storage"
        runroot = "/run/containers/storage"
    """)
    (folder / "containers.conf").write_text(f"""
        [containers]
        cgroups = "disabled"  # Those belong to the whole machine, and would outlive the namespaces.
        default_ulimits = {json.dumps(_own_limits())}
        log_driver = "k8s-file"
        [network]
        network_backend = "netavark"
        network_config_dir = "/run/containers/networks"
        [engine]
        runtime = "crun"
        cgroup_manager = "cgroupfs"
        events_logger = "file"
    """)
    files = {"CONTAINERS_STORAGE_CONF": f"{folder}/storage.conf", "CONTAINERS_CONF": f"{folder}/containers.conf"}
    return files | {"TMPDIR": str(folder), "HOME": str(folder)}
