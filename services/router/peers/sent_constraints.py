"""Sends a worker each request's constraints only once for all its answers, and tells it when to forget them."""

from collections.abc import Iterable

from ...common.requests.constraints import needs_token_bytes
from ...protocol import grammar_pb2, worker_pb2
from ..records.answer import Answer
from ..records.prompt import Prompt


class SentConstraints:
    """What the worker holds of grammars, bad words and the vocabulary that they need. It lasts for one stream."""

    def __init__(self) -> None:
        self._ids: set[int] = set()
        self._vocabulary: grammar_pb2.TokenBytes | None = None  # The one that was sent last.

    def attach(
        self, prompt: Prompt, request: worker_pb2.WorkRequest, batch: worker_pb2.RequestBatch, can_share: bool
    ) -> None:
        """Give a request in `batch` its prompt's constraints, and add to the batch what the worker lacks of them."""
        if not (shared := prompt.constraints):
            return
        if not can_share:  # A worker of an earlier release needs them in every request.
            request.constraints.CopyFrom(shared.message)
            request.sampling.allowed_token_ids.extend(shared.message.allowed_token_ids)
        else:
            request.constraints_id = shared.id
            if shared.id not in self._ids:
                self._ids.add(shared.id)
                batch.constraints[shared.id].CopyFrom(shared.message)
        if prompt.vocabulary and prompt.vocabulary is not self._vocabulary and needs_token_bytes(shared.message):
            batch.token_bytes.CopyFrom(prompt.vocabulary)
            self._vocabulary = prompt.vocabulary

    def release_unused(self, answers: Iterable[Answer], batch: worker_pb2.RequestBatch) -> bool:
        """Have the batch release those that none of the worker's answers has. Return whether there were any."""
        if not self._ids:
            return False
        unused = self._ids - {shared.id for answer in answers if (shared := answer.prompt.constraints)}
        self._ids -= unused
        for each in unused:
            batch.constraints.pop(each, None)
            batch.released_constraints.append(each)
        return bool(unused)
