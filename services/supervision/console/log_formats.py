"""A log record as one line, for people or for programs. No text in a message can start another line."""

import datetime
import json
import logging

from ...common.errors import printable


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{_time_of(record)} {record.levelname} {printable(record.getMessage())}"


class JsonFormatter(logging.Formatter):
    """A record's `fields` become keys of their own."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": _time_of(record), "level": record.levelname.lower(), "service": record.name}
        return json.dumps(entry | {"message": record.getMessage()} | getattr(record, "fields", {}))


def _time_of(record: logging.LogRecord) -> str:
    return datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds")
