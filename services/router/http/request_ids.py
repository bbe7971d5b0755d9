"""The X-Request-Id header."""

import string
import urllib.parse
import uuid

from aiohttp import web

from ...common.requests.limits import MAX_REQUEST_ID_LENGTH
from ..observation import REQUEST_ID_HEADER, id_in_headers

_ID = web.RequestKey("id", str)


def settle_id(http: web.Request, in_body: object = None) -> str:
    """As in vLLM, the header wins over the body."""
    if _ID not in http:
        given = in_body[:MAX_REQUEST_ID_LENGTH] if isinstance(in_body, str) else ""
        http[_ID] = id_in_headers(http.headers) or given or uuid.uuid4().hex
    return http[_ID]


def return_ids(app: web.Application, always: bool) -> None:
    """Without `always`, only a request that had the header gets it back."""

    async def label(http: web.Request, response: web.StreamResponse) -> None:
        if always or REQUEST_ID_HEADER in http.headers:  # An id from a body may hold any character.
            response.headers["X-Request-Id"] = urllib.parse.quote(settle_id(http), string.punctuation + " ")

    app.on_response_prepare.append(label)
