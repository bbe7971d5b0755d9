// out[rows, column + outputs] = x[rows, inputs] weights[outputs, inputs]^T + bias, on tensor cores. A gated matrix has
// twice the rows, and its first half gates its second. `picked` names the rows of x to use.
//
// BITS is 16 for weights that are elements, and `inputs` is then a multiple of 8. Other weights are codes (codes.cuh),
// which become elements in registers. Each GROUP of them has a scale, and GROUP is a multiple of 32, or for 4-bit
// floats, 16 or 32.
//
// Each output is one chain of mma instructions along the inputs, 16 at a time, from the first to the last. A tile only
// decides which chains run side by side, so every tile gives the same bits, and the host may pick the fastest. A
// quantized matrix also gives the bits of its expansion.
//
// A block takes TILE_M rows and TILE_N matrix rows, with WARPS_M x WARPS_N warps. It keeps STAGES slices of TILE_K
// inputs in shared memory, of which all but one are on their way.
#include "output.cuh"
#if BITS < 16
#include "codes.cuh"
#endif

using namespace tokenyard;

namespace {

using Tile = SharedTile<TILE_K>;
constexpr int kThreads = 32 * WARPS_M * WARPS_N;
constexpr int kWarpM = TILE_M / WARPS_M, kWarpN = TILE_N / WARPS_N;
constexpr int kSteps = TILE_K / 16;
constexpr int kPortions = TILE_M < 128 ? 1 : 3;  // Large tiles spread a slice's copies over this many steps.
constexpr bool kFewRows = TILE_M <= 32;
constexpr int kSumsStride = TILE_N + 8;  // The padding spreads a warp's sums over the banks.
constexpr int kBand = 8;                 // Blocks that run together share this many tiles of rows, in the L2 cache.
constexpr int kWeightsStart = TILE_M * Tile::kRowBytes;  // In a stage, after x.

// Rows of units in shared memory, with SharedTile's members for copying.
template <int kUnits, int kUnitBytes, int kPadding>
struct PlainTile {
  static constexpr int kChunks = kUnits, kRowBytes = kUnits * kUnitBytes + kPadding;

  static DEVICE unsigned offset(int row, int unit) { return row * kRowBytes + unit * kUnitBytes; }
  static DEVICE unsigned below(unsigned address, int rows) { return address + rows * kRowBytes; }
};

// This thread's share of copying an operand's slices. Up to kMostLanes threads take a row, so that each has few
// addresses to keep. Columns past the operand's end arrive as zeros. Rows past its end reach only sums that are never
// stored, so any row can stand in for them; with kSkip, a row below 0 is not copied at all.
//
// Each of the operand's units is copied to kRepeats places in turn.
template <class Unit, class Layout, int kRows, bool kSkip = false, int kMostLanes = 8, unsigned kRepeats = 1>
class Copier {
 public:
  template <class RowAt>
  DEVICE Copier(const void* operand, Index first_row, int row_units, int row_stride, RowAt row_at)
      : end_(row_units * kRepeats) {
    UNROLL for (int pass = 0; pass < kPasses; pass++) {
      const int row = row_at(min(thread() / kLanes + pass * kRowsAtOnce, kRows - 1));
      rows_[pass] = settled(static_cast<const Unit*>(operand) + (first_row + max(row, 0)) * row_stride);
      skips_[pass] = (kSkip && row < 0) || (kRowsAtOnce > kRows && thread() >= kRows * kLanes);
    }
  }

  // One of kPortions of the passes.
  DEVICE void copy(int slice, unsigned tile, int portion) const {
    const unsigned first = slice * Layout::kChunks + thread() % kLanes;
    const unsigned own = tile + Layout::offset(thread() / kLanes, thread() % kLanes);
    UNROLL for (int pass = 0; pass < kPasses; pass++) {
      if (pass % kPortions != portion || skips_[pass]) continue;
      UNROLL for (int i = 0; i < Layout::kChunks; i += kLanes) {
        const Unit* from = kRepeats == 1 ? rows_[pass] + first + i : rows_[pass] + (first + i) / kRepeats;
        copy_async(Layout::below(own, pass * kRowsAtOnce) + i * sizeof(Unit), from, int(first) < end_ - i);
      }
    }
  }

 private:
  static constexpr int kLanes = Layout::kChunks < kMostLanes ? Layout::kChunks : kMostLanes;
  static constexpr int kRowsAtOnce = kThreads / kLanes, kPasses = (kRows + kRowsAtOnce - 1) / kRowsAtOnce;
  static_assert(kRowsAtOnce > kRows || kPasses * kRowsAtOnce == kRows, "the threads must cover the tile evenly");

  int end_;
  const Unit* rows_[kPasses];
  bool skips_[kPasses];
};

// A warp's operands for 16 inputs.
struct Fragments {
  unsigned x[kWarpM / 16][4], weights[kWarpN / 8][2];

  DEVICE void load_x(unsigned stage, int step) {
    const unsigned own = stage + (warp() / WARPS_N * kWarpM * Tile::kRowBytes + Tile::by_columns());
    UNROLL for (int m = 0; m < kWarpM / 16; m++) load_matrices(x[m], Tile::square(own, m, step));
  }

  DEVICE void multiply(float (&sums)[kWarpM / 16][kWarpN / 8][4]) const {
    UNROLL for (int m = 0; m < kWarpM / 16; m++) {
      UNROLL for (int n = 0; n < kWarpN / 8; n++) mma(sums[m][n], x[m], weights[n][0], weights[n][1]);
    }
  }
};

struct Matrix {
  const void* weights;
  const int* scales;
  int inputs;
  Index first_row;  // Of its place in a stack.
};

#if BITS == 16

// Brings the weights to shared memory, and from there to a warp's fragments.
class Weights {
 public:
  static constexpr int kBytes = TILE_N * Tile::kRowBytes;

  template <class RowAt>
  DEVICE Weights(const Matrix& matrix, RowAt row_at)
      : copier_(matrix.weights, matrix.first_row, matrix.inputs / 8, matrix.inputs / 8, row_at) {}

  static DEVICE Factors factors(const Matrix&) { return {nullptr, 0}; }

  DEVICE void fetch(int slice, unsigned tile, int portion) const { copier_.copy(slice, tile, portion); }

  DEVICE void load(unsigned (&to)[kWarpN / 8][2], unsigned tile, int step) {
    constexpr int kAtOnce = kWarpN == 8 ? 1 : 2;
    const unsigned own = tile + (warp() % WARPS_N * kWarpN * Tile::kRowBytes + Tile::by_rows());
    UNROLL for (int n = 0; n < kWarpN / 8; n += kAtOnce) {
      unsigned loaded[2 * kAtOnce];
      load_matrices(loaded, Tile::square(own, n / 2, step));
      UNROLL for (int i = 0; i < 2 * kAtOnce; i++) to[n + i / 2][i % 2] = loaded[i];
    }
  }

 private:
  Copier<Chunk, Tile, TILE_N> copier_;
};

#else

// The same for codes, which are followed by their scales.
class Weights {
  // A slice has a word of scales for each run of this many columns. A word that serves more is there several times.
  static constexpr int kServed = GROUP * kGroupsInWord, kLowestBit = kServed & -kServed;
  static constexpr int kScaled = kLowestBit < TILE_K ? kLowestBit : TILE_K, kSharing = kFactorWords ? GROUP : kScaled;
  using Codes = PlainTile<TILE_K / kCodesInChunk, 16, 16>;  // The padding spreads eight rows over the banks.
  using Scales = PlainTile<TILE_K / kScaled, 4, 0>;
  static constexpr int kScalesStart = TILE_N * Codes::kRowBytes;
  static constexpr int kScalesAtOnce = Scales::kChunks < 4 ? Scales::kChunks : 4;

 public:
  static constexpr int kBytes = kScalesStart + TILE_N * Scales::kRowBytes;

  template <class RowAt>
  DEVICE Weights(const Matrix& matrix, RowAt row_at)
      : code_copier_(matrix.weights, matrix.first_row, matrix.inputs / kCodesInChunk, matrix.inputs / kCodesInChunk,
                     row_at),
        scale_copier_(matrix.scales + kFactorWords, matrix.first_row, scale_words(matrix.inputs / GROUP),
                      row_words(matrix), row_at) {}

  static DEVICE Factors factors(const Matrix& matrix) {
    return {kFactorWords ? matrix.scales + matrix.first_row * row_words(matrix) : nullptr, row_words(matrix)};
  }

  DEVICE void fetch(int slice, unsigned tile, int portion) const {
    code_copier_.copy(slice, tile, portion);
    scale_copier_.copy(slice, tile + kScalesStart, portion);
  }

  // Steps must come in order: one load brings the codes of several.
  DEVICE void load(unsigned (&to)[kWarpN / 8][2], unsigned tile, int step) {
    const int first_row = warp() % WARPS_N * kWarpN, pair = 2 * step, scaled = 16 * step / kScaled;
    if (pair % (2 * kPairsInWord) == 0) {
      const unsigned own = tile + ((first_row + lane() % 8 + lane() / 16 * 8) * Codes::kRowBytes + lane() / 8 % 2 * 16);
      UNROLL for (int n = 0; n < kWarpN / 16; n++) {
        load_matrices(codes_[n], own + n * 16 * Codes::kRowBytes + pair / kPairsInWord * 16);
      }
    }
    if (kFactorWords && kServed > TILE_K && step == 0) first_bit_ ^= 16;
    const unsigned own_scales = tile + kScalesStart + (first_row + lane() / 4) * Scales::kRowBytes + 4 * scaled;
    UNROLL for (int n = 0; n < kWarpN / 8; n++) {
      if (16 * step % (kScaled * kScalesAtOnce) == 0) {
        words_[n] = *shared_at<Wide<unsigned, kScalesAtOnce> >(own_scales + 8 * n * Scales::kRowBytes);
      }
      const int bit = kFactorWords ? first_bit_ + 16 * step % kScaled / GROUP * 8 : 0;
      if (16 * step % kSharing == 0) scales_[n] = Scale(words_[n].at[scaled % kScalesAtOnce] >> bit);
      const unsigned codes = codes_[n / 2][n % 2 * 2 + pair / kPairsInWord % 2];
      UNROLL for (int i = 0; i < 2; i++) to[n][i] = scales_[n].pair(codes, (pair + i) % kPairsInWord);
    }
  }

 private:
  static DEVICE int row_words(const Matrix& matrix) { return kFactorWords + scale_words(matrix.inputs / GROUP); }

  int first_bit_ = kServed > TILE_K ? 16 : 0;  // Of the slice's scales, where two slices share a word of bytes.
  Copier<Chunk, Codes, TILE_N> code_copier_;
  Copier<int, Scales, TILE_N, false, kThreads / TILE_N, kServed / kScaled> scale_copier_;
  unsigned codes_[kWarpN / 16][4];
  Wide<unsigned, kScalesAtOnce> words_[kWarpN / 8];
  Scale scales_[kWarpN / 8];
};

#endif

constexpr int kStageBytes = kWeightsStart + Weights::kBytes;
static_assert(kStageBytes % 128 == 0, "as SharedTile needs");

using XCopier = Copier<Chunk, Tile, TILE_M, kFewRows>;

// Leaves the tile's sums in shared memory, from where a warp can write whole lines.
DEVICE void multiply(const XCopier& x, Weights& weights, int inputs) {
  // Slices past the last are fetched too, as zeros, which leaves the loop without a branch.
  const auto fetch = [&](int slice, unsigned stage, int portion) {
    weights.fetch(slice, stage + kWeightsStart, portion);
    x.copy(slice, stage, portion);
    if (portion == kPortions - 1) commit_copies();
  };
  const auto load = [&](Fragments& to, unsigned stage, int step) {
    weights.load(to.weights, stage + kWeightsStart, step);
    to.load_x(stage, step);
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
  load(fragments[0], stage, 0);
  NO_UNROLL for (int slice = 0; slice * TILE_K < inputs; slice++) {
    fetch(slice + STAGES - 1, spent, 0);
    UNROLL for (int step = 0; step < kSteps; step++) {
      if (step == kSteps - 1) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();  // The next slice is in, and every warp has read the last of this one.
        spent = stage;
        stage = stage == last_stage ? first_stage : stage + kStageBytes;
      }
      load(fragments[(step + 1) % 2], stage, (step + 1) % kSteps);
      if (step > 0 && step < kPortions) fetch(slice + STAGES - 1, spent, step);
      fragments[step % 2].multiply(sums);
    }
  }
  wait_for_copies<0>();
  __syncthreads();  // The last zeros have landed, so the sums can take their place.

  float* const own = reinterpret_cast<float*>(shared_memory()) +
                     (warp() / WARPS_N * kWarpM + lane() / 4) * kSumsStride + warp() % WARPS_N * kWarpN;
  UNROLL for (int m = 0; m < kWarpM / 8; m++) {
    UNROLL for (int n = 0; n < kWarpN / 8; n++) {
      const Floats2 pair = {{sums[m / 2][n][m % 2 * 2], sums[m / 2][n][m % 2 * 2 + 1]}};
      *reinterpret_cast<Floats2*>(own + m * 8 * kSumsStride + n * 8 + lane() % 4 * 2) = pair;
    }
  }
  __syncthreads();
}

}  // namespace

// With `tiles` (experts.cu), the weights are a stack, and `picked` lists pairs: a pair is a row of out, and x has one
// row for every `pairs_in_a_row` of them. `places` gives each of `experts` its place in the stack, or -1. Their biases
// lie `bias_stride` apart.
//
// If the grid is higher than 1, the weights are a stack with a matrix for each of that many heads, and x and out have a
// row for each head of each token. The rows of x lie `x_stride` apart.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    linear(Element* out, float* float_out, const Element* x, const int* picked, const void* weights, const int* scales,
           const float* bias, const int* tiles, const int* places, int experts, int pairs_in_a_row, int row_tiles,
           int rows, int outputs, int inputs, int x_stride, int bias_stride, int gated, float slope, float cubic,
           float limit, float shift, int stride, int column) {
  const int span = gated ? TILE_N / 2 : TILE_N, block = static_cast<int>(blockIdx.x);
  const int band_blocks = kBand * ((outputs + span - 1) / span), band_start = block / band_blocks * kBand;
  const int band_tiles = min(kBand, row_tiles - band_start), tile = band_start + block % band_blocks % band_tiles;
  const int first_output = block % band_blocks / band_tiles * span;
  const int heads = static_cast<int>(gridDim.y), head = static_cast<int>(blockIdx.y);
  int first_row = tile * TILE_M, count = min(TILE_M, rows - first_row), place = head;
  if (tiles) {
    const int expert = tiles[3 * tile];
    first_row = tiles[3 * tile + 1], count = tiles[3 * tile + 2];
    place = count && expert < experts ? places[expert] : -1;
    if (place < 0) return;
    if (bias) bias += Index(expert) * bias_stride;
  }

  const XCopier x_copier(x + head * x_stride, 0, inputs / 8, heads * x_stride / 8, [&](int row) {
    return row >= count ? -int(kFewRows) : picked ? picked[first_row + row] / pairs_in_a_row : first_row + row;
  });
  const Matrix matrix = {weights, scales, inputs, Index(place) * outputs * (1 + gated)};
  Weights own_weights(matrix, [&](int row) {
    return min(first_output + (row < span ? row : row - span), outputs - 1) + (row < span ? 0 : outputs);
  });
  multiply(x_copier, own_weights, inputs);

  const int across = gated ? thread() % (TILE_N / 8) : thread() % (TILE_N / 4);
  const int first = gated ? thread() / (TILE_N / 8) : thread() / (TILE_N / 4);
  const Output output(out, float_out, bias, Weights::factors(matrix), outputs, first_output + 4 * across, gated,
                      heads * stride, column + head * stride);
  for (int row = first; row < count; row += (1 + gated) * (4 * kThreads / TILE_N)) {
    const float* sums = reinterpret_cast<const float*>(shared_memory()) + row * kSumsStride + 4 * across;
    const int to = tiles ? picked[first_row + row] : first_row + row;
    gated ? output.write_gated(to, load4(sums), load4(sums + TILE_N / 2), {slope, cubic, limit, shift})
          : output.write(to, load4(sums));
  }
}
