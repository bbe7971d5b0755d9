"""The page at `/`. It holds no data, and asks for the key itself."""

import base64
import hashlib
from pathlib import Path

from aiohttp import web


def add_page(app: web.Application) -> set[web.AbstractResource | None]:
    """Return the routes that need no key. The page is one response, so it works under any prefix."""
    html, style, script = (Path(__file__).with_suffix(kind).read_text("utf-8") for kind in (".html", ".css", ".js"))
    html = html.replace("<style></style>", f"<style>{style}</style>")
    body = html.replace('<script type="module"></script>', f'<script type="module">{script}</script>').encode()
    policy = (
        f"default-src 'none'; script-src {_source(script)}; style-src {_source(style)}; connect-src 'self'; "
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

    return {app.router.add_get("/", page).resource}


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
