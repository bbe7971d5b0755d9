"""Granite: Llama's layers, with multipliers on the embedding, the attention scores, each residual and the logits."""

from collections.abc import Mapping

from ...backends.ops import Activations
from ...checkpoint.config import Config
from ...checkpoint.unsupported import supported_factor
from ...layers.base import Context, Sublayer
from ...layers.block import Block
from ..architecture import Architecture
from ..decoder_config import read_decoder


class _Scaled(Sublayer):
    def __init__(self, inner: Sublayer, factor: float) -> None:
        self.inner, self._factor = inner, factor

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"residual scale": self._factor}

    def forward(self, x: Activations, context: Context) -> Activations:
        context.ops.scale(x := self.inner.forward(x, context), self._factor)
        return x


def build(config: Config) -> Architecture:
    base = read_decoder(config, {})
    bias, mlp_bias = config.get("attention_bias", bool, False), config.get("mlp_bias", bool, False)
    embedding, scores, residual, logits = (
        supported_factor(config, key, 1.0)
        for key in ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
    )

    def block(layer: int, module: str) -> Block:
        attention = base.attention(f"{module}.self_attn", qkv_bias=bias, output_bias=bias, scale=scores)
        return base.block(module, _Scaled(attention, residual), _Scaled(base.mlp(f"{module}.mlp", mlp_bias), residual))

    return Architecture(base.decoder(block, embedding_scale=embedding, logits_scale=1 / logits))
