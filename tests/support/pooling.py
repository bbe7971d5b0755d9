"""Tiny pooling models, what transformers computes from them, and a way through an engine in this process."""

import json

import numpy as np
import tokenizers
import torch
import transformers

from tests.support.checkpoints import randomize
from tests.support.engines import random_tokens
from tokenyard.protocol.worker_pb2 import WorkRequest
from tokenyard.worker.serving.admission import to_pooled_sequence

SIZES = {"vocab_size": 301, "num_hidden_layers": 3, "num_attention_heads": 3, "max_position_embeddings": 602}
RAGGED, WHOLE = {"hidden_size": 60, "intermediate_size": 77}, {"hidden_size": 72, "intermediate_size": 88}
NO_IDS = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id", "pad_token_id"), 300)
ENCODERS = {
    "Bert": {"hidden_act": "gelu_new", "layer_norm_eps": 1e-3},
    "Roberta": {"type_vocab_size": 1, "pad_token_id": 3, "hidden_act": "relu"},
    "XLMRoberta": {"type_vocab_size": 1},
    "DistilBert": {},
    "MPNet": {},
    "ModernBert": NO_IDS
    | {"local_attention": 74, "global_attn_every_n_layers": 2, "classifier_pooling": "mean", "mlp_bias": True},
}
# Across the kernels' tiles of keys and of queries. RoBERTa gives the padding's id no position, so none has that.
INPUTS = [[4 + token for token in random_tokens(count, count, 250)] for count in (1, 7, 64, 129, 33, 450, 2)]


def write_encoder(folder, family, labels=0, pooling="mean", sizes=RAGGED, dtype=torch.float32, **config):
    """A classifier if it has labels, and otherwise an embedding model in sentence-transformers' older files."""
    torch.manual_seed(0)
    kind = getattr(transformers, family + ("ForSequenceClassification" if labels else "Model"))
    config = SIZES | sizes | ENCODERS[family] | {"num_labels": labels or 2} | config
    if family == "DistilBert":
        config["hidden_dim"] = config.pop("intermediate_size")
    model = randomize(kind(kind.config_class(**config)))
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            torch.nn.init.normal_(module.weight, 1, 0.3)
    model.to(dtype).save_pretrained(folder)
    write_wordpiece(folder)
    if pooling and not labels:
        write_modules(folder, pooling)
    return folder


def write_modules(folder, pooling="mean"):
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    switches = {"mean": "mean_tokens", "cls": "cls_token", "max": "max_tokens", "last": "lasttoken"}
    own = {f"pooling_mode_{key}": mode == pooling for mode, key in switches.items()}
    (folder / "1_Pooling/config.json").write_text(json.dumps(own))
    return folder


def write_wordpiece(folder):
    """A token for each letter, with BERT's special tokens and segments."""
    letters = "abcdefghijklmnopqrstuvwxyz0123456789.,?"
    words = ["[UNK]", "[PAD]", "[SEP]", "[MASK]", "[CLS]", *letters, *(f"##{letter}" for letter in letters)]
    words += [f"[unused{index}]" for index in range(SIZES["vocab_size"] - len(words))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece({word: index for index, word in enumerate(words)}))
    backend.normalizer = tokenizers.normalizers.BertNormalizer()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 4))
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "pad", "sep", "mask", "cls")}
    names = ["input_ids", "token_type_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **roles).save_pretrained(
        folder
    )


@torch.no_grad()
def expected_vectors(folder, inputs, pooling="mean"):
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    pick = {"mean": lambda x: x.mean(0), "cls": lambda x: x[0], "max": lambda x: x.amax(0), "last": lambda x: x[-1]}
    rows = [pick[pooling](model(torch.tensor([ids])).last_hidden_state[0]) for ids in inputs]
    return torch.nn.functional.normalize(torch.stack(rows)).numpy()


@torch.no_grad()
def expected_logits(folder, inputs, with_segments=False):
    """With segments, the second starts halfway."""
    kind = transformers.AutoModelForSequenceClassification
    model, rows = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager"), []
    for ids in inputs:
        segments = torch.arange(len(ids))[None] >= (len(ids) // 2 or 1)
        rows.append(
            model(torch.tensor([ids]), **{"token_type_ids": segments.long()} if with_segments else {}).logits[0]
        )
    return torch.stack(rows).numpy()


def pool(model, inputs, with_segments=False, adapter=None, **work):
    """All in one batch."""
    sequences, results = [], {}
    for ids in inputs:
        request = WorkRequest(prompt_ids=ids, pooling={"second_segment": len(ids) // 2 * with_segments, **work})
        sequences.append(sequence := to_pooled_sequence(request, model.info, model.pooling))
        sequence.adapter = adapter
        model.engine.scheduler.add(sequence)
    while model.engine.busy:
        for output in model.engine.step():
            if output.error:
                raise output.error
            results[output.sequence] = np.frombuffer(output.pooled, np.float32)
    return np.stack([results[sequence] for sequence in sequences])


def pooled_alone_and_together(model):
    """Every input gives the same bits in any company."""
    together = pool(model, INPUTS)
    assert (np.concatenate([pool(model, [ids]) for ids in INPUTS]) == together).all()
    assert (pool(model, INPUTS[::-1])[::-1] == together).all()
    return together
