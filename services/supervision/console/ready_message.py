"""What a router says once it can serve: where it listens, and a request to paste."""

import json
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

from ...common.net.ports import is_loopback, join_address
from ...common.settings.router import RouterSettings
from ...protocol import report_pb2


def ready_message(
    settings: RouterSettings, ports: report_pb2.Listening, router: report_pb2.Ready, summary: str
) -> list[str]:
    host, is_tls = settings.host, settings.ssl_certfile is not None
    reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http{'s' * is_tls}://{join_address(reachable, ports.http_port)}/v1"
    local = is_loopback(host)
    return [
        "",
        f"Tokenyard is ready, serving {router.model}",
        f"  {summary}",
        "",
        f"  HTTP  {url}",
        f"  gRPC  {join_address(reachable, ports.grpc_port)}{' (TLS)' * is_tls}",
        "  Only this machine can connect. Add --host 0.0.0.0 for others." if local else f"  Listening on {host}.",
        "",
        "Try it, with your key in VLLM_API_KEY:" if settings.api_key else "Try it:",
        *_examples(url, router, bool(settings.api_key)),
        "",
    ]


def _examples(url: str, router: report_pb2.Ready, needs_key: bool) -> list[str]:
    body: dict[str, object]
    if {"embed", "classify"} & {*router.tasks}:
        (route, body), command = _pooling_example(router), ""
        url = url.removesuffix("/v1")
    elif router.ids_below:
        route, body = "/completions", {"prompt": [1, 2, 3], "return_token_ids": True}
        command = f"bench --vocab-size {router.ids_below} --random-input-len 16 --random-output-len 16"
    elif router.refuses_chats:
        route, body = "/completions", {"prompt": "Once upon a time", "max_tokens": 50}
        command = "complete -q 'Once upon a time'"
    else:
        route, body = "/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 50}
        command = "chat"
    return [
        f"  curl {shlex.quote(url + route)} -H 'Content-Type: application/json' \\",
        *['    -H "Authorization: Bearer $VLLM_API_KEY" \\'] * needs_key,
        f"    -d {shlex.quote(json.dumps({'model': router.model} | body))}",
        *[f"  {_own_command()} {command} --url {shlex.quote(url)}"] * bool(command),
    ]


def _pooling_example(router: report_pb2.Ready) -> tuple[str, dict[str, object]]:
    given = [1, 2, 3] if router.ids_below else "A fine day for a walk."
    if "embed" in router.tasks:
        return "/v1/embeddings", {"input": given}
    if "score" in router.tasks and not router.ids_below:
        return "/v1/rerank", {"query": "Where is Paris?", "documents": ["Cats purr.", "Paris is in France."]}
    return "/classify", {"input": given}


def _own_command() -> str:
    """How the user's shell can start this installation, whose environment may not be activated."""
    script, found = Path(sysconfig.get_path("scripts"), "tokenyard"), shutil.which("tokenyard")
    if found and (not script.exists() or script.samefile(found)):
        return "tokenyard"
    if script.exists():
        return f"{shlex.quote(str(script.parent))}/tokenyard"
    return f"{shlex.quote(sys.executable)} -m tokenyard"
