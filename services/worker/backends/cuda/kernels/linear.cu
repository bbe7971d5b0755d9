// out[rows, outputs] = x[rows, inputs] matrix[outputs, inputs]^T + bias, on tensor cores. `inputs` is a multiple of 8.
// A gated matrix has twice the rows, and gives silu(first half) * second half. `picked` names the rows of x to use.
//
// Each output is one chain of mma instructions along the inputs, 16 at a time, from the first to the last. A tile only
// decides which chains run side by side, so every tile gives the same bits, and the host may pick the fastest.
//
// A block takes TILE_M rows and TILE_N matrix rows, with WARPS_M x WARPS_N warps. It keeps STAGES slices of TILE_K
// inputs in shared memory, of which all but one are on their way.
#include "common.cuh"

using namespace tokenyard;

namespace {

using Tile = SharedTile<TILE_K>;
constexpr int kThreads = 32 * WARPS_M * WARPS_N;
constexpr int kWarpM = TILE_M / WARPS_M, kWarpN = TILE_N / WARPS_N;
constexpr int kSteps = TILE_K / 16;
constexpr int kPortions = TILE_M < 128 ? 1 : 3;  // Large tiles spread a slice's copies over this many steps.
constexpr bool kFewRows = TILE_M <= 32;
constexpr int kStageBytes = (TILE_M + TILE_N) * Tile::kRowBytes;
constexpr int kSumsStride = TILE_N + 8;  // The padding spreads a warp's sums over the banks.
constexpr int kBand = 8;                 // Blocks that run together share this many tiles of rows, in the L2 cache.

// This thread's share of copying an operand's slices. Columns past its end arrive as zeros. Rows past its end reach
// only sums that are never stored, so any row can stand in for them; with kSkip, a row below 0 is not copied at all.
template <int kRows, bool kSkip>
class Copier {
 public:
  template <class RowAt>
  DEVICE Copier(const Element* operand, int inputs, RowAt row_at)
      : chunks_(reinterpret_cast<const Wide<Element, 8>*>(operand)) {
    UNROLL for (int pass = 0; pass < kPasses; pass++) {
      starts_[pass] = row_at(thread() / Tile::kChunks + pass * kRowsAtOnce) * (inputs / 8);
    }
  }

  // One of kPortions of the passes.
  DEVICE void copy(unsigned to, unsigned chunk, bool valid, int portion) const {
    UNROLL for (int pass = 0; pass < kPasses; pass++) {
      if (pass % kPortions != portion || (kSkip && starts_[pass] < 0)) continue;
      copy_async(Tile::below(to, pass * kRowsAtOnce), chunks_ + (starts_[pass] + chunk), valid);
    }
  }

 private:
  static constexpr int kRowsAtOnce = kThreads / Tile::kChunks, kPasses = kRows / kRowsAtOnce;
  static_assert(kPasses * kRowsAtOnce == kRows, "the threads must cover the tile evenly");

  const Wide<Element, 8>* chunks_;
  int starts_[kPasses];
};

// A warp's operands for 16 inputs.
struct Fragments {
  static constexpr int kTilesPerLoad = kWarpN == 8 ? 1 : 2;
  unsigned x[kWarpM / 16][4];
  unsigned weights[kWarpN / 8 / kTilesPerLoad][2 * kTilesPerLoad];

  DEVICE void load(unsigned stage, int step) {
    const unsigned own_x = stage + (warp() / WARPS_N * kWarpM * Tile::kRowBytes + Tile::by_columns());
    const unsigned own_weights = stage + ((TILE_M + warp() % WARPS_N * kWarpN) * Tile::kRowBytes + Tile::by_rows());
    UNROLL for (int m = 0; m < kWarpM / 16; m++) load_matrices(x[m], Tile::square(own_x, m, step));
    UNROLL for (int n = 0; n < kWarpN / 8 / kTilesPerLoad; n++) {
      load_matrices(weights[n], Tile::square(own_weights, n, step));
    }
  }

  DEVICE void multiply(float (&sums)[kWarpM / 16][kWarpN / 8][4]) const {
    UNROLL for (int m = 0; m < kWarpM / 16; m++) {
      UNROLL for (int n = 0; n < kWarpN / 8; n++) {
        const auto& loaded = weights[n / kTilesPerLoad];
        mma(sums[m][n], x[m], loaded[n % kTilesPerLoad * 2], loaded[n % kTilesPerLoad * 2 + 1]);
      }
    }
  }
};

struct Output {
  Element* elements;  // One of these two is null.
  float* floats;
  const float* bias;
  int rows, outputs, first_row, first_output;

  // From the tile's sums in shared memory, so that a warp writes whole lines.
  template <bool kGated>
  DEVICE void write(const float* sums) const {
    constexpr int kSpan = kGated ? TILE_N / 2 : TILE_N;
    const int column = thread() % (kSpan / 4) * 4, output = first_output + column;
    const int count = min(4, outputs - output), end = count > 0 ? min(TILE_M, rows - first_row) : 0;
    Floats4 added = {}, added_to_up = {};
    UNROLL for (int i = 0; i < 4; i++) {
      if (bias && i < count) added.at[i] = bias[output + i];
      if (bias && i < count && kGated) added_to_up.at[i] = bias[outputs + output + i];
    }
    for (int row = thread() / (kSpan / 4); row < end; row += kThreads / (kSpan / 4)) {
      Floats4 y = load4(sums + row * kSumsStride + column);
      UNROLL for (int i = 0; i < 4; i++) y.at[i] += added.at[i];
      if constexpr (kGated) {
        const Floats4 up = load4(sums + row * kSumsStride + kSpan + column);
        UNROLL for (int i = 0; i < 4; i++) y.at[i] = silu_times(y.at[i], up.at[i] + added_to_up.at[i]);
      }
      store(Index(first_row + row) * outputs + output, y, count);
    }
  }

  DEVICE void store(Index at, const Floats4& y, int count) const {
    if (outputs % 4 == 0) return floats ? store4(floats + at, y) : store4(elements + at, y);
    UNROLL for (int i = 0; i < 4; i++) {
      if (i < count && floats) floats[at + i] = y.at[i];
      if (i < count && elements) elements[at + i] = narrow(y.at[i]);
    }
  }
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    linear(Element* out, float* float_out, const Element* x, const int* picked, const Element* matrix,
           const float* bias, int rows, int outputs, int inputs, int gated) {
  const int span = gated ? TILE_N / 2 : TILE_N, block = static_cast<int>(blockIdx.x);
  const int row_tiles = (rows + TILE_M - 1) / TILE_M, band_blocks = kBand * ((outputs + span - 1) / span);
  const int band_start = block / band_blocks * kBand, band_tiles = min(kBand, row_tiles - band_start);
  const int first_row = (band_start + block % band_blocks % band_tiles) * TILE_M;
  const int first_output = block % band_blocks / band_tiles * span;

  const Copier<TILE_M, kFewRows> x_copier(x, inputs, [&](int row) {
    return first_row + row >= rows ? -int(kFewRows) : picked ? picked[first_row + row] : first_row + row;
  });
  const Copier<TILE_N, false> weights_copier(matrix, inputs, [&](int row) {
    return min(first_output + (row < span ? row : row - span), outputs - 1) + (row < span ? 0 : outputs);
  });
  // Slices past the last are fetched too, as zeros, which leaves the loop without a branch.
  const auto fetch = [&](int slice, unsigned stage, int portion) {
    const int chunk = slice * Tile::kChunks + thread() % Tile::kChunks;
    const bool valid = chunk < inputs / 8;
    weights_copier.copy(stage + Tile::own_chunk() + TILE_M * Tile::kRowBytes, valid ? chunk : 0, valid, portion);
    x_copier.copy(stage + Tile::own_chunk(), valid ? chunk : 0, valid, portion);
    if (portion == kPortions - 1) commit_copies();
  };

  const unsigned first_stage = shared_start(), last_stage = first_stage + (STAGES - 1) * kStageBytes;
  UNROLL for (int i = 0; i < (STAGES - 1) * kPortions; i++) {
    fetch(i / kPortions, first_stage + i / kPortions * kStageBytes, i % kPortions);
  }
  wait_for_copies<STAGES - 2>();
  __syncthreads();

  // Fragments are loaded one step ahead, across slices too, so the tensor cores have work during the barrier.
  float sums[kWarpM / 16][kWarpN / 8][4] = {};
  Fragments fragments[2];
  unsigned stage = first_stage, spent = last_stage;
  fragments[0].load(stage, 0);
  NO_UNROLL for (int slice = 0; slice * TILE_K < inputs; slice++) {
    fetch(slice + STAGES - 1, spent, 0);
    UNROLL for (int step = 0; step < kSteps; step++) {
      if (step == kSteps - 1) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();  // The next slice is in, and every warp has read the last of this one.
        spent = stage;
        stage = stage == last_stage ? first_stage : stage + kStageBytes;
      }
      fragments[(step + 1) % 2].load(stage, (step + 1) % kSteps);
      if (step > 0 && step < kPortions) fetch(slice + STAGES - 1, spent, step);
      fragments[step % 2].multiply(sums);
    }
  }
  wait_for_copies<0>();
  __syncthreads();  // The last zeros have landed, so the sums can take their place.

  float* const tile_sums = reinterpret_cast<float*>(shared_memory());
  float* const own = tile_sums + (warp() / WARPS_N * kWarpM + lane() / 4) * kSumsStride + warp() % WARPS_N * kWarpN;
  UNROLL for (int m = 0; m < kWarpM / 8; m++) {
    UNROLL for (int n = 0; n < kWarpN / 8; n++) {
      const Floats2 pair = {{sums[m / 2][n][m % 2 * 2], sums[m / 2][n][m % 2 * 2 + 1]}};
      *reinterpret_cast<Floats2*>(own + m * 8 * kSumsStride + n * 8 + lane() % 4 * 2) = pair;
    }
  }
  __syncthreads();
  const Output output = {out, float_out, bias, rows, outputs, first_row, first_output};
  gated ? output.write<true>(tile_sums) : output.write<false>(tile_sums);
}
