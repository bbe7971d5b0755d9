"""The scheduler and the cache, under a runner whose "keys and values" show any misuse of a block."""

import itertools
import random

import pytest

from tokenyard.protocol.common_pb2 import Sampling
from tokenyard.worker.cache.copies import DROPPED
from tokenyard.worker.cache.groups import CacheGroups
from tokenyard.worker.cache.manager import CacheManager
from tokenyard.worker.cache.spec import BLOCK_SIZE
from tokenyard.worker.engine.engine import Engine
from tokenyard.worker.engine.scheduler import Scheduler
from tokenyard.worker.engine.sequence import Sequence
from tokenyard.worker.engine.step import StepResult

VOCABULARY, STOP, MAX_LENGTH, PLAIN = 40, 0, 96, CacheGroups()


def next_token(tokens):
    return hash(tuple(tokens)) % VOCABULARY


def plain_answer(prompt, max_length, stop_ids=()):
    tokens = list(prompt)
    while len(tokens) < max_length and not (len(tokens) > len(prompt) and tokens[-1] in stop_ids):
        tokens.append(next_token(tokens))
    return tokens


class CheckingRunner:
    """Each place in the cache holds the group and the whole prefix that was computed into it."""

    def __init__(self, depth, max_sequences, max_tokens, piped=False, windows=(0,), state_blocks=0):
        self.piped, self.windows, self.state_blocks = piped, windows, state_blocks
        self.depth, self.max_sequences, self.max_tokens = depth, max_sequences, max_tokens
        self.tokens, self.blocks, self.cache, self.steps = {}, {}, {}, []
        self.host, self.parcels = {}, {}

    def copy(self, copies):
        def read(block):
            return self.host[~block] if block < 0 else [self.cache.get((block, at)) for at in range(BLOCK_SIZE)]

        assert not copies.saves.keys() & copies.loads.keys()
        self.parcels |= {ticket: list(map(read, blocks)) for ticket, blocks in copies.lent}
        self.host |= {slot: read(block) for slot, block in copies.saves.items()}
        arrivals = [(block, self.host[slot]) for slot, block in copies.loads.items()]
        arrivals += [each for ticket, own in copies.received for each in zip(own, self.parcels[ticket], strict=True)]
        self.cache |= {(block, at): each for block, own in arrivals if block != DROPPED for at, each in enumerate(own)}

    def launch(self, step):
        self.steps.append(step)
        if step.copies:
            self.copy(step.copies)
            if not step.slots:
                return lambda: StepResult([], None)
        assert min(step.counts) > 0 and sum(step.counts) <= self.max_tokens
        assert len(set(step.slots)) == len(step.slots) and sum(step.samples) <= self.max_sequences
        for admission in step.admissions:
            self.tokens[admission.slot], self.blocks[admission.slot] = [], {}
        for slot, start, values in step.new_tokens:
            assert start <= len(self.tokens[slot])
            self.tokens[slot][start : start + len(values)] = values
        written = [(each.slot, each.group, each.start + i) for each in step.new_blocks for i in range(len(each.values))]
        assert len(set(written)) == len(written)
        for slot, start, values, group in step.new_blocks:
            self.blocks[slot] |= {(group, index): block for index, block in enumerate(values, start)}
        rows = list(zip(step.slots, step.starts, step.counts, step.samples, strict=True))
        for slot, start, count, _ in random.Random(len(self.steps)).sample(rows, len(rows) * bool(self.state_blocks)):
            self.advance_state(slot, start, start + count)
        for slot, start, count, _ in rows:
            for group, position in itertools.product(range(len(self.windows)), range(start, start + count)):
                self.cache[self.place(slot, group, position)] = group, self.tokens[slot][: position + 1]
        sampled = []
        for slot, start, count, samples in rows:
            end, tokens = start + count, self.tokens[slot]
            for group, window in enumerate(self.windows):
                for position in range(max(start + 1 - window, 0) if window else 0, end):
                    assert self.cache[self.place(slot, group, position)] == (group, tokens[: position + 1])
            chosen = [next_token(tokens[:length]) for length in range(end - samples + 1, end + 1)]
            if not self.piped:
                tokens[end - samples + 1 : end + 1] = chosen
            sampled += chosen
        return lambda: StepResult(sampled, None)

    def advance_state(self, slot, start, end):
        """As the kernels do, which take a step's sequences in no set order. A state fills its blocks."""
        table, size = self.blocks[slot], self.state_blocks
        resumed_at, commit_at, snapshot_at = (table[1, column] for column in range(3))

        def places(which):
            return [((table[1, 3 + which * size + part], i), part) for part in range(size) for i in range(BLOCK_SIZE)]

        for place, part in places(0 if start == resumed_at else 1) if start else ():
            assert self.cache[place] == ("state", part, self.tokens[slot][:start])
        stores = [(2, snapshot_at)] * (max(start, 1) <= snapshot_at < end)
        for which, length in [*stores, (1, commit_at if start < commit_at < end else end)]:
            self.cache |= {place: ("state", part, self.tokens[slot][:length]) for place, part in places(which)}

    def place(self, slot, group, position):
        return self.blocks[slot][group, position // BLOCK_SIZE], position % BLOCK_SIZE


def make_engine(blocks=64, sequences=4, tokens=32, depth=1, caching=True, stages=1, parity=0, groups=PLAIN, tier=()):
    runner = CheckingRunner(max(depth, stages), sequences, tokens, stages > 1, groups.windows, groups.state_blocks)
    cache = CacheManager(blocks, groups, caching, *tier)
    return Engine(Scheduler(cache, sequences, tokens, stages, 0, parity), runner), runner


def make_sequence(prompt, max_tokens, stop_ids=()):
    return Sequence(
        [], list(prompt), len(prompt), len(prompt) + max_tokens, Sampling(), VOCABULARY, frozenset(stop_ids)
    )


def finish(engine, *sequences):
    for sequence in sequences:
        engine.scheduler.add(sequence)
    while engine.busy:
        engine.step()


def trade_blocks(cache, rng, loans):
    """The cache lends to itself, and gets each parcel back later, when it may have evicted those blocks."""
    if rng.random() < 0.1 and (keys := [*cache.pool.cached_keys(), *cache.host_pool.cached_keys()]):
        keys, ticket = rng.sample(keys, min(len(keys), 6)), rng.randbytes(8)
        loans.append((ticket, keys, cache.exchange.lend(ticket, keys)))
    if rng.random() < 0.05 and loans and loans[0][2].done():
        ticket, keys, lent = loans.pop(0)
        if lent.result():
            cache.exchange.receive(ticket, keys[: lent.result()])


def run_random_traffic(seed, windows, state_blocks=0, copies=False):
    rng, loans = random.Random(seed), []
    groups = CacheGroups(windows, least_chunk=rng.choice([1, 7, 40]), state_blocks=state_blocks)
    engine, _ = make_engine(
        blocks=groups.blocks_for(MAX_LENGTH) + rng.choice([0, 1, 4, 34]),
        groups=groups,
        sequences=rng.choice([1, 2, 5, 8]),
        tokens=rng.choice([1, 3, 16, 50, 200]),
        depth=rng.choice([1, 2, 3]),
        caching=rng.random() < 0.8,
        stages=rng.choice([1, 1, 2, 7]),
        parity=rng.choice([0, 4, 40]),
        tier=(rng.choice([0, 1, 4, 9, 99, 99]), rng.choice([1, 1, 2, 50])) if copies else (),
    )
    scheduler, stems = engine.scheduler, [rng.choices(range(VOCABULARY), k=60) for _ in range(2)]
    expected, cancelled, mirror = {}, set(), set()
    priorities, salts = rng.choice([[0], [-1, 0, 0, 5]]), rng.choice([[b""], [b"", b"salt"]])
    for turn in range(5000):
        if len(expected) < 12 and rng.random() < 0.3:
            prompt = rng.choice(stems)[: rng.randint(1, 60)] + rng.choices(range(VOCABULARY), k=rng.choice([0, 0, 5]))
            sequence = make_sequence(prompt, rng.randint(1, MAX_LENGTH - len(prompt)), rng.choice([(), (STOP,)]))
            expected[sequence] = plain_answer(prompt, sequence.max_length, sequence.stop_ids)
            sequence.priority, sequence.cache_salt = rng.choice(priorities), rng.choice(salts)
            is_suspect = len(priorities) > 1 and len(scheduler.isolated) < 3 and rng.random() < 0.2
            (scheduler.isolate if is_suspect else scheduler.add)(sequence)
        for passed in [each for each in scheduler.isolated if len(each.key) > 3]:
            scheduler.end_isolation(passed)
        live = [*scheduler.running, *scheduler.waiting]
        if live and rng.random() < 0.01:
            cancelled.add(victim := rng.choice(live))
            scheduler.finish(victim)
        for sequence in scheduler.running:
            if rng.random() < 0.2:
                truth = expected[sequence][len(sequence.tokens) :][:4]
                sequence.draft = [token if rng.random() < 0.7 else 1 for token in truth]
        if copies:
            trade_blocks(scheduler.cache, rng, loans)
        for output in engine.step():
            output.sequence.key.extend(output.tokens)
            assert bool(output.finish_reason) == (output.sequence.tokens == expected[output.sequence])
        scheduler.cache.check_integrity(scheduler.running)
        for line in (scheduler.running, scheduler.waiting):
            assert [each.priority for each in line] == sorted(each.priority for each in line)
        if rng.random() < 0.3:  # As a router follows the cache.
            for digest, is_cached in scheduler.cache.take_changes().items():
                assert copies or is_cached != (digest in mirror)
                (mirror.add if is_cached else mirror.discard)(digest)
            assert mirror == set(scheduler.cache.cached_hashes())
        if turn > 10 and len(expected) == 12 and not engine.busy:
            break
    assert not engine.busy and scheduler.cache.pool.available == scheduler.cache.pool.size
    for sequence, tokens in expected.items():
        answer = tokens[sequence.prompt_length :]
        assert sequence.key == (answer[: len(sequence.key)] if sequence in cancelled else answer)
    counts = scheduler.preemptions, sum(sequence.cached_tokens or 0 for sequence in expected), len(cancelled)
    tier = scheduler.cache.tier
    return (
        (*counts, tier.restored_blocks if tier else 0, scheduler.cache.exchange.received_blocks) if copies else counts
    )


@pytest.mark.parametrize(
    ("first_seed", "windows"),
    list(enumerate([(0,), (0,), (0,), (0,), (1,), (16,), (17,), (0, 15), (0, 5, 5), (0, 0, 3, 33)])),
    ids=str,
)
def test_any_traffic_gets_the_plain_answers_and_leaks_no_block(first_seed, windows):
    totals = [run_random_traffic(50 * first_seed + seed, windows) for seed in range(50)]
    assert all(map(sum, zip(*totals, strict=True))), "the traffic must preempt, hit the cache and cancel"


@pytest.mark.parametrize("state_blocks", [1, 3])
def test_so_does_any_traffic_with_a_recurrent_state(state_blocks):
    totals = [run_random_traffic(100 * state_blocks + seed, (0,), state_blocks) for seed in range(50)]
    assert all(sum(column) > 20 for column in zip(*totals, strict=True))


@pytest.mark.parametrize(
    ("windows", "state_blocks"), [((0,), 0), ((17,), 0), ((0, 5, 33), 0), ((0,), 1), ((0,), 3)], ids=str
)
def test_so_does_any_traffic_with_a_host_tier_and_blocks_from_other_workers(windows, state_blocks):
    totals = [run_random_traffic(seed, windows, state_blocks, copies=True) for seed in range(25)]
    assert all(sum(column) > 20 for column in zip(*totals, strict=True))


def test_a_long_prefix_comes_back_over_several_steps_while_others_run_and_pass_it():
    (engine, runner), prompt = make_engine(blocks=24, tokens=400, tier=(99, 2)), list(range(40)) * 7
    finish(engine, make_sequence(prompt, 1))
    finish(engine, make_sequence([7] * 370, 1))
    engine.scheduler.add(running := make_sequence([1], 30))
    engine.step()
    runner.steps.clear()
    finish(engine, again := make_sequence(prompt, 1), short := make_sequence([2], 1))
    assert again.cached_tokens == 272 and running.finished and short.finished
    loads = [len(step.copies.loads) for step in runner.steps if step.copies]
    assert max(loads) == 2 and sum(loads) == 17 and runner.steps[0].admissions[0].prompt_length == 1
    assert all(0 in step.slots for step in runner.steps[:29])


def test_a_steady_flow_of_short_prompts_does_not_starve_one_that_needs_room():
    engine, _ = make_engine(blocks=40, sequences=8, tokens=400, tier=(99, 2))
    finish(engine, *(make_sequence([token] * 320, 1) for token in (7, 8)))
    engine.scheduler.add(make_sequence([1], 30))
    engine.scheduler.add(long := make_sequence([9] * 320, 1))
    for token in range(10, 22):
        engine.scheduler.add(make_sequence([token] * 32, 1))
        engine.step()
    assert long.finished


def test_no_step_saves_all_that_a_long_prompt_evicts():
    engine, runner = make_engine(blocks=24, tokens=400, tier=(99, 2))
    finish(engine, make_sequence([7] * 370, 1))
    finish(engine, make_sequence([1], 14), make_sequence([8] * 340, 1))
    saves = [len(step.copies.saves) for step in runner.steps if step.copies]
    assert max(saves) == 2 and sum(saves) == 22


@pytest.mark.parametrize(("count", "sizes"), [(12, {4}), (7, {2, 3}), (4, {1, 2}), (3, {1})])
def test_a_pipeline_keeps_a_step_in_flight_for_each_stage_with_an_even_share_of_the_sequences(count, sizes):
    engine, runner = make_engine(sequences=16, stages=3)
    for index in range(count):
        engine.scheduler.add(make_sequence([index], 30))
    for turn in range(20):
        engine.step()
        assert len(runner.steps) == turn + 3
    assert {len(step.slots) for step in runner.steps} == sizes


def test_a_long_prompt_is_chunked_without_stalling_a_running_answer():
    engine, runner = make_engine(tokens=16)
    engine.scheduler.add(make_sequence([1], 10))
    engine.step()
    finish(engine, make_sequence(range(40), 1))
    assert [step.counts for step in runner.steps[1:5]] == [[1, 15], [1, 15], [1, 10], [1]]
    assert [step.samples for step in runner.steps[1:4]] == [[1, 0], [1, 0], [1, 1]]


@pytest.mark.parametrize(("length", "cached"), [(15, 0), (16, 0), (17, 16), (32, 16), (33, 32)])
def test_a_repeated_prompt_reuses_its_full_blocks_but_always_feeds_its_last_token(length, cached):
    engine, runner = make_engine(tokens=64)
    finish(engine, make_sequence(range(length), 1))
    finish(engine, again := make_sequence(range(length), 1))
    assert (again.cached_tokens, runner.steps[-1].counts) == (cached, [length - cached])


def test_a_follow_up_reuses_the_answer_too():
    engine, _ = make_engine()
    finish(engine, first := make_sequence([3, 4], 47))
    finish(engine, second := make_sequence([*first.tokens, 5], 1))
    assert second.cached_tokens == 48


def test_equal_blocks_after_different_starts_are_not_shared():
    engine, _ = make_engine()
    finish(engine, make_sequence([1] * 16 + [2] * 17, 1), make_sequence([3] * 17, 1))
    finish(engine, mixed := make_sequence([3] * 16 + [2] * 17, 1))
    assert mixed.cached_tokens == 16


def test_only_equal_salts_share_blocks():
    engine, _ = make_engine()
    sequences = [make_sequence(range(20), 1) for _ in range(4)]
    for sequence, salt in zip(sequences, [b"", b"ours", b"theirs", b"ours"], strict=True):
        sequence.cache_salt = salt
        finish(engine, sequence)
    assert [sequence.cached_tokens for sequence in sequences] == [0, 0, 0, 16]


@pytest.mark.parametrize("limits", [{"sequences": 2}, {"blocks": 4}], ids=["slots", "blocks"])
@pytest.mark.parametrize(("priority", "running"), [(-1, [2, 0]), (0, [0, 1]), (1, [0, 1])])
def test_only_a_more_urgent_sequence_takes_the_place_of_the_youngest(limits, priority, running):
    engine, _ = make_engine(**limits)
    sequences = [make_sequence([index] * 17, 9) for index in range(3)]
    sequences[2].priority = priority
    for sequence in sequences:
        engine.scheduler.add(sequence)
        engine.step()
    assert engine.scheduler.running == [sequences[index] for index in running]


def test_nothing_runs_beside_an_isolated_sequence():
    engine, _ = make_engine()
    engine.scheduler.add(early := make_sequence([1], 20))
    engine.step()
    engine.scheduler.isolate(suspect := make_sequence([2], 20))
    engine.scheduler.add(late := make_sequence([3], 20))
    assert [output.sequence for _ in range(3) for output in engine.step()] == [suspect] * 3
    engine.scheduler.end_isolation(suspect)
    assert {output.sequence for output in engine.step()} == {early, suspect, late}


def test_a_correct_draft_yields_several_tokens_in_one_step():
    engine, _ = make_engine()
    engine.scheduler.add(sequence := make_sequence([7], 9))
    engine.step()
    truth = plain_answer([7], 10)
    sequence.draft = [*truth[2:4], truth[4] + 1]
    assert engine.step()[0].tokens == truth[2:5]


@pytest.mark.parametrize(
    ("length", "priority", "overtakes"), [(5, 0, True), (40, -1, True), (40, 0, False), (5, 1, False)]
)
def test_a_short_or_urgent_prompt_does_not_wait_for_all_of_a_long_one(length, priority, overtakes):
    engine, _ = make_engine()
    long, later = make_sequence([1] * 320, 1), make_sequence([2] * length, 1)
    later.priority = priority
    engine.scheduler.add(long)
    engine.step()
    engine.scheduler.add(later)
    for _ in range(5):
        engine.step()
    assert (later.finished, long.finished) == (overtakes, False)


@pytest.mark.parametrize("is_alone", [True, False])
def test_a_long_prompts_chunks_shrink_with_depth_and_sooner_while_another_is_answered(is_alone):
    engine, runner = make_engine(parity=64)
    if not is_alone:
        engine.scheduler.add(make_sequence([2], 200))
        engine.step()
    finish(engine, make_sequence([1] * 600, 1))
    chunks = [(start, count) for step in runner.steps for start, count in zip(step.starts, step.counts, strict=True)]
    deep = [count for start, count in chunks if start >= 192]
    assert max(deep) == (32 if is_alone else 8)
    assert max(count for start, count in chunks if start >= 448) <= 16


def test_a_long_prompts_choices_compute_it_once_while_short_ones_overtake_it():
    engine, runner = make_engine(sequences=8, parity=64)
    engine.scheduler.add(first := make_sequence([1] * 257, 1))
    engine.step()
    finish(engine, short := make_sequence([2] * 3, 20), *(make_sequence([1] * 257, 1) for _ in range(3)))
    assert first.finished and short.finished
    assert sum(sum(step.counts) for step in runner.steps) == 257 + 3 + 22


@pytest.mark.parametrize(("decoding", "priority", "has_flow"), [(30, -1, False), (32, -1, False), (0, 0, True)])
def test_a_long_prompt_keeps_half_of_each_step_from_those_behind_it(decoding, priority, has_flow):
    engine, _ = make_engine(blocks=2000, sequences=64)
    for _ in range(decoding):
        engine.scheduler.add(make_sequence([2], 200))
    engine.step()
    long = make_sequence([1] * 640, 1)
    long.priority = priority
    engine.scheduler.add(long)
    for _ in range(640 // 16):
        engine.step()
        if has_flow:
            engine.scheduler.add(make_sequence([3], 200))
    assert long.finished
