"""What a model says about generating: where answers end, and how it likes to be sampled."""

from ...common.errors import RequestError
from ...common.request_limits import check_sampling
from ...protocol.common_pb2 import Sampling
from .config import Config

_DEFAULTS = {"temperature": float, "top_k": int, "top_p": float, "min_p": float, "repetition_penalty": float}


def read_eos_ids(vocab_size: int, *configs: Config) -> list[int]:
    ids: set[int] = set()
    for config in configs:
        if isinstance(config.values.get("eos_token_id"), list | None):
            ids.update(config.get("eos_token_id", list[int], []))
        else:
            ids.add(config.get("eos_token_id", int))
    return sorted(token for token in ids if 0 <= token < vocab_size)


def read_default_sampling(generation: Config) -> Sampling:
    defaults = Sampling()
    for key, kind in _DEFAULTS.items():
        if generation.values.get(key) is not None:
            try:
                setattr(defaults, key, generation.get(key, kind))
                check_sampling(defaults, 1)
            except (RequestError, ValueError) as error:
                raise generation.wrong(key, getattr(error, "reason", str(error))) from None
    return defaults
