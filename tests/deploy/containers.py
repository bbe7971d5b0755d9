"""A container as compose or Kubernetes describes it, and what its arguments mean to Tokenyard."""

from dataclasses import dataclass

from tokenyard.cli import main

_SECONDS_FOR_A_TOKENIZER_TO_STOP = 10


@dataclass(frozen=True)
class Container:
    host: str  # The name by which others reach it.
    target: str  # Its image's, in the Dockerfile.
    arguments: list[str]
    environment: dict[str, str]


def settings_of(arguments):
    """What the real command line makes of them, by the name of each class of settings."""
    values = main.parse(arguments[0], arguments[1:]).values
    return {"model" if isinstance(value, str) else type(value).__name__: value for value in values}


def seconds_to_stop(arguments):
    """The longest that the service goes on after SIGTERM."""
    if arguments[0] == "tokenizer":
        return _SECONDS_FOR_A_TOKENIZER_TO_STOP
    (timeout,) = (
        each.shutdown_timeout for each in settings_of(arguments).values() if hasattr(each, "shutdown_timeout")
    )
    return timeout
