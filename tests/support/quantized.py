"""Quantized checkpoints written by other people's packers, and what those people's code says their weights mean."""

import atexit
import functools
import json
import re
import shutil
import subprocess
from pathlib import Path

import safetensors.torch
import torch

from tests.support.programs import absent
from tokenyard.worker.backends.reference import quantizing
from tokenyard.worker.checkpoint.quantized import on_load

ORACLES = Path(__file__).parents[2] / ".cache/oracles"


def quantize(source: Path, folder: Path, format: str, **options) -> tuple[Path, Path]:
    """Write `source` as folder/quantized, and the oracle's reading of that as folder/twin, in plain float32.

    Formats, with their options' defaults. A group_size of -1 means one group for each output channel.
        gptq                bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"
        awq                 group_size=32
        compressed-tensors  bits=4, group_size=32, sym=True, actorder=None
        fp8                 strategy="block", or "tensor" or "channel"
        preset              preset="W8A8", or "NVFP4" or "MXFP4", as compressed-tensors has them; sym=True
        modelopt            algorithm="NVFP4", or "FP8"
        gpt-oss             its experts in MXFP4, and no options

    Every matrix in the layers is quantized but the routers' gates. `overrides` maps a regex, searched for in a module's
    name, to None, which leaves the module plain, or to options for it. Options, even {}, also quantize a gate or
    lm_head that they match. None wins over options, and otherwise the first match does.
    `shards` deals the tensors out over that many files, so that one linear's lie apart.

    In asymmetric formats, four groups of each matrix get the lowest or highest zero point, which clips their weights.
    The twin multiplies by the stored scales in float32, and ignores the scales of activations.
    """
    if not (ORACLES / ".ready").exists():
        absent("the quantization oracles: make .cache/oracles/.ready")
    quantized, twin = folder / "quantized", folder / "twin"
    paths = {"source": source, "quantized": quantized, "twin": twin}
    request = json.dumps({key: str(path.absolute()) for key, path in paths.items()} | {"format": format} | options)
    process = _packers()
    try:
        print(request, file=process.stdin, flush=True)
        reply = process.stdout.readline()
        if not reply:
            raise RuntimeError("the packers' process ended: see its standard error")
    except BaseException:  # After a timeout, the next call would otherwise read this one's reply.
        process.kill()
        _packers.cache_clear()
        raise
    if failure := json.loads(reply):
        raise RuntimeError(failure)
    return quantized, twin


@functools.cache
def _packers():
    """A process of their own, because importing them starts threads and changes what transformers finds installed."""
    command = [ORACLES / "bin/python", "-I", Path(__file__).with_name("packers.py")]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(process.communicate)
    return process


def twin_of_converted(plain, target, method):
    """A plain checkpoint with the weights that --quantization makes of `plain`, each matrix converted whole."""
    of_layers, of_vocabulary = on_load.METHODS[method]
    tensors = safetensors.torch.load_file(shutil.copytree(plain, target) / "model.safetensors")
    for name, weights in tensors.items():
        if re.search(r"(embed_tokens|embeddings|lm_head)\.weight$", name):
            recipe = None if weights.shape[1] % 32 else of_vocabulary
        else:
            recipe = None if re.search(r"(\.gate|_gate|kv_b_proj|in_proj_[ab])\.weight$", name) else of_layers
        is_converted = recipe and weights.ndim == 2
        tensors[name] = rounded_by(recipe, weights) if is_converted else weights.float()
    safetensors.torch.save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return target


def rounded_by(recipe, weights):
    padded = torch.nn.functional.pad(weights, (0, -weights.shape[1] % (recipe.group or 1)))
    codes, scales, zeros = map(torch.from_numpy, quantizing.quantize(padded, recipe))
    if recipe.code.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1)
    values = codes.float() if recipe.group else codes.view(torch.float8_e4m3fn).float()
    values = (values.view(*scales.shape, -1) - zeros[..., None]) * scales[..., None]
    return values.flatten(1)[:, : weights.shape[1]].contiguous()
