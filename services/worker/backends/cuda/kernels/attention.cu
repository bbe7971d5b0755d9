// Causal attention over the paged cache, on tensor cores, for prefill and decode alike.
//
//   qkv[tokens, heads + 2 kv_heads, HEAD_SIZE]    cache[blocks, key or value, kv_heads, kBlockSize, HEAD_SIZE]
//   out[tokens, heads, HEAD_SIZE]                 parts[items, heads, HEAD_SIZE + 2]
//
// Blocks lie `block_stride` elements apart. This layer's block table starts `blocks_offset` after a slot's first.
//
// A row is one query head of one token. The rows that share a KV head are packed 16 to a warp, so keys are read once
// for all of them. A row meets its keys in tiles of kKeys, with a running softmax that starts afresh at each multiple
// of SEGMENT, and the segments are folded together from first to last. Both borders are fixed positions, and a tile or
// a segment that a row cannot see changes no bit of it. So a row's result is the same among any neighbours, and whether
// one block walks all its segments or several blocks take one each and `merge_parts` folds them.
#include "common.cuh"

using namespace tokenyard;

namespace {

using Tile = SharedTile<HEAD_SIZE>;
constexpr int kThreads = 32 * WARPS, kRows = 16 * WARPS;
constexpr int kKeys = 2 * kBlockSize, kTilesPerSegment = SEGMENT / kKeys;
constexpr int kStageBytes = 2 * kKeys * Tile::kRowBytes;  // Keys, then values.
constexpr int kPartWidth = HEAD_SIZE + 2;                 // Sums, then their peak and their weight.
constexpr float kNoPeak = -1e30f;                         // Finite, so that the difference of two is 0.

// As attention_work.py writes it, after the number of items.
struct Item {
  int first_token, tokens, slot, position;  // The position of its first token.
  int segment;                              // The only one to take, or below 0 for all.
};

// The factors that bring a total and a new part to a common peak, which becomes the total's.
struct Fold {
  float of_total, of_part;

  DEVICE Fold(float& peak, float part_peak) {
    const float common = fmaxf(peak, part_peak);
    of_total = fast_exp2(peak - common), of_part = fast_exp2(part_peak - common), peak = common;
  }
  DEVICE float operator()(float total, float part) const { return fmaf(part, of_part, total * of_total); }
};

DEVICE int first_visible(int position, int window) { return window ? max(0, position + 1 - window) : 0; }

// A softmax under way for a warp's 16 rows, of which a lane holds parts of two. Scores are in powers of 2.
struct Softmax {
  float peak[2], weight[2], sums[HEAD_SIZE / 8][4];

  DEVICE void reset() {
    UNROLL for (int r = 0; r < 2; r++) peak[r] = kNoPeak, weight[r] = 0;
    UNROLL for (int i = 0; i < HEAD_SIZE / 2; i++) sums[i / 4][i % 4] = 0;
  }

  // Here `weight` is of this lane's columns only. It turns the scores into their weights.
  DEVICE void weigh(float (&scores)[kKeys / 8][4]) {
    UNROLL for (int r = 0; r < 2; r++) {
      float top = peak[r];
      UNROLL for (int i = 0; i < kKeys / 4; i++) top = fmaxf(top, scores[i / 2][2 * r + i % 2]);
      top = reduce_lanes<4>(top, Max());
      const float shrink = fast_exp2(peak[r] - top);
      peak[r] = top, weight[r] *= shrink;
      UNROLL for (int i = 0; i < HEAD_SIZE / 4; i++) sums[i / 2][2 * r + i % 2] *= shrink;
      UNROLL for (int i = 0; i < kKeys / 4; i++) {
        float& score = scores[i / 2][2 * r + i % 2];
        score = fast_exp2(score - top);
        weight[r] += score;
      }
    }
  }

  DEVICE void add_values(const float (&weights)[kKeys / 8][4], unsigned values) {
    UNROLL for (int k = 0; k < kKeys / 16; k++) {
      unsigned a[4], b[4];
      UNROLL for (int i = 0; i < 4; i++) {
        a[i] = pack(weights[2 * k + i / 2][i % 2 * 2], weights[2 * k + i / 2][i % 2 * 2 + 1]);
      }
      UNROLL for (int n = 0; n < HEAD_SIZE / 16; n++) {
        load_matrices_transposed(b, Tile::square(values + Tile::by_columns(), k, n));
        mma(sums[2 * n], a, b[0], b[1]);
        mma(sums[2 * n + 1], a, b[2], b[3]);
      }
    }
  }

  // Here `weight` is the whole row's.
  DEVICE void fold(const Softmax& part) {
    UNROLL for (int r = 0; r < 2; r++) {
      const Fold folded(peak[r], part.peak[r]);
      weight[r] = folded(weight[r], reduce_lanes<4>(part.weight[r], Sum()));
      UNROLL for (int i = 0; i < HEAD_SIZE / 4; i++) {
        sums[i / 2][2 * r + i % 2] = folded(sums[i / 2][2 * r + i % 2], part.sums[i / 2][2 * r + i % 2]);
      }
    }
  }
};

// Copies one tile after another to shared memory. Positions before `begin` and from `end` on arrive as zeros: their
// blocks may belong to another sequence, and hold NaN.
class TileStream {
 public:
  DEVICE TileStream(const Element* head, int plane, int block_stride, const int* blocks, int begin, int end)
      : head_(head),
        blocks_(blocks),
        plane_(plane),
        block_stride_(block_stride),
        begin_(begin),
        end_(end),
        start_(begin / kKeys * kKeys) {
    look_up();
  }

  DEVICE void fetch(unsigned stage) {
    constexpr int kRowsAtOnce = kThreads / Tile::kChunks;
    static_assert(kBlockSize % kRowsAtOnce == 0, "a pass must stay within one block");
    if (start_ < end_) {
      UNROLL for (int first = 0; first < kKeys; first += kRowsAtOnce) {
        const Element* block = head_ + Index(ids_[first / kBlockSize]) * block_stride_;
        const Element* from = block + thread() * 8 + first % kBlockSize * HEAD_SIZE;
        const unsigned to = Tile::below(stage + Tile::own_chunk(), first);
        const int position = start_ + first + thread() / Tile::kChunks;
        const bool valid = position >= begin_ && position < end_;
        copy_async(to, from, valid);
        copy_async(to + kStageBytes / 2, from + plane_, valid);
      }
      start_ += kKeys;
      look_up();  // A tile ahead, so that the next copies need not wait for it.
    }
    commit_copies();
  }

 private:
  DEVICE void look_up() {
    UNROLL for (int i = 0; i < 2; i++) ids_[i] = start_ + i * kBlockSize < end_ ? blocks_[start_ / kBlockSize + i] : 0;
  }

  const Element* head_;
  const int* blocks_;
  int plane_, block_stride_, begin_, end_, start_, ids_[2];
};

// The two rows of which a lane holds parts.
struct Queries {
  unsigned fragments[HEAD_SIZE / 16][4];
  int positions[2];  // Below 0 for a row past the last, which then sees nothing.

  DEVICE void load(int r, const Element* query, int position) {
    positions[r] = position;
    UNROLL for (int i = 0; i < HEAD_SIZE / 8; i++) {
      fragments[i / 2][i % 2 * 2 + r] = position < 0 ? 0 : reinterpret_cast<const unsigned*>(query)[4 * i + lane() % 4];
    }
  }

  DEVICE void score(float (&scores)[kKeys / 8][4], unsigned keys, int start, int window, float scale) const {
    UNROLL for (int k = 0; k < HEAD_SIZE / 16; k++) {
      UNROLL for (int n = 0; n < kKeys / 16; n++) {
        unsigned b[4];
        load_matrices(b, Tile::square(keys + Tile::by_rows(), n, k));
        mma(scores[2 * n], fragments[k], b[0], b[1]);
        mma(scores[2 * n + 1], fragments[k], b[2], b[3]);
      }
    }
    const unsigned reach = window ? window : 1u << 31;  // A later key's distance wraps around, to more than this.
    UNROLL for (int i = 0; i < kKeys / 2; i++) {
      const unsigned distance = positions[i / 2 % 2] - (start + i / 4 * 8 + lane() % 4 * 2 + i % 2);
      scores[i / 4][i % 4] = distance < reach ? scores[i / 4][i % 4] * scale : minus_infinity();
    }
  }
};

DEVICE void walk(Softmax& total, const Queries& queries, TileStream stream, int first_tile, int end, int window,
                 float scale) {
  const unsigned stages = shared_start();
  UNROLL for (int stage = 0; stage < STAGES - 1; stage++) stream.fetch(stages + stage * kStageBytes);
  Softmax part;
  total.reset(), part.reset();
  for (int tile = first_tile, stage = 0; tile * kKeys < end; tile++, stage = stage == STAGES - 1 ? 0 : stage + 1) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();  // This tile is in, and every warp is done with the one before.
    stream.fetch(stages + (stage == 0 ? STAGES - 1 : stage - 1) * kStageBytes);
    float scores[kKeys / 8][4] = {};
    queries.score(scores, stages + stage * kStageBytes, tile * kKeys, window, scale);
    part.weigh(scores);
    part.add_values(scores, stages + stage * kStageBytes + kStageBytes / 2);
    if ((tile + 1) % kTilesPerSegment == 0 || (tile + 1) * kKeys >= end) total.fold(part), part.reset();
  }
  __syncthreads();  // Before the next walk's copies.
}

}  // namespace

// A unit is kRows of an item's rows for one KV head, which takes `passes` units at most. The number of items is read
// here, and blocks go round them, so that one launch in a graph serves any lengths.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attend(Element* out, float* parts, const Element* qkv, const Element* cache, SlotTable table, const int* work,
           const int* head_starts, int heads, int kv_heads, int passes, int window, float scale, int block_stride,
           int blocks_offset) {
  const int units = work[0] * kv_heads * passes;
  for (int unit = static_cast<int>(blockIdx.x); unit < units; unit += static_cast<int>(gridDim.x)) {
    const int index = unit / passes / kv_heads, kv_head = unit / passes % kv_heads, first_row = unit % passes * kRows;
    const Item item = reinterpret_cast<const Item*>(work + 1)[index];
    const int first_head = head_starts[kv_head], group = head_starts[kv_head + 1] - first_head;
    const int end_row = min(first_row + kRows, item.tokens * group);
    int start = first_visible(item.position + first_row / group, window);
    int end = item.position + (end_row - 1) / group + 1;
    if (item.segment >= 0) start = max(start, item.segment * SEGMENT), end = min(end, (item.segment + 1) * SEGMENT);
    if (first_row >= end_row || start >= end) continue;

    const int own_row = first_row + warp() * 16 + lane() / 4;
    Queries queries;
    UNROLL for (int r = 0; r < 2; r++) {
      const int row = min(own_row + 8 * r, end_row - 1), token = item.first_token + row / group;
      const Element* query = qkv + (Index(token) * (heads + 2 * kv_heads) + first_head + row % group) * HEAD_SIZE;
      queries.load(r, query, own_row + 8 * r < end_row ? item.position + row / group : -1);
    }
    const TileStream stream(cache + kv_head * kBlockSize * HEAD_SIZE, kv_heads * kBlockSize * HEAD_SIZE, block_stride,
                            table.blocks(item.slot) + blocks_offset, start, end);
    Softmax total;
    walk(total, queries, stream, start / kKeys, end, window, scale * kLog2E);

    UNROLL for (int r = 0; r < 2; r++) {
      const int row = own_row + 8 * r, head = first_head + row % group;
      if (row >= end_row) continue;
      if (item.segment >= 0) {
        Floats2* const to = reinterpret_cast<Floats2*>(parts + (Index(index) * heads + head) * kPartWidth);
        UNROLL for (int n = 0; n < HEAD_SIZE / 8; n++) {
          to[4 * n + lane() % 4] = {{total.sums[n][2 * r], total.sums[n][2 * r + 1]}};
        }
        if (lane() % 4 == 0) to[HEAD_SIZE / 2] = {{total.peak[r], total.weight[r]}};
      } else {
        const Index at = (Index(item.first_token + row / group) * heads + head) * HEAD_SIZE;
        const float inverse = __fdividef(1.f, total.weight[r]);
        UNROLL for (int n = 0; n < HEAD_SIZE / 8; n++) {
          reinterpret_cast<unsigned*>(out + at)[4 * n + lane() % 4] =
              pack(total.sums[n][2 * r] * inverse, total.sums[n][2 * r + 1] * inverse);
        }
      }
    }
  }
}

// The grid is tokens by heads, with a thread for each dimension. `first_parts` has the item of each token's first
// segment, or is below 0 where the token was not split.
extern "C" __global__ void merge_parts(Element* out, const float* parts, const int* first_parts, const int* positions,
                                       int window) {
  const int first = first_parts[blockIdx.x], position = positions[blockIdx.x];
  if (first < 0) return;
  float peak = kNoPeak, weight = 0, sum = 0;
  UNROLL_8 for (int segment = first_visible(position, window) / SEGMENT; segment <= position / SEGMENT; segment++) {
    const float* part = parts + (Index(first + segment) * gridDim.y + blockIdx.y) * kPartWidth;
    const Fold folded(peak, part[HEAD_SIZE]);
    weight = folded(weight, part[HEAD_SIZE + 1]), sum = folded(sum, part[thread()]);
  }
  out[(Index(blockIdx.x) * gridDim.y + blockIdx.y) * HEAD_SIZE + thread()] = narrow(sum * __fdividef(1.f, weight));
}
