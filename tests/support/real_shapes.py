"""Checkpoints of the shape of Qwen2.5-72B and of MiniMax-M2 in GPTQ: true headers, in sparse files."""

import json
import math

from tests.support.checkpoints import write_tokenizer

_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "I32": 4, "U8": 1, "F8_E4M3": 1}
_SHARD_BYTES = 4 << 30
QWEN = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "torch_dtype": "bfloat16",
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 152064,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
}
MINIMAX = {
    "architectures": ["MiniMaxM2ForCausalLM"],
    "model_type": "minimax",
    "hidden_size": 3072,
    "intermediate_size": 1536,
    "num_hidden_layers": 62,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rotary_dim": 64,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "vocab_size": 200064,
    "max_position_embeddings": 196608,
    "rope_theta": 5e6,
    "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False},
}


def write_qwen(folder):
    layer = {}
    for name, rows in (("q", 8192), ("k", 1024), ("v", 1024)):
        layer |= {f"self_attn.{name}_proj.weight": [rows, 8192], f"self_attn.{name}_proj.bias": [rows]}
    layer |= {"self_attn.o_proj.weight": [8192, 8192], "mlp.down_proj.weight": [8192, 29568]}
    layer |= {f"mlp.{name}_proj.weight": [29568, 8192] for name in ("gate", "up")}
    return _write(folder, QWEN, {name: ("BF16", shape) for name, shape in layer.items()})


def write_minimax(folder):
    linears = {f"self_attn.{name}_proj": (rows, 3072) for name, rows in (("q", 6144), ("k", 1024), ("v", 1024))}
    linears["self_attn.o_proj"] = 3072, 6144
    for expert in range(256):
        shapes = {"w1": (1536, 3072), "w3": (1536, 3072), "w2": (3072, 1536)}
        linears |= {f"block_sparse_moe.experts.{expert}.{name}": shape for name, shape in shapes.items()}
    layer = {
        "self_attn.q_norm.weight": ("BF16", [6144]),
        "self_attn.k_norm.weight": ("BF16", [1024]),
        "block_sparse_moe.gate.weight": ("BF16", [256, 3072]),
        "block_sparse_moe.e_score_correction_bias": ("F32", [256]),
    }
    for name, (n, k) in linears.items():
        layer |= {f"{name}.qweight": ("I32", [k // 8, n]), f"{name}.qzeros": ("I32", [k // 32, n // 8])}
        layer |= {f"{name}.scales": ("F16", [k // 32, n]), f"{name}.g_idx": ("I32", [k])}
    return _write(folder, MINIMAX, layer)


def _write(folder, config, layer):
    norm, table = ("BF16", [config["hidden_size"]]), ("BF16", [config["vocab_size"], config["hidden_size"]])
    layer = layer | {"input_layernorm.weight": norm, "post_attention_layernorm.weight": norm}
    tensors = {"model.embed_tokens.weight": table}
    for index in range(config["num_hidden_layers"]):
        tensors |= {f"model.layers.{index}.{name}": each for name, each in layer.items()}
    return write_sparse(folder, config, tensors | {"model.norm.weight": norm, "lm_head.weight": table})


def write_sparse(folder, config, tensors):
    shards, end = [{}], 0
    for name, (dtype, shape) in tensors.items():
        if end + (size := math.prod(shape) * _BYTES[dtype]) > _SHARD_BYTES:
            shards.append({})
            end = 0
        shards[-1][name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    folder.mkdir(parents=True, exist_ok=True)
    file_of = {}
    for number, shard in enumerate(shards, 1):
        header, path = json.dumps(shard).encode(), folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
        with path.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(file.tell() + max(each["data_offsets"][1] for each in shard.values()))
        file_of |= dict.fromkeys(shard, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}))
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder
