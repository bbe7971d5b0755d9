"""The tokenizer's gRPC service."""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import grpc

from ..common.errors import RequestError
from ..common.reporter import Reporter
from ..common.request_limits import SHORT_PROMPT_BYTES
from ..common.rpc import InternalServer
from ..common.settings import ServiceSettings, TokenizerSettings
from ..protocol import inference_pb2, tokenizer_pb2, tokenizer_pb2_grpc
from .answer_text import AnswerText
from .fingerprint import fingerprint
from .loading import block_torch, load_tokenizer
from .prompts import PromptEncoder
from .vocabulary import Vocabulary

_SHORT_PROMPTS_AT_ONCE = 4


class TokenizerService(tokenizer_pb2_grpc.TokenizerServicer):
    """Calls wait until `load` has been called."""

    def __init__(self) -> None:
        self._loaded = threading.Event()
        # These bound the memory of encoding. A lock would not: malloc keeps what each thread has freed for that thread.
        self._short_lane, self._long_lane = ThreadPoolExecutor(_SHORT_PROMPTS_AT_ONCE), ThreadPoolExecutor(1)

    def load(self, tokenizer: Any) -> tokenizer_pb2.TokenizerInfo:
        self._vocabulary = Vocabulary(tokenizer.backend_tokenizer)
        self._encoder = PromptEncoder(tokenizer, self._vocabulary.longest_token)
        eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._info = tokenizer_pb2.TokenizerInfo(
            vocab_size=self._vocabulary.size, eos_token_ids=eos, fingerprint=fingerprint(tokenizer)
        )
        self._loaded.set()
        return self._info

    def Encode(
        self, request: tokenizer_pb2.EncodeRequest, context: grpc.ServicerContext
    ) -> tokenizer_pb2.EncodeResponse:
        self._loaded.wait()
        lane = self._short_lane if request.input.ByteSize() <= SHORT_PROMPT_BYTES else self._long_lane
        ids = lane.submit(self._encoder.encode, request.input, request.max_tokens, request.is_context)

        def give_up() -> None:
            ids.cancel()

        if not context.add_callback(give_up):
            give_up()
        try:
            return tokenizer_pb2.EncodeResponse(token_ids=ids.result())
        except CancelledError:  # The caller has left.
            return tokenizer_pb2.EncodeResponse()
        except RequestError as error:
            return tokenizer_pb2.EncodeResponse(refusal=error.to_proto())

    def Decode(
        self, request: inference_pb2.DetokenizeRequest, _: grpc.ServicerContext
    ) -> inference_pb2.DetokenizeResponse:
        self._loaded.wait()
        text = self._vocabulary.decode(list(request.token_ids), request.skip_special_tokens)
        return inference_pb2.DetokenizeResponse(text=text)

    def Stream(
        self, frames: Iterator[tokenizer_pb2.TokenFrame], _: grpc.ServicerContext
    ) -> Iterator[tokenizer_pb2.TextFrame]:
        self._loaded.wait()
        yield tokenizer_pb2.TextFrame(info=self._info)
        answers: dict[int, AnswerText] = {}
        for frame in frames:
            yield self._decode_frame(frame, answers)

    def _decode_frame(self, frame: tokenizer_pb2.TokenFrame, answers: dict[int, AnswerText]) -> tokenizer_pb2.TextFrame:
        for opened in frame.opened:
            answers[opened.id] = AnswerText(self._vocabulary, opened)
        tokens, ended, end = list(frame.token_ids), set(frame.ended), 0
        texts, stopped = [], {}
        for answer_id, count in zip(frame.ids, frame.counts, strict=True):
            start, end = end, end + count
            text, taken = answers[answer_id].push(tokens[start:end], answer_id in ended)
            texts.append(text)
            if taken:
                stopped[answer_id] = taken
        for answer_id in (*ended, *frame.dropped):
            answers.pop(answer_id, None)
        spellings = [self._vocabulary.spell(token) for token in frame.spell]
        return tokenizer_pb2.TextFrame(texts=texts, stopped=stopped, spellings=spellings)


def run_tokenizer(model: str, where: ServiceSettings, settings: TokenizerSettings, reporter: Reporter) -> None:
    block_torch()
    service, server = TokenizerService(), InternalServer("tokenyard.v1.Tokenizer")
    tokenizer_pb2_grpc.add_TokenizerServicer_to_server(service, server.grpc)
    reporter.listening(server.start(where.host, where.port))
    info = service.load(load_tokenizer(settings.tokenizer or model, reporter))
    server.set_serving(True)
    reporter.ready(f"a vocabulary of {info.vocab_size:,} tokens")
    server.grpc.wait_for_termination()
