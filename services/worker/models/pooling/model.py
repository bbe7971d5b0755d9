"""Gives an encoder or a decoder its pooled head."""

from dataclasses import replace

from ....common.errors import Diagnosis, quoted
from ....common.settings.worker import WorkerSettings
from ...backends.encoders import PoolingType
from ...checkpoint import quantized
from ...checkpoint.config import Config
from ...checkpoint.parameters import Kind
from ...checkpoint.unsupported import UnsupportedVariant
from ...layers.decoder import Decoder
from ...layers.embedding import LogitsHead
from ...layers.encoder import EncoderNorm
from ...layers.linear import Linear
from ...layers.pooling import SOME_TOKENS, Dense, PooledHead, dense
from ...layers.sharding import Replicated, concatenated
from ..builtin import BuiltinModel, describe_builtin
from ..encoder_config import ANOTHER_SERVER, read_activation
from ..families import ENCODERS, FAMILIES
from .config import CLASSIFIER, PoolingConfig, encoder_family
from .sentence_transformers import HeadModule

_OTHER_HEADS = {r"lm_head\..*": "a pooling model has no logits"}
_CLASSIFIERS = {r"(score|classifier|pre_classifier)\..*": "only embeddings are served"}
_LAYER_NORM_EPS = 1e-5  # sentence-transformers leaves it at torch's default.


def describe_pooled(config: Config, pooling: PoolingConfig, settings: WorkerSettings) -> BuiltinModel:
    _check_flags(pooling, settings)
    model = _without_pooler(config, pooling, settings)
    architecture, decoder = model.architecture, model.architecture.decoder
    head = decoder.head if isinstance(decoder.head, PooledHead) else _decoders_head(decoder, decoder.head, pooling)
    kind, hidden_size = (
        head.kind if pooling.pooling_type is None else pooling.pooling_type,
        decoder.embedding.hidden_size,
    )
    for module in pooling.files.head:
        head = PooledHead(kind, hidden_size, [*head.steps, _step(module, head.width)])
    head = PooledHead(kind, hidden_size, head.steps)
    if (pooling.options.dimensions or 0) > head.width:
        raise _refusal(f"--pooler-config or `truncate_dim` asks for over {head.width} dimensions", "lower it")
    length = min(decoder.max_length, (not settings.max_model_len and pooling.usual_length) or decoder.max_length)
    decoder = replace(decoder, head=head, is_tied=False, max_length=length, mtp=None)
    unused = {**architecture.unused, **_OTHER_HEADS, **({} if pooling.own_labels else _CLASSIFIERS)}
    architecture = replace(architecture, decoder=decoder, unused=unused, without_tower=None)
    return replace(model, name=pooling.architecture, architecture=architecture)


def _check_flags(pooling: PoolingConfig, settings: WorkerSettings) -> None:
    if settings.model_impl == "transformers":
        raise _refusal(
            f"{pooling.architecture} would pool, and --model-impl transformers only generates", "leave it out"
        )
    if settings.speculation:
        raise _refusal("the flags ask for speculative decoding, and such a model decodes nothing", "leave them out")
    if pooling.labels and pooling.options.dimensions:
        raise _refusal("--pooler-config has `dimensions`, and this is a classifier", "leave that out")


def _without_pooler(config: Config, pooling: PoolingConfig, settings: WorkerSettings) -> BuiltinModel:
    name = pooling.architecture
    if family := encoder_family(name):
        if quantization := config.section("quantization_config"):
            quantized.check_method(quantization)
        return BuiltinModel(name, ENCODERS[family](config, pooling.own_labels), config)
    if (causal := name.replace(CLASSIFIER, "ForCausalLM")) not in FAMILIES:
        because = f"{quoted(name)} is neither a built-in decoder nor one of the encoders {', '.join(ENCODERS)}"
        raise _refusal(because, ANOTHER_SERVER)
    try:
        return describe_builtin(config.with_values(architectures=[causal]), replace(settings, language_model_only=True))
    except UnsupportedVariant as variant:
        variant.message.fix = ANOTHER_SERVER
        raise


def _decoders_head(decoder: Decoder, logits: LogitsHead, pooling: PoolingConfig) -> PooledHead:
    size, vocab_size = decoder.embedding.hidden_size, decoder.embedding.vocab_size
    if not (tokens := pooling.score_tokens):
        steps = [dense("score", size, pooling.own_labels, bias=False)] if pooling.own_labels else []
        return PooledHead(PoolingType.LAST, size, steps)
    if not all(0 <= token < vocab_size for token in tokens) or logits.scale != 1 or logits.cap:
        raise _refusal(f"the logits of the tokens {list(tokens)} are not rows of its output head", ANOTHER_SERVER)
    module = decoder.embedding.table.outputs[0][0] if decoder.is_tied else logits.module
    rows = [concatenated(*map(Replicated, (token, 1, vocab_size - token - 1)))[1] for token in tokens]
    linear = Linear([(module, row) for row in rows], Replicated(size), kind=Kind.FLOAT_MATRIX, role=SOME_TOKENS)
    return PooledHead(PoolingType.LAST, size, [Dense(linear)])


def _step(module: HeadModule, inputs: int) -> Dense | EncoderNorm:
    config = module.config
    if module.kind == "LayerNorm":
        return EncoderNorm(f"{module.folder}.norm", inputs, _LAYER_NORM_EPS)
    if config.get("use_residual", bool, False):
        raise config.wrong("use_residual", "it is true, which is not supported", ANOTHER_SERVER)
    is_plain = config.get("activation_function", str, "").endswith(".Identity")
    activation = None if is_plain else read_activation(config, "activation_function", "tanh")
    return dense(
        f"{module.folder}.linear", inputs, config.size("out_features"), activation, config.get("bias", bool, True)
    )


def _refusal(because: str, fix: str) -> Diagnosis:
    return Diagnosis("cannot serve this as a pooling model", where="reading the config", because=because, fix=fix)
