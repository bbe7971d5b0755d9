"""An image's bytes, from an http: or https: URL that a client chose."""

import socket
from collections.abc import Callable, Collection
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from yarl import URL

from ....common.errors import quoted
from ....common.requests.limits import MAX_REDIRECTS
from ....version import __version__
from .addresses import is_public
from .files import BadImage, check_size

_REDIRECTS = (301, 302, 303, 307, 308)
_FIT_FOR_URLS = "%/:?@!$&'()*+,;=[]"
_HEADERS = {"User-Agent": f"tokenyard/{__version__}", "Accept": "image/*, */*;q=0.1", "Accept-Encoding": "identity"}


def host_name(host: str) -> str:
    """The canonical form in which hosts are compared. Raises ValueError for what is not a host."""
    return (URL.build(scheme="http", host=host.strip("[]")).raw_host or "").rstrip(".")


async def fetch(url: str, allowed_hosts: Collection[str], on_bytes: Callable[[int], None]) -> bytes:
    """With no `allowed_hosts`, any public address is allowed. The caller sets the deadline, and `on_bytes` may raise.

    Addresses are judged as each socket is made, so neither a name that changes its address nor a redirect gets round
    the check. No proxy is used, since it would connect in our place.
    """
    refused = False

    def make_socket(info: Any) -> socket.socket:
        nonlocal refused
        family, kind, protocol, _, address = info
        if not allowed_hosts and not is_public(address[0]):
            refused = True
            raise PermissionError
        return socket.socket(family, kind, protocol)

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(socket_factory=make_socket),
        headers=_HEADERS,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        timeout=aiohttp.ClientTimeout(),
    ) as session:
        which, host = "its URL", ""
        try:
            target = _as_written(url)
            for _ in range(MAX_REDIRECTS + 1):
                host, refused = _check_target(target, allowed_hosts, which), False
                async with session.get(target, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        return await _read(response, which, on_bytes)
                    which = "the URL that it redirects to"
                    target = _as_written(urljoin(str(target), response.headers["Location"]))
        except aiohttp.ClientSSLError:
            raise BadImage(
                f"{quoted(host)} has no certificate that this server trusts, or does not speak TLS"
            ) from None
        except aiohttp.ClientConnectorError:
            if refused:
                reason = "which has no public address and is not among --allowed-media-domains"
                raise BadImage(f"{which} names {quoted(host)}, {reason}") from None
            raise BadImage(f"{which} names {quoted(host)}, which cannot be reached") from None
        except ValueError:
            raise BadImage(f"{which} is not valid") from None
        except (aiohttp.ClientError, OSError):
            raise BadImage(f"{quoted(host)} did not send a whole HTTP response") from None
    raise BadImage(f"its URL redirects more than {MAX_REDIRECTS} times")


def _as_written(url: str) -> URL:
    """yarl would undo the escapes that it thinks needless, and a signed URL is valid only exactly as written."""
    tidy, parts = URL(url), urlsplit(url)
    path, query = (quote(each, _FIT_FOR_URLS, errors="surrogateescape") for each in (parts.path, parts.query))
    return URL.build(scheme=tidy.scheme, authority=tidy.raw_authority, path=path, query_string=query, encoded=True)


def _check_target(target: URL, allowed_hosts: Collection[str], which: str) -> str:
    if target.scheme not in ("http", "https") or not target.raw_host:
        raise BadImage(f"{which} is not an http: or https: URL with a host")
    host = target.raw_host.rstrip(".")
    if allowed_hosts and host not in allowed_hosts:
        raise BadImage(f"{which} names {quoted(host)}, which is not among --allowed-media-domains")
    return host


async def _read(response: aiohttp.ClientResponse, which: str, on_bytes: Callable[[int], None]) -> bytes:
    if response.status != 200:
        raise BadImage(f"{which} gave the status {response.status}")
    check_size(response.content_length or 0)
    body = bytearray()
    async for chunk in response.content.iter_any():
        check_size(len(body) + len(chunk))
        on_bytes(len(chunk))
        body += chunk
    return bytes(body)
