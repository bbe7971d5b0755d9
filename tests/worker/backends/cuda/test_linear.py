import pytest
import torch

from tests.support.kernels import same_bits
from tokenyard.worker.backends.cuda.linears import CUBLAS, Product
from tokenyard.worker.backends.cuda.programs import TILES

# Rows, outputs and inputs: less than a tile, not a multiple of any, more slices than stages, and two bands of tiles.
SHAPES = [(1, 1, 8), (3, 301, 72), (17, 20, 1288), (131, 38, 200), (150, 260, 64)]


def make(bench, rows, outputs, inputs, mode):
    height = 2 * outputs if "gated" in mode else outputs
    bias = bench.floats(height) if "bias" in mode else None
    product = Product(bench.random(height, inputs, scale=inputs**-0.5), bias, "gated" in mode, mode == "logits")
    return product, bench.random(rows, inputs)


def run(bench, way, product, x, picked=None):
    linears = bench.ours.kernels.linears
    out = linears.new_output(product, len(x if picked is None else picked)).fill_(torch.nan)
    return linears.run(way, product, x, out, picked)


def exact(product, x):
    y = x.double() @ product.matrix.double().T + (0 if product.bias is None else product.bias)
    return torch.nn.functional.silu(y[:, : product.outputs]) * y[:, product.outputs :] if product.gated else y


@pytest.mark.parametrize("mode", ["plain", "bias", "gated", "gated with bias", "logits"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_tile_gives_the_product_and_the_same_bits(bench, shape, mode):
    product, x = make(bench, *shape, mode)
    first, *others = (run(bench, tile, product, x) for tile in bench.ours.kernels.linears.tiles)
    bench.assert_close(first, exact(product, x), 0.02 if mode == "logits" else 0.6)
    assert others and all(same_bits(first, other) for other in others)


@pytest.mark.parametrize("mode", ["bias", "gated"])
def test_a_row_has_the_same_bits_in_any_batch(bench, mode):
    product, x = make(bench, 140, 44, 328, mode)
    op = bench.ours.gated_linear if product.gated else bench.ours.linear
    whole = op(x, product.matrix, product.bias)
    x[0] = torch.nan
    for rows in (slice(139, 140), slice(5, 21), slice(7, 40), slice(1, 100)):
        assert same_bits(op(x[rows], product.matrix, product.bias), whole[rows])
    assert same_bits(op(x, product.matrix, product.bias)[1:], whole[1:])


def test_logits_are_of_the_rows_that_sample(bench):
    batch = bench.batch([(0, 0, 20), (1, 4, 1), (2, 0, 3)])
    product, x = make(bench, 24, 50, 40, "logits")
    bench.assert_close(bench.ours.logits(x, product.matrix, batch), exact(product, x[[19, 20, 23]]), 0.02)


@pytest.mark.parametrize("mode", ["plain", "bias", "gated with bias", "logits"])
def test_cublas_gives_the_product_too(bench, mode):
    product, x = make(bench, 9, 1100, 72, mode)
    picked = torch.tensor([8, 2], dtype=torch.int32, device=x.device) if mode == "logits" else None
    bench.assert_close(run(bench, CUBLAS, product, x, picked), exact(product, x if picked is None else x[picked]), 3)


@pytest.mark.parametrize("shared_kib", [99, 163, 227])
def test_each_card_has_tiles_for_any_number_of_rows(emulator, bench, shared_kib):
    emulator.shared_bytes = shared_kib << 10
    linears = type(bench)(emulator, bench.ours.dtype).ours.kernels.linears
    assert all(linears.candidates(rows) for rows in (4, 16, 32, 64, 128, 256, 512, 1024, 2048))
    assert (set(linears.tiles) == set(TILES)) == (shared_kib > 99)
