"""A checkpoint of transformers', written again as Mistral publishes its own."""

import json
import re
from importlib import resources

import safetensors.torch

TOKENIZERS = resources.files("mistral_common") / "data"
_WORDS = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "self_attn": "attention",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp": "feed_forward",
    "block_sparse_moe": "feed_forward",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "weight_scale": "qscale_weight",
    "input_scale": "qscale_act",
    **{f"{letter}_proj": f"w{letter}" for letter in "qkvo"},
}


def write_mistral(original, folder, *, interleave=True, shards=1, more_tensors=(), **more_params):
    """`interleave` is off for a family whose rotary pairs are already neighbours."""
    config = json.loads((original / "config.json").read_text())
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    params = {
        "dim": config["hidden_size"],
        "n_layers": config["num_hidden_layers"],
        "head_dim": head_size,
        "hidden_dim": config["intermediate_size"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "norm_eps": config["rms_norm_eps"],
        "vocab_size": config["vocab_size"],
        "rope_theta": config.get("rope_parameters", config)["rope_theta"],
    }
    folder.mkdir(exist_ok=True)
    (folder / "params.json").write_text(json.dumps(params | more_params, indent=2))
    tensors = dict(more_tensors)
    for name, tensor in safetensors.torch.load_file(original / "model.safetensors").items():
        if interleave and re.search(r"[qk]_proj\.weight", name) and tensor.ndim == 2:
            tensor = tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2).contiguous()
        for word, theirs in _WORDS.items():
            name = name.replace(word, theirs)
        tensors[name] = tensor
    if not more_params.get("tied_embeddings"):
        tensors.setdefault("output.weight", tensors["tok_embeddings.weight"].clone())
    filenames = [f"consolidated-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    file_of = {
        name: filenames[n % shards] if shards > 1 else "consolidated.safetensors" for n, name in enumerate(tensors)
    }
    for filename in set(file_of.values()):
        safetensors.torch.save_file({k: v for k, v in tensors.items() if file_of[k] == filename}, folder / filename)
    if shards > 1:
        (folder / "consolidated.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}))
    return folder
