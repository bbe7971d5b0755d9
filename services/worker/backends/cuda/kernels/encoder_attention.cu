// An encoder's attention, on tensor cores: each token sees its whole sequence, or the part within its reach.
//
//   qkv[rows, 3, heads, head_size]     out[rows, heads, head_size]
//
// A head's size is a multiple of 8, and zeros pad it to VALUE_SIZE. Sequences lie whole and back to back, so a row's
// own starts `position` rows before it. A block takes one head of kRows rows, and walks the keys of each sequence that
// has some of them. Keys come in tiles at fixed positions, and a tile that a row cannot see changes no bit of it, so a
// row's result is the same among any neighbours.
#include "softmax.cuh"

using namespace tokenyard;

namespace {

constexpr int kWarps = 4, kRows = 16 * kWarps;
using Tile = SharedTile<(VALUE_SIZE + 63) / 64 * 64>;
constexpr int kTileBytes = kKeys * Tile::kRowBytes;
static_assert(kRows == kKeys && kBands == 1);

// Starts to copy a tile. Rows from `count` on arrive as zeros, since they are another sequence's and may hold NaN.
DEVICE void fetch(unsigned tile, const Element* from, int stride, int count, int head_size) {
  for (int i = thread(); i < kKeys * VALUE_SIZE / 8; i += 32 * kWarps) {
    const int row = i / (VALUE_SIZE / 8), chunk = i % (VALUE_SIZE / 8);
    const bool valid = row < count && 8 * chunk < head_size;
    const Element* own = valid ? from + Index(row) * stride + 8 * chunk : from;
    copy_async(tile + Tile::offset(row, chunk), reinterpret_cast<const Chunk*>(own), valid);
  }
}

}  // namespace

// The grid is tiles of rows by heads. Shared memory has two stages, each a tile of keys and a tile of values.
extern "C" __global__ void __launch_bounds__(32 * kWarps, 1)
    attend_within(Element* out, const Element* qkv, SlotTable table, const int* slots, const int* positions,
                  const float* biases, const float* buckets, int rows, int heads, int head_size, int reach,
                  float scale) {
  const int head = static_cast<int>(blockIdx.y), width = heads * head_size, stride = 3 * width;
  const int first_row = static_cast<int>(blockIdx.x) * kRows, end_row = min(first_row + kRows, rows);
  const int warps_first = first_row + 16 * warp();
  const Element* const own_head = qkv + head * head_size;

  unsigned queries[VALUE_SIZE / 16][4];
  fetch(shared_start(), own_head + Index(first_row) * stride, stride, end_row - first_row, head_size);
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();
  UNROLL for (int k = 0; k < VALUE_SIZE / 16; k++) {
    load_matrices(queries[k], Tile::square(shared_start() + Tile::by_columns(), warp(), k));
  }

  NO_UNROLL for (int row = first_row; row < end_row && slots[row] >= 0;) {
    const int origin = row - positions[row], length = table.settings(slots[row]).prompt_length;
    const int next = min(origin + length, end_row);
    const int begin = reach ? max(row - origin - reach, 0) / kKeys * kKeys : 0;
    const int end = reach ? min(next - origin + reach, length) : length;
    const bool has_rows = warps_first < next && warps_first + 16 > row;
    const auto stage_of = [&](int start) { return shared_start() + start / kKeys % 2 * 2 * kTileBytes; };
    const auto fetch_keys = [&](int start) {
      UNROLL for (int i = 0; i < 2 && start < end; i++) {
        const Element* from = own_head + Index(origin + start) * stride + (1 + i) * width;
        fetch(stage_of(start) + i * kTileBytes, from, stride, length - start, head_size);
      }
      commit_copies();
    };

    Softmax softmax;
    softmax.reset();
    __syncthreads();  // Every warp is done with what the stages held.
    fetch_keys(begin);
    NO_UNROLL for (int start = begin; start < end; start += kKeys) {
      wait_for_copies<0>();
      __syncthreads();
      fetch_keys(start + kKeys);
      if (!has_rows) continue;
      float scores[kKeys / 8][4] = {};
      unsigned b[4], weights[kKeys / 16][4];
      UNROLL for (int i = 0; i < VALUE_SIZE / 16 * (kKeys / 16); i++) {
        const int k = i / (kKeys / 16), n = i % (kKeys / 16);
        load_matrices(b, Tile::square(stage_of(start) + Tile::by_rows(), n, k));
        mma(scores[2 * n], queries[k], b[0], b[1]);
        mma(scores[2 * n + 1], queries[k], b[2], b[3]);
      }
      if (biases || reach || start + kKeys > length) {
        UNROLL for (int i = 0; i < kKeys / 2; i++) {
          const int key = start + i / 4 * 8 + lane() % 4 * 2 + i % 2;
          const int distance = key - (warps_first + lane() / 4 + i / 2 % 2 * 8 - origin);
          float& score = scores[i / 4][i % 4];
          if (biases) {
            const int place = min(max(distance, -kFarthestBucket), kFarthestBucket) + kFarthestBucket;
            score += __fdividef(biases[static_cast<int>(buckets[place]) * heads + head], scale);
          }
          if (key >= length || (reach && max(distance, -distance) > reach)) score = minus_infinity();
        }
      }
      softmax.weigh(weights, scores, scale * kLog2E);
      UNROLL for (int i = 0; i < kKeys / 16 * (VALUE_SIZE / 16); i++) {
        const int k = i / (VALUE_SIZE / 16), n = i % (VALUE_SIZE / 16);
        load_matrices_transposed(b, Tile::square(stage_of(start) + kTileBytes + Tile::by_columns(), k, n));
        mma(softmax.sums[2 * n], weights[k], b[0], b[1]);
        mma(softmax.sums[2 * n + 1], weights[k], b[2], b[3]);
      }
    }
    softmax.close();
    UNROLL for (int r = 0; r < 2; r++) {
      const int own = warps_first + lane() / 4 + 8 * r;
      if (own < row || own >= next) continue;
      unsigned* const to = reinterpret_cast<unsigned*>(out + Index(own) * width + head * head_size);
      const float share = __fdividef(1.f, softmax.weight[r]);
      UNROLL for (int n = 0; n < VALUE_SIZE / 8; n++) {
        const unsigned pair = pack(softmax.sums[n][2 * r] * share, softmax.sums[n][2 * r + 1] * share);
        if (8 * n < head_size) to[4 * n + lane() % 4] = pair;
      }
    }
    row = next;
  }
}
