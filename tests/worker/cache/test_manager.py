"""What the cache holds and finds, under the scheduler. test_scheduler.py runs any traffic through both."""

import pytest

from tests.worker.engine.test_scheduler import finish, make_engine, make_sequence, plain_answer
from tokenyard.worker.cache.block_pool import BlockPool
from tokenyard.worker.cache.groups import CacheGroups

HYBRID = CacheGroups((0, 32), least_chunk=16)


def test_the_pool_touches_new_memory_last_and_evicts_the_end_of_the_oldest_prefix_first():
    pool = BlockPool(4)
    pool.release([pool.allocate()])
    blocks = [pool.allocate(), pool.allocate()]
    assert blocks == [0, 1]
    pool.publish(0, (0, b"start"))
    pool.publish(1, (0, b"end"))
    pool.release(blocks)
    assert [pool.allocate() for _ in range(3)] == [2, 3, 1]
    assert pool.match([(0, b"start"), (0, b"end")]) == [0]


def test_a_decoding_sequence_holds_only_its_window():
    engine, _ = make_engine(groups=HYBRID)
    engine.scheduler.add(sequence := make_sequence(range(200), 200))
    held = set()
    while engine.step() is not None and not sequence.finished:
        if len(sequence.tokens) > 216:
            assert len(sequence.table.held(0)) == -(-sequence.computed // 16)
            held.add(len(sequence.table.held(1)))
    assert held == {3}


@pytest.mark.parametrize(("spare", "longest_chunk"), [(0, 16), (100, 128)])
def test_a_long_prompt_takes_chunks_that_the_free_blocks_hold(spare, longest_chunk):
    engine, runner = make_engine(HYBRID.blocks_for(640) + spare, tokens=128, groups=HYBRID)
    finish(engine, sequence := make_sequence([7] * 630, 10))
    assert sequence.tokens == plain_answer([7] * 630, 640) and not engine.scheduler.preemptions
    assert max(step.counts[0] for step in runner.steps[2:]) == longest_chunk


@pytest.mark.parametrize(("shared", "cached"), [(200, 192), (100, 96), (20, 16)])
def test_blocks_that_left_the_window_still_serve_a_shorter_prefix(shared, cached):
    engine, _ = make_engine(groups=HYBRID)
    finish(engine, make_sequence(range(200), 1))
    finish(engine, later := make_sequence([*range(shared), 1], 1))
    assert later.cached_tokens == cached


@pytest.mark.parametrize(("shared", "cached"), [(320, 320), (100, 0)])
def test_a_prefix_counts_only_if_its_last_window_is_still_there(shared, cached):
    engine, _ = make_engine(HYBRID.blocks_for(336), groups=HYBRID)
    finish(engine, make_sequence(range(321), 1))
    finish(engine, later := make_sequence([*range(shared), 1], 1))
    assert later.cached_tokens == cached
