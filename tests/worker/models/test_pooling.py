"""Encoders and pooled decoders against transformers, on every back end."""

import functools
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from tests.support.checkpoints import RAGGED, edit_json, load_oracle, randomize, write_checkpoint, write_tokenizer
from tests.support.engines import BACKENDS, NATIVE, generate, load
from tests.support.pooling import (
    ENCODERS,
    INPUTS,
    expected_logits,
    expected_vectors,
    pool,
    pooled_alone_and_together,
    write_encoder,
    write_modules,
)
from tokenyard.common.errors import Diagnosis, RequestError
from tokenyard.common.lifecycle.reporter import Reporter
from tokenyard.common.settings.adapters import NamedAdapter
from tokenyard.common.settings.pooling import parse_pooler_options
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.common.sources import open_source
from tokenyard.worker.startup.description import describe

MODES = dict(zip(ENCODERS, ("mean", "cls", "max", "mean", "mean", "cls"), strict=True))
RERANKER = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["n", "y"]}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return functools.cache(
        lambda family, labels=0: write_encoder(tmp_path_factory.mktemp(family), family, labels, MODES[family])
    )


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_checkpoint(
        tmp_path_factory.mktemp("qwen"), "Qwen3", torch.float32, head_dim=16, tie_word_embeddings=True
    )


@pytest.fixture
def copy_of(tmp_path):
    return lambda folder: shutil.copytree(folder, tmp_path / "model")


def described(folder, **settings):
    return describe(open_source(str(folder), Reporter(print)), WorkerSettings(**settings))


@pytest.mark.parametrize("family", ENCODERS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_encoders_vectors_and_classes_match_transformers(encoder, family, backend):
    vectors = pool(load(encoder(family), **backend), INPUTS)
    assert np.abs(vectors - expected_vectors(encoder(family), INPUTS, MODES[family])).max() < 2e-5
    logits = pool(load(encoder(family, 3), **backend), INPUTS, family == "Bert", use_activation=False)
    assert np.abs(logits - expected_logits(encoder(family, 3), INPUTS, family == "Bert")).max() < 2e-4


@pytest.mark.parametrize("family", ["Bert", "MPNet", "ModernBert"])
@pytest.mark.parametrize("backend", NATIVE)
def test_a_vectors_bits_depend_on_neither_its_batch_nor_the_threads_nor_the_steps_size(encoder, family, backend):
    usual = pooled_alone_and_together(load(encoder(family), **backend))
    other = load(encoder(family), cpu_threads=3, max_num_batched_tokens=70, max_num_seqs=2, **backend)
    assert (pool(other, INPUTS) == usual).all()


def test_inputs_share_a_step_with_no_padding(encoder, monkeypatch):
    model, steps = load(encoder("Bert")), []
    launch = model.runner.launch
    monkeypatch.setattr(model.runner, "launch", lambda step, masks: steps.append(step.counts) or launch(step))
    pool(model, INPUTS)
    assert steps == [[1, 7, 64, 129, 33], [450, 2]]


def test_an_input_that_overflows_fails_alone(encoder, copy_of):
    file = copy_of(encoder("Bert")) / "model.safetensors"
    tensors, expected = safetensors.torch.load_file(file), pool(load(file.parent), INPUTS[:3])
    tensors["embeddings.word_embeddings.weight"][299] = torch.inf
    safetensors.torch.save_file(tensors, file)
    model = load(file.parent)
    with pytest.raises(RequestError, match="not finite"):
        pool(model, [INPUTS[0], [5, 299, 6], INPUTS[1]])
    assert (pool(model, INPUTS[:3]) == expected).all()


def test_robertas_context_is_shorter_than_its_table_and_the_files_may_shorten_it(encoder, copy_of):
    folder = copy_of(encoder("Roberta"))
    assert described(folder).model.max_length == 598
    (folder / "sentence_bert_config.json").write_text('\ufeff{"max_seq_length": 100}\r\n')
    assert [load(folder, max_model_len=asked).info.model.max_model_len for asked in (None, 300)] == [100, 300]


def test_tensorflows_names_and_a_head_for_masked_tokens_are_read_as_transformers_does(tmp_path, encoder):
    model = transformers.BertForPreTraining.from_pretrained(encoder("Bert"))
    model.save_pretrained(tmp_path)
    tensors = safetensors.torch.load_file(file := tmp_path / "model.safetensors")
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): each
        for name, each in tensors.items()
    }
    safetensors.torch.save_file(old, file)
    assert "that of the first token" in described(tmp_path).notice
    assert np.abs(pool(load(tmp_path), INPUTS) - expected_vectors(encoder("Bert"), INPUTS, "cls")).max() < 2e-5


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mode", ["last", "mean"])
def test_a_decoder_embeds_as_its_files_say(qwen, copy_of, backend, mode):
    model = load(write_modules(copy_of(qwen), mode), max_num_batched_tokens=100, **backend)
    vectors, expected = pool(model, INPUTS), expected_vectors(qwen, INPUTS, mode)
    assert np.abs(vectors - expected).max() < 2e-5 and list(model.info.model.tasks) == ["embed", "score"]
    assert bool(list(model.engine.scheduler.cache.cached_hashes())) == (mode == "last")
    assert backend["backend"] == "reference" or (pool(model, INPUTS[::-1])[::-1] == vectors).all()


@pytest.mark.parametrize("source", ["overrides", "files"])
def test_a_causal_rerankers_score_is_the_softmax_of_its_two_tokens(qwen, copy_of, source):
    no, yes = transformers.AutoTokenizer.from_pretrained(qwen).convert_tokens_to_ids(["n", "y"])
    if source == "files":
        (folder := copy_of(qwen)).joinpath("1_LogitScore").mkdir()
        (folder / "1_LogitScore/config.json").write_text(json.dumps({"true_token_id": yes, "false_token_id": no}))
        module = {"path": "1_LogitScore", "type": "sentence_transformers.cross_encoder.modules.logit_score.LogitScore"}
        (folder / "modules.json").write_text(json.dumps([module]))
    model = load(folder) if source == "files" else load(qwen, hf_overrides=json.dumps(RERANKER))
    with torch.no_grad():
        oracle = load_oracle(qwen)
        expected = [float(oracle(torch.tensor([ids])).logits[0, -1, [no, yes]].softmax(0)[1]) for ids in INPUTS]
    assert pool(model, INPUTS)[:, 0] == pytest.approx(expected, abs=1e-4)
    assert model.info.input_format.has_qwen3_prompt and list(model.info.model.tasks) == ["classify", "score"]


@pytest.mark.parametrize(
    ("problem", "activate"),
    [(None, lambda x: x.softmax(1)), ("multi_label_classification", torch.sigmoid), ("regression", lambda x: x)],
)
def test_a_decoders_classifier_gets_the_activation_of_its_problem(tmp_path, problem, activate):
    config = transformers.LlamaConfig(**RAGGED, id2label={0: "a", 1: "b", 2: "c"}, problem_type=problem)
    randomize(transformers.LlamaForSequenceClassification(config)).save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    model, expected = load(tmp_path), activate(torch.from_numpy(expected_logits(tmp_path, INPUTS)))
    assert np.abs(pool(model, INPUTS) - expected.numpy()).max() < 1e-4 and list(model.info.model.labels) == [*"abc"]
    assert not described(tmp_path).load_plan.notice


def test_the_flags_override_the_files(encoder, qwen, copy_of):
    options = parse_pooler_options('{"pooling_type": "CLS", "dimensions": 8, "normalize": true, "step_tag_id": null}')
    cut = expected_vectors(encoder("Bert"), INPUTS, "cls")[:, :8]
    model = load(encoder("Bert"), pooler_config=options)
    assert np.abs(pool(model, INPUTS) - cut / np.linalg.norm(cut, axis=1, keepdims=True)).max() < 1e-4
    assert model.info.model.fingerprint != load(encoder("Bert")).info.model.fingerprint
    for flags in {"runner": "pooling"}, {"convert": "embed"}, {"task": "embed"}:
        assert described(qwen, **flags).pooling.tasks == ["embed", "score"]
    assert described(encoder("Bert", 3), convert="embed").load_plan
    assert generate(load(write_modules(copy_of(qwen), "last"), runner="generate"), [1, 2]) == generate(
        load(qwen), [1, 2]
    )


def test_what_sentence_transformers_saved_decides_the_dimensions_and_the_activation(encoder, copy_of, tmp_path):
    (folder := copy_of(encoder("Bert"))).joinpath("config_sentence_transformers.json").write_text('{"truncate_dim": 8}')
    assert pool(load(folder), INPUTS).shape == (len(INPUTS), 8)
    folder = write_encoder(tmp_path / "reranker", "Bert", 1, problem_type="regression")
    edit_json(folder / "config.json", sentence_transformers={"activation_fn": "torch.nn.modules.activation.Sigmoid"})
    assert described(folder).pooling.activation == "sigmoid"


def test_an_embedders_adapter_may_target_the_pooler_but_not_change_the_pooling(encoder, tmp_path):
    modules = "encoder.layer.0.attention.self.query", "pooler.dense"
    width, adapter = pool(load(base := encoder("Bert")), INPUTS).shape[1], write_modules(tmp_path)
    shapes = {"lora_A": (2, width), "lora_B": (width, 2)}
    tensors = {f"{each}.{part}.weight": torch.ones(shape) for each in modules for part, shape in shapes.items()}
    safetensors.torch.save_file(tensors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text('{"r": 2}')
    assert load(base, lora_modules=(NamedAdapter("a", str(adapter)),)).adapters.snapshot.by_digest
    with pytest.raises(Diagnosis, match="saved it with another pooling"):
        load(base, lora_modules=(NamedAdapter("a", str(write_modules(adapter, "cls"))),))


def test_a_decoder_whose_pooling_is_lacking_still_generates_and_says_why(qwen, copy_of):
    edit_json(write_modules(folder := copy_of(qwen)) / "1_Pooling/config.json", pooling_mode="weightedmean")
    assert described(folder).pooling is None and "'weightedmean'" in described(folder).notice


@pytest.mark.parametrize(
    ("filename", "content", "said"),
    [
        ("modules.json", [{"type": "pylate.models.Dense.Dense", "path": "1_Dense"}], "the supported modules are"),
        ("modules.json", [{"type": "sentence_transformers.models.Normalize"}], "the supported order is"),
        ("modules.json", [{"type": "sentence_transformers.models.Pooling", "path": "../x"}], "there is no ../x/config"),
        ("modules.json", {"type": 1}, "must be a list of objects"),
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}, "'cls and max'"),
        ("config.json", {"position_embedding_type": "alibi"}, "'alibi', which is not supported"),
        ("config.json", {"hidden_act": "mish"}, "`hidden_act`"),
        ("config.json", {"num_attention_heads": 7}, "does not divide"),
        ("config.json", {"architectures": ["DebertaV2ForSequenceClassification"]}, "neither a built-in decoder nor"),
    ],
)
def test_what_would_change_the_vectors_is_refused_by_name(encoder, copy_of, filename, content, said):
    path = copy_of(encoder("Bert")) / filename
    edit_json(path, **content) if filename == "config.json" else path.write_text(json.dumps(content))
    with pytest.raises(Diagnosis) as refusal:
        described(path.parents[filename.count("/")])
    assert said in str(refusal.value)
