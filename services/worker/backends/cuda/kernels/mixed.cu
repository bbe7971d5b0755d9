// out[rows, column + outputs] = x[rows, inputs] weights[outputs, inputs]^T + bias, on tensor cores, for a submatrix of
// a composite matrix (composite.py): quantized, or a stack of experts, or both. BITS is 4 or 8, or 16 for plain
// elements. A gated submatrix has twice the rows, and gives silu(first half) * second half.
//
// Each output is four chains of mma instructions, which take slices of 128 inputs in turn, and are then added in order.
// A warp runs one chain for the block's TILE_M rows and TILE_N matrix rows, so every tile gives the same bits.
//
// Operands go from memory straight to registers, where codes become elements. An mma does not care in which order it
// meets its 16 inputs, if both operands agree, so each lane takes 32 neighbours: whole loads, and a single scale.
#include "common.cuh"

using namespace tokenyard;

namespace {

constexpr int kChains = 4, kSlice = 128;
constexpr int kDown = TILE_M / 16, kAcross = TILE_N / 8;
constexpr int kAhead = TILE_M > 16 ? 1 : BITS == 16 ? 2 : 4;  // Slices on their way at once. Few rows wait on memory.

using Chunk = Wide<unsigned, 4>;

// One lane's 32 weights of one matrix row.
class Run {
 public:
  DEVICE void load(const Chunk* weights, const int* scales, Index row, int inputs, int group, int first) {
    const Chunk* own = weights + (row * inputs + first) / (128 / BITS);
    UNROLL for (int i = 0; i < BITS / 4; i++) chunks_[i] = first + 8 * i < inputs ? own[i] : Chunk{};
    if (BITS < 16) word_ = first < inputs ? scales[row * (inputs / group) + first / group] : 0;
  }

  // Elements 2i and 2i + 1.
  DEVICE unsigned pair(int i) const {
#if BITS == 16
    return chunks_[i / 4].at[i % 4];
#else
    return pack(weight(2 * i), weight(2 * i + 1));
#endif
  }

 private:
#if BITS < 16
  DEVICE float weight(int i) const {
    constexpr int kPerWord = 32 / BITS;
    const unsigned codes = chunks_[i / kPerWord / 4].at[i / kPerWord % 4];
    const float scale = __uint_as_float(word_ & 0xffffff00u);
    const auto moved_to = [&](int bit) {
      const int shift = bit - i % kPerWord * BITS;
      return shift >= 0 ? codes << shift : codes >> -shift;
    };
#if FLOAT8
    // Its exponent and mantissa are float32's lowest, subnormal codes included.
    return __uint_as_float((moved_to(20) & 0x07f00000u) | (moved_to(24) & 0x80000000u)) * 1.329227995784916e36f * scale;
#else
    // At the top of the mantissa, a code reads as 2^BITS more than itself. That is faster than converting it.
    constexpr unsigned kOne = (127u + BITS) << 23, kMask = ((1u << BITS) - 1) << (23 - BITS);
    const float offset = -static_cast<float>((word_ & 0xffu) + (1u << BITS)) * scale;
    return fmaf(__uint_as_float((moved_to(23 - BITS) & kMask) | kOne), scale, offset);
#endif
  }
#endif

  Chunk chunks_[BITS / 4];
  unsigned word_ = 0;
};

}  // namespace

// With `tiles` (experts.cu), rows are pairs, and x has one row for every `pairs_in_a_row` of them. `places` gives each
// of `experts` its place in the stack, or -1. `inputs` is a multiple of 32, or of 8 for plain elements.
extern "C" __global__ void __launch_bounds__(32 * kChains)
    mixed_linear(Element* out, float* float_out, const Element* x, const int* weights, const int* scales,
                 const float* bias, const int* tiles, const int* pairs, const int* places, int experts,
                 int pairs_in_a_row, int rows, int outputs, int inputs, int group, int gated, int stride, int column) {
  const int width = gated ? TILE_N / 2 : TILE_N, across = (outputs + width - 1) / width;
  const int tile = static_cast<int>(blockIdx.x) / across, first_output = static_cast<int>(blockIdx.x) % across * width;
  int first = tile * TILE_M, count = min(TILE_M, rows - first), place = 0;
  if (tiles) {
    const int expert = tiles[3 * tile];
    first = tiles[3 * tile + 1], count = tiles[3 * tile + 2], place = count && expert < experts ? places[expert] : -1;
    if (place < 0) return;
  }
  const auto out_row = [&](int row) { return tiles ? pairs[first + row] : first + row; };

  // Rows past the end reach only sums that are never stored, so the last stands in for them.
  const Chunk* x_rows[2 * kDown];
  UNROLL for (int m = 0; m < 2 * kDown; m++) {
    const Index row = out_row(min(8 * m + lane() / 4, count - 1)) / pairs_in_a_row;
    x_rows[m] = reinterpret_cast<const Chunk*>(x + row * inputs);
  }
  int matrix_rows[kAcross];
  UNROLL for (int n = 0; n < kAcross; n++) {
    const bool is_up = gated && n >= kAcross / 2;
    const int output = min(first_output + 8 * (is_up ? n - kAcross / 2 : n) + lane() / 4, outputs - 1);
    matrix_rows[n] = (gated ? 2 * place + is_up : place) * outputs + output;
  }

  float sums[kDown][kAcross][4] = {};
  NO_UNROLL for (int start = warp() * kSlice; start < inputs; start += kAhead * kChains * kSlice) {
    const auto own_start = [&](int ahead) { return start + ahead * kChains * kSlice + lane() % 4 * 32; };
    Run runs[kAhead][kAcross];
    UNROLL for (int i = 0; i < kAhead * kAcross; i++) {
      runs[i / kAcross][i % kAcross].load(reinterpret_cast<const Chunk*>(weights), scales, matrix_rows[i % kAcross],
                                          inputs, group, own_start(i / kAcross));
    }
    UNROLL for (int i = 0; i < 4 * kAhead; i++) {
      const int ahead = i / 4, part = i % 4, at = own_start(ahead) + 8 * part;
      if (start + ahead * kChains * kSlice >= inputs) continue;
      Chunk own[2 * kDown];
      UNROLL for (int m = 0; m < 2 * kDown; m++) own[m] = at < inputs ? x_rows[m][at / 8] : Chunk{};
      UNROLL for (int j = 0; j < 2 * kAcross; j++) {
        const int n = j % kAcross, half = j / kAcross * 2;
        const unsigned b0 = runs[ahead][n].pair(4 * part + half), b1 = runs[ahead][n].pair(4 * part + half + 1);
        UNROLL for (int m = 0; m < kDown; m++) {
          const Chunk &upper = own[2 * m], &lower = own[2 * m + 1];
          const unsigned a[4] = {upper.at[half], lower.at[half], upper.at[half + 1], lower.at[half + 1]};
          mma(sums[m][n], a, b0, b1);
        }
      }
    }
  }

  constexpr int kStride = TILE_N + 8;  // The padding spreads a warp's sums over the banks.
  float* const chains = reinterpret_cast<float*>(shared_memory());
  UNROLL for (int i = 0; i < 2 * kDown * kAcross; i++) {
    const int m = i / kAcross, n = i % kAcross;
    const Floats2 pair = {{sums[m / 2][n][m % 2 * 2], sums[m / 2][n][m % 2 * 2 + 1]}};
    *reinterpret_cast<Floats2*>(chains + (warp() * TILE_M + 8 * m + lane() / 4) * kStride + 8 * n + lane() % 4 * 2) =
        pair;
  }
  __syncthreads();
  for (int i = thread(); i < count * width; i += threads()) {
    const int row = i / width, output = first_output + i % width;
    if (output >= outputs) continue;
    const auto total = [&](int half) {
      const float* own = chains + row * kStride + half * width + i % width;
      float sum = own[0];
      UNROLL for (int chain = 1; chain < kChains; chain++) sum += own[chain * TILE_M * kStride];
      return bias ? sum + bias[half * outputs + output] : sum;
    };
    const float y = gated ? silu_times(total(0), total(1)) : total(0);
    const Index at = Index(out_row(row)) * stride + column + output;
    if (float_out) float_out[at] = y;
    if (out) out[at] = narrow(y);
  }
}
