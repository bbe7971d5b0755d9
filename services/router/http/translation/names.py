"""Renames the field in a refusal, from its name in the gRPC messages to the one that the client used."""

import contextlib
from collections.abc import Callable, Iterator

from ....common.errors import RequestError

# From the name of a field in the gRPC messages to its name in one HTTP request, where the two differ.
Aliases = dict[str, str]


def renamed(error: RequestError, aliases: Aliases) -> RequestError:
    """A field that has no alias of its own takes that of the object which holds it."""
    field = aliases.get(error.field) or aliases.get(error.field.partition(".")[0], error.field)
    return RequestError(field, error.reason, error.failure, error.retry_after, error.overflow)


@contextlib.contextmanager
def client_names(aliases: Aliases, rename: Callable[[RequestError, Aliases], RequestError] = renamed) -> Iterator[None]:
    """Rename the field of any refusal that the block raises."""
    try:
        yield
    except RequestError as error:
        raise rename(error, aliases) from None
