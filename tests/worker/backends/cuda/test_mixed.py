"""Quantized matrices and experts, against the reference's ops."""

import numpy as np
import pytest
import torch

from tests.support.kernels import same_bits
from tokenyard.worker.backends import float4
from tokenyard.worker.backends.composite import Code, PackedRows, Packing, Router, SubmatrixForm, WideNorm, scale_words
from tokenyard.worker.backends.cuda.linears import Product
from tokenyard.worker.backends.cuda.programs import TILES
from tokenyard.worker.backends.gating import Gating
from tokenyard.worker.backends.reference.submatrices import Routes
from tokenyard.worker.checkpoint.quantized.scheme import E4M3_VALUES

PACKINGS = {
    "plain": (None, 648),
    "int4": (Packing(Code.INT4, 32, 1440), 1440),  # More slices than stages.
    "int4, a group that is no power of 2": (Packing(Code.INT4, 96, 288), 288),
    "int4, reordered": (Packing(Code.INT4, 32, 160, True), 101),
    "int8, a group over several slices": (Packing(Code.INT8, 512, 1024), 1024),
    "fp8": (Packing(Code.FLOAT8, 128, 640), 640),
    "nvfp4": (Packing(Code.FLOAT4, 16, 416), 416),
}


@pytest.mark.parametrize("kind", PACKINGS)
@pytest.mark.parametrize("gated", [False, True])
def test_each_code_gives_the_product_and_the_same_bits_in_any_batch(bench, kind, gated):
    packing, inputs = PACKINGS[kind]
    matrix, bias, x = bench.composite(packing, 70, inputs, gated), bench.floats(70), bench.random(37, inputs)
    out = bench.ours.mixed_linear(x, matrix, bias)
    bench.assert_close(out, bench.reference.mixed_linear(x, matrix, bias), 3 if gated else 1)
    assert same_bits(bench.ours.mixed_linear(x[-3:].clone(), matrix, bias), out[-3:])


@pytest.mark.parametrize(
    "packing", [Packing(Code.INT4, 32, 416), Packing(Code.FLOAT8, 128, 384), Packing(Code.FLOAT4, 32, 416)], ids=str
)
def test_every_tile_gives_the_bits_of_the_dense_kernel_on_the_expanded_matrix(bench, packing):
    form, submatrix = bench.composite(packing, 140, packing.inputs).submatrices[0]
    product = Product.of(form, submatrix, None, True)
    x, dense = bench.random(131, packing.inputs), Product(bench.linears.expand(product), to_float=True)
    expected = bench.multiply(TILES[0], dense, x) * submatrix.factors(0, slice(None))
    for tile in bench.linears.tiles(product.format):
        assert same_bits(bench.multiply(tile, product, x), expected), tile


@pytest.mark.parametrize("code", [Code.INT4, Code.INT8], ids=str)
def test_every_integer_code_and_zero_becomes_its_exact_weight_rounded_once(bench, code):
    """Row z has the zero z. The scales are elements, as in published checkpoints."""
    top = 2**code.bits
    zeros, codes = np.arange(min(top + 1, 256), dtype=np.uint8)[:, None], np.arange(256, dtype=np.uint8) % np.int32(top)
    scales = bench.random(len(zeros), 1).float().cpu()
    packed = codes if code is Code.INT8 else codes[::2] | codes[1::2] << 4
    form, submatrix = bench.composite(Packing(code, 256, 256), len(zeros), 256).submatrices[0]
    rows = PackedRows(np.tile(packed.astype(np.uint8), (len(zeros), 1)), scale_words(scales.numpy(), zeros), None)
    submatrix.write(0, 0, rows)
    expected = (torch.from_numpy(codes - zeros.astype(np.int32)) * scales).to(bench.element)
    assert torch.equal(bench.linears.expand(Product.of(form, submatrix, None, False)).cpu(), expected)
    assert torch.equal(submatrix.matrix(0, slice(None)).to(bench.element).cpu(), expected)


def test_every_4_bit_float_times_every_scale_is_exact(bench):
    """Each row also has e4m3's largest scale, so that the small ones are as small as they can be beside it."""
    scales = np.stack([E4M3_VALUES[:127], np.full(127, 448, np.float32)], axis=1)
    codes = np.tile(np.arange(0x10, 0x100, 0x22, dtype=np.uint8), (127, 2))
    form, submatrix = bench.composite(Packing(Code.FLOAT4, 16, 32), 127, 32).submatrices[0]
    submatrix.write(0, 0, PackedRows(*float4.encode_scales(codes, scales, 0.5), None))
    read = bench.linears.expand(Product.of(form, submatrix, None, False)) * submatrix.factors(0, slice(None))[:, None]
    assert np.array_equal(read.cpu(), (scales[..., None] * float4.VALUES / 2).reshape(127, 32))


def test_experts_with_biases_a_clamped_gate_and_a_shared_one(bench):
    matrix, routes = bench.composite(Packing(Code.FLOAT4, 32, 96), 40, 96, True, range(3)), bench.routes(9, 3, 2)
    operands, shared = (
        (bench.random(9, 96), matrix, bench.floats(3 * 40), routes, Gating(1.7, 0.1, 1.0, 1)),
        bench.random(9, 20),
    )
    bench.assert_close(ours := bench.ours.mixed_linear(*operands), bench.reference.mixed_linear(*operands), 3)
    bench.assert_close(bench.ours.combine(ours, routes, shared), bench.reference.combine(ours, routes, shared))


def test_routing_by_groups_with_scales(bench):
    router, batch = Router(72, 5, True, True, range(72), 12, 3, 2.5), bench.batch([(0, 0, 5)])
    logits, bias, scales = bench.floats(5, 72), bench.floats(72).round(), bench.floats(72)
    logits[1] = 0  # Groups tie.
    ours, expected = (backend.route(logits, bias, router, batch, scales) for backend in (bench.ours, bench.reference))
    assert torch.equal(ours.experts, expected.experts)
    torch.testing.assert_close(ours.weights, expected.weights)


def test_an_expert_gives_the_bits_of_its_matrix_alone(bench):
    matrix, routes, x = bench.composite(None, 40, 72, True, range(3)), bench.routes(70, 3, 2), bench.random(70, 72)
    out = bench.ours.mixed_linear(x, matrix, None, routes).view(70, 2, -1)
    for expert, weights in enumerate(matrix.submatrices[0][1].weights):
        tokens, places = (routes.experts == expert).nonzero().T
        assert same_bits(out[tokens, places], bench.ours.gated_linear(x[tokens], weights, None))


def test_every_8_bit_float_is_read_as_torch_reads_it(bench):
    matrix = bench.composite(Packing(Code.FLOAT8, 128, 256), 1, 256, to_float=True)
    codes, scale = torch.arange(256, dtype=torch.uint8), np.full((1, 2), 0.5, np.float32)
    matrix.submatrices[0][1].write(0, 0, PackedRows(codes[None].numpy(), scale_words(scale, 0), None))
    expected = codes.view(torch.float8_e4m3fn).float() / 2
    for backend in (bench.ours, bench.reference):
        read = backend.mixed_linear(torch.eye(256, dtype=bench.element, device=bench.gpu.place), matrix, None)[
            :, 0
        ].cpu()
        assert torch.equal(read[expected.isfinite()], expected[expected.isfinite()])


@pytest.mark.parametrize("gated", [False, True])
def test_submatrices_in_different_formats_make_one_product(bench, gated):
    packings = [(24, 0, Packing(Code.INT4, 32, 64)), (5, 24, None), (11, 29, Packing(Code.INT8, 512, 512, True))]
    matrix = bench.join(
        [SubmatrixForm(rows, 64, column, False, packing) for rows, column, packing in packings], 40, gated
    )
    x, bias = bench.random(3, 64), bench.floats(40)
    bench.assert_close(bench.ours.mixed_linear(x, matrix, bias), bench.reference.mixed_linear(x, matrix, bias), 3)


@pytest.mark.parametrize("tokens", [1, 130])
@pytest.mark.parametrize("by_pair", [False, True])
def test_experts_in_different_formats_with_some_on_another_rank(bench, tokens, by_pair):
    kinds = {(1, 4): Packing(Code.INT4, 32, 96, True), (2,): None, (3, 5): Packing(Code.FLOAT8, 128, 128, True)}
    matrix = bench.join([SubmatrixForm(40, 64, 0, True, packing, held) for held, packing in kinds.items()], 40, True)
    routes, x = bench.routes(tokens, 7, 3, range(1, 6)), bench.random(tokens * (3 if by_pair else 1), 64)
    ours, held = bench.ours.mixed_linear(x, matrix, None, routes), routes.experts.flatten() >= 0
    bench.assert_close(ours[held], bench.reference.mixed_linear(x, matrix, None, routes)[held], 3)
    ours[~held] = torch.nan
    combined = bench.ours.combine(ours, routes)
    bench.assert_close(combined, bench.reference.combine(ours, routes))
    last = Routes(routes.experts[-1:].clone(), routes.weights[-1:].clone(), routes.router)
    alone = bench.ours.mixed_linear(x[-len(x) // tokens :].clone(), matrix, None, last)
    assert same_bits(bench.ours.combine(alone, last), combined[-1:])


@pytest.mark.parametrize(("experts", "chosen"), [(1, 1), (8, 8), (70, 5)])
@pytest.mark.parametrize(("sigmoid", "renormalizes"), [(False, False), (False, True), (True, True)])
def test_routing(bench, experts, chosen, sigmoid, renormalizes):
    router, batch = (
        Router(experts, chosen, sigmoid, renormalizes, range(experts // 4, experts)),
        bench.batch([(0, 0, 5)]),
    )
    logits, bias = bench.floats(5, experts), bench.floats(experts) if sigmoid else None
    logits[1] = logits[1].round()  # With ties.
    ours, expected = (backend.route(logits, bias, router, batch) for backend in (bench.ours, bench.reference))
    assert torch.equal(ours.experts, expected.experts)
    torch.testing.assert_close(ours.weights, expected.weights)
    logits[0], batch.slots[4] = torch.nan, -1
    ours = bench.ours.route(logits, bias, router, batch)
    assert ours.weights[0].isnan().all() and ours.experts.max() < experts and (ours.experts[4] == -1).all()


@pytest.mark.parametrize("first_counted", [640, 704, 768])
def test_a_norm_across_heads(bench, first_counted):
    norm, qkv = WideNorm(bench.floats(768), 640, 128, first_counted, 1280, 256, 1e-5), bench.random(3, 896)
    torch.testing.assert_close(bench.ours.sum_squares(qkv, norm), bench.reference.sum_squares(qkv, norm))
    ours, squares = qkv.clone(), bench.floats(3, 2).square() * 900
    bench.ours.normalize(ours, squares, norm)
    bench.reference.normalize(qkv, squares, norm)
    bench.assert_close(ours, qkv)
