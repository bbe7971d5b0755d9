"""Reads --pooler-config."""

import json
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from ..errors import quoted
from ..json_types import convert
from .parsers import load_object

_POOLING_TYPE = Literal["CLS", "MEAN", "LAST", "MAX"], "CLS, MEAN, LAST or MAX"
_SWITCH = bool, "true or false"
# vLLM's names over the years, each with ours, its type, and how a message describes that.
_KEYS: dict[str, tuple[str, Any, str]] = {
    **dict.fromkeys(("pooling_type", "seq_pooling_type"), ("pooling_type", *_POOLING_TYPE)),
    **dict.fromkeys(("use_activation", "normalize", "activation", "softmax"), ("use_activation", *_SWITCH)),
    "task": ("task", Literal["embed", "classify", "score"], "embed, classify or score"),
    "dimensions": ("dimensions", Annotated[int, Meta(ge=1)], "a whole number above 0"),
    **dict.fromkeys(("logit_mean", "logit_bias"), ("logit_mean", float, "a number")),
    "logit_sigma": ("logit_sigma", Annotated[float, Meta(gt=0)], "a number above 0"),
}


@dataclass(frozen=True)
class PoolerOptions:
    """None leaves each to the checkpoint."""

    task: str | None = None
    pooling_type: str | None = None
    use_activation: bool | None = None
    dimensions: int | None = None
    logit_mean: float | None = None
    logit_sigma: float | None = None

    def __str__(self) -> str:
        return json.dumps(asdict(self))


def parse_pooler_options(text: str) -> PoolerOptions:
    options = {}
    for key, value in load_object(text, '{"pooling_type": "MEAN"}').items():
        if key in _KEYS and value is not None:
            name, kind, description = _KEYS[key]
            options[name] = convert(value, kind, description, name=key)
        elif value is not None and value is not False:
            raise ValueError(f"the pooler has no option {quoted(key)}, only {', '.join(asdict(PoolerOptions()))}")
    return PoolerOptions(**options)
