"""Tiny checkpoints, written by transformers, and what transformers computes from them."""

import copy
import json

import tokenizers
import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

BOS, EOS, TOKENS = 256, 257, 258
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.content == 'refuse' %}{{ raise_exception('not that') }}{% endif %}"
    "{{ m.role }}:{{ m.content }};{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
# No size is a multiple of a vector's, and the embedding has rows that the tokenizer lacks.
RAGGED = {
    "vocab_size": 301,
    "hidden_size": 60,
    "intermediate_size": 77,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}


def write_checkpoint(folder, family, dtype=torch.bfloat16, shard_size="1GB", seed=0, **config):
    torch.manual_seed(seed)
    model_class = getattr(transformers, f"{family}ForCausalLM")
    model = model_class(model_class.config_class(**copy.deepcopy(RAGGED | config)))
    randomize(model).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    write_tokenizer(folder)
    return folder


def randomize(model):
    """Default norms, scales and biases would hide faults."""
    learned = [each for each in model.named_buffers() if each[0].endswith(("_bias", "layer_scalar"))]
    for name, parameter in [*model.named_parameters(), *learned]:
        is_scale = "norm" in name or name.endswith(("scale", "scalar", "sinks"))
        mean, spread = (1, 0.3) if is_scale else (0, 0.3 if "bias" in name else 1.5 / parameter.shape[-1] ** 0.5)
        if name.endswith("A_log"):  # Some heads forget at once, and some remember a whole prompt.
            mean, spread = -3, 2
        torch.nn.init.normal_(parameter, mean, spread)
    return model


def write_tokenizer(folder):
    """A token for each byte, and a BOS that both it and its template add."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)


def edit_json(path, remove=(), **changes):
    values = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(values | changes))


def load_oracle(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


@torch.no_grad()
def worst_error(oracle, prompt, answer):
    """The largest difference from the oracle's logprobs, over an answer's chosen and likeliest tokens."""
    logits = oracle(torch.tensor([prompt + answer.tokens[:-1]]), logits_to_keep=len(answer.tokens)).logits[0]
    errors = []
    for expected, token, ours in zip(logits.log_softmax(-1), answer.tokens, answer.logprobs, strict=True):
        errors.append(expected[token : token + 1] - ours.chosen)
        errors.append(expected[ours.top_ids] - torch.tensor(ours.top_values))
        errors.append(expected.topk(len(ours.top_ids)).values - torch.tensor(ours.top_values))
    return torch.cat(errors).abs().max().item()
