"""Certificates and keys, checked at the start: gRPC would only fail each handshake, and never say why."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from ..errors import Diagnosis
from ..settings.router import RouterSettings
from ..settings.shared import SharedSettings


@dataclass(frozen=True)
class Identity:
    context: ssl.SSLContext  # For a server.
    chain: bytes
    key: bytes = field(repr=False)
    authorities: bytes | None = None  # With these, the other side must show a certificate too.


def api_identity(settings: RouterSettings) -> Identity | None:
    """The certificate that the router shows to clients of the HTTP and gRPC APIs."""
    if settings.ssl_certfile is None and settings.ssl_keyfile is None:
        return None
    return _load("--ssl", settings.ssl_certfile, settings.ssl_keyfile, None)


def peer_identity(settings: SharedSettings) -> Identity | None:
    """The certificate for mutual TLS between the services."""
    if not (settings.mtls_certfile or settings.mtls_keyfile or settings.mtls_ca_certs):
        return None
    authorities = read_authorities("--mtls-ca-certs", settings.mtls_ca_certs)
    return _load("--mtls", settings.mtls_certfile, settings.mtls_keyfile, authorities)


def read_authorities(flag: str, path: str | None) -> bytes:
    authorities = _read(flag, path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        _refuse(flag, f"{path} holds no PEM certificate", "give the certificate of the authority")
    return authorities


def _load(prefix: str, certfile: str | None, keyfile: str | None, authorities: bytes | None) -> Identity:
    chain, key = _read(f"{prefix}-certfile", certfile), _read(f"{prefix}-keyfile", keyfile or certfile)
    flags = f"{prefix}-certfile and {prefix}-keyfile"

    def ask_password() -> str:
        _refuse(flags, "the key is encrypted", "decrypt it, with `openssl pkey -in KEY -out PLAIN`")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(str(certfile), keyfile, ask_password)
    except ssl.SSLError as error:
        mismatch = "MISMATCH" in (error.reason or "")
        because = "the key is not this certificate's" if mismatch else "they are not a PEM certificate and its key"
        _refuse(flags, because, "give the certificate chain and its private key, both in PEM")
    return Identity(context, chain, key, authorities)


def _read(flag: str, path: str | None) -> bytes:
    if path is None:
        _refuse("TLS", f"{flag} is missing", "give it, or leave out the flags that go with it")
    try:
        return Path(path).read_bytes()
    except OSError as error:
        _refuse(flag, f"{path}: {error.strerror}", "give a PEM file that this user may read")


def _refuse(what: str, because: str, fix: str) -> NoReturn:
    raise Diagnosis(f"cannot use {what}", where="setting up TLS", because=because, fix=fix) from None
