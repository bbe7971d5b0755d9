"""Run in the clients' environment: peft and sentence-transformers write their files, and say what those give.

It reads a list of jobs as JSON, and writes a list of their results to the file that it is given.
"""

import json
import sys
from pathlib import Path

import torch
import transformers


@torch.no_grad()
def adapter(base, folder, tokens, config, kind="AutoModelForCausalLM", seed=0, size=1.0, safetensors=True):
    """Write a random adapter. Then load it afresh, and return each token's logprob, or a classifier's logits."""
    import peft

    def load_base():
        plain = dict.fromkeys(("attn_implementation", "experts_implementation"), "eager")
        return getattr(transformers, kind).from_pretrained(base, dtype=torch.float32, **plain)

    torch.manual_seed(seed)
    model = peft.get_peft_model(load_base(), peft.LoraConfig(**config))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_new = "lora_B" in name or "lora_embedding_A" in name
            spread = 0.1 if is_new else 0.2 * float(parameter.square().mean().sqrt())
            parameter += torch.randn_like(parameter) * spread * size
    model.save_pretrained(folder, safe_serialization=safetensors)
    logits = peft.PeftModel.from_pretrained(load_base(), folder).eval()(torch.tensor([tokens])).logits[0]
    if logits.ndim == 1:
        return logits.tolist()
    return logits[:-1].log_softmax(-1).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0].tolist()


def embed(model, texts):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(model, device="cpu").encode(texts).tolist()


def rerank(model, pairs):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(model, device="cpu").predict(pairs).tolist()


def with_head(base, folder, texts):
    """An embedding model with a default prompt, a length of its own, and every kind of layer after its pooling."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    first = modules.Transformer(base, max_seq_length=48)
    width = first.get_embedding_dimension()
    head = modules.Dense(width, 40), modules.LayerNorm(40), modules.Dense(40, 24, False, torch.nn.Identity())
    torch.nn.init.normal_(head[1].norm.bias)
    layers = [first, modules.Pooling(width, "cls"), *head, modules.Normalize()]
    SentenceTransformer(modules=layers, prompts={"query": "find "}, default_prompt_name="query").save(folder)
    return embed(folder, texts)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = [globals()[job.pop("job")](**job) for job in json.load(sys.stdin)]
    Path(sys.argv[1]).write_text(json.dumps(results))
