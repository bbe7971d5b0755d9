import pytest
import torch

from tests.support.kernels import in_the_kernels_order, same_bits
from tokenyard.worker.backends.composite import Code, Packing
from tokenyard.worker.backends.cuda import tuning
from tokenyard.worker.backends.cuda.linears import CUBLAS, TUNED_ROWS, Operands, Product
from tokenyard.worker.backends.cuda.programs import TILES, WeightFormat

# Rows, outputs and inputs: less than a tile, not a multiple of any, more slices than stages, and two bands of tiles.
SHAPES = [(1, 1, 8), (3, 301, 72), (17, 20, 1288), (131, 38, 200), (150, 260, 64)]
MODES = ["plain", "bias", "gated", "gated with bias", "logits"]


def make(bench, rows, outputs, inputs, mode):
    height = 2 * outputs if "gated" in mode else outputs
    bias = bench.floats(height) if "bias" in mode else None
    product = Product(bench.random(height, inputs, scale=inputs**-0.5), bias, "gated" in mode, mode == "logits")
    if mode == "int4":
        product = Product.of(
            *bench.composite(Packing(Code.INT4, 32, inputs), height, inputs).submatrices[0], None, False
        )
    return product, bench.random(rows, inputs)


def exact(product, x):
    y = x.double() @ product.weights.double().T + (0 if product.bias is None else product.bias)
    return torch.nn.functional.silu(y[:, : product.outputs]) * y[:, product.outputs :] if product.gated else y


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_tile_gives_the_product_and_the_same_bits(bench, shape, mode):
    product, x = make(bench, *shape, mode)
    first, *others = (bench.multiply(tile, product, x) for tile in bench.linears.tiles(WeightFormat()))
    bench.assert_close(first, exact(product, x), 0.02 if mode == "logits" else 3 if product.gated else 0.6)
    assert others and all(same_bits(first, other) for other in others)


@pytest.mark.parametrize("mode", ["bias", "gated"])
def test_a_row_has_the_same_bits_in_any_batch(bench, mode):
    product, x = make(bench, 140, 44, 328, mode)
    op = bench.ours.gated_linear if product.gated else bench.ours.linear
    whole = op(x, product.weights, product.bias)
    x[0] = torch.nan
    for rows in (slice(139, 140), slice(5, 21), slice(7, 40), slice(1, 100)):
        assert same_bits(op(x[rows], product.weights, product.bias), whole[rows])
    assert same_bits(op(x, product.weights, product.bias)[1:], whole[1:])


def test_logits_are_of_the_rows_that_sample(bench):
    batch = bench.batch([(0, 0, 20), (1, 4, 1), (2, 0, 3)])
    product, x = make(bench, 24, 50, 40, "logits")
    bench.assert_close(bench.ours.logits(x, product.weights, batch), exact(product, x[[19, 20, 23]]), 0.02)


@pytest.mark.parametrize("mode", MODES)
def test_cublas_gives_the_product_too(bench, mode):
    product, x = make(bench, 9, 1100, 72, mode)
    picked = torch.tensor([8, 2], dtype=torch.int32, device=x.device) if mode == "logits" else None
    expected = exact(product, x if picked is None else x[picked])
    bench.assert_close(bench.multiply(CUBLAS, product, x, picked), expected, 3)


@pytest.fixture
def tuned(emulator, bench, monkeypatch):
    """Tunes a product against a stand-in for cuBLAS, which is always the fastest. Returns who gets each size."""
    monkeypatch.setattr(tuning, "FEWEST_COMPARED", 1)
    emulator.seconds = lambda works: list(range(len(works), 0, -1))
    bench = type(bench)(emulator, bench.ours.dtype)

    def tuned(mode, stand_in, reproducible=True):
        emulator.multiply, linears = stand_in, bench.linears
        product, x = make(bench, 100, 24, 64, mode)
        linears.tuned[product.kind] = tuning.tune(linears, [product], len(x), reproducible)
        return product, x, [rows for rows in range(1, 101) if linears.choose(product, rows) is CUBLAS]

    tuned.bench = bench
    return tuned


@pytest.mark.parametrize("mode", [*MODES, "int4"])
def test_a_cublas_that_agrees_gets_the_sizes_that_were_compared(tuned, mode):
    product, x, sizes = tuned(mode, in_the_kernels_order)
    linears = tuned.bench.linears
    assert sizes == [64, 80, 96, 100]
    large, small = (linears.multiply(product, Operands(x[:n], linears.new_output(product, n))) for n in (96, 95))
    assert same_bits(large[:95], small)


@pytest.mark.parametrize("mode", ["plain", "logits", "int4"])
@pytest.mark.parametrize(("wrong_at", "left"), [([80], [64, 96, 100]), (range(101), [])], ids=["one size", "all"])
def test_a_cublas_that_differs_in_a_single_bit_is_refused(tuned, mode, wrong_at, left):
    def off_by_a_bit(x, matrix, out):
        in_the_kernels_order(x, matrix, out).view(torch.uint8)[-1, 0] ^= len(x) in wrong_at
        return out

    assert tuned(mode, off_by_a_bit)[2] == left
    assert len(tuned(mode, off_by_a_bit, reproducible=False)[2]) == 100


def test_cublas_is_not_used_where_it_is_slower_or_fails_or_could_agree_by_chance(tuned, emulator, monkeypatch):
    def failing(x, matrix, out):
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")

    assert tuned("plain", failing)[2] == []
    monkeypatch.setattr(tuning, "FEWEST_COMPARED", 90 * 24)
    assert tuned("plain", in_the_kernels_order)[2] == [96, 100]
    emulator.seconds = lambda works: list(range(len(works)))
    assert tuned("plain", in_the_kernels_order)[2] == []


@pytest.mark.parametrize("shared_kib", [99, 163, 227])
def test_each_card_has_tiles_for_any_number_of_rows(emulator, bench, shared_kib):
    emulator.shared_bytes = shared_kib << 10
    linears = type(bench)(emulator, bench.ours.dtype).linears
    formats = [WeightFormat(), *(WeightFormat(code, 32) for code in Code)]
    assert all(linears.candidates(each, rows) for rows in TUNED_ROWS for each in formats)
    assert (set(linears.tiles(WeightFormat())) == set(TILES)) == (shared_kib > 99)
