"""The tokenizer's gRPC service."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import grpc

from ..common.errors import Diagnosis, RequestError
from ..common.lifecycle.heartbeat import thread_heartbeat
from ..common.lifecycle.liveness import start_liveness_check
from ..common.lifecycle.reporter import Reporter
from ..common.net.rpc import InternalServer
from ..common.net.tracing import Tracer
from ..common.requests.limits import SHORT_PROMPT_BYTES
from ..common.requests.pairing import source_of
from ..common.settings.shared import ServiceSettings
from ..common.settings.tokenizer import PairingSettings, TokenizerSettings
from ..common.sources import open_source
from ..protocol import common_pb2, grammar_pb2, inference_pb2, report_pb2, tokenizer_pb2, tokenizer_pb2_grpc
from .answer_rules import AnswerRules
from .detokenizing.stream import FrameDecoder
from .grammars.checker import GrammarChecker, UncheckedGrammar
from .images import ImageSupport, load_images
from .loading import block_torch, load_tokenizer, open_tokenizer_source
from .loading.checks import check_tokenizer
from .loading.fingerprint import fingerprint, with_settings
from .loading.mistral import MistralTokenizer
from .loading.vocabulary import Vocabulary
from .parser_choice import choose_parsers
from .prompts.encoder import PromptEncoder
from .prompts.mistral_encoder import MistralPromptEncoder
from .prompts.pooled_inputs import InputEncoder

_SHORT_PROMPTS_AT_ONCE = 4
_IMAGE_PROMPTS_AT_ONCE = 2


class TokenizerService(tokenizer_pb2_grpc.TokenizerServicer):
    """Calls wait until `load` has been called."""

    def __init__(self, server: InternalServer, tracer: Tracer, info: tokenizer_pb2.TokenizerInfo) -> None:
        """`info` says whom it serves, and `load` fills in the rest."""
        self._server, self._tracer, self._info = server, tracer, info
        self._jobs: dict[int, int] = {}  # The thread of each that is under way, oldest first.
        self.notices = list[str]()  # What `load` has chosen by itself.
        self._job_ids = itertools.count()
        self._loaded = threading.Event()
        self._token_bytes = functools.cache(self._all_token_bytes)
        # Small pools bound the memory that encoding takes. A lock would not, as malloc keeps freed memory per thread.
        self._short_pool, self._long_pool = ThreadPoolExecutor(_SHORT_PROMPTS_AT_ONCE), ThreadPoolExecutor(1)
        self._image_pool = ThreadPoolExecutor(_IMAGE_PROMPTS_AT_ONCE)  # A small file can take long to decode.

    def load(self, tokenizer: Any, images: ImageSupport, settings: TokenizerSettings) -> tokenizer_pb2.TokenizerInfo:
        if isinstance(tokenizer, MistralTokenizer):
            self._vocabulary: Vocabulary | MistralTokenizer = tokenizer
            self._encoder: PromptEncoder = MistralPromptEncoder(tokenizer, tokenizer.longest_token, settings)
            parts = tokenizer.fingerprint
        else:
            self._vocabulary = Vocabulary(tokenizer.backend_tokenizer)
            self._encoder = PromptEncoder(tokenizer, self._vocabulary.longest_token, settings)
            parts = fingerprint(tokenizer)
        self._inputs = InputEncoder(tokenizer, self._encoder)
        _check_template_variables(self._encoder)
        choice = choose_parsers(settings, self._encoder, self._vocabulary)
        self.notices = choice.notices
        self._encoder.use_parsers(choice.settings)
        parts, self._images = with_settings(parts, choice.settings) | images.fingerprint, images
        self._rules = AnswerRules(choice.settings, self._vocabulary, choice.default_tool_parser)
        self._checker = GrammarChecker(self._token_bytes, tokenizer.eos_token_id)
        eos = [each for each in dict.fromkeys((tokenizer.eos_token_id, *self._rules.stop_ids)) if each is not None]
        self._info.MergeFrom(
            tokenizer_pb2.TokenizerInfo(
                vocab_size=self._vocabulary.size, eos_token_ids=eos, fingerprint=parts, max_images=images.limit
            )
        )
        self._info.refuses_chats = not (isinstance(tokenizer, MistralTokenizer) or tokenizer.chat_template)
        self._info.shares_stops = True
        self._info.parses_reasoning = bool(settings.reasoning_parser)
        self._loaded.set()
        return self._info

    def heartbeat(self) -> report_pb2.Heartbeat:
        """That of the oldest job under way. It shows progress when that job ends."""
        job, thread = next(iter(self._jobs.copy().items()), (0, None))
        return thread_heartbeat(thread, job)

    def Encode(
        self, request: tokenizer_pb2.EncodeRequest, context: grpc.ServicerContext
    ) -> tokenizer_pb2.EncodeResponse:
        self._loaded.wait()
        if any(part.HasField("image") for message in request.input.messages for part in message.parts):
            pool = self._image_pool
        else:
            pool = self._short_pool if request.ByteSize() <= SHORT_PROMPT_BYTES else self._long_pool
        encoded = pool.submit(self._encode, request)

        def give_up() -> None:
            encoded.cancel()

        if not context.add_callback(give_up):
            give_up()
        try:
            response, grammar = encoded.result()
            if grammar and context.is_active():  # Checked outside the pools, so that no prompt waits for it.
                response.constraints.grammar = self._checker.check(grammar)
        except RequestError as error:
            return tokenizer_pb2.EncodeResponse(refusal=error.to_proto())
        except CancelledError:  # The caller has left.
            return tokenizer_pb2.EncodeResponse()
        return response

    def EncodeInputs(
        self, request: tokenizer_pb2.EncodeInputsRequest, _: grpc.ServicerContext
    ) -> tokenizer_pb2.EncodeInputsResponse:
        def encode() -> tokenizer_pb2.EncodeInputsResponse:
            with self._job():
                return self._inputs.encode(request)

        self._loaded.wait()
        return (
            (self._short_pool if request.ByteSize() <= SHORT_PROMPT_BYTES else self._long_pool).submit(encode).result()
        )

    def GetSpellings(self, _: tokenizer_pb2.TokenBytesRequest, __: grpc.ServicerContext) -> grammar_pb2.TokenBytes:
        self._loaded.wait()
        return self._token_bytes()

    def Decode(
        self, request: inference_pb2.DetokenizeRequest, _: grpc.ServicerContext
    ) -> inference_pb2.DetokenizeResponse:
        self._loaded.wait()
        with self._job():
            text = self._vocabulary.decode(list(request.token_ids), request.skip_special_tokens)
        return inference_pb2.DetokenizeResponse(text=text)

    def Stream(
        self, frames: Iterator[tokenizer_pb2.TokenFrame], context: grpc.ServicerContext
    ) -> Iterator[tokenizer_pb2.TextFrame]:
        self._loaded.wait()
        decoder = FrameDecoder(self._vocabulary, self._tracer)
        with self._server.router_stream(context), contextlib.closing(decoder):
            yield tokenizer_pb2.TextFrame(info=self._info)
            for frame in frames:
                with self._job():
                    reply = decoder.decode(frame)
                reply.leaving = self._server.leaving
                yield reply

    @contextlib.contextmanager
    def _job(self) -> Iterator[None]:
        self._jobs[job := next(self._job_ids)] = threading.get_ident()
        try:
            yield
        finally:
            del self._jobs[job]

    def _all_token_bytes(self) -> grammar_pb2.TokenBytes:
        special_ids = sorted({*self._vocabulary.special_ids, *self._rules.marker_ids.values()})
        return grammar_pb2.TokenBytes(
            tokens=map(self._vocabulary.token_bytes, range(self._vocabulary.size)), special_ids=special_ids
        )

    def _encode(
        self, request: tokenizer_pb2.EncodeRequest
    ) -> tuple[tokenizer_pb2.EncodeResponse, UncheckedGrammar | None]:
        span = self._tracer.child("encode", request.traceparent)
        try:
            with self._job():
                response, grammar = self._prepare(request)
        except RequestError:
            span.end(error="invalid")
            raise
        span.end({"tokenyard.tokens": len(response.token_ids)})
        return response, grammar

    def _prepare(
        self, request: tokenizer_pb2.EncodeRequest
    ) -> tuple[tokenizer_pb2.EncodeResponse, UncheckedGrammar | None]:
        images, will_cut = self._images.open(request.input.messages), request.truncate_to > 0
        ids = self._encoder.encode(request.input, request.max_tokens, request.is_context, will_cut, images)
        response = tokenizer_pb2.EncodeResponse(token_ids=ids[-request.truncate_to :])
        if request.only_ids:
            return response, None
        ending = [*request.prompt_tail] or ids
        plan = self._rules.plan(request, ending)
        if request.HasField("thinking_token_budget"):
            budget = self._rules.thinking_budget(request, ending, self._encoder.encode_fragment)
            response.constraints.thinking_budget.CopyFrom(budget)
        if plan.parsing:
            response.parsing.CopyFrom(plan.parsing)
        if plan.starts_after:
            response.constraints.starts_after = plan.starts_after.encode()
        for run in self._encoder.encode_bad_words(request.bad_words) if request.bad_words else ():
            response.constraints.bad_words.add(token_ids=run)
        if images:
            decoded, places = images.finish(ids, len(ids) - len(response.token_ids))
            response.images.extend(decoded)
            response.image_places.extend(places)
        return response, plan.grammar


def _check_template_variables(encoder: PromptEncoder) -> None:
    try:
        encoder.template_variables(common_pb2.ChatOptions())
    except RequestError as error:
        raise Diagnosis(
            "--default-chat-template-kwargs would make every chat fail",
            where="reading the flags",
            because=error.reason,
            fix="leave that out of the flag",
        ) from None


def run_tokenizer(
    model: str, where: ServiceSettings, settings: TokenizerSettings, pairing: PairingSettings, reporter: Reporter
) -> None:
    block_torch()
    names = pairing.served_model_name
    serves = tokenizer_pb2.TokenizerInfo(names=names or [model], source="" if names else source_of(model))
    server = InternalServer("tokenyard.v1.Tokenizer", where)
    service = TokenizerService(server, Tracer("tokenizer", where.otlp_traces_endpoint), serves)
    tokenizer_pb2_grpc.add_TokenizerServicer_to_server(service, server.grpc)
    reporter.listening(server.start())
    source = config_source = open_tokenizer_source(model, reporter, settings)
    tokenizer = load_tokenizer(model, reporter, settings, source)
    if settings.tokenizer not in (None, model):  # The model's config says whether images are taken.
        with contextlib.suppress(Diagnosis):  # The model may be out of this service's reach.
            config_source = open_source(model, reporter, settings)
    images = load_images(config_source, tokenizer, settings)
    check_tokenizer(model, source, tokenizer, settings, reporter)
    info = service.load(tokenizer, images, settings)
    for notice in filter(None, (images.notice, *service.notices)):
        reporter.notice(notice)
    start_liveness_check("tokenizer", where.hang_timeout, [service.heartbeat], server.set_hung)
    server.set_loaded()
    reporter.ready(f"a vocabulary of {info.vocab_size:,} tokens")
    server.grpc.wait_for_termination()
