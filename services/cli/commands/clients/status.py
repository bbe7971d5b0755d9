"""`tokenyard status`: a router's models, workers and tokenizers."""

import asyncio
import json
import sys
import time
from collections.abc import Iterable

from google.protobuf.json_format import MessageToDict
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ....common.errors import Diagnosis, printable
from ....protocol.inference_pb2 import GetStatusResponse, ModelStatus, PeerStatus
from .client_settings import ServerSettings, StatusSettings
from .connections import Connection, open_connection

_REFRESH_SECONDS = 1
_STYLES = {"ready": "green", "unusable": "red", "not ready": "red"}
_WIDTH_OF_A_LOG = 200


def status(server: ServerSettings, settings: StatusSettings) -> None:
    asyncio.run(_show(server, settings))


async def _show(server: ServerSettings, settings: StatusSettings) -> None:
    console = Console(width=None if sys.stdout.isatty() else _WIDTH_OF_A_LOG)
    async with open_connection(server) as connection:
        first = await connection.status()  # With a wrong address or key, even --watch exits.
        if settings.watch:
            await _watch(connection, first, console, settings.json)
        elif settings.json:
            print(_as_json(first))
        else:
            console.print(_tables(first, {}))


async def _watch(connection: Connection, now: GetStatusResponse, console: Console, as_json: bool) -> None:
    with Live(console=console, auto_refresh=False, transient=not console.is_terminal) as live:
        looked_at, rates, failure = time.monotonic(), dict[str, float](), None
        while True:
            view = Text(str(failure)) if failure else _tables(now, rates)
            if as_json:
                print(json.dumps({"error": failure.message.because}) if failure else _as_json(now), flush=True)
            elif console.is_terminal:
                live.update(view, refresh=True)
            else:
                console.print(view, "")
            await asyncio.sleep(_REFRESH_SECONDS)
            before = {model.names[0]: model.generated_tokens for model in now.models}
            try:
                now, failure = await connection.status(), None
            except Diagnosis as diagnosis:  # The router may come back.
                failure = diagnosis
                continue
            seconds, looked_at = time.monotonic() - looked_at, time.monotonic()
            grown = {model.names[0]: model.generated_tokens - before.get(model.names[0], 0) for model in now.models}
            rates = {name: max(tokens, 0) / seconds for name, tokens in grown.items()}


def _as_json(fleet: GetStatusResponse) -> str:
    return json.dumps(MessageToDict(fleet, True, preserving_proto_field_name=True))


def _tables(fleet: GetStatusResponse, rates: dict[str, float]) -> Group:
    models = ["Model", "State", "Queued", "Paused", "Cache hits", "Tokens out", *["Tokens/s"] * bool(rates)]
    workers = ["Worker", "State", "Model", "Weights", "Running", "Waiting", "KV in use", "KV cached"]
    tables = [
        _table(models, 2, (_model_row(model, rates) for model in fleet.models)),
        _table(workers, 4, map(_worker_row, fleet.workers)),
        _table(["Tokenizer", "State", "Model", "Answers"], 3, ([*_peer(p), str(p.answers)] for p in fleet.tokenizers)),
    ]
    problems = [f"{peer.address}: {peer.problem}" for peer in (*fleet.workers, *fleet.tokenizers) if peer.problem]
    return Group(
        f"The router is {'ready' if fleet.ready else 'not ready'}.",
        *(Group("", table) for table in tables if table.row_count),
        *(Text(printable(problem)) for problem in problems),
    )


def _model_row(model: ModelStatus, rates: dict[str, float]) -> list[str]:
    name, hits = model.names[0], f"{model.cached_tokens / max(1, model.prompt_tokens):.0%}"
    counts = [str(model.queued), str(model.paused), hits, f"{model.generated_tokens:,}"]
    return [name, "ready" if model.ready else "not ready", *counts, *([f"{rates[name]:,.0f}"] if rates else [])]


def _worker_row(worker: PeerStatus) -> list[str]:
    if not (load := worker.load).total_blocks:
        return _peer(worker)
    shares = [f"{blocks / load.total_blocks:.0%}" for blocks in (load.used_blocks, worker.cached_blocks)]
    weights = f"{worker.weights[:8]} {worker.source}".strip()
    return [*_peer(worker), weights, str(load.running), str(load.waiting), *shares]


def _peer(peer: PeerStatus) -> list[str]:
    return [peer.address, peer.state, ", ".join(peer.models)]


def _table(headings: list[str], of_words: int, rows: Iterable[list[str]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < of_words else "right", overflow="fold")
    for name, state, *rest in rows:
        table.add_row(
            Text(printable(name)),
            Text(printable(state), _STYLES.get(state, "yellow")),
            *map(Text, map(printable, rest)),
        )
    return table
