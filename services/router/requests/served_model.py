"""A model's limits and defaults, combined from what its workers and its tokenizers report."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...common.errors import RequestError, quoted, unavailable
from ...common.requests import limits
from ...protocol import inference_pb2, tokenizer_pb2, worker_pb2
from ..records.requirement import requirement
from ..scheduling.dispatcher import Dispatcher
from ..scheduling.tokenizer_pool import TokenizerPool

# For each task: what it is, and the routes for it.
_TASKS = {
    "generate": ("generate text", "/v1/chat/completions", "/v1/completions"),
    "embed": ("make embeddings", "/v1/embeddings"),
    "score": ("score pairs of texts", "/v1/rerank", "/v1/score"),
    "classify": ("classify texts", "/classify"),
}


@dataclass(frozen=True)
class ServedModel:
    dispatcher: Dispatcher
    worker: worker_pb2.WorkerInfo
    vocab_size: int
    eos_ids: list[int]
    max_images: int
    usual_end_ids: Sequence[int]  # An answer that ends in one of them has no stop_reason.
    adapter_name: str = ""
    adapter: str = ""  # The digest of the weights that the name stood for when the request came.

    @classmethod
    def of(cls, dispatcher: Dispatcher, name: str = "") -> "ServedModel":
        """`name` may be that of one of its adapters."""
        worker, pool = dispatcher.info, dispatcher.tokenizers
        if pool and pool.given_up:
            raise unavailable("no tokenizer is ready")
        tokenizer = (pool and pool.info) or tokenizer_pb2.TokenizerInfo(vocab_size=worker.model.vocab_size)
        vocab_size = min(worker.model.vocab_size, tokenizer.vocab_size)
        eos_ids = [token for token in (*worker.eos_token_ids, *tokenizer.eos_token_ids) if token < vocab_size]
        max_images = min(tokenizer.max_images, limits.MAX_IMAGES)
        digest = "" if name in worker.model.names else dispatcher.adapters.digest_of(name)
        usual_end_ids = tokenizer.eos_token_ids or eos_ids
        return cls(dispatcher, worker, vocab_size, eos_ids, max_images, usual_end_ids, name if digest else "", digest)

    @property
    def max_model_len(self) -> int:
        return min(worker.model.max_model_len for worker in self._workers)

    @property
    def max_logprobs(self) -> int:
        return min(map(limits.max_logprobs_of, self._workers))

    @property
    def max_new_tokens(self) -> int:
        """The server's cap on max_tokens, or 0 if there is none."""
        return min(filter(None, (worker.max_new_tokens for worker in self._workers)), default=0)

    @property
    def parses_reasoning(self) -> bool:
        pool = self.dispatcher.tokenizers
        return bool(pool and pool.info and pool.info.parses_reasoning)

    @property
    def _workers(self) -> list[worker_pb2.WorkerInfo]:
        """Workers' limits differ with their free memory, or in a rollout. A request must fit whichever one gets it."""
        return [link.info for link in self.dispatcher.workers if link.open] or [self.worker]

    @property
    def tokenize_limit(self) -> int:
        return max(limits.MAX_TOKENIZE_TOKENS, self.max_model_len)

    def describe(self) -> inference_pb2.GetModelInfoResponse:
        info = inference_pb2.GetModelInfoResponse()
        info.CopyFrom(self.worker.model)
        info.vocab_size, info.max_model_len = self.vocab_size, self.max_model_len
        info.tasks[:] = self.dispatcher.tasks
        if self.adapter:
            info.names[:], info.parent = [self.adapter_name], self.dispatcher.name
            info.fingerprint = requirement(info.fingerprint, self.adapter)
        return info

    def require_task(self, task: str) -> None:
        if task not in (own := self.dispatcher.tasks):
            routes = ", ".join(route for each in own for route in _TASKS[each][1:])
            calls = " and ".join(each.capitalize() for each in own)
            reason = (
                f"{quoted(self.dispatcher.name)} cannot {_TASKS[task][0]}; it serves {routes}, and {calls} over gRPC"
            )
            raise RequestError("model", reason)

    def require_tokenizers(self, field: str, what: str = "it") -> TokenizerPool:
        """If the server has none, refuse the request and blame `field`."""
        if self.dispatcher.tokenizers is None:
            raise RequestError(field, f"{what} needs a tokenizer, and this server runs with --skip-tokenizer-init")
        return self.dispatcher.tokenizers

    async def encode(self, request: tokenizer_pb2.EncodeRequest) -> tokenizer_pb2.EncodeResponse:
        reply: tokenizer_pb2.EncodeResponse = await self.require_tokenizers("Tokenize").call("Encode", request)
        if reply.HasField("refusal"):
            raise RequestError.from_proto(reply.refusal)
        return reply
