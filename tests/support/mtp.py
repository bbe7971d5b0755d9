"""Tiny checkpoints with an MTP layer under its published names, and that layer as transformers computes it."""

import copy
import re

import safetensors.torch
import torch
from transformers.modeling_layers import MtpLayer

from tests.support.checkpoints import load_oracle, randomize, write_checkpoint

DEEPSEEK = {"mtp_block.": "", "post_norm": "shared_head.norm"}
QWEN = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}


def write_with_mtp(folder, family, **config):
    """Return the model and the layer. transformers saves no such layer, and loads none for Qwen."""
    model = load_oracle(write_checkpoint(folder, family, **config))
    own, layers, is_qwen = copy.deepcopy(model.config), model.config.num_hidden_layers, family.startswith("Qwen")
    index = own.layer_types.index("full_attention") if is_qwen else layers - 1
    own.mlp_only_layers = []
    layer = randomize(MtpLayer(own, type(model.model.layers[0]), type(model.model.norm), index)).bfloat16().float()
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    prefix, names = ("mtp.", QWEN) if is_qwen else (f"model.layers.{layers}.", DEEPSEEK)
    for name, tensor in layer.state_dict().items():
        weights[prefix + re.sub("|".join(f"^{old}" for old in names), lambda old: names[old[0]], name)] = (
            tensor.bfloat16()
        )
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return model, layer.eval()


@torch.no_grad()
def draft_logprobs(model, layer, tokens, draft):
    """Those from which each draft token is chosen."""
    hidden, rows = model.model(torch.tensor([tokens[:-1]])).last_hidden_state, []
    for ahead in range(len(draft)):
        embedded = model.model.embed_tokens(torch.tensor([tokens[1:] + draft[:ahead]]))
        positions = torch.arange(count := embedded.shape[1])[None]
        rotary = model.model.rotary_emb
        angles = rotary(embedded, positions.expand(3, 1, -1) if hasattr(rotary, "mrope_section") else positions)
        mask = torch.full((count, count), -torch.inf).triu(1)[None, None]
        last = layer(embedded, hidden, angles, mask, positions, None)[:, -1:]
        hidden = torch.cat([hidden, last], dim=1)
        rows.append(model.lm_head(last)[0, 0].log_softmax(0))
    return rows


def make_transparent(folder):
    """Now a token's logits depend on that token alone, and the MTP layer's are the same."""
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for name, tensor in weights.items():
        if re.search(r"(o|out|down)_proj", name):
            tensor.zero_()
        elif name.endswith(("eh_proj.weight", "mtp.fc.weight")):
            tensor.copy_(torch.eye(*tensor.shape))
        elif tensor.ndim == 1 and "norm" in name:
            tensor.fill_(1)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
