"""What `LLM.embed`, `score` and `classify` take and return, in vLLM's shapes, and their way through the routes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from ..server.connection import Connection
from .calls import Json, post

T = TypeVar("T")

_INPUTS_PER_REQUEST, _CHARACTERS_PER_REQUEST = 32, 1 << 20


@dataclass
class PoolingParams:
    dimensions: int | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class ClassificationOutput:
    probs: list[float]
    label: str

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class PoolingRequestOutput(Generic[T]):
    request_id: str
    outputs: T
    finished: bool = True


class Run(NamedTuple):
    """Neighbouring inputs that share one request."""

    first: int
    fields: Json
    lists: dict[str, list[Any]]


def in_runs(fields: Sequence[Json], **lists: Sequence[Any]) -> list[Run]:
    """Each input has its own fields, and an entry in every list. One request has only texts, or only token ids."""
    runs, size, last = list[Run](), 0, None
    for index, own in enumerate(fields):
        entries = {name: values[index] for name, values in lists.items()}
        kind, size = (own, *map(type, entries.values())), size + sum(map(len, entries.values()))
        if kind != last or index - runs[-1].first == _INPUTS_PER_REQUEST or size > _CHARACTERS_PER_REQUEST:
            runs.append(Run(index, own, {name: [] for name in lists}))
            size, last = sum(map(len, entries.values())), kind
        for name, entry in entries.items():
            runs[-1].lists[name].append(entry)
    return runs


async def send(route: str, connection: Connection, run: Run) -> list[Json]:
    """An error names its input by its place among all of the call's."""
    try:
        return list((await post(connection, route, run.fields | run.lists))["data"])
    except ValueError as error:
        field, _, reason = str(error).partition(": ")
        name, bracket, index = field.rstrip("]").partition("[")
        raise ValueError(
            f"{name}[{run.first + int(index)}]: {reason}" if bracket and name in run.lists else error
        ) from None
