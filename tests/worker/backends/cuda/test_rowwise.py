import pytest
import torch

from tests.support.kernels import same_bits
from tokenyard.worker.backends.composite import Code, Packing
from tokenyard.worker.backends.reference.cache import TorchCache

RUNS = [(2, 0, 19), (0, 47, 1), (1, 14, 3)]


@pytest.mark.parametrize("width", [4, 60, 1100])
def test_embedding(bench, width):
    table, batch = bench.random(50, width), bench.batch(RUNS)
    whole = bench.ours.embed(table, batch)
    assert same_bits(whole, bench.reference.embed(table, batch))
    parts = [bench.ours.embed(table[first : first + 17].clone(), batch, first) for first in (0, 17, 34)]
    assert torch.equal(sum(parts), whole) and same_bits(parts[1], bench.reference.embed(table[17:34], batch, 17))


@pytest.mark.parametrize(("group", "width"), [(32, 96), (64, 1152)])
def test_an_embedding_in_8_bit_integers(bench, group, width):
    table, batch = bench.composite(Packing(Code.INT8, group, width), 40, width), bench.batch(RUNS)
    assert same_bits(bench.ours.embed(table, batch, 5, 1.5), bench.reference.embed(table, batch, 5, 1.5))


@pytest.mark.parametrize("shape", [(2, 4), (3, 516), (11, 1100)], ids=str)
def test_tensor_ranks_parts_are_added_in_order(bench, shape):
    parts, (ours, expected) = bench.random(*shape) * bench.random(*shape) ** 3, bench.random(2, shape[1])
    bench.ours.sum_parts(parts, ours)
    bench.reference.sum_parts(parts, expected)
    assert same_bits(ours, expected)


@pytest.mark.parametrize("width", [4, 60, 1100, 8200])
@pytest.mark.parametrize("adds", [False, True])
def test_add_and_norm(bench, width, adds):
    residual, x, weight = bench.floats(3, width), bench.random(3, width) if adds else None, bench.floats(width)
    residual[1] *= 1e-3  # Small enough for epsilon to matter.
    ours, last = residual.clone(), residual[2:].clone()
    out = bench.ours.add_norm(ours, x, weight, 1e-5)
    bench.assert_close(out, bench.reference.add_norm(residual, x, weight, 1e-5))
    assert same_bits(ours, residual)
    assert same_bits(bench.ours.add_norm(last, x[2:] if adds else None, weight, 1e-5), out[2:])


@pytest.mark.parametrize(
    ("heads", "size", "rotary", "norms"),
    [((0, 4, 8), 128, 128, False), ((0, 3), 64, 64, True), ((0, 1, 3), 80, 20, True), ((0, 1), 2, 2, False)],
)
def test_rotation_and_the_cache(bench, heads, size, rotary, norms):
    attention, batch = bench.attention(heads, size, 0, rotary, norms, positions=48), bench.batch(RUNS)
    qkv = bench.random(23, (attention.heads + 2 * attention.kv_heads) * size)
    cache = bench.random(bench.blocks({2: 19, 0: 48, 1: 17}), 2, attention.kv_heads, 16, size)
    our_qkv, our_cache = qkv.clone(), cache.clone()
    bench.ours.rotate_and_store(our_qkv, attention, TorchCache(our_cache), batch)
    bench.reference.rotate_and_store(qkv, attention, TorchCache(cache), batch)
    bench.assert_close(our_qkv, qkv)
    bench.assert_close(our_cache, cache)


def test_keys_and_values_saturate(bench):
    attention, batch = bench.attention((0, 1), 64, rotary_size=2), bench.batch([(0, 0, 1)])
    largest = torch.finfo(bench.element).max
    qkv, cache = bench.random(1, 3 * 64).fill_(largest), bench.random(1, 2, 1, 16, 64)
    qkv[0, -1] = -torch.inf
    bench.ours.rotate_and_store(qkv, attention, TorchCache(cache), batch)
    assert cache.isfinite().all() and cache[0, 1, 0, 0, -1] == -largest


def test_an_fp8_cache_rounds_as_torch_does(bench):
    """Every element, as keys and as values."""
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(bench.element).view(16, 4096).to(bench.gpu.place)
    attention, batch = bench.attention((0, 1), 4096, rotary_size=2, positions=16), bench.batch([(0, 0, 16)])
    cache = bench.cache(attention, {0: 16}, is_fp8=True)
    bench.ours.rotate_and_store(every.repeat(1, 3), attention, cache, batch)
    expected = every.float().nan_to_num(448).clamp(-448, 448).to(cache.pages.dtype).float()
    assert torch.equal(cache.pages[0, 1, 0].float().where(~every.isnan(), 448), expected)


@pytest.mark.parametrize("width", [1, 301])
def test_scaling_gives_the_references_bits(bench, width):
    for x in (bench.random(3, width), bench.floats(3, width)):
        ours = x.clone()
        bench.ours.scale(ours, 0.22)
        bench.reference.scale(x, 0.22)
        assert torch.equal(ours, x)
