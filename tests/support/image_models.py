"""Tiny image models with the published tensor names and working tokenizers, and their oracles."""

import json
import shutil
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import transformers
from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionTransformer
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from .checkpoints import EOS, RAGGED, edit_json, write_tokenizer
from .mistral_layout import TOKENIZERS, write_mistral

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PIXTRALS_TOKENIZER = TOKENIZERS / "mistral_instruct_tokenizer_241114.model.v7m1"
FIRST_ADDED = 258  # The id of the first token that a family adds to the bytes' tokenizer.
PARTS_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{% if m.content is string %}STRING{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}{{ 'IMAGE' }}{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %};{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_SIGLIP = {"hidden_size": 36, "intermediate_size": 53, "num_hidden_layers": 2, "num_attention_heads": 2}


def randomized(model):
    for name, parameter in model.named_parameters():  # Default norms and biases would hide faults.
        is_vector = parameter.ndim == 1
        spread = 0.3 if is_vector else 1.5 / parameter[0].numel() ** 0.5
        torch.nn.init.normal_(parameter, int(is_vector and "bias" not in name), spread)
        parameter.data = parameter.data.bfloat16()  # Not the buffers, which hold rotary frequencies.
    return model.eval()


def write_image_tokenizer(folder, tokens, template=None):
    """A processor's template is in a file of its own, as those families publish it."""
    write_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.save_pretrained(folder)
    if template:
        (folder / "chat_template.jinja").unlink()
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))


def write_idefics3(folder):
    """Slices of 32 x 32 pixels and 4 tokens, up to 3 x 3 of them. Its template ignores content that is a string."""
    torch.manual_seed(0)
    config = transformers.Idefics3Config(
        text_config=RAGGED | {"model_type": "llama"},
        vision_config=_SIGLIP | {"image_size": 32, "patch_size": 8},
        image_token_id=FIRST_ADDED,
        scale_factor=2,
    )
    randomized(transformers.Idefics3ForConditionalGeneration(config)).save_pretrained(folder)
    grid = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    tokens = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *grid]
    write_image_tokenizer(folder, tokens, PARTS_TEMPLATE.replace("IMAGE", "<image>").replace("STRING", ""))
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes | {"image_mean": [0.4, 0.5, 0.6]}))
    return folder


def write_llava_pixtral(folder, text=(), vision=(), family="Llava", **config):
    """Pixtral in transformers' format, or as the family Mistral3, with merged patches. Images shrink to 96 pixels."""
    torch.manual_seed(0)
    tower = _SIGLIP | {"model_type": "pixtral", "hidden_size": 40, "image_size": 96, "hidden_act": "silu"}
    usual = {"image_token_index": FIRST_ADDED, "vision_feature_layer": -1, "vision_feature_select_strategy": "full"}
    config = getattr(transformers, f"{family}Config")(
        text_config=RAGGED | {"model_type": "mistral", "sliding_window": None} | dict(text),
        vision_config=tower | dict(vision),
        **usual | config,
    )
    randomized(getattr(transformers, f"{family}ForConditionalGeneration")(config)).save_pretrained(folder)
    template = PARTS_TEMPLATE.replace("IMAGE", "[IMG]").replace("STRING", "{{ m.content }}")
    write_image_tokenizer(folder, ["[IMG]", "[IMG_BREAK]", "[IMG_END]"], template)
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": {"longest_edge": 96}}))
    return folder


def write_pixtral(folder, twin=None, merges=False):
    """In Mistral's format, and like Pixtral-Large: its tokenizer, 8 KV heads, vision heads of 88, no adapter bias.

    `twin` is a folder for the same weights in transformers' format. If it `merges` patches, it is a Ministral 3.
    """
    text = {"vocab_size": 32768, "hidden_size": 64, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 8}
    text |= {"intermediate_size": 256, "max_position_embeddings": 8192, "bos_token_id": 1, "eos_token_id": 2}
    vision = _SIGLIP | {"hidden_size": 176, "image_size": 1024, "patch_size": 16, "num_channels": 3}
    family, params, merging = {}, {}, {}
    if merges:
        trained = {"original_max_position_embeddings": 64}
        rope = {"rope_type": "yarn", "rope_theta": 900.0, "factor": 4.0, "attention_factor": 1.0, **trained}
        text |= {"model_type": "ministral3", "rope_parameters": rope | {"llama_4_scaling_beta": 0.3}}
        family, vision["patch_size"] = {"family": "Mistral3", "tie_word_embeddings": False}, 8
        params = {"yarn": {"factor": 4, "apply_scale": False, **trained}, "llama_4_scaling": {"beta": 0.3, **trained}}
        merging = {"spatial_merge_size": 2, "mm_projector_id": "patch_merge", "add_pre_mm_projector_layer_norm": True}
    with tempfile.TemporaryDirectory() as scratch:
        twin = twin or Path(scratch, "twin")
        write_llava_pixtral(twin, text, vision, image_token_index=10, multimodal_projector_bias=False, **family)
        decoder, tower = {}, {}
        for name, tensor in safetensors.torch.load_file(twin / "model.safetensors").items():
            if name.startswith("language_model."):
                decoder[name.removeprefix("language_model.")] = tensor
                continue
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                tensor = tensor.unflatten(0, (-1, 2, 44)).transpose(1, 2).flatten(0, 2).contiguous()
            for word, theirs in _TOWER_WORDS.items():
                name = name.replace(word, theirs)
            tower[name] = tensor
        safetensors.torch.save_file(decoder, Path(scratch, "model.safetensors"))
        Path(scratch, "config.json").write_text(
            json.dumps(json.loads((twin / "config.json").read_text())["text_config"])
        )
        ids = {"image_token_id": 10, "image_break_token_id": 14, "image_end_token_id": 15}
        encoder = vision | ids | {"rope_theta": 10000.0, "adapter_bias": False}
        write_mistral(Path(scratch), folder, shards=2, more_tensors=tower, vision_encoder=encoder | merging, **params)
    shutil.copy(PIXTRALS_TOKENIZER, folder / "tokenizer.model.v7m1")
    return folder


_TOWER_WORDS = {
    "multi_modal_projector.norm": "pre_mm_projector_norm",
    "multi_modal_projector.patch_merger": "patch_merger",
    "vision_tower": "vision_encoder",
    "multi_modal_projector.linear_1": "vision_language_adapter.w_in",
    "multi_modal_projector.linear_2": "vision_language_adapter.w_out",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    **{f"{letter}_proj": f"w{letter}" for letter in "qkvo"},
}


def load_image_oracle(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def load_smolvlm_processor(folder, tokens=64, **kwargs):
    """AutoProcessor would ask for torchvision."""
    template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    images = Idefics3ImageProcessorPil.from_pretrained(folder, **kwargs)
    return transformers.Idefics3Processor(images, transformers.AutoTokenizer.from_pretrained(folder), tokens, template)


class MiniCpmv(torch.nn.Module):
    """From transformers' Qwen2 and Idefics2's tower, and torch's attention."""

    TEXT = RAGGED | {"hidden_size": 256, "num_attention_heads": 4, "max_position_embeddings": 4096}
    VISION = _SIGLIP | {"image_size": 980, "patch_size": 14}

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.llm = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**self.TEXT))
        self.vpm = Idefics2VisionTransformer(transformers.Idefics2VisionConfig(**self.VISION))
        self.resampler = own = torch.nn.Module()
        own.query, own.proj = (torch.nn.Parameter(torch.empty(rows, 256)) for rows in (64, 256))
        own.kv_proj, own.attn = torch.nn.Linear(36, 256, bias=False), torch.nn.MultiheadAttention(256, 2)
        own.ln_q, own.ln_kv, own.ln_post = (torch.nn.LayerNorm(256, 1e-6) for _ in range(3))
        randomized(self).float()

    def features(self, pixels):
        """Of one slice, [3, height, width]."""
        own, high, wide = self.resampler, pixels.shape[1] // 14, pixels.shape[2] // 14
        x = own.ln_kv(own.kv_proj(self.vpm(pixels[None]).last_hidden_state[0]))
        rows, columns = torch.cartesian_prod(torch.arange(high), torch.arange(wide)).T[..., None]
        slowness = 10000 ** (torch.arange(64) / 64)
        sines = torch.cat([wave(at / slowness) for at in (columns, rows) for wave in (torch.sin, torch.cos)], 1)
        return own.ln_post(own.attn(own.ln_q(own.query), x + sines, x)[0]) @ own.proj

    def forward(self, ids, slices, **options):
        embeddings = self.llm.get_input_embeddings()(ids)
        embeddings[ids == FIRST_ADDED] = torch.cat([self.features(each) for each in slices])
        return self.llm(inputs_embeds=embeddings, **options)


def write_minicpmv(folder):
    """MiniCPM-V 2.6, with 4 heads. As published, its files name remote code, but that code is not there."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor.bfloat16() for name, tensor in MiniCpmv().state_dict().items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    tags = [f"<{slash}{tag}>" for tag in ("image", "slice", "image_id") for slash in ("", "/")]
    write_image_tokenizer(folder, ["<unk>", *tags])
    remote = {"AutoTokenizer": ["tokenization_minicpmv_fast.MiniCPMVTokenizerFast", None]}
    edit_json(folder / "tokenizer_config.json", tokenizer_class="MiniCPMVTokenizerFast", auto_map=remote)
    config = MiniCpmv.TEXT | {
        "architectures": ["MiniCPMV"],
        "model_type": "minicpmv",
        "version": 2.6,
        "auto_map": {"AutoConfig": "configuration_minicpm.MiniCPMVConfig", "AutoModel": "modeling_minicpmv.MiniCPMV"},
        "torch_dtype": "bfloat16",
        "eos_token_id": EOS,
        "drop_vision_last_layer": False,
        "query_num": 64,
        "image_size": 448,
        "slice_config": {"max_slice_nums": 9},
        "vision_config": MiniCpmv.VISION,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
