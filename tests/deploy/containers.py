"""Runs containers' commands as processes on loopback, each in its image's environment."""

import re
from dataclasses import dataclass

import huggingface_hub

from tests.deploy import images
from tests.support.servers import Front, free_port
from tokenyard.cli import main


@dataclass(frozen=True)
class Container:
    host: str  # The name by which others reach it.
    target: str  # Its image's, in the Dockerfile.
    arguments: list[str]
    environment: dict[str, str]


def settings_of(arguments):
    """What the real command line makes of them, by the name of each class of settings."""
    values = main.parse(arguments[0], arguments[1:]).values
    return {"model" if isinstance(value, str) else type(value).__name__: value for value in values}


class Network:
    """Gives each port that a container opens a free one on loopback. Any other address in a command is an error."""

    def __init__(self, processes, built, folder):
        self._processes, self._built, self._folder = processes, built, folder
        self.ports, self.started = {}, {}

    def start(self, containers):
        for container in containers:
            for argument in container.arguments:
                if opened := re.fullmatch(r"--(?:grpc-)?port=(\d+)", argument):
                    self.ports[container.host, int(opened[1])] = free_port()
        for container in containers:
            image = self._built[container.target]
            assert "--host=0.0.0.0" in container.arguments, "other containers could not reach it"
            self.started[container.host] = self._processes.start(
                *(self.translate(container.host, argument) for argument in container.arguments),
                program=image.entrypoint,
                cwd=image.workdir,
                env=self._environment(container),
            )

    def translate(self, host, word):
        if word == "--host=0.0.0.0":
            return "--host=127.0.0.1"
        if found := re.fullmatch(r"(--(?:grpc-)?port=)(\d+)", word):
            return f"{found[1]}{self.ports[host, int(found[2])]}"
        if found := re.fullmatch(r"(.*?)([\w.-]+):(\d+)", word):
            named = host if found[2] == "127.0.0.1" else found[2]
            return f"{found[1]}127.0.0.1:{self.ports[named, int(found[3])]}"
        return word

    def front(self, host, http_port, grpc_port):
        """Once everything is ready."""
        for process in self.started.values():
            process.expect("is ready|tokenyard chat")
        front = Front(self.started[host], self.ports[host, http_port], self.ports[host, grpc_port])
        front.await_health(200)
        return front

    def _environment(self, container):
        """Its /cache starts empty, but for the models that this machine has downloaded."""
        cache = self._folder / container.host
        cache.mkdir()
        given = images.variables(container.target) | container.environment
        given = {name: re.sub("^/cache", str(cache), value) for name, value in given.items()}
        return {"PYTHONPATH": "", "HF_HUB_CACHE": huggingface_hub.constants.HF_HUB_CACHE} | {
            name: self.translate(container.host, value) for name, value in given.items()
        }
