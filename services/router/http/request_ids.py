"""Each request's id, and the X-Request-Id header that carries it."""

import string
import urllib.parse
import uuid

from aiohttp import web

from ...common.requests.limits import MAX_REQUEST_ID_LENGTH
from ..telemetry.request_telemetry import REQUEST_ID_HEADER, id_in_headers

_ID = web.RequestKey("id", str)


def request_id(http: web.Request, in_body: str = "") -> str:
    """The first call fixes it. As in vLLM, the header wins over an id in the body, and the default is random."""
    if _ID not in http:
        http[_ID] = id_in_headers(http.headers) or in_body[:MAX_REQUEST_ID_LENGTH] or uuid.uuid4().hex
    return http[_ID]


def return_ids(app: web.Application, always: bool) -> None:
    """Without `always`, only a request that had the header gets it back."""

    async def add_header(http: web.Request, response: web.StreamResponse) -> None:
        if always or REQUEST_ID_HEADER in http.headers:  # An id from a body may hold any character.
            response.headers["X-Request-Id"] = urllib.parse.quote(request_id(http), string.punctuation + " ")

    app.on_response_prepare.append(add_header)
