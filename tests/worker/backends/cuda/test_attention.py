import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.kernels import same_bits
from tokenyard.worker.backends.cuda import attention_work
from tokenyard.worker.backends.interface import StepLimits
from tokenyard.worker.backends.slot_table import SlotLayout
from tokenyard.worker.backends.step_arrays import flatten_step
from tokenyard.worker.engine.step import Step

# The heads' groups, the head size and the window.
LAYERS = [((0, 4), 128, 0), ((0, 1, 2), 64, 0), ((0, 3, 5), 64, 37), ((0, 2), 128, 300), ((0, 18), 64, 1)]


def exact(bench, qkv, attention, cache, batch):
    return bench.reference.attend(qkv.double(), attention, cache, batch)


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_prompts_and_single_tokens_match_the_reference(bench, layer):
    runs = [(3, 0, 1), (0, 0, 21), (1, 530, 1), (5, 200, 75), (2, 255, 1), (4, 254, 3), (6, 511, 2)]
    attention, batch = bench.attention(*layer), bench.batch(runs)
    cache = bench.cache(attention, {slot: start + count for slot, start, count in runs})
    qkv = bench.random(len(batch.slots), (attention.heads + 2 * attention.kv_heads) * attention.head_size, scale=2)
    assert batch.parts and batch.wide_items
    bench.assert_close(bench.ours.attend(qkv, attention, cache, batch), exact(bench, qkv, attention, cache, batch), 1.5)


@pytest.mark.parametrize("layer", LAYERS[:4], ids=str)
def test_a_token_has_the_same_bits_however_it_is_fed(bench, layer, monkeypatch):
    attention, first, lengths = bench.attention(*layer), 490, {0: 560, 1: 40}
    cache = bench.cache(attention, lengths)
    qkv = bench.random(560, (attention.heads + 2 * attention.kv_heads) * attention.head_size, scale=2)

    def attend(start, count, before=()):
        rows = torch.cat([qkv[at : at + n] for _, at, n in (*before, (0, start, count))])
        return bench.ours.attend(rows, attention, cache, bench.batch([*before, (0, start, count)], lengths))[-count:]

    whole = attend(first, 70)
    for start, count in [(490, 1), (511, 1), (512, 1), (559, 1), (510, 4), (507, 9), (519, 41)]:
        assert same_bits(attend(start, count, [(1, 33, 7)] * (start % 2)), whole[start - first :][:count])
    monkeypatch.setattr(attention_work, "_MOST_PARTS", 4)  # Room to split only the first token.
    assert same_bits(attend(540, 3), whole[50:53])


def test_a_token_of_nans_spoils_only_the_rows_that_see_it(bench):
    attention, batch = bench.attention((0, 2), 64, positions=30), bench.batch([(0, 0, 30)])
    cache, qkv = bench.cache(attention, {0: 30}), bench.random(30, 4 * 64)
    qkv[20, -1] = torch.nan  # One of its values.
    bench.ours.rotate_and_store(qkv, attention, cache, batch)
    assert bench.ours.attend(qkv, attention, cache, batch).isnan().all(1).tolist() == [False] * 20 + [True] * 10


@pytest.mark.parametrize("count", [1, 20])
def test_what_lies_before_the_window_is_never_read(bench, count):
    attention, batch = bench.attention((0, 2), 64, window=37), bench.batch([(0, 93, count)])
    cache, qkv = bench.cache(attention, {0: 93 + count}), bench.random(count, 4 * 64)
    before = [ops.attend(qkv, attention, cache, batch) for ops in (bench.ours, bench.reference)]
    cache.pages[batch.table[0, batch.layout.blocks :][:3].long()] = torch.nan  # Another sequence has these now.
    cache.pages[int(batch.table[0, batch.layout.blocks + 3]), :, :, :9] = torch.nan
    after = [ops.attend(qkv, attention, cache, batch) for ops in (bench.ours, bench.reference)]
    assert all(map(same_bits, before, after))


@given(st.lists(st.tuples(st.integers(0, 2000), st.sampled_from([1, 1, 2, 4, 5, 64, 65, 200])), min_size=1, max_size=9))
def test_the_items_cover_each_tokens_segments_once_and_fit_their_arrays(runs):
    starts, counts = zip(*runs, strict=True)
    arrays = flatten_step(Step([], [], [], list(range(len(runs))), starts, counts, [0] * len(runs)))
    work, covered = attention_work.plan_attention(arrays), []
    items = np.concatenate([work.narrow[1:], work.wide[1:]]).reshape(-1, 5).tolist()
    for index, (first, count, slot, position, segment) in enumerate(items):
        assert (arrays.slots[first : first + count] == slot).all() and arrays.positions[first] == position
        assert work.first_parts[first] == (index - segment if segment >= 0 else -1) and (segment >= 0) == (
            index < work.parts
        )
        for i in range(count):
            covered += itertools.product([first + i], [segment] if segment >= 0 else range((position + i) // 256 + 1))
    assert sorted(covered) == [(row, each) for row, at in enumerate(arrays.positions) for each in range(at // 256 + 1)]
    length = int(arrays.positions.max()) + 2
    sizes = attention_work.array_sizes(StepLimits(len(runs), sum(counts), SlotLayout(9, length)))
    assert len(work.narrow) <= sizes["narrow"] and len(work.wide) <= sizes["wide"]
    assert work.parts <= attention_work.most_parts(sum(counts), length)
