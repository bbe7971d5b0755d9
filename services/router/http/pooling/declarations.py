"""Every field of these requests, declared once."""

from typing import Annotated, ClassVar, Literal

from ....common.requests import limits
from ..openai.declarations import AddSpecialTokens, Message
from ..reading.declaration import Declaration, Ignored, MaxEntries, Misplaced, Unsupported, doc
from ..reading.json_types import Array, Boolean, Integer, TokenIds
from ..translation.sampling import Label, Model, QueueingFields

Texts = str | Array[str] | None
_NO_TEMPLATE_OPTIONS: Unsupported = {
    **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs", "chat_template_kwargs"), ({},)),
    **dict.fromkeys(("add_generation_prompt", "continue_final_message"), (False,)),
    "chat_template": (),
}


class PoolingFields(QueueingFields):
    unsupported: ClassVar[Unsupported] = _NO_TEMPLATE_OPTIONS

    model: Model = None
    truncate_prompt_tokens: Annotated[
        Integer | None,
        doc("Cut each input to this many tokens, or with -1 to the context. Default: refuse a long one."),
    ] = None
    truncation_side: Annotated[Literal["left", "right"] | None, doc("The end that is cut off. Default: right.")] = None
    add_special_tokens: AddSpecialTokens = None
    use_activation: Annotated[
        Boolean | None, doc("Normalize a vector, or turn logits into probabilities. Default: as the checkpoint says.")
    ] = None
    normalize: Annotated[Boolean | None, doc("An older name of use_activation.")] = None
    activation: Annotated[Boolean | None, doc("An older name of use_activation.")] = None
    user: Label = None


class ClassifyRequest(PoolingFields):
    """Give either `input` or `messages`."""

    max_entries: ClassVar[MaxEntries] = {"messages": limits.MAX_MESSAGES}

    input: Annotated[
        str | Array[str] | TokenIds | Array[TokenIds] | None, doc("A text, token ids, or a list of either.")
    ] = None
    messages: Annotated[Array[Message] | None, doc("One conversation, which the chat template makes a text of.")] = None


class EmbeddingRequest(ClassifyRequest):
    """Give either `input` or `messages`."""

    unsupported: ClassVar[Unsupported] = {
        **_NO_TEMPLATE_OPTIONS,
        "embed_dtype": ("float32",),
        "endianness": ("little", "native"),
        **dict.fromkeys(("prompt_name", "instruction"), ("",)),
    }

    encoding_format: Annotated[Literal["float", "base64"] | None, doc("base64 has little-endian float32.")] = None
    dimensions: Annotated[Integer | None, doc("Keep this many of a vector's first numbers, and then normalize.")] = None


class PairFields(PoolingFields):
    instruction: Annotated[str | None, doc("What to judge by, for a reranker whose prompt has a place for it.")] = None
    max_tokens_per_query: Annotated[Integer | None, doc("Cut each query to this many tokens.")] = None
    max_tokens_per_doc: Annotated[Integer | None, doc("Cut each document to this many tokens.")] = None


class Document(Declaration):
    unsupported: ClassVar[Unsupported] = dict.fromkeys(("content", "image"), ())

    text: str


class RerankRequest(PairFields):
    unsupported: ClassVar[Unsupported] = {**_NO_TEMPLATE_OPTIONS, "rank_fields": (["text"],)}
    misplaced: ClassVar[Misplaced] = {"texts": "documents"}
    ignored: ClassVar[Ignored] = ("max_chunks_per_doc",)
    max_entries: ClassVar[MaxEntries] = {"documents": limits.MAX_INPUTS}

    query: str
    documents: str | Array[str | Document]
    top_n: Annotated[Integer | None, doc("Return only this many of the best. Default, or 0: all.")] = None
    return_documents: Annotated[Boolean | None, doc("Put each document's text in its result. Default: true.")] = None


class ScoreRequest(PairFields):
    """Give one query, or one for each document. vLLM has had several names for the two lists."""

    queries: Texts = None
    documents: Texts = None
    items: Annotated[Texts, doc("Another name of documents.")] = None
    text_1: Annotated[Texts, doc("Another name of queries.")] = None
    text_2: Annotated[Texts, doc("Another name of documents.")] = None
    data_1: Annotated[Texts, doc("Another name of queries.")] = None
    data_2: Annotated[Texts, doc("Another name of documents.")] = None
