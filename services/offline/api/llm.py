"""vLLM's `LLM` class, as a client of three services that it starts and owns."""

import contextlib
import itertools
import os
import random
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypedDict, TypeVar, Unpack

from tqdm import tqdm

from ...common.errors import Diagnosis
from ..server.connection import Connection
from ..server.private_server import PrivateServer
from .adapters import Adapters, LoRARequests
from .calls import Json, run_all
from .console import StderrConsole
from .engine_args import read_engine_args
from .generation import Generation, Generator
from .outputs import RequestOutput
from .pooling import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingParams,
    PoolingRequestOutput,
    Run,
    ScoringOutput,
    in_runs,
    send,
)
from .prompts import Conversation, Prompt, for_each, list_conversations, list_prompts
from .sampling_params import SamplingParams, to_fields

Params = SamplingParams | Sequence[SamplingParams] | None
UseTqdm = bool | Callable[..., Any]  # A callable makes the bar, as `tqdm` does.

_IN_GENERATION_CONFIG = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
_RUNS_AT_ONCE = 16

T = TypeVar("T")


class PoolingCall(TypedDict, total=False):
    pooling_params: PoolingParams | Sequence[PoolingParams] | None
    truncate_prompt_tokens: int | None
    tokenization_kwargs: Mapping[str, Any] | None
    lora_request: LoRARequests
    use_tqdm: UseTqdm


class LLM:
    """A model that answers lists of prompts. Its processes end with `close`, with this object, or with this process."""

    def __init__(self, model: str | os.PathLike[str], **engine_args: Any) -> None:
        """`engine_args` are the flags of `tokenyard serve`, such as `max_model_len=4096`. It loads the model."""
        services, notices = read_engine_args(model, engine_args)
        console = StderrConsole(services.router.log_level)
        for notice in notices:
            console.say(notice)
        try:
            self._server = PrivateServer(services, console)
        except Diagnosis as diagnosis:
            raise RuntimeError(f"the model could not be started.\n{diagnosis}") from None
        self._finalizer = weakref.finalize(self, self._server.close)
        (models,) = run_all(self._server, Connection.get, ["/v1/models"])
        self._generator = Generator(models["data"][0]["max_model_len"], not services.router.skip_tokenizer_init)
        # The router would draw seeds in the order of arrival, which differs from run to run.
        self._seeds = None if services.router.seed is None else random.Random(str(services.router.seed))
        self._request_ids = itertools.count()
        self._tokenizer: Any = None
        self._adapters = Adapters(self._server)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continue each prompt, which is a text or token ids. The results are in the order of the prompts."""
        given = list_prompts(prompts)
        generations = self._generations(sampling_params, len(given), tokenization_kwargs, lora_request)
        ranks = for_each("priority", list(priority) if isinstance(priority, Iterable) else priority or 0, len(given))
        for generation, prompt, rank in zip(generations, given, ranks, strict=True):
            generation.source["prompt"] = prompt.get("prompt")
            generation.token_ids = prompt.get("prompt_token_ids")
            generation.fields |= {"priority": rank, "cache_salt": prompt.get("cache_salt")}
        return self._run("prompts", generations, use_tqdm)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: Params = None,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them. Messages are as in OpenAI's chat completions."""
        tokenizer = self._server.services.tokenizer
        _refuse(
            chat_template=chat_template not in (None, tokenizer.chat_template),
            chat_template_content_format=chat_template_content_format != "auto",
            mm_processor_kwargs=mm_processor_kwargs,
        )
        conversations = list_conversations(messages)
        generations = self._generations(sampling_params, len(conversations), tokenization_kwargs, lora_request)
        for generation, conversation in zip(generations, conversations, strict=True):
            generation.source |= {
                "messages": conversation,
                "tools": tools,
                "add_generation_prompt": add_generation_prompt,
                "continue_final_message": continue_final_message,
                "chat_template_kwargs": chat_template_kwargs,
            }
            if tools and not tokenizer.enable_auto_tool_choice:  # The template still gets them, and nothing is parsed.
                generation.fields["tool_choice"] = "none"
        return self._run("conversations", generations, use_tqdm)

    def embed(
        self, prompts: Prompt | Iterable[Prompt], **options: Unpack[PoolingCall]
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """A vector for each prompt, in `outputs.embedding`."""
        data = self._pool("/v1/embeddings", options, *_inputs(prompts))
        return [self._pooled(EmbeddingOutput(each["embedding"])) for each in data]

    def classify(
        self, prompts: Prompt | Iterable[Prompt], **options: Unpack[PoolingCall]
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """Each prompt's classes, in `outputs.probs`."""
        data = self._pool("/classify", options, *_inputs(prompts))
        return [self._pooled(ClassificationOutput(each["probs"], each["label"])) for each in data]

    def score(
        self, data_1: str | Iterable[str], data_2: str | Iterable[str], /, **options: Unpack[PoolingCall]
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """In `outputs.score`: how well each document in `data_2` fits the one query in `data_1`, or its own."""
        queries, documents = ([each] if isinstance(each, str) else list(each) for each in (data_1, data_2))
        queries = [*for_each("data_1", queries * len(documents) if len(queries) == 1 else queries, len(documents))]
        for name, texts in (lists := {"data_1": queries, "data_2": documents}).items():
            if not all(isinstance(text, str) for text in texts):
                raise TypeError(f"{name}: it must be a text, or a list of texts")
        data = self._pool("/v1/score", options, lists, [None] * len(documents))
        return [self._pooled(ScoringOutput(each["score"])) for each in data]

    def get_default_sampling_params(self) -> SamplingParams:
        """Parameters that leave to the model's generation_config.json whatever it can set."""
        unset: dict[str, Any] = dict.fromkeys(_IN_GENERATION_CONFIG)
        return SamplingParams(**unset)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer as transformers loads it, in this process."""
        if self._tokenizer is None:
            from transformers import AutoTokenizer

            model, settings = self._server.services.model, self._server.services.tokenizer
            name = settings.tokenizer or model
            self._tokenizer = AutoTokenizer.from_pretrained(
                name,
                revision=settings.tokenizer_revision or (settings.revision if name == model else None),
                cache_dir=settings.download_dir,
                token=settings.hf_token,
                trust_remote_code=settings.trust_remote_code,
            )
        return self._tokenizer

    def close(self) -> None:
        """Stop the model's processes, and wait until they have exited and freed their memory."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generations(
        self, params: Params, count: int, tokenization: Mapping[str, Any] | None, adapters: LoRARequests
    ) -> list[Generation]:
        """One for each prompt, with everything but the prompt."""
        source, truncation = _read_tokenization(tokenization or {})
        generations, params = [], self.get_default_sampling_params() if params is None else params
        for own, model in zip(for_each("sampling_params", params, count), self._models(adapters, count), strict=True):
            fields = to_fields(own) | truncation | {"model": model}
            if self._seeds and own.seed in (None, -1):
                fields["seed"] = self._seeds.getrandbits(63)
            generations.append(Generation(str(next(self._request_ids)), own, fields, {**source}))
        return generations

    def _run(self, name: str, generations: list[Generation], use_tqdm: UseTqdm) -> list[RequestOutput]:
        """Every prompt is tokenized first, so that one that is too long is refused before the others have run."""
        run_all(self._server, self._generator.prepare, generations, name)
        with _progress_bar(use_tqdm, len(generations)) as bar:
            return run_all(self._server, self._generator.answer, generations, name, lambda: bar.update(1))

    def _models(self, adapters: LoRARequests, count: int) -> list[str | None]:
        """Every call starts with this."""
        if not self._finalizer.alive:
            raise RuntimeError("this LLM has been closed")
        return self._adapters.models_for(adapters, count)

    def _pool(
        self, route: str, options: PoolingCall, lists: Mapping[str, Sequence[Any]], salts: Sequence[str | None]
    ) -> list[Json]:
        if unknown := options.keys() - PoolingCall.__optional_keys__:
            raise TypeError(f"there is no option {min(unknown)!r}")
        count, kept = len(salts), options.get("truncate_prompt_tokens")
        source, truncation = _read_tokenization(
            {"truncate_prompt_tokens": kept, **(options.get("tokenization_kwargs") or {})}
        )
        params = for_each("pooling_params", options.get("pooling_params") or PoolingParams(), count)
        models = self._models(options.get("lora_request"), count)
        fields = [
            vars(own) | source | truncation | {"model": model, "cache_salt": salt}
            for own, model, salt in zip(params, models, salts, strict=True)
        ]

        async def answer(connection: Connection, run: Run) -> list[Json]:
            bar.update(len(data := await send(route, connection, run)))
            return data

        with _progress_bar(options.get("use_tqdm", True), count) as bar:
            return [
                each
                for data in run_all(self._server, answer, in_runs(fields, **lists), at_once=_RUNS_AT_ONCE)
                for each in data
            ]

    def _pooled(self, outputs: T) -> PoolingRequestOutput[T]:
        return PoolingRequestOutput(str(next(self._request_ids)), outputs)


def _progress_bar(use_tqdm: UseTqdm, total: int) -> "contextlib.closing[Any]":
    make_bar = use_tqdm if callable(use_tqdm) else tqdm
    return contextlib.closing(make_bar(total=total, desc="Processed prompts", disable=not use_tqdm))


def _inputs(prompts: Prompt | Iterable[Prompt]) -> tuple[dict[str, list[Any]], list[str | None]]:
    """The prompts as a pooling request's `input`, and each one's cache salt."""
    listed = list_prompts(prompts)
    inputs = [each.get("prompt_token_ids", each.get("prompt")) for each in listed]
    return {"input": inputs}, [each.get("cache_salt") for each in listed]


def _read_tokenization(given: Mapping[str, Any]) -> tuple[Json, Json]:
    """The fields for /tokenize, and those for the request itself."""
    if unknown := given.keys() - {"add_special_tokens", "truncate_prompt_tokens"}:
        raise ValueError(f"tokenization_kwargs: {min(unknown)} is not supported")
    kept = given.get("truncate_prompt_tokens")
    return {"add_special_tokens": given.get("add_special_tokens")}, {"truncate_prompt_tokens": kept} if kept else {}


def _refuse(**is_asked: object) -> None:
    """vLLM takes these arguments in each call. Here they would change the answer, and cannot be applied."""
    fixes = {"chat_template_content_format": "the form of a message's content follows from the template"}
    for name in filter(is_asked.get, is_asked):
        raise ValueError(f"{name}: it is not supported in a call; {fixes.get(name, f'give it as LLM({name}=...)')}")
