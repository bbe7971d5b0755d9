"""Requests to one bucket, and what each failure means. botocore retries them.

No diagnosis quotes a server's message or a failed request, since either may repeat a key or a token.
"""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import boto3
import botocore.session
import urllib3.exceptions
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.parsers import ResponseParserError

from ..errors import Diagnosis, DiagnosisKind, brief, quoted
from ..lifecycle.heartbeat import heart
from ..settings.loader import MAX_CONCURRENCY
from .base import not_opened

_DEFAULT_ATTEMPTS = 10
_ATTEMPTS_AT_FIRST_CONTACT = 2
_CHUNK_BYTES = 256 << 10
_BROKEN_LINK = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_BUSY_CODES = ("SlowDown", "RequestTimeout", "Throttling")
_CHECK_ENDPOINT = "check AWS_ENDPOINT_URL, with its scheme and port, and the network"
_CHECK_REGION = "set AWS_REGION to the bucket's region"
# By S3's error code: what it means, and the fix.
_REFUSALS = {
    "NoSuchBucket": ("there is no such bucket", "check the bucket's name, and AWS_ENDPOINT_URL"),
    "InvalidAccessKeyId": ("the access key is unknown there", "check AWS_ACCESS_KEY_ID, and AWS_ENDPOINT_URL"),
    "SignatureDoesNotMatch": ("the secret key does not fit the access key", "check AWS_SECRET_ACCESS_KEY"),
    "ExpiredToken": ("the credentials have expired", "renew them"),
    "InvalidToken": ("the session token is not valid", "renew or unset AWS_SESSION_TOKEN"),
    "RequestTimeTooSkewed": ("this machine's clock is too far from the server's", "set the clock"),
    "AuthorizationHeaderMalformed": ("the request was signed for another region", _CHECK_REGION),
    "PermanentRedirect": ("the bucket is in another region", _CHECK_REGION),
    "InvalidObjectState": ("the object is archived", "restore it"),
    "AccessDenied": ("access is denied", "give credentials that allow s3:ListBucket and s3:GetObject there"),
}
_ORIGINS = {"env": "the environment", "shared-credentials-file": "the credentials file", "iam-role": "the IAM role"}


class Version(NamedTuple):
    size: int
    etag: str


class _Changed(Exception):
    """The object is no longer the one that was listed."""


class _NotS3(Exception):
    """An answer that S3 would not give."""


_FAILURES = (exceptions.BotoCoreError, exceptions.ClientError, ResponseParserError, _Changed, _NotS3, *_BROKEN_LINK)


class Bucket:
    """A client for one bucket. It is safe to use from several threads."""

    def __init__(self, name: str, model: str, has_answered: bool) -> None:
        """`has_answered` says that another process has already reached this endpoint."""
        self.name, self._model, self._has_answered = name, model, has_answered
        if "@" in model and (":" in name or "@" in name):
            fix = "give s3://BUCKET/PREFIX, and the keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            raise not_opened(_without_password(model), "the URL holds credentials", fix)
        if not re.fullmatch(r"[\w.-]{1,255}", name, re.ASCII):
            raise not_opened(model, f"{quoted(name)} is not a bucket's name", "give s3://BUCKET or s3://BUCKET/PREFIX")
        try:
            core = botocore.session.get_session()
            session = boto3.Session(botocore_session=core, region_name=os.environ.get("AWS_REGION") or None)
            credentials = session.get_credentials()
            self._attempts: int = core.get_config_variable("max_attempts") or _DEFAULT_ATTEMPTS
            self._client = session.client("s3", config=_client_config(self._attempts, is_signed=bool(credentials)))
        except (exceptions.BotoCoreError, ValueError) as error:
            raise not_opened(model, *_explain_settings(error)) from None
        self._client.meta.events.register_first("needs-retry.s3", self._give_up_on_a_wrong_endpoint)
        self.endpoint = _without_password(self._client.meta.endpoint_url)
        origin = credentials and _ORIGINS.get(credentials.method, credentials.method)
        self._identity = f"with credentials from {origin}" if origin else "and no credentials were found"

    def list_folder(self, prefix: str) -> tuple[dict[str, Version], list[str]]:
        """The objects directly under `prefix`, by key, and the prefixes one level down."""
        objects, folders, more = dict[str, Version](), list[str](), dict[str, str]()
        while True:
            with self._diagnosing(
                f"cannot open the model {self._model!r}", "finding the model", DiagnosisKind.NO_MODEL
            ):
                page = self._list_page(Prefix=prefix, **more)
            objects |= {each["Key"]: Version(each["Size"], each["ETag"]) for each in page.get("Contents", ())}
            folders += [each["Prefix"] for each in page.get("CommonPrefixes", ())]
            if not page.get("IsTruncated"):
                objects.pop(prefix, None)  # What a console makes for a new folder.
                return objects, folders
            more = {"ContinuationToken": page["NextContinuationToken"]}

    def read_into(self, key: str, version: Version, offset: int, target: memoryview) -> None:
        """botocore does not retry a body that breaks once its headers have arrived, so this asks for the rest."""
        done = fruitless_attempts = 0
        with self._diagnosing(f"cannot read s3://{self.name}/{key}", "reading from S3"):
            while done < len(target):
                fruitless_attempts += 1
                with self._open_range(key, version, offset + done, offset + len(target)) as body:
                    try:
                        while done < len(target):
                            if not (chunk := body.read(min(_CHUNK_BYTES, len(target) - done))):
                                raise exceptions.IncompleteReadError(actual_bytes=done, expected_bytes=len(target))
                            target[done : done + len(chunk)] = chunk
                            done, fruitless_attempts = done + len(chunk), 0
                    except _BROKEN_LINK:
                        if fruitless_attempts >= self._attempts:
                            raise

    @contextmanager
    def _open_range(self, key: str, version: Version, start: int, end: int) -> Iterator[Any]:
        span = f"{start}-{end - 1}"
        reply = self._client.get_object(Bucket=self.name, Key=key, Range=f"bytes={span}", IfMatch=version.etag)
        with closing(reply["Body"]) as body:
            if reply.get("ETag", version.etag).strip('"') != version.etag.strip('"'):  # Some servers ignore If-Match.
                raise _Changed
            if reply.get("ContentRange", f"bytes 0-{version.size - 1}/").partition("/")[0] != f"bytes {span}":
                raise _NotS3("it ignores the range of a request")
            yield body

    def _list_page(self, **request: str) -> Any:
        page = self._client.list_objects_v2(Bucket=self.name, Delimiter="/", **request)
        stuck = page.get("NextContinuationToken") in (None, "", request.get("ContinuationToken"))
        whole = all({"Key", "Size", "ETag"} <= each.keys() for each in page.get("Contents", ()))
        if "Name" not in page or not whole or (page.get("IsTruncated") and stuck):
            raise _NotS3("its answer is not a bucket's listing")
        return page

    def _give_up_on_a_wrong_endpoint(self, attempts: int, caught_exception: Exception | None, **_: Any) -> bool | None:
        """botocore calls this after each attempt. False ends its retries, and None leaves the choice to it.

        An endpoint that has never answered is more likely mistyped than down, and the user should hear that quickly.
        """
        was_cut = isinstance(caught_exception, exceptions.ConnectionClosedError | exceptions.ResponseStreamingError)
        self._has_answered |= caught_exception is None or was_cut
        return False if not self._has_answered and attempts >= _ATTEMPTS_AT_FIRST_CONTACT else None

    @contextmanager
    def _diagnosing(self, what: str, where: str, kind: DiagnosisKind = DiagnosisKind.OTHER) -> Iterator[None]:
        try:
            with heart.waiting():  # botocore has its own timeouts, and its pauses between retries are not a hang.
                yield
        except _FAILURES as error:
            because, fix = self._explain(error)
            raise Diagnosis(what, where=where, because=because, fix=fix, kind=kind) from None

    def _explain(self, error: Exception) -> tuple[str, str]:
        endpoint = self.endpoint
        status, code = _answer(error) if isinstance(error, exceptions.ClientError) else (0, "")
        is_gone = code == "NoSuchKey" and getattr(error, "operation_name", "") == "GetObject"
        if isinstance(error, _Changed) or status in (412, 416) or is_gone:
            return "it was changed or deleted after the model was opened", "start again when the upload has finished"
        if isinstance(error, exceptions.ClientError):
            said = f"{endpoint} answered {status} {code}".rstrip()
            if status in _BUSY_STATUSES or code in _BUSY_CODES:
                fix = "start again later, or lower `concurrency` in --model-loader-extra-config"
                return f"the server is busy or failing: {said}", fix
            if not code:
                return f"the endpoint does not answer as S3 does: {said}", _CHECK_ENDPOINT
            meaning, fix = _REFUSALS.get(code, ("the request was refused", "check the AWS settings"))
            return f"{meaning}: {said}, {self._identity}", fix
        if isinstance(error, _NotS3 | ResponseParserError):
            how = error if isinstance(error, _NotS3) else "its answer is not XML"
            return f"the endpoint {endpoint} does not answer as S3 does: {how}", _CHECK_ENDPOINT
        if isinstance(error, exceptions.SSLError):
            fix = "name its authority's certificate in AWS_CA_BUNDLE; if it has no TLS, use http:// in AWS_ENDPOINT_URL"
            return f"TLS with {endpoint} failed: {_without_password(brief(error.kwargs['error']))}", fix
        if isinstance(error, exceptions.ProxyConnectionError):
            return f"cannot reach the proxy for {endpoint}", "check HTTPS_PROXY, HTTP_PROXY and NO_PROXY"
        if isinstance(error, exceptions.EndpointConnectionError | exceptions.ConnectTimeoutError):
            return f"cannot connect to the endpoint {endpoint}", _CHECK_ENDPOINT
        if type(error) is exceptions.HTTPClientError:
            return f"the request to {endpoint} could not be sent", "check the keys and the token for a stray line end"
        if isinstance(error, _BROKEN_LINK):
            return f"the connection to {endpoint} broke or stalled ({type(error).__name__})", _CHECK_ENDPOINT
        return _explain_settings(error)


def _client_config(attempts: int, is_signed: bool) -> Config:
    return Config(
        connect_timeout=4,
        read_timeout=15,
        max_pool_connections=MAX_CONCURRENCY,
        retries={"mode": "standard", "total_max_attempts": attempts},
        signature_version=None if is_signed else UNSIGNED,  # A public bucket can be read without credentials.
        response_checksum_validation="when_required",  # Some servers send the whole object's checksum with a range.
    )


def _answer(error: Any) -> tuple[int, str]:
    """The status, and S3's code if there is one. Without one, botocore repeats the status."""
    code = str(error.response.get("Error", {}).get("Code"))
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return status, code if code.isalpha() and code != "None" else ""


def _explain_settings(error: Exception) -> tuple[str, str]:
    if isinstance(error, exceptions.CredentialRetrievalError):  # Its message holds whatever a helper printed.
        return f"the credentials could not be fetched from {error.kwargs['provider']}", "sign in again"
    fix = "check the AWS_ variables, and the profile in ~/.aws"
    return f"the AWS settings cannot be used: {_without_password(brief(error))}", fix


def _without_password(text: str) -> str:
    return re.sub(r"(`?\w+://)?\S*@", r"\1", text)
