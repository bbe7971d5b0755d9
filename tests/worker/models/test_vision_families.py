"""Qwen's and Gemma's image models, from a picture to logprobs: against transformers, and however they are served."""

import functools
import json
import random
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from tests.support.checkpoints import edit_json, worst_error
from tests.support.engines import BACKENDS, generate, load, make_sequence, random_tokens, run
from tests.support.image_prompts import answer, open_tokenizer, sequence_of
from tests.support.pictures import noise, turn
from tests.support.speculation import with_free_drafts
from tests.support.vision_families import CASES, vision_oracle, write_vision_family
from tests.worker.models.test_towers import edited
from tokenyard.common.errors import Diagnosis
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.common.sources import FolderSource
from tokenyard.worker.checkpoint.config import Config
from tokenyard.worker.models.builtin import describe_builtin
from tokenyard.worker.models.interface import RankAssignment
from tokenyard.worker.startup.description import describe

PICTURES = [noise(90, 50), noise(33, 70, seed=1)]
CHAT = turn("Compare ", PICTURES[0], " with ", PICTURES[1], ", at some length.")
TEXT = random_tokens(60)
LIMIT = 5e-4


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda case: write_vision_family(tmp_path_factory.mktemp("model"), case))


@pytest.fixture(scope="module")
def encoded(checkpoint):
    return functools.cache(lambda case: open_tokenizer(checkpoint(case))(CHAT))


def described(folder, **settings):
    return describe(FolderSource("model", folder), WorkerSettings(**settings))


@pytest.mark.parametrize("case", CASES)
def test_text_and_two_images_match_transformers(checkpoint, encoded, case):
    folder, ids = checkpoint(case), list(encoded(case).token_ids)
    with_images, without = vision_oracle(folder, PICTURES), vision_oracle(folder, [])
    for backend in BACKENDS:
        model = load(folder, dtype="float32", **backend.values[0])
        assert worst_error(with_images, ids, answer(model, encoded(case))) < LIMIT
        assert worst_error(without, TEXT, generate(model, TEXT)) < LIMIT  # In the slot that the images had.


@pytest.mark.parametrize(
    "case", [case for case in CASES if case not in ("qwen3-vl-moe", "qwen3.5, with experts", "gemma4, unified")]
)
def test_chunks_batches_preemption_the_prefix_cache_and_drafts_change_no_bit(checkpoint, encoded, case):
    folder, prompt = checkpoint(case), encoded(case)
    plain = load(folder, enable_prefix_caching=False)
    expected, text = answer(plain, prompt, 40), generate(plain, TEXT, 40)
    for step in (1, 7, 64):
        model = load(folder, max_num_batched_tokens=step, max_num_seqs=min(step, 4), enable_prefix_caching=step == 7)
        sequences = [make_sequence(model, TEXT, 40), *(sequence_of(model, prompt, 40) for _ in range(3))]
        assert run(model, sequences) == [text, *[expected] * 3]

    inside = sequence_of(model := load(folder), prompt, 40)
    inside.unscored, inside.sampling.prompt_logprobs = len(inside.tokens) - 1 - 32, 0  # So only 32 come from the cache.
    assert answer(model, prompt, 40) == expected and run(model, [inside]) == [expected]
    assert inside.cached_tokens == (0 if case == "qwen3.5" else 32)  # A state has no snapshot there yet.
    assert run(model, [again := sequence_of(model, prompt, 40)]) == [expected]
    assert again.cached_tokens >= prompt.image_places[-1].starts[0] + prompt.image_places[-1].counts[0]

    few = {"allowed_token_ids": [5, 6], "temperature": 0.3, "seed": 1}  # So that it repeats itself.
    model = with_free_drafts(load(folder, spec_method="ngram", spec_tokens=3))
    scheduler, sequence = model.engine.scheduler, sequence_of(model, prompt, 40, **few)
    features = sequence.features

    def preempt_once():
        if len(sequence.tokens) > sequence.prompt_length + 5 and scheduler.running and not scheduler.preemptions:
            scheduler.preempt().features = features

    assert run(model, [sequence], preempt_once) == run(plain, [sequence_of(plain, prompt, 40, **few)])
    assert scheduler.preemptions == 1 and model.engine.speculator.counts[2]


@pytest.mark.parametrize("seed", range(6))
def test_whole_images_in_any_traffic_get_the_answers_that_they_get_alone(checkpoint, seed):
    """The cache is so small that sequences are preempted, and some have their prompts scored."""
    folder, chance = checkpoint("gemma3"), random.Random(seed)
    encode, plain = open_tokenizer(folder), load(folder, enable_prefix_caching=False)
    prompts = [encode(turn("a" * chance.randrange(40), *PICTURES[: chance.randint(0, 2)], "?")) for _ in range(8)]
    limits = {"max_num_batched_tokens": chance.choice([5, 50, 130]), "max_num_seqs": 5, "max_model_len": 256}
    model = load(folder, **limits, num_gpu_blocks_override=plain.engine.scheduler.cache.groups.blocks_for(256))
    scheduler, sequences = model.engine.scheduler, [sequence_of(model, each, 60, prompt_logprobs=0) for each in prompts]
    features = {each: each.features for each in sequences}
    for each in sequences:
        each.priority, each.unscored = chance.randrange(2), chance.choice([0, 0, len(each.tokens) - 1])

    def encode_again():
        while scheduler.waiting_for_images:
            scheduler.add(each := scheduler.waiting_for_images.pop())
            each.features = features[each]

    assert run(model, sequences, encode_again) == [answer(plain, each, 60) for each in prompts]
    scheduler.cache.check_integrity([])


@pytest.mark.parametrize("case", ["qwen3-vl", "gemma3"])
def test_a_quantized_decoder_takes_images(checkpoint, encoded, tmp_path, case):
    def in_fp8(tensors, is_twin=False):
        for name in [name for name in tensors if "language_model" in name and name.endswith("_proj.weight")]:
            codes = (tensors[name] * 64).to(torch.float8_e4m3fn)
            tensors |= (
                {name: codes.bfloat16() / 64} if is_twin else {name: codes, f"{name}_scale": torch.tensor([1 / 64])}
            )
        return tensors

    twin = edited(checkpoint(case), tmp_path / "twin", functools.partial(in_fp8, is_twin=True))
    model = load(edited(checkpoint(case), tmp_path / "model", in_fp8), dtype="float32")
    assert "fp8" in model.summary.replace("float8", "fp8")
    assert (
        worst_error(vision_oracle(twin, PICTURES), list(encoded(case).token_ids), answer(model, encoded(case))) < LIMIT
    )


@pytest.mark.parametrize("rows", [3, 256])
def test_a_whole_image_is_scored_with_any_number_of_rows_for_logits(checkpoint, encoded, rows):
    model, ids = load(checkpoint("gemma3"), dtype="float32", max_num_seqs=rows), list(encoded("gemma3").token_ids)
    sequence, scores = sequence_of(model, encoded("gemma3"), 1, prompt_logprobs=0), []
    sequence.unscored = len(ids) - 1
    model.engine.scheduler.add(sequence)
    while model.engine.busy:
        scores += [score.chosen for output in model.engine.step() for score in output.scores or ()]
    logprobs = vision_oracle(checkpoint("gemma3"), PICTURES)(torch.tensor([ids])).logits[0].log_softmax(1)
    assert scores == pytest.approx(logprobs[range(len(ids) - 1), ids[1:]].tolist(), abs=LIMIT)


def test_the_smallest_cache_with_windows_has_room_for_the_largest_image(tmp_path):
    folder = write_vision_family(tmp_path, "gemma4", {"sliding_window": 16, "global_head_dim": 8})
    kwargs = {"max_soft_tokens": 560}
    prompt = open_tokenizer(folder, kwargs)(turn("Some words first. " * 20, PICTURES[0], "What is it?"))
    settings = {"mm_processor_kwargs": json.dumps(kwargs), "max_model_len": 1024}
    groups = (roomy := load(folder, **settings)).engine.scheduler.cache.groups
    tight = load(folder, **settings, num_gpu_blocks_override=groups.blocks_for(1024), max_num_batched_tokens=300)
    assert len(groups) == 2 and answer(tight, prompt) == answer(roomy, prompt)


def test_pan_and_scan_matches_transformers(checkpoint):
    kwargs = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20, "pan_and_scan_max_num_crops": 3}
    folder, kwargs["pan_and_scan_min_ratio_to_activate"] = checkpoint("gemma3"), 1.9
    prompt = open_tokenizer(folder, kwargs)(CHAT)
    assert [len(image.slices) for image in prompt.images] == [1, 3]
    ours = answer(load(folder, dtype="float32"), prompt)
    assert worst_error(vision_oracle(folder, PICTURES, **kwargs), list(prompt.token_ids), ours) < LIMIT


@pytest.mark.parametrize("case", CASES)
def test_the_names_that_transformers_holds_in_memory_load_too(checkpoint, encoded, tmp_path, case):
    held = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint(case), dtype=torch.float32).state_dict()
    folder = edited(checkpoint(case), tmp_path / "held", lambda _: {name: each.clone() for name, each in held.items()})
    ours, expected = (answer(load(each, dtype="bfloat16"), encoded(case)) for each in (folder, checkpoint(case)))
    assert ours == expected


def test_the_published_forms_of_configs_and_tensors(checkpoint, encoded, tmp_path):
    def check(case, change=lambda tensors: tensors, remove=(), **config):
        edit_json((folder := edited(checkpoint(case), tmp_path / case, change)) / "config.json", remove, **config)
        assert answer(load(folder), encoded(case)) == answer(load(checkpoint(case)), encoded(case))

    def with_inputs_first(tensors):
        return {name: each.mT.contiguous() if ".experts." in name else each for name, each in tensors.items()}

    def in_vision_model(tensors):
        names = (
            name.replace("vision_model.", "").replace("vision_tower.", "vision_tower.vision_model.") for name in tensors
        )
        return dict(zip(names, tensors.values(), strict=True))

    check("qwen3-vl-moe", with_inputs_first)
    check("gemma3", in_vision_model)
    text = json.loads((checkpoint("qwen2.5-vl") / "config.json").read_text())["text_config"]
    rope = text.pop("rope_parameters")
    old = {"rope_theta": rope["rope_theta"], "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]}}
    check("qwen2.5-vl", remove=["text_config"], **text | old)


@pytest.mark.parametrize("case", ["qwen3-vl", "qwen3.5", "gemma3", "gemma4, small", "gemma4, unified"])
def test_language_model_only_leaves_the_tower_out_and_changes_no_answer(checkpoint, case):
    whole, text = (load(checkpoint(case), language_model_only=only) for only in (False, True))
    assert generate(text, TEXT) == generate(whole, TEXT)
    assert whole.engine.encoder and not (text.engine.encoder or text.engine.scheduler.whole_image_tokens)


@pytest.mark.parametrize("case", ["qwen3-vl", "gemma3", "gemma4"])
def test_a_quantized_tower_is_left_out_with_a_notice(checkpoint, tmp_path, case):
    def in_fp8(tensors):
        name = next(name for name, each in tensors.items() if "vis" in name and ".mlp." in name and each.ndim == 2)
        return tensors | {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.ones(1)}

    model = load(folder := edited(checkpoint(case), tmp_path / "model", in_fp8))
    assert not model.engine.encoder and generate(model, TEXT) == generate(load(checkpoint(case)), TEXT)
    assert "Only text is served, without the vision tower" in described(folder).load_plan.notice


def test_a_fault_in_the_decoder_is_still_refused(checkpoint, tmp_path):
    path = shutil.copytree(checkpoint("gemma3"), tmp_path / "model") / "model.safetensors"
    tensors = safetensors.torch.load_file(path)
    safetensors.torch.save_file(
        {name: each for name, each in tensors.items() if "0.self_attn.q_norm" not in name}, path
    )
    with pytest.raises(Diagnosis, match=r"lacks the tensor 'model\.layers\.0\.self_attn\.q_norm"):
        load(path.parent)


@pytest.mark.parametrize("family", ["Qwen2_5_VL", "Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Gemma4", "Gemma4Unified"])
def test_a_config_of_defaults_means_what_it_does_in_transformers(family):
    width = getattr(transformers, f"{family}Config")().text_config.hidden_size
    given = {"text_config": {"vocab_size": 300}, "vision_config": {"out_hidden_size": width}}
    spelled_out = getattr(transformers, f"{family}Config")(**json.loads(json.dumps(given))).to_dict()
    names = {"architectures": [f"{family}ForConditionalGeneration"]}
    short, long = (describe_builtin(Config(json.loads(json.dumps(each)) | names)) for each in (given, spelled_out))
    assert short.takes_images and repr(short) == repr(long)


def test_less_memory_is_kept_for_smaller_images(checkpoint):
    def image_bytes(**settings):
        return described(checkpoint("qwen3-vl"), **settings).load_plan.footprint(RankAssignment()).image_bytes

    assert image_bytes(max_model_len=100) < image_bytes() < image_bytes(mm_processor_kwargs='{"max_pixels": 400000}')
