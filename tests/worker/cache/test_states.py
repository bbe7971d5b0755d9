"""Where a recurrent state's snapshots are taken, and what a state costs."""

import json

import pytest

from tests.support import families
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import load, make_sequence, random_tokens, run
from tests.worker.engine import test_scheduler as toy
from tokenyard.common.lifecycle.reporter import Reporter
from tokenyard.common.settings.parallel import ParallelSettings
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.worker.cache.groups import CacheGroups
from tokenyard.worker.startup.hardware import imagine_hardware
from tokenyard.worker.startup.preflight import preflight

STEM = random_tokens(200, below=toy.VOCABULARY)


def hybrid(blocks=200, **options):
    return toy.make_engine(blocks, groups=CacheGroups(state_blocks=3), **{"tokens": 512} | options)[0]


def ask(engine, *prompts, tokens=1):
    toy.finish(engine, *(sequences := [toy.make_sequence(prompt, tokens) for prompt in prompts]))
    return sequences


def cached(engine, *prompts):
    return [each.cached_tokens for each in ask(engine, *prompts)]


@pytest.mark.parametrize("depth", [1, 2])
def test_the_next_turn_goes_on_from_the_answer_or_from_just_before_the_prompts_end(depth):
    engine = hybrid(depth=depth)
    (first,) = ask(engine, STEM[:70], tokens=50)
    assert cached(engine, [*first.tokens, 1, 2]) == [112]
    assert cached(engine, STEM[:66] + [9] * 30) == [48]


def test_an_answer_keeps_one_snapshot_however_long_it_is():
    ask(engine := hybrid(), STEM[:20], tokens=150)
    assert sum(group == 1 for group, _ in engine.scheduler.cache.pool.cached_keys()) == 1


@pytest.mark.parametrize("at_once", [False, True])
def test_the_second_prompt_leaves_a_snapshot_where_it_parts_from_the_first(at_once):
    engine, prompts = hybrid(), [STEM[:100] + [token] * 60 for token in range(4)]
    assert (cached(engine, *prompts) if at_once else [cached(engine, each)[0] for each in prompts]) == [0, 0, 96, 96]


def test_a_requests_choices_compute_their_prompt_once():
    assert cached(hybrid(), *[STEM] * 4) == [0, 192, 192, 192]


def test_with_no_room_for_a_copy_a_sequence_takes_the_snapshot_itself():
    ask(engine := hybrid(blocks=10), STEM[:60])
    assert cached(engine, STEM[:110]) == [48]


def test_a_state_that_a_draft_may_have_spoiled_is_computed_again():
    engine, sequence = hybrid(), toy.make_sequence(STEM[:30], 9)
    engine.scheduler.add(sequence)
    launch = engine._runner.launch
    engine._runner.launch = lambda step: (
        (launch(step), lambda: toy.StepResult([-1] * 3, None))[1] if step.samples == [3] else launch(step)
    )
    while engine.busy:
        engine.step()
        sequence.draft = [1, 1] * (len(sequence.tokens) == 33)
    assert sequence.tokens == toy.plain_answer(STEM[:30], 39) and engine.scheduler.preemptions == 1


def test_max_num_seqs_is_lowered_to_the_states_that_fit(tmp_path):
    family, config = families.CASES["qwen3.5"]
    reports, folder = [], write_checkpoint(tmp_path, family, **config)
    per_sequence = 16 + load(folder).engine.scheduler.cache.groups.state_blocks
    model = load(folder, Reporter(reports.append), num_gpu_blocks_override=4 * per_sequence - 1, max_model_len=256)
    assert model.engine.scheduler.max_sequences == 3
    assert any("--max-num-seqs is 3, not 256" in report.notice for report in reports)
    answers = run(model, [make_sequence(model, STEM[:length], 3) for length in range(1, 9)])
    assert {answer.finish_reason for answer in answers} == {"length"}


def test_check_counts_the_state_of_qwen3_5_27b(tmp_path):
    """48 layers of 48 heads of 128 by 128 floats are 144 MiB, and their convolutions' inputs 5.6."""
    config = {"architectures": ["Qwen3_5ForCausalLM"], "hidden_size": 5120, "intermediate_size": 17408}
    config |= {"num_hidden_layers": 64, "num_attention_heads": 24, "linear_num_value_heads": 48}
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings, gpu = WorkerSettings(load_format="dummy"), imagine_hardware([80 << 30], "a GPU", 1)
    estimate = preflight(str(tmp_path), settings, ParallelSettings(), Reporter(print), gpu).estimate
    assert 149.6 < estimate.state_bytes / 2**20 < 152
    assert 0 < estimate.sequences * estimate.state_bytes < estimate.ranks[0].cache_bytes
    assert f"--max-num-seqs is {estimate.sequences}, not 256" in estimate.notice
