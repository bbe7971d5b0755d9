"""DNS discovery: keeps a link to each address that the given host names resolve to."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from ...common.errors import brief
from ...common.lifecycle.reporter import Reporter
from ...common.net.ports import join_address
from .link import Link

_SECONDS_BETWEEN_LOOKUPS = 1

L = TypeVar("L", bound=Link)


class Peers(Generic[L]):
    def __init__(self, kind: str, given: Iterable[str], connect: Callable[[str, str], L], reporter: Reporter) -> None:
        """Each of `given` is HOST:PORT. `connect` takes an address, and the host name that resolved to it."""
        self.links: dict[str, L] = {}
        self.unresolved: dict[str, str] = {}  # The error for each of `given` that does not resolve.
        self._kind, self._connect, self._reporter = kind, connect, reporter
        self._found: dict[str, set[str]] = {target: set() for target in given}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for target in self._found:
                tasks.create_task(self._follow(target, tasks))

    async def _follow(self, target: str, tasks: asyncio.TaskGroup) -> None:
        host, _, port = target.rpartition(":")
        host = host.strip("[]")
        while True:
            try:
                found = await _resolve(host, int(port))
                self.unresolved.pop(target, None)
            except (OSError, UnicodeError) as error:
                # A failing name server must not take down a fleet that works.
                found = {each for each in self._found[target] if each in self.links and self.links[each].connected}
                if target not in self.unresolved:
                    self._reporter.notice(
                        f"Cannot find a {self._kind} at {target}: {brief(error)}. Trying again.", "warning"
                    )
                self.unresolved[target] = brief(error)
            self._found[target] = found
            for address in sorted(found - self.links.keys()):
                self.links[address] = self._connect(address, host)
                tasks.create_task(self._forget_after(self.links[address]))
            listed = set().union(*self._found.values())
            for address, link in self.links.items():
                if address in listed:
                    link.reinstate()
                else:
                    link.retire()
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKUPS)

    async def _forget_after(self, link: L) -> None:
        await asyncio.wait([link.task])
        del self.links[link.address]
        if not link.task.cancelled():
            link.task.result()  # An exception here is a bug of ours, and ends the router.


async def _resolve(host: str, port: int) -> set[str]:
    """A name with both IPv4 and IPv6 addresses lists each service twice, so then only the IPv4 ones are used."""
    try:
        return {join_address(str(ipaddress.ip_address(host)), port)}
    except ValueError:
        records = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    chosen = [record for record in records if record[0] == socket.AF_INET] or records
    return {join_address(str(record[4][0]), port) for record in chosen}
