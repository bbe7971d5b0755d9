"""The other end of quantized.py, run in the oracles' environment: a line of JSON in, and null or a traceback out.

We choose only scales, zero points and orders. Packing and unpacking are the oracles' own.
"""

import dataclasses
import gc
import importlib.metadata
import importlib.util
import json
import os
import re
import shutil
import sys
import traceback
import zlib
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

BLOCK = 128


def prepare_imports():
    gc.set_threshold(100_000)
    # These packages' __init__ files import every model that they know, and the libraries for calibrating them.
    for name in ("awq", "gptqmodel", "gptqmodel.models"):
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    for name in (
        "torch",
        "torch.opt",
        "torch.quantization",
        "torch.quantization.backends",
        "torch.quantization.qtensor",
    ):
        sys.modules[f"modelopt.{name}"] = importlib.util.module_from_spec(importlib.util.find_spec(f"modelopt.{name}"))
    sys.modules["gptqmodel"].DEBUG_ON = False
    # gptqmodel matches text with pypcre, which has re's interface but needs PCRE2's headers to build.
    sys.modules["pcre"] = SimpleNamespace(**vars(re), Flag=re.RegexFlag)
    # ModelOpt imports these for its recipes and its searches, which packing does not use.
    sys.modules["pulp"] = SimpleNamespace(LpVariable=None, LpProblem=None, LpAffineExpression=None)
    sys.modules["omegaconf"] = SimpleNamespace(DictConfig=None, ListConfig=None, OmegaConf=None)


def choose_grid(name, weight, bits, group_size, sym, shuffled=False, dtype=torch.float16):
    """Scales and unsigned zero points, [outputs, groups] in float32 with values that `dtype` holds, and g_idx."""
    outputs, inputs = weight.shape
    groups = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
    if shuffled:
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))]
    start, top = torch.zeros(outputs, int(groups.max()) + 1), 2**bits - 1
    low, high = (start.scatter_reduce(1, groups.expand_as(weight), weight, end) for end in ("amin", "amax"))
    span = 2 * torch.maximum(-low, high) if sym else high - low
    scales = (span / top).clamp(min=1e-6).to(dtype).float()
    if sym:
        return scales, torch.full_like(scales, 2 ** (bits - 1)), groups.int()
    zeros = (-low / scales).round().clamp(0, top)
    # GPTQ's v1 subtracts ones from a whole word, so a 0 borrows: here twice running, and then out of the word's top.
    for output, zero in ((0, 0), (1, 0), (4, top), (7, 0)):
        zeros[output : output + 1, -1] = zero
    return scales, zeros, groups.int()


def as_linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight, requires_grad=False)
    return linear


def dynamic(overrides):
    """gptqmodel's rules, which match from the start of a name."""
    rules = {f"-:.*(?:{pattern})": {} for pattern, options in overrides.items() if options is None}
    rules |= {f"+:.*(?:{pattern})": options for pattern, options in overrides.items() if options is not None}
    return {"dynamic": rules} if rules else {}


# Each format's `pack` gives a module's tensors and the float32 weight that they mean. Its `config` is given every
# linear's format, or None for a plain one.


@dataclasses.dataclass(frozen=True)
class Gptq:
    bits: int = 4
    group_size: int = 32
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str = "gptq"

    def pack(self, name, weight):
        from gptqmodel.nn_modules.qlinear.torch import TorchLinear
        from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module

        weight = weight.float()
        is_v1 = {"gptq": True, "gptq_v2": False}[self.checkpoint_format]
        layer = TorchLinear(self.bits, self.group_size, self.sym, self.desc_act, *weight.shape[::-1])
        grid = choose_grid(name, weight, self.bits, self.group_size, self.sym, self.desc_act)
        layer.pack_original(as_linear(weight), *grid)
        if is_v1:
            convert_gptq_v2_to_v1_format_module(layer, SimpleNamespace(bits=self.bits, pack_dtype=torch.int32))
        tensors = {key: getattr(layer, key).clone() for key in ("qweight", "qzeros", "scales", "g_idx")}
        if is_v1:
            convert_gptq_v1_to_v2_format_module(layer, self.bits, torch.int32)
        layer.scales = layer.scales.float()
        return tensors, layer.dequantize_weight().T

    def config(self, linears, overrides):
        return {
            "quant_method": "gptq",
            **dataclasses.asdict(self),
            "lm_head": linears["lm_head"] is not None,
            "pack_dtype": "int32",
            "meta": {"quantizer": [f"gptqmodel:{importlib.metadata.version('gptqmodel')}"]},
            **dynamic(overrides),
        }


@dataclasses.dataclass(frozen=True)
class Awq:
    group_size: int = 32

    def pack(self, name, weight):
        from awq.modules.linear.gemm import WQLinear_GEMM
        from awq.utils.packing_utils import dequantize_gemm

        weight = weight.float()
        size = weight.shape[1] if self.group_size == -1 else self.group_size
        if weight.shape[0] % 32 or weight.shape[1] % size:
            raise ValueError("autoawq packs only whole groups, and outputs in multiples of 32")
        scales, zeros, groups = choose_grid(name, weight, 4, size, sym=False)
        # The packer lets a code that is out of range spill into its neighbours.
        weight = weight.clamp((-zeros * scales)[:, groups], ((15 - zeros) * scales)[:, groups])
        layer = WQLinear_GEMM.from_linear(as_linear(weight), 4, size, scales=scales.T, zeros=zeros.T)
        tensors = {key: getattr(layer, key).cpu() for key in ("qweight", "qzeros", "scales")}
        return tensors, dequantize_gemm(tensors["qweight"], tensors["qzeros"], tensors["scales"].float(), 4, size).T

    def config(self, linears, overrides):
        return {
            "quant_method": "awq",
            "bits": 4,
            "group_size": self.group_size,
            "zero_point": True,
            "version": "gemm",
            "modules_to_not_convert": [name for name in left_plain(linears) if name != "lm_head"] or None,
            **dynamic({pattern: options for pattern, options in overrides.items() if options}),
        }


@dataclasses.dataclass(frozen=True)
class PackQuantized:
    bits: int = 4
    group_size: int = 32
    sym: bool = True
    actorder: str | None = None

    def scheme(self, targets):
        from compressed_tensors.quantization import QuantizationScheme

        layout = {"strategy": "group", "group_size": self.group_size}
        weights = {"num_bits": self.bits, "type": "int", "symmetric": self.sym, "actorder": self.actorder}
        weights |= {"strategy": "channel"} if self.group_size == -1 else layout
        return QuantizationScheme(targets=targets, weights=weights, format="pack-quantized")

    def pack(self, name, weight):
        from compressed_tensors.compressors import PackedQuantizationCompressor

        shuffled = self.actorder == "group"
        scales, zeros, groups = choose_grid(
            name, weight.float(), self.bits, self.group_size, self.sym, shuffled, weight.dtype
        )
        state = {"weight_scale": scales, "weight_zero_point": (zeros - 2 ** (self.bits - 1)).to(torch.int8)}
        if shuffled:
            state["weight_g_idx"] = groups
        return compress(PackedQuantizationCompressor, self.scheme(["Linear"]), weight, state)

    def config(self, linears, overrides):
        return compressed_config(self, linears)


@dataclasses.dataclass(frozen=True)
class Fp8:
    strategy: str = "block"

    def scheme(self, targets):
        from compressed_tensors.quantization import preset_name_to_scheme

        return preset_name_to_scheme("FP8_DYNAMIC", targets).model_copy(update={"format": "float-quantized"})

    def pack(self, name, weight):
        return {"tensor": self.by_tensor, "channel": self.by_channel, "block": self.by_block}[self.strategy](weight)

    def by_tensor(self, weight):
        from compressed_tensors.compressors import FloatQuantizationCompressor
        from compressed_tensors.quantization import preset_name_to_scheme

        weight = weight.float()
        state = {"weight_scale": weight.abs().max() / 448, "input_scale": torch.tensor(0.05)}
        return compress(FloatQuantizationCompressor, preset_name_to_scheme("FP8", ["Linear"]), weight, state)

    def by_channel(self, weight):
        from compressed_tensors.compressors import FloatQuantizationCompressor

        scales = (weight.abs().amax(1, keepdim=True) / 448).clamp(min=1e-6).float()
        return compress(FloatQuantizationCompressor, self.scheme(["Linear"]), weight, {"weight_scale": scales})

    def by_block(self, weight):
        from transformers import FineGrainedFP8Config
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

        # transformers takes only whole blocks, so it sees the matrix padded with zeros.
        outputs, inputs = weight.shape
        padded = torch.nn.functional.pad(weight, (0, -inputs % BLOCK, 0, -outputs % BLOCK))
        quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(BLOCK, BLOCK)))
        tensors = Fp8Quantize(quantizer).convert({"weight": padded})
        meaning = Fp8Dequantize(quantizer).convert(tensors)["weight"]
        return tensors | {"weight": tensors["weight"][:outputs, :inputs]}, meaning[:outputs, :inputs]

    def config(self, linears, overrides):
        if self.strategy == "channel":
            return compressed_config(self, linears)
        if self.strategy == "tensor":
            return {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": left_plain(linears)}
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "weight_block_size": [BLOCK, BLOCK],
            "modules_to_not_convert": left_plain(linears),
        }


@dataclasses.dataclass(frozen=True)
class Preset:
    """One of compressed-tensors' own schemes, with the scales that it would choose."""

    preset: str = "W8A8"
    sym: bool = True

    def scheme(self, targets):
        from compressed_tensors.quantization import preset_name_to_scheme

        layout = "int-quantized" if self.preset == "W8A8" else f"{self.preset.lower()}-pack-quantized"
        scheme = preset_name_to_scheme(self.preset, targets).model_copy(update={"format": layout})
        scheme.weights.symmetric = self.sym
        return scheme

    def pack(self, name, weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.compressors.mx_utils import decompress_mx_scale
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.quantization.lifecycle.forward import dequantize
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        scheme, weight = self.scheme(["Linear"]), weight.float()
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        groups = weight.view(len(weight), -1, scheme.weights.group_size or weight.shape[1])
        overall = generate_gparam(weight.min(), weight.max()) if self.preset == "NVFP4" else None
        scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, overall)
        state = {"weight_scale": scales, "weight_zero_point": zeros}
        if self.preset == "W8A8":
            return compress(compressor, scheme, weight, state)
        if overall is not None:
            state |= {"weight_global_scale": overall, "input_global_scale": torch.tensor([80.0])}
        tensors = compressor.compress(state | {"weight": weight}, scheme)
        # Its `decompress` does the same in bfloat16.
        scales = (decompress_mx_scale if overall is None else torch.Tensor.float)(tensors["weight_scale"]).float()
        codes = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, torch.float32)
        return tensors, dequantize(codes, scales, global_scale=overall, dtype=torch.float32)

    def config(self, linears, overrides):
        return compressed_config(self, linears)


@dataclasses.dataclass(frozen=True)
class ModelOpt:
    """Under the names that its exporter gives. It has its config in a file of its own."""

    algorithm: str = "NVFP4"

    def pack(self, name, weight):
        from modelopt.torch.quantization.qtensor.fp8_tensor import FP8QTensor
        from modelopt.torch.quantization.qtensor.nvfp4_tensor import NVFP4QTensor

        if self.algorithm == "FP8":
            packed, scale = FP8QTensor.quantize(weight.float())
            tensors, meaning = {"weight_scale": scale.reshape(())}, packed.dequantize(scale=scale)
        else:
            packed, scales, overall = NVFP4QTensor.quantize(weight.float(), 16)
            tensors = {"weight_scale": scales, "weight_scale_2": overall}
            meaning = packed.dequantize(scale=scales, double_scale=overall, block_sizes={-1: 16})
        return tensors | {"weight": packed._quantized_data, "input_scale": torch.tensor(0.05)}, meaning

    def config(self, linears, overrides):
        options = {"quant_algo": self.algorithm, "kv_cache_quant_algo": None, "exclude_modules": left_plain(linears)}
        return {"producer": {"name": "modelopt"}, "quantization": options}


FORMATS = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": PackQuantized,
    "fp8": Fp8,
    "preset": Preset,
    "modelopt": ModelOpt,
}


def left_plain(linears):
    return [name for name, format in linears.items() if format is None]


def compress(compressor, scheme, weight, state):
    """compressed-tensors computes in the scales' dtype, and stores them in the weight's."""
    tensors = compressor.compress(state | {"weight": weight.float()}, scheme)
    meaning = compressor.decompress(tensors, scheme)["weight"]
    return tensors | {"weight_scale": tensors["weight_scale"].to(weight.dtype)}, meaning


def compressed_config(default, linears):
    from compressed_tensors.quantization import QuantizationConfig

    schemes = [default.scheme(["Linear"])]
    for other in dict.fromkeys(format for format in linears.values() if format not in (None, default)):
        schemes.append(other.scheme([name for name, format in linears.items() if format == other]))
    config = QuantizationConfig(
        config_groups={f"group_{i}": scheme for i, scheme in enumerate(schemes)},
        format=schemes[0].format,
        quantization_status="compressed",
        ignore=left_plain(linears),
    )
    version = importlib.metadata.version("compressed-tensors")
    return config.model_dump() | {"sparsity_config": {}, "transform_config": {}, "version": version}


def format_of(name, default, overrides):
    matches = [options for pattern, options in overrides.items() if re.search(pattern, name)]
    if matches:
        return None if None in matches else dataclasses.replace(default, **matches[0])
    return None if name == "lm_head" or name.endswith((".gate", ".router", ".router.proj")) else default


def save(source, folder, config, tensors, shards=1):
    folder.mkdir(parents=True)
    for path in source.iterdir():
        if path.is_file() and ".safetensors" not in path.name:
            shutil.copyfile(path, folder / path.name)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    places = {name: files[i % shards] if shards > 1 else "model.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(places.values()):
        part = {name: tensors[name].contiguous() for name, place in places.items() if place == file}
        save_file(part, folder / file, {"format": "pt"})
    if shards > 1:
        index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def quantize(source, quantized, twin, format, overrides=None, shards=1, **options):
    source, quantized, twin = Path(source), Path(quantized), Path(twin)
    config = json.loads((source / "config.json").read_text())
    tensors = {name: tensor for path in source.glob("*.safetensors") for name, tensor in load_file(path).items()}
    if format == "gpt-oss":
        return quantize_gpt_oss(source, quantized, twin, config, tensors)
    default, overrides, tensors = FORMATS[format](**options), overrides or {}, dict(one_by_one(tensors))
    matrices = [name for name, tensor in sorted(tensors.items()) if ".layers." in name and tensor.ndim == 2]
    names = [*(name.removesuffix(".weight") for name in matrices), "lm_head"]
    linears = {name: format_of(name, default, overrides) for name in names}
    for pattern in overrides:
        if not any(re.search(pattern, name) for name in names):
            raise ValueError(f"no linear's name matches {pattern}")
    if linears["lm_head"]:
        tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
        config["tie_word_embeddings"] = False

    plain = dict(tensors)
    for name, chosen in linears.items():
        if chosen is None:
            continue
        weight = tensors.pop(f"{name}.weight")
        try:
            packed, plain[f"{name}.weight"] = chosen.pack(name, weight)
        except Exception as error:
            error.add_note(f"while packing {name}, of shape {list(weight.shape)}, as {chosen}")
            raise
        tensors |= {f"{name}.{key}": tensor for key, tensor in packed.items()}
        if format in ("gptq", "awq") and (bias := f"{name}.bias") in tensors:  # As both packers store it.
            tensors[bias] = plain[bias] = tensors[bias].half()

    scheme = default.config(linears, overrides)
    save(source, quantized, config | ({} if format == "modelopt" else {"quantization_config": scheme}), tensors, shards)
    if filename := {"gptq": "quantize_config.json", "modelopt": "hf_quant_config.json"}.get(format):
        (quantized / filename).write_text(json.dumps(scheme, indent=2))
    save_twin(source, twin, config, restacked(plain) if config.get("enable_moe_block") else plain)


def one_by_one(tensors):
    """Quantizers split Gemma 4's stacks of experts into linears."""
    for name, tensor in tensors.items():
        if not (match := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)):
            yield name, tensor
            continue
        for expert, own in enumerate(tensor):
            for linear, rows in zip(linears := match[2].split("_"), own.chunk(len(linears)), strict=True):
                yield f"{match[1]}.{expert}.{linear}_proj.weight", rows.clone()


def restacked(tensors):
    parts = {}
    for name in list(tensors):  # They are in order.
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name):
            stack = f"{match[1]}.{'down' if match[3] == 'down' else 'gate_up'}_proj"
            parts.setdefault(stack, {}).setdefault(match[2], []).append(tensors.pop(name))
    return tensors | {stack: torch.stack([torch.cat(rows) for rows in own.values()]) for stack, own in parts.items()}


def quantize_gpt_oss(source, quantized, twin, config, tensors):
    """ModelOpt packs its experts, and transformers says what OpenAI's layout of them means."""
    from modelopt.torch.quantization.qtensor.mxfp4_tensor import MXFP4QTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain = dict(tensors)
    for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
        weights = tensors.pop(name).mT.float().contiguous()
        packed, scales = MXFP4QTensor.quantize(weights, 32)
        blocks = tensors[f"{name}_blocks"] = packed._quantized_data.view(*weights.shape[:2], -1, 16)
        scales = tensors[f"{name}_scales"] = scales.view(blocks.shape[:3])
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save(source, quantized, config | {"quantization_config": {"quant_method": "mxfp4"}}, tensors)
    save_twin(source, twin, config, plain)


def save_twin(source, twin, config, plain):
    config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    save(source, twin, config, {name: tensor.float() for name, tensor in plain.items()})


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # gptqmodel logs to standard output.
    torch.set_num_threads(1)
    prepare_imports()
    for line in sys.stdin:
        try:
            failure = quantize(**json.loads(line))
        except Exception:
            failure = traceback.format_exc()
        print(json.dumps(failure), file=replies, flush=True)


if __name__ == "__main__":
    main()
