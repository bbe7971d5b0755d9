"""The config keys that vision towers share."""

from ...common.errors import quoted
from ..backends.ops import Activation
from ..checkpoint.config import TRY_TEXT_ALONE, Config
from ..layers.vision import TowerSizes

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}
_MOST_LAYERS = 1000


def read_activation(config: Config, key: str, default: str) -> Activation:
    if (name := config.get(key, str, default)) not in _ACTIVATIONS:
        because = f"it is {quoted(name)}, and the supported ones are {', '.join(_ACTIVATIONS)}"
        raise config.wrong(key, because, TRY_TEXT_ALONE)
    return _ACTIVATIONS[name]


def read_tower(vision: Config, outputs: int, activation: str) -> TowerSizes:
    """The caller has given `vision` its family's defaults."""
    width, heads, patch = vision.size("hidden_size"), vision.size("num_attention_heads"), vision.size("patch_size")
    if width % heads:
        raise vision.wrong("num_attention_heads", f"it is {heads}, which does not divide the width of {width}")
    if (layers := vision.size("num_hidden_layers")) > _MOST_LAYERS:
        raise vision.wrong("num_hidden_layers", f"it is {layers}, and the limit is {_MOST_LAYERS:,}")
    if vision.size("num_channels", 3) != 3:
        raise vision.wrong("num_channels", "images have 3")
    if vision.size("image_size") < patch:
        raise vision.wrong("image_size", f"it is less than one patch of {patch}")
    return TowerSizes(
        width=width,
        mlp_size=vision.size("intermediate_size"),
        heads=heads,
        layers=layers,
        activation=read_activation(vision, "hidden_act", activation),
        patch_size=patch,
        side=vision.size("image_size") // patch,
        outputs=outputs,
    )


def read_axial_theta(vision: Config, default: float) -> float:
    """Of rotary positions that turn with a patch's row and column."""
    options = vision.section("rope_parameters")
    if (kind := options.get("rope_type", str, "axial")) not in ("axial", "default"):
        raise options.wrong("rope_type", f"it is {quoted(kind)}, and only axial is supported", TRY_TEXT_ALONE)
    return options.positive("rope_theta", vision.positive("rope_theta", default))


def tower_defaults(width: int, mlp_size: int, layers: int, heads: int, image: int, patch: int) -> dict[str, int]:
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "image_size", "patch_size")
    return dict(zip(keys, (width, mlp_size, layers, heads, image, patch), strict=True))
