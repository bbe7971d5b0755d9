"""What the other tests rely on."""

import socket
import subprocess
import sys
from pathlib import Path

from tests.support.servers import free_port


def test_a_free_port_is_given_once_across_processes_and_can_be_listened_on():
    ours = [free_port() for _ in range(20)]
    program = "from tests.support.servers import free_port; print(free_port())"
    theirs = int(subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[1]))
    assert len({*ours, theirs}) == 21
    with socket.create_server(("127.0.0.1", ours[0])), socket.create_server(("127.0.0.1", 0)) as chosen_by_the_kernel:
        assert chosen_by_the_kernel.getsockname()[1] > max(ours)
