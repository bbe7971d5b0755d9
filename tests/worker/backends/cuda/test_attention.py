from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.kernels import SPLITTING, Bench, same_bits
from tokenyard.worker.backends.cuda import attention_work
from tokenyard.worker.backends.cuda.attention_work import HEADER_WORDS, ITEM_WORDS, Appetite, Appetites
from tokenyard.worker.backends.cuda.programs import SEGMENT, SPAN
from tokenyard.worker.backends.dtypes import BFLOAT16
from tokenyard.worker.backends.interface import StepLimits
from tokenyard.worker.backends.reference.cache import TorchCache
from tokenyard.worker.backends.slot_table import SlotLayout
from tokenyard.worker.backends.step_arrays import flatten_step
from tokenyard.worker.engine.step import Step

# The heads' groups, the head size and the window.
LAYERS = [((0, 4), 128, 0), ((0, 1, 2), 64, 0), ((0, 3, 5), 64, 37), ((0, 2), 128, 300), ((0, 18), 64, 1)]
WHOLE, BY_SPANS = Appetites(Appetite(4, 0), Appetite(50, 0)), Appetites(Appetite(4, 1), Appetite(50, 1))


def exact(bench, qkv, attention, cache, batch):
    return bench.reference.attend(qkv.double(), attention, cache, batch)


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_prompts_and_single_tokens_match_the_reference(bench, layer):
    runs = [(3, 0, 1), (0, 0, 21), (1, 530, 1), (5, 200, 75), (2, 255, 1), (4, 254, 3), (6, 511, 2)]
    attention, batch = bench.attention(*layer), bench.batch(runs)
    cache = bench.cache(attention, {slot: start + count for slot, start, count in runs})
    qkv = bench.random(len(batch.slots), (attention.heads + 2 * attention.kv_heads) * attention.head_size, scale=2)
    assert all(each is not None for each in batch.attention)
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
    monkeypatch.setattr(attention_work, "_MOST_PARTS", 0)
    assert same_bits(attend(540, 3), whole[50:53]) and same_bits(attend(first, 70), whole)


@pytest.mark.parametrize("window", [0, SPAN + 100])
@pytest.mark.parametrize("count", [3, 9])
def test_a_long_context_has_the_same_bits_whole_by_spans_and_by_segments(bench, window, count):
    """The tokens lie on both sides of a span's end."""
    attention, runs = bench.attention((0, 2), 64, window), [(0, 2 * SPAN - 1, count)]
    cache, qkv = bench.cache(attention, {0: 2 * SPAN - 1 + count}), bench.random(count, 4 * 64, scale=2)
    batches = [bench.batch(runs, appetites=each) for each in (WHOLE, BY_SPANS, SPLITTING)]
    assert [batch.attention.parts // count for batch in batches] == [0, 3, 2 * SPAN // SEGMENT + 1]
    whole, *split = (bench.ours.attend(qkv, attention, cache, batch) for batch in batches)
    bench.assert_close(whole, exact(bench, qkv, attention, cache, batches[0]), 1.5)
    assert all(same_bits(whole, each) for each in split)


@pytest.mark.parametrize(
    ("size", "latent", "is_fp8"),
    [(96, 0, False), (256, 0, False), (512, 0, False), (576, 512, False), (64, 0, True), (144, 128, True)],
)
def test_other_widths_latents_sinks_and_an_fp8_cache_however_a_step_is_cut(gpu, size, latent, is_fp8):
    bench, length, starts = Bench(gpu, BFLOAT16), 272, (0, 1, 3) if size == 64 else (0, 3)
    scales = bench.floats(1 if latent else 4).abs().repeat(2 if latent else 1) + 0.5 if is_fp8 else None
    attention = replace(
        bench.attention(starts, size), latent_size=latent, sinks=bench.floats(3) + 5, cache_scales=scales
    )
    cache, queries, runs = (
        bench.cache(attention, {0: length}, is_fp8),
        bench.random(12, 3 * size),
        [(0, length - 12, 12)],
    )
    batches = [bench.batch(runs, appetites=each) for each in (WHOLE, SPLITTING, Appetites(Appetite(12, 100)))]
    first, *others = (bench.ours.attend(queries, attention, cache, batch) for batch in batches)
    bench.assert_close(first, exact(bench, queries, attention, cache, batches[0]), 1.5)
    assert all(same_bits(first, other) for other in others)


@pytest.mark.parametrize(
    ("layer", "rotary_size", "norms"), [(LAYERS[0], 128, False), (LAYERS[2], 20, True), (LAYERS[4], 0, True)], ids=str
)
def test_rotating_within_attention_gives_the_bits_of_two_launches(bench, layer, rotary_size, norms):
    runs = [(0, 0, 1), (1, 254, 4), (2, 530, 1), (3, 15, 2)]
    attention, batch = bench.attention(*layer, rotary_size, norms, positions=531), bench.batch(runs)
    cache = bench.cache(attention, {slot: start + count for slot, start, count in runs})
    qkv, fused_cache = (
        bench.random(8, (attention.heads + 2 * attention.kv_heads) * layer[1]),
        TorchCache(cache.pages.clone()),
    )
    fused = bench.ours.store_and_attend(qkv.clone(), attention, fused_cache, batch)
    bench.ours.rotate_and_store(qkv, attention, cache, batch)
    assert batch.attention.wide is None and same_bits(fused_cache.pages, cache.pages)
    assert same_bits(fused, bench.ours.attend(qkv, attention, cache, batch))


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


RUNS = st.lists(
    st.tuples(st.integers(0, 2000) | st.integers(0, 200_000), st.sampled_from([1, 1, 2, 4, 5, 64, 65, 200])),
    min_size=1,
    max_size=9,
)


@given(RUNS, st.sampled_from([WHOLE, BY_SPANS, SPLITTING]))
def test_the_items_cover_each_tokens_keys_once_and_fit_their_arrays(runs, appetites):
    starts, counts = zip(*runs, strict=True)
    arrays = flatten_step(Step([], [], [], list(range(len(runs))), starts, counts, [0] * len(runs)))
    work, length = attention_work.plan_attention(arrays, appetites), int(arrays.positions.max()) + 2
    narrow, wide, merges = (words[HEADER_WORDS:].reshape(-1, ITEM_WORDS).tolist() for words in work[:-1])
    reached = np.zeros(len(arrays.slots), int)
    for items, words in ((narrow, work.narrow), (wide, work.wide)):
        assert list(words[:HEADER_WORDS]) == [len(items), max((item[1] for item in items), default=0)]
        parts = []
        for first, count, slot, position, part_keys, part, first_part in items:
            rows = slice(first, first + count)
            assert (arrays.slots[rows] == slot).all() and arrays.positions[first] == position
            assert (reached[rows] == part * part_keys).all()
            reached[rows] += part_keys or length
            parts += range(first_part + part * count, first_part + (part + 1) * count) if part_keys else ()
        assert sorted(parts) == list(range(len(parts))) and len(parts) <= work.parts
    assert (reached > arrays.positions).all()
    assert sorted(item[0] for item in merges) == sorted({item[0] for item in wide if item[4]})
    sizes = attention_work.array_sizes(StepLimits(len(runs), sum(counts), SlotLayout(9, length)))
    assert all(len(getattr(work, name)) <= size for name, size in sizes.items())
    assert work.parts <= attention_work.most_parts(sum(counts), length)
