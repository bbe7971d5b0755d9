"""A checkpoint with its own code: a small decoder that neither Tokenyard nor transformers has."""

import json

import safetensors.torch
import torch

from tests.support.checkpoints import EOS, write_tokenizer

CONFIGURATION = """
import os
import pathlib

from transformers import PreTrainedConfig

if mark := os.environ.get("HERON_MARK"):
    pathlib.Path(mark).touch()


class HeronConfig(PreTrainedConfig):
    model_type = "heron"
"""
MODELING = """
import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import CausalLMOutput
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .configuration_heron import HeronConfig


def eager_attention_forward(module, q, k, v, mask, scaling, **options):
    scores = q @ k.transpose(2, 3) * scaling
    if module.config.flaw == "squashes its scores":
        scores = scores.tanh()
    return ((scores + mask).softmax(-1) @ v).transpose(1, 2), None


class Layer(nn.Module):
    def __init__(self, config, heads, size):
        super().__init__()
        self.config, self.heads, self.size = config, heads, size
        self.norm = nn.LayerNorm(24)
        self.qkv, self.out = nn.Linear(24, 3 * heads * size), nn.Linear(heads * size, 24, bias=False)
        self.mixer = nn.Parameter(torch.empty(24, 24))

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, self.size)).permute(2, 0, 3, 1, 4)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        x = x + self.out(attend(self, q, k, v, mask, scaling=0.3)[0].flatten(2))
        return x + torch.einsum("bti,oi->bto", x, self.mixer).tanh()


class HeronForCausalLM(PreTrainedModel):
    config_class = HeronConfig

    def __init__(self, config):
        super().__init__(config)
        self.words, self.places = nn.Embedding(config.vocab_size, 24), nn.Embedding(128, 24)
        self.layers = nn.ModuleList([Layer(config, 2, 11), Layer(config, 5, 4)])
        self.head = nn.Linear(24, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, position_ids=None, **options):
        flaw = self.config.flaw
        if position_ids is None or flaw == "ignores position_ids":
            position_ids = torch.arange(input_ids.shape[1])[None]
        x = self.words(input_ids) + self.places(position_ids)
        if flaw == "minds the longest sequence" and position_ids.max() > 100:
            x = 2 * x
        mask = create_causal_mask(self.config, x, None, None, position_ids)
        if flaw == "makes its own mask":
            mask = torch.full((x.shape[1], x.shape[1]), -torch.inf).triu(1)
        for layer in self.layers:
            x = layer(x, mask)
        if flaw == "remembers the last token":
            x = x + 0.05 * nn.functional.pad(x, (0, 0, 1, -1))
        return CausalLMOutput(logits=self.head(x[:, -options.get("logits_to_keep", 0) :]))
"""
TOKENIZATION = """
from transformers import PreTrainedTokenizerFast


class HeronTokenizer(PreTrainedTokenizerFast):
    pass
"""
AUTO_MAP = {"AutoConfig": "configuration_heron.HeronConfig", "AutoModelForCausalLM": "modeling_heron.HeronForCausalLM"}


def write_remote_model(folder):
    files = {"configuration": CONFIGURATION, "modeling": MODELING, "tokenization": TOKENIZATION}
    for name, code in files.items():
        (folder / f"{name}_heron.py").write_text(code)
    config = {"architectures": ["HeronForCausalLM"], "model_type": "heron", "auto_map": AUTO_MAP, "flaw": ""}
    sizes = {"vocab_size": 301, "max_position_embeddings": 128, "eos_token_id": EOS}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    shapes = {"words.weight": (301, 24), "places.weight": (128, 24), "head.weight": (301, 24), "head.bias": (301,)}
    for layer, width in enumerate((22, 20)):
        own = {"qkv.weight": (3 * width, 24), "qkv.bias": (3 * width,), "out.weight": (24, width), "mixer": (24, 24)}
        own |= {"norm.weight": (24,), "norm.bias": (24,)}
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
    torch.manual_seed(0)
    tensors = {name: torch.randn(shape) * (0.3 if len(shape) > 1 else 1) for name, shape in shapes.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    write_tokenizer(folder)
    return folder
