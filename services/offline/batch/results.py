"""Formats results as OpenAI's batches do, and writes them in the order of their requests."""

import uuid
from typing import BinaryIO

import msgspec

from ..server.connection import Reply
from .disk_map import DiskMap
from .requests import BadLine, CustomId, Request


def answered(request: Request, reply: Reply) -> bytes:
    return _result(request.custom_id, reply, None)


def failed(bad: BadLine, code: str = "invalid_request_error", reply: Reply | None = None) -> bytes:
    """OpenAI gives a refusal only in the response, and vLLM only in `error`. Here it is in both."""
    return _result(bad.custom_id, reply, {"code": code, "message": f"line {bad.line}: {bad.reason}", "line": bad.line})


def _result(custom_id: CustomId | None, reply: Reply | None, error: object) -> bytes:
    response = reply and {"status_code": reply.status, "request_id": reply.request_id, "body": msgspec.Raw(reply.body)}
    result = {"id": f"batch_req_{uuid.uuid4().hex}", "custom_id": custom_id, "response": response, "error": error}
    return msgspec.json.encode(result) + b"\n"


class OrderedWriter:
    """A result that comes before its turn waits on disk, so a long answer neither fills memory nor stalls others."""

    def __init__(self, file: BinaryIO, waiting: DiskMap) -> None:
        self._file, self._waiting = file, waiting
        self._next = 0

    def write(self, position: int, result: bytes) -> None:
        """Positions count from 0, and each must be written once."""
        if position != self._next:
            return self._waiting.put(position, result)
        due: bytes | None = result
        while due is not None:
            self._file.write(due)
            self._next += 1
            due = self._waiting.pop(self._next)
        self._file.flush()
