"""Serves the page. It needs no API key, since it holds no data and asks the user for the key itself."""

import base64
import hashlib
from pathlib import Path

from aiohttp import web

from ..route import Route


def page_route() -> Route:
    """The style and the script are inlined, so the page works under any path prefix that a proxy gives it."""
    folder = Path(__file__).parent
    html, style, script = ((folder / name).read_text("utf-8") for name in ("page.html", "page.css", "page.js"))
    html = html.replace("<style></style>", f"<style>{style}</style>")
    body = html.replace('<script type="module"></script>', f'<script type="module">{script}</script>').encode()
    policy = (
        f"default-src 'none'; script-src {_csp_hash(script)}; style-src {_csp_hash(style)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    headers = {
        "Content-Type": "text/html; charset=utf-8",
        "Content-Security-Policy": policy,
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
    }

    async def page(_: web.Request) -> web.Response:
        return web.Response(body=body, headers=headers)

    return Route("GET", "/", page, "A page to chat on.", needs_key=False, media_type="text/html")


def _csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
