"""The config keys that families with recurrent layers have in common, each under names of its own."""

from collections.abc import Collection, Sequence

from ...common.errors import quoted
from ..backends.recurrence import HISTORY
from ..checkpoint.config import Config
from ..checkpoint.unsupported import unsupported
from ..layers.recurrent import StateHeads
from ..layers.sharding import Groups
from .decoder_config import FULL

_OLDER_NAMES = {"mamba": "linear_attention", "attention": FULL}


def read_mixers(config: Config, key: str, usual: Sequence[str], others: Collection[str], layers: int = 0) -> list[str]:
    """Each layer's kind, which is full attention or one of the `others`."""
    kinds = [_OLDER_NAMES.get(kind, kind) for kind in config.get(key, list[str], list(usual))]
    if unknown := [kind for kind in kinds if kind != FULL and kind not in others]:
        raise config.wrong(key, f"it has {quoted(unknown[0])}, and the kinds are {', '.join([FULL, *sorted(others)])}")
    if len(kinds) != (layers or len(kinds)):
        raise config.wrong(key, f"it names {len(kinds)} layers, and the model has {layers}")
    if FULL not in kinds:  # A state is held in the KV cache's blocks, whose size the attention layers set.
        raise unsupported(config, key, "no layer has attention, and at least one must")
    return kinds


def read_state_heads(config: Config, key_heads: str, heads: str, key_size: str, value_size: str) -> StateHeads:
    if (count := config.size(heads)) % (groups := config.size(key_heads)):
        raise config.wrong(key_heads, f"it is {groups}, which does not divide the {count} heads")
    return StateHeads(
        Groups(groups, "groups of recurrent heads"), count, config.size(key_size), config.size(value_size)
    )


def read_taps(config: Config, key: str, default: int) -> int:
    if (taps := config.size(key, default)) > HISTORY + 1:
        raise unsupported(config, key, f"it is {taps}, and the limit is {HISTORY + 1}")
    return taps
