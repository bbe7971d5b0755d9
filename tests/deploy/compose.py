"""The compose files, as docker-compose reads them. It needs no engine for that."""

import json
import os
import subprocess

from tests.deploy.containers import Container
from tests.deploy.dockerfile import ROOT
from tests.support.programs import need

CPU = ("docker-compose.yml",)
GPU = (*CPU, "docker-compose.gpu.yml")


def read_services(files=CPU, **variables):
    """With no variables but these: neither the caller's, nor a .env file's."""
    command = [need("docker-compose"), f"--env-file={os.devnull}", *(f"--file={name}" for name in files)]
    done = subprocess.run(
        [*command, "config", "--format=json"], cwd=ROOT, env=variables, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def containers_of(services):
    """Those that run our images."""
    return [
        Container(
            name,
            service["build"]["target"],
            service["command"],
            {key: value for key, value in service["environment"].items() if value is not None},
        )
        for name, service in services.items()
        if "build" in service
    ]
