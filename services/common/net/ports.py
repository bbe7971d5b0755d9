"""Listening addresses, and why one cannot be had."""

import contextlib
import errno
import resource
import socket

from ..errors import Diagnosis
from ..settings.parallel import DEFAULT_MASTER_PORT, ParallelSettings

DEFAULT_GRPC_PORT = 50051


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    return host.startswith("127.") or host in ("localhost", "::1")


def rendezvous_address(parallel: ParallelSettings) -> tuple[str, int]:
    """The host and port on which node 0 listens for the ranks. The settings must have been resolved."""
    if parallel.nnodes == 1:
        return "127.0.0.1", parallel.master_port or 0
    host = parallel.master_addr or ""
    return host if is_loopback(host) else "0.0.0.0", parallel.master_port or DEFAULT_MASTER_PORT


def allow_many_connections() -> None:
    """Each HTTP stream takes a file descriptor, and most systems start a process with room for only 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def check_port(host: str, port: int, flag: str) -> None:
    """Raise a diagnosis if we could not listen there. gRPC's own error never says why."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except (OSError, UnicodeError) as error:
        raise cannot_listen(host, port, flag, error) from None


def cannot_listen(host: str, port: int, flag: str, error: Exception) -> Diagnosis:
    code = getattr(error, "errno", None)
    if code == errno.EADDRINUSE:
        because, fix = "another program is listening there", f"stop that program, or choose another {flag}"
    elif code == errno.EACCES:
        because, fix = "only root may listen on a port below 1024", f"choose a higher {flag}"
    else:
        because, fix = str(error), f"give an address of this machine as --host, such as 127.0.0.1, and a free {flag}"
    return Diagnosis(f"cannot listen on {join_address(host, port)}", where="opening a port", because=because, fix=fix)


def choose_grpc_port(host: str, http_port: int, wanted: int | None) -> int:
    """Check a router's two ports. Return the gRPC one, or 0 for any."""
    check_port(host, http_port, "--port")
    port = DEFAULT_GRPC_PORT if wanted is None else wanted
    try:
        if port and port == http_port:
            raise Diagnosis(
                f"--port and --grpc-port are both {port}",
                where="opening a port",
                because="HTTP and gRPC each need their own",
                fix="change one of them",
            )
        check_port(host, port, "--grpc-port")
    except Diagnosis:
        if wanted is not None:
            raise
        return 0
    return port
