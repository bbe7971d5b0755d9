"""Rotary positions and their scalings. A position's angles never depend on the sequence's length."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ...common.errors import quoted
from ..backends.ops import Vector
from ..checkpoint.config import Config
from ..checkpoint.unsupported import unsupported
from .base import Context, Cost, Layer
from .sharding import Shard


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # Radians a position. Pair i is a head's dimensions i and i + len(frequencies).
    max_length: int
    magnitude: float = 1.0
    # LongRoPE's other frequencies. A server uses one set throughout: these, if its length limit is at most that.
    short: "Rotary | None" = None
    pair_distance: int = 0  # If not 0, pair i is the dimensions i and i + pair_distance.

    def for_length(self, max_model_len: int) -> "Rotary":
        return self.short if self.short and max_model_len <= self.short.max_length else replace(self, short=None)

    def table(self, length: int) -> NDArray[np.float32]:
        """[length, cosines then sines]. Angles are rounded to float32, as they were when the model was trained."""
        angles = np.outer(np.arange(length, dtype=np.float32), np.array(self.frequencies, np.float32))
        both = [function(angles, dtype=np.float64).astype(np.float32) for function in (np.cos, np.sin)]
        return np.concatenate([half * self.magnitude for half in both], axis=1, dtype=np.float32)


class RotaryAxes(Layer):
    """M-RoPE: each rotated pair turns with a token's time (0), row (1) or column (2), which differ only in images."""

    def __init__(self, of_pairs: Sequence[int]) -> None:
        self._of_pairs = of_pairs

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"rotary axes": self._of_pairs}

    def prepare(self, context: Context) -> Vector:
        return context.ops.new_vector(np.array(self._of_pairs, np.float32))


class RotaryEmbedding(Layer):
    """The attention layers that share one also share its table."""

    axes: RotaryAxes | None = None

    def __init__(self, rotary: Rotary) -> None:
        self.rotary, self.size, self.max_length = rotary, 2 * len(rotary.frequencies), rotary.max_length

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        rotary = self.rotary.for_length(max_model_len)
        return {"rotary": [rotary.frequencies, rotary.magnitude], "pair distance": rotary.pair_distance}

    def cost(self, shard: Shard) -> Cost:
        return Cost(table_width=self.size)

    def prepare(self, context: Context) -> Vector:
        return context.ops.new_vector(self.rotary.for_length(context.max_model_len).table(context.max_model_len))


class QueryScaling(Layer):
    """Llama 4's rule, which Ministral 3 took over: queries grow a little with each multiple of the trained length."""

    def __init__(self, growth: float, trained: int) -> None:
        self._growth, self._trained = growth, trained

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"query scaling": [self._growth, self._trained]}

    def prepare(self, context: Context) -> Vector:
        scales = 1 + self._growth * np.log1p(np.arange(context.max_model_len) // self._trained)
        return context.ops.new_vector(scales.astype(np.float32))


@dataclass(frozen=True)
class _Unscaled:
    frequencies: NDArray[np.float32]
    theta: float
    positions: int  # max_position_embeddings.
    trained: int  # The length before the context was extended.


def read_rotary(config: Config, size: int, positions: int, partly: bool = False) -> Rotary:
    options = config.section("rope_scaling") or config.section("rope_parameters")
    theta = options.positive("rope_theta", config.positive("rope_theta", 10000.0))
    owner = options if options.values.get("partial_rotary_factor") else config
    if (kind := options.get("rope_type", str, options.get("type", str, "default"))) == "proportional":
        return _proportional(owner, options, _frequencies(size, theta), positions)
    share = owner.positive("partial_rotary_factor", config.size("rotary_dim", size) / size if partly else 1.0)
    if share != 1 and not partly:
        raise unsupported(owner, "partial_rotary_factor", "this family rotates whole heads")
    if share > 1 or (size := int(size * share + 1e-6)) % 2 or not size:
        raise unsupported(owner, "partial_rotary_factor", "it, or `rotary_dim`, must leave an even part of a head")
    if kind not in _SCALINGS:
        because = f"it is {quoted(kind)}, and the supported ones are {', '.join(_SCALINGS)}"
        raise unsupported(options, "rope_type", because)
    key = "original_max_position_embeddings"
    trained = config.size(key, options.size(key, positions))
    return _SCALINGS[kind](_Unscaled(_frequencies(size, theta), theta, positions, trained), options)


def yarn_growth(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _frequencies(size: int, theta: float) -> NDArray[np.float32]:
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    powers: NDArray[np.float32] = np.power(theta, exponents, dtype=np.float64).astype(np.float32)
    return np.float32(1) / powers


def _proportional(owner: Config, options: Config, frequencies: NDArray[np.float32], positions: int) -> Rotary:
    """Pairs span the whole head, and have the frequencies that they would if all turned. Only the first ones do."""
    if not 0 < (pairs := int(owner.positive("partial_rotary_factor", 1.0) * len(frequencies))) <= len(frequencies):
        raise unsupported(owner, "partial_rotary_factor", "it must leave a part of a head")
    turning = _rotary(frequencies[:pairs] / options.positive("factor", 1.0), positions)
    return replace(turning, pair_distance=len(frequencies))


def _rotary(frequencies: NDArray[np.floating], max_length: float, magnitude: float = 1.0) -> Rotary:
    return Rotary(tuple(frequencies.astype(np.float32).tolist()), int(max_length), magnitude)


def _default(base: _Unscaled, options: Config) -> Rotary:
    return _rotary(base.frequencies, base.positions)


def _linear(base: _Unscaled, options: Config) -> Rotary:
    factor = options.positive("factor")
    return _rotary(base.frequencies / factor, base.positions * max(factor, 1))


def _blend(base: _Unscaled, factor: float, slowed: NDArray[np.floating]) -> NDArray[np.floating]:
    """Slow each frequency by `factor` where `slowed` is 1, leave it where that is 0, and mix in between."""
    slowed = np.clip(slowed, 0, 1)
    return base.frequencies * (1 - slowed) + base.frequencies / factor * slowed


def _llama3(base: _Unscaled, options: Config) -> Rotary:
    low, high = options.positive("low_freq_factor"), options.positive("high_freq_factor")
    turns = base.frequencies * (base.trained / (2 * math.pi))  # Over the trained length.
    return _rotary(_blend(base, options.positive("factor"), (high - turns) / max(high - low, 1e-9)), base.positions)


def _yarn(base: _Unscaled, options: Config) -> Rotary:
    factor, pairs = options.positive("factor", base.positions / base.trained), len(base.frequencies)

    if base.theta == 1:
        raise options.wrong("rope_theta", "it is 1, which leaves YaRN no frequencies to tell apart")

    def pair_that_turns(turns: float) -> float:
        return pairs * math.log(base.trained / (2 * math.pi * turns), base.theta)

    def growth(weight: float) -> float:
        return yarn_growth(factor, weight)

    first = pair_that_turns(options.get("beta_fast", float, 0.0) or 32)
    last = pair_that_turns(options.get("beta_slow", float, 0.0) or 1)
    if options.get("truncate", bool, True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = (np.arange(pairs) - first) / ((last - first) or 0.001)
    above, below = options.get("mscale", float, 0.0), options.get("mscale_all_dim", float, 0.0)
    magnitude = options.positive("attention_factor", growth(above) / growth(below) if above and below else growth(1))
    return _rotary(_blend(base, factor, slowed), max(base.positions, base.trained * factor), magnitude)


def _longrope(base: _Unscaled, options: Config) -> Rotary:
    factor = options.positive("factor", base.positions / base.trained)
    magnitude = options.positive("attention_factor", math.sqrt(1 + math.log(max(factor, 1), max(base.trained, 2))))

    def scaled(key: str, length: int) -> Rotary:
        factors = np.array(options.get(key, list[float]))
        if factors.shape != base.frequencies.shape or not (factors > 0).all():
            raise options.wrong(key, f"it must hold {len(base.frequencies)} numbers above 0")
        return _rotary(base.frequencies / factors, length, magnitude)

    return replace(scaled("long_factor", base.positions), short=scaled("short_factor", base.trained))


_SCALINGS: dict[str, Callable[[_Unscaled, Config], Rotary]] = {
    "default": _default,
    "linear": _linear,
    # Dynamic scaling starts past max_position_embeddings, where it changes the angles of tokens that are already
    # cached. Answers would depend on chunking, so the context ends there.
    "dynamic": _default,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
