"""The compose file, running on an engine under a project name of its own."""

import json
import os
import secrets

from tests.deploy.dockerfile import ROOT
from tests.deploy.engines import PublishedRouter
from tests.support.programs import need
from tests.support.servers import free_port


class Stack:
    def __init__(self, engine, images, folder, **variables):
        """`images` has a name for each service's image, since a developer may be using those in the file."""
        self._engine = engine
        self.http_port, self.grpc_port = free_port(), free_port()
        self.variables = variables | {"HTTP_PORT": str(self.http_port), "GRPC_PORT": str(self.grpc_port)}
        self.router = PublishedRouter(engine, self.http_port)
        names = folder / "images.json"
        names.write_text(json.dumps({"services": {name: {"image": image} for name, image in images.items()}}))
        self._command = [
            need("docker-compose"),
            f"--project-name=tokenyard-test-{secrets.token_hex(4)}",
            f"--env-file={os.devnull}",
            f"--file={ROOT}/docker-compose.yml",
            f"--file={names}",
        ]

    def compose(self, *arguments):
        return self._engine.run(*self._command, *arguments, **self.variables)

    def up(self, *options):
        self.compose("up", "--detach", "--no-build", "--pull=never", *options)

    def containers(self, *services):
        return self.compose("ps", "--all", "--quiet", *services).split()

    def workers(self):
        """The containers of those that are running, by the address at which the router finds them."""
        found = {}
        for container in self.compose("ps", "--quiet", "worker").split():
            (network,) = self._engine.inspect(container)["NetworkSettings"]["Networks"].values()
            found[f"{network['IPAddress']}:50053"] = container
        return found

    def health_check(self, container):
        """Run its own, now. Without systemd, podman never would."""
        _, *words = self._engine.inspect(container)["Config"]["Healthcheck"]["Test"]
        done = self._engine.attempt(self._engine.program, "exec", container, *words)
        return done.returncode, done.stderr.partition("\n")[0]
