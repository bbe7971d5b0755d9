"""Shows, on made-up weights, that a model gives the same answers on a packed batch as on one whole sequence.

That holds if attention is all that passes between tokens, and `position_ids` all that says where a token is. So the
model runs once on a sequence, and then on some of its tokens out of order, with attention's outputs played back. Every
query, key, value and logit must come out as before.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .calling import MASKED, Caller, by_token
from .refusals import Unfit, failing_as
from .stand_ins import Use, give_stand_ins
from .survey import Layer, Survey, differ

_TOKENS = 12
_PACKED = (7, 8, 9, 0, 1, 2, 3, 11, 5)
_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
# These act only far into a sequence, or are better named than found.
_REFUSED_SETTINGS = {
    "alibi": "it uses ALiBi, which Tokenyard's attention cannot do",
    "attn_temperature_tuning": "it scales queries by their place in the batch (attn_temperature_tuning)",
}


class Findings(NamedTuple):
    layers: tuple[Layer, ...]
    vocab_size: int
    matrices: dict[str, bool]  # The parameters that a back end can hold, and whether each is stored transposed.
    idle: tuple[str, ...]  # The prefixes of parts that text never reaches, such as a vision tower.


def dry_run(model: Any, length: int) -> Findings:
    """`model` is in float32, and is of no use afterwards."""
    config = model.config.get_text_config(decoder=True)
    _check_settings(config)
    stand_ins, survey, called = give_stand_ins(model), Survey(length), set()
    for module in model.modules():
        module.register_forward_pre_hook(lambda module, _: called.add(module))
    rows = torch.arange(min(_TOKENS, length))
    with failing_as("it fails on a short text"):
        tokens = (config.vocab_size // 3 + 5 * rows) % config.vocab_size
        logits = Caller(model, MASKED).logits(survey, tokens, None, rows)
    if not survey.layers:
        raise Unfit("it does not call attention through transformers' AttentionInterface, so ours cannot stand in")
    if not logits.isfinite().all():
        raise Unfit("its logits are not finite on made-up weights, so it cannot be checked")

    caller, packed = Caller(model), rows[[row for row in _PACKED if row < len(rows)]]
    with failing_as("it fails on a packed batch"):
        if not all(_repeats(caller, survey, tokens, logits, some) for some in (packed, rows[-1:])):
            raise Unfit(
                "a packed batch changes its answers: it passes state between tokens outside attention, or does not "
                "place them by position_ids"
            )
    shorter = "give a smaller --max-model-len"
    with failing_as(f"it fails at position {length - 1}", shorter):
        if not _repeats(caller, survey, tokens, logits, packed, beside=length - 1):
            raise Unfit("its answers change with the length of the longest sequence in the batch", shorter)

    matrices = {}
    for name, stand_in in stand_ins.items():
        # An expert that is a module of its own may have had no token.
        unseen = {Use.PRODUCT} if type(model.get_submodule(name.rpartition(".")[0])) is nn.Linear else {Use.OTHER}
        if (uses := stand_in.uses or unseen) <= {Use.PRODUCT, Use.LOOK_UP} or uses == {Use.TRANSPOSED_PRODUCT}:
            matrices[name] = Use.TRANSPOSED_PRODUCT in uses
    parts = ((name, each) for name, each in model.named_modules() if hasattr(each, "base_model_prefix"))
    idle = tuple(f"{name}." for name, part in parts if called.isdisjoint(part.modules()))
    return Findings(tuple(survey.layers), min(config.vocab_size, logits.shape[1]), matrices, idle)


def _check_settings(config: Any) -> None:
    if kinds := sorted(set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS):
        raise Unfit(f"it has layers of the type {' and '.join(kinds)}, and the KV cache serves only plain attention")
    for name, because in _REFUSED_SETTINGS.items():
        if getattr(config, name, None):
            raise Unfit(because)


def _repeats(
    caller: Caller, survey: Survey, tokens: Tensor, logits: Tensor, rows: Tensor, beside: int | None = None
) -> bool:
    """`beside` is the position of one more token, whose own results are unknown."""
    fed = rows if beside is None else torch.cat([rows, rows[:1]])
    positions = rows if beside is None else torch.cat([rows, torch.tensor([beside])])
    agreed: list[bool] = []

    def play_back(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **_: Any) -> Tensor:
        call = len(agreed)
        pairs = zip((q, k, v), survey.inputs[call], strict=True)
        agreed.append(not any(differ(by_token(now)[: len(rows)], before[rows]) for now, before in pairs))
        return survey.outputs[call][fed]

    again = caller.logits(play_back, tokens[fed], positions, torch.arange(len(rows)))
    return len(agreed) == len(survey.layers) and all(agreed) and not differ(again, logits[rows])
