"""Serves the page. It needs no API key, since it holds no data and asks the user for the key itself."""

import base64
import hashlib
from pathlib import Path

from aiohttp import web

from ..route import Route

_FOLDER = Path(__file__).parent
# They are joined into one module, so each can use the names of those before it.
_SCRIPTS = ("dom", "storage", "api", "fleet", "markdown", "transcript", "limits", "chat")
# lib/marked.umd.js of the npm package marked, unchanged. Its first lines give its version.
_MARKDOWN_LIBRARY = "vendor/marked/marked.umd.js"


def page_route() -> Route:
    """The style and the scripts are inlined, so the page works under any path prefix that a proxy gives it."""
    style, script = _read("page.css"), "\n".join(_read(f"scripts/{name}.js") for name in _SCRIPTS)
    library = _read(_MARKDOWN_LIBRARY).replace("<!--", r"\x3C!--")  # HTML gives that a meaning even inside a script.
    html = _read("page.html").replace("<style></style>", f"<style>{style}</style>")
    scripts = f'<script>{library}</script><script type="module">{script}</script>'
    body = html.replace("<script></script>", scripts).encode()
    policy = (
        f"default-src 'none'; script-src {_csp_hash(library)} {_csp_hash(script)}; style-src {_csp_hash(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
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


def _read(name: str) -> str:
    return (_FOLDER / name).read_text("utf-8")


def _csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
