// Causal attention over the paged cache, on tensor cores, for prefill and decode alike. softmax.cuh has its order of
// sums.
//
//   qkv[tokens, row_width], which starts with [heads, KEY_SIZE]     keys[blocks, kv_heads, kBlockSize, KEY_SIZE]
//   out[tokens, heads, VALUE_SIZE]                                  values[blocks, kv_heads, kBlockSize, VALUE_STRIDE]
//   parts[any, heads, kBands, kPartWidth]
//
// Blocks lie `block_stride` elements apart. This layer's block table starts `blocks_offset` after a slot's first. The
// values may be the first columns of the keys, as in latent attention.
//
// With WHOLE_IMAGES, an image's tokens see up to its end. An item's tokens then all see that far, and it is not split.
//
// A row is one query head of one token. The rows that share a KV head are packed 16 to a warp, so keys are read once
// for all of them. With one warp, the kernel also does the work of its neighbours, which saves two launches a layer: it
// merges the parts of a split context, and with `rotates` it does all that rotate_and_store does.
#include "attention_work.cuh"
#include "cache.cuh"
#include "rotary.cuh"
#include "slab_stream.cuh"
#include "softmax.cuh"

using namespace tokenyard;

namespace {

constexpr bool kMerges = WARPS == 1, kCanRotate = WARPS == 1 && KEY_SIZE == VALUE_SIZE;

// Codes arrive in stages of half the size, and are widened from there. Several warps take two slabs in turn for that.
constexpr int kStageBytes = kSlabBytes / 2 * sizeof(Cached), kWidened = FLOAT8_CACHE ? (WARPS == 1 ? 1 : 2) : 0;
constexpr int kQueriesStart = STAGES * kStageBytes + kWidened * kSlabBytes,
              kQueryBytes = 2 * KEY_SIZE + 16;  // Padded, for the banks.
constexpr int kNextUnitsStart = kQueriesStart + kRows * kQueryBytes;

// A warp's 16 rows. They lie in shared memory, and as many of their columns as there is room for stay in registers.
struct Queries {
  static constexpr int kKept = WARPS == 1 || KEY_SIZE < 64 || kKeySlabs > 1 ? 1 : 4;  // In sixteens.
  unsigned kept[kKept][4];
  int positions[2];  // Of the two rows of which this lane holds parts.
  int first, last;   // The warp's positions. With no rows, the last is below 0.

  // If the rows see up to `image_last`, that is their `first`: the last key that all of them see.
  DEVICE Queries(const Unit& unit, int image_last) {
    const int row = unit.first_row + 16 * warp();
    UNROLL for (int r = 0; r < 2; r++) positions[r] = unit.position(row + lane() / 4 + 8 * r);
    first = unit.position(row), last = row < unit.end_row ? unit.position(row + 15) : -1;
    if (WHOLE_IMAGES) first = last < 0 ? -1 : max(first, image_last);
    UNROLL for (int k = 0; k < kKept; k++) load(kept[k], k);
  }

  static DEVICE unsigned address(int row) { return shared_start() + kQueriesStart + (16 * warp() + row) * kQueryBytes; }

  static DEVICE void load(unsigned (&to)[4], int k) {
    load_matrices(to, address(lane() % 16) + lane() / 16 * 16 + 32 * k);
  }

  DEVICE void score(float (&scores)[kKeys / 8][4], int slab, unsigned keys) const {
    UNROLL for (int k = 0; k < kSlab / 16; k++) {
      if (16 * k >= columns_of(slab)) continue;
      const int overall = slab * kSlab / 16 + k;
      unsigned a[4], b[4];
      UNROLL for (int i = 0; i < 4; i++) a[i] = kept[overall % kKept][i];
      if (overall >= kKept) load(a, overall);
      UNROLL for (int n = 0; n < kKeys / 16; n++) {
        load_matrices(b, Slab::square(keys + Slab::by_rows(), n, k));
        mma(scores[2 * n], a, b[0], b[1]);
        mma(scores[2 * n + 1], a, b[2], b[3]);
      }
    }
  }

  // Only a tile on the diagonal, or on the window's edge, has anything to hide.
  DEVICE void mask(float (&scores)[kKeys / 8][4], int start, int window) const {
    if (start + kKeys - 1 <= first && start >= first_visible(last, window)) return;
    UNROLL for (int i = 0; i < kKeys / 2; i++) {
      const int position = positions[i / 2 % 2], key = start + i / 4 * 8 + lane() % 4 * 2 + i % 2;
      const int ahead = WHOLE_IMAGES ? max(first - position, 0) : 0;
      // A later key's distance wraps around, to more than this.
      const unsigned reach = position + 1 - first_visible(position, window);
      if (static_cast<unsigned>(position + ahead - key) >= reach + ahead) scores[i / 4][i % 4] = minus_infinity();
    }
  }
};

DEVICE void add_values(Softmax& softmax, const unsigned (&weights)[kKeys / 16][4], unsigned values) {
  UNROLL for (int i = 0; i < kKeys / 16 * (kValues / 16); i++) {
    const int k = i / (kValues / 16), n = i % (kValues / 16);
    unsigned b[4];
    load_matrices_transposed(b, Slab::square(values + Slab::by_columns(), k, n));
    mma(softmax.sums[2 * n], weights[k], b[0], b[1]);
    mma(softmax.sums[2 * n + 1], weights[k], b[2], b[3]);
  }
}

// Over the keys from `begin` to `end`, of which the stream has fetched STAGES - 1 slabs. Registers hold a segment and a
// span. The sum of earlier spans is seldom touched, and waits in `carried`, where each row of each block has a part.
DEVICE void walk(Softmax& span, const Queries& queries, SlabStream& stream, float* carried, int begin, int end,
                 int window, float scale) {
  const unsigned first_stage = shared_start(), last_stage = first_stage + (STAGES - 1) * kStageBytes;
  unsigned stage = last_stage, turn = 0;
  // Returns where its elements are.
  const auto next_slab = [&](int slab) {
    const unsigned spent = stage, widened = last_stage + kStageBytes + turn;
    stage = stage == last_stage ? first_stage : stage + kStageBytes;
    wait_for_copies<STAGES - 2>();
    if (kWidened == 1) __syncwarp();
    if (kWidened) SlabStream::widen_slab(slab, stage, widened), turn ^= kWidened == 2 ? kSlabBytes : 0;
    __syncthreads();  // This slab is in, and every warp is done with the one before.
    stream.fetch((slab + STAGES - 1) % (kKeySlabs + 1), spent);
    return kWidened ? widened : stage;
  };

  Softmax segment;
  span.reset(), segment.reset();
  NO_UNROLL for (int start = begin / kKeys * kKeys; start < end; start += kKeys) {
    const bool sees = WARPS == 1 || start <= queries.last || (WHOLE_IMAGES && start <= queries.first),
               is_last = start + kKeys >= end;
    float scores[kKeys / 8][4] = {};
    UNROLL for (int slab = 0; slab < kKeySlabs; slab++) {
      const unsigned keys = next_slab(slab);
      if (sees) queries.score(scores, slab, keys);
    }
    const unsigned values = next_slab(kKeySlabs);
    if (sees) {
      unsigned weights[kKeys / 16][4];
      queries.mask(scores, start, window);
      segment.weigh(weights, scores, scale);
      add_values(segment, weights, values);
    }
    if ((start + kKeys) % SEGMENT && !is_last) continue;
    segment.close(), span.fold(segment);
    if ((start + kKeys) % SPAN == 0 || is_last) {
      float* const own = carried + (static_cast<int>(blockIdx.x) * kRows + 16 * warp() + lane() / 4) * kPartWidth;
      if (start / SPAN > begin / SPAN) {
        UNROLL for (int r = 0; r < 2; r++) segment.load(r, own + 8 * r * kPartWidth);
        __syncwarp();
        segment.fold(span), span = segment;
      }
      if (!is_last) span.store(0, own), span.store(1, own + 8 * kPartWidth), span.reset();
    }
    segment.reset();
  }
}

// The cache gets those of the item's tokens that lie from `begin` to `end`. Other units may write the same bytes.
DEVICE void store_new_keys(const Unit& unit, const Element* keys, int row_width, int to_values, const Pages& pages,
                           const Rotary& rotary, const float* norm, const CacheScales& scales, int begin, int end) {
  const float key_scale = scales.key(unit.kv_head), value_scale = scales.value(unit.kv_head);
  for (int first = max(begin, unit.item.position); first < end; first += 32 / kHeadLanes) {
    const int own = first + lane() / kHeadLanes, position = min(own, end - 1);
    const int token = unit.item.first_token + position - unit.item.position;
    const Element* from = keys + Index(token) * row_width;
    const Index at = Index(pages.blocks[position / kBlockSize]) * pages.block_stride + position % kBlockSize * KEY_SIZE;
    rotary.apply(own < end, from, norm, token, position, from + to_values, [&](int i, float key, float value) {
      pages.keys[at + i] = cached_key(key, value, key_scale), pages.values[at + i] = finite_cached(value, value_scale);
    });
  }
  __syncwarp();
}

// To shared memory. Rows past the last keep whatever was there, and reach only sums that are never stored.
DEVICE void stage_queries(const Unit& unit, const Element* qkv, int row_width, bool rotates, const Rotary& rotary,
                          const float* norm, const float* scales) {
  const int warps_first = unit.first_row + 16 * warp();
  NO_UNROLL for (int first = 0; first < 16 && warps_first + first < unit.end_row; first += 32 / kHeadLanes) {
    const int own = first + lane() / kHeadLanes, row = min(warps_first + own, unit.end_row - 1);
    const Element* from = qkv + Index(unit.item.first_token + row / unit.group) * row_width +
                          (unit.first_head + row % unit.group) * KEY_SIZE;
    if (kCanRotate && rotates) {
      Element* const to = shared_at<Element>(Queries::address(own));
      const float factor = scales ? scales[unit.position(row)] : 1.f;
      rotary.apply(true, from, norm, unit.item.first_token + row / unit.group, unit.position(row), nullptr,
                   [&](int i, float x, float) { to[i] = narrow(x * factor); });
      continue;
    }
    for (int chunk = lane() % kHeadLanes; chunk < KEY_SIZE / 8; chunk += kHeadLanes) {
      copy_async(Queries::address(own) + 16 * chunk, reinterpret_cast<const Chunk*>(from) + chunk, true);
    }
  }
  commit_copies();
  wait_for_copies<0>();
  __syncwarp();
}

struct Endings {
  const float* sinks;
  CacheScales scales;
  const int* head_starts;

  DEVICE Ending of(int head) const {
    int kv_head = 0;
    while (FLOAT8_CACHE && head_starts[kv_head + 1] <= head) kv_head++;
    return {sinks ? sinks[head] * kLog2E : minus_infinity(), scales.value(kv_head)};
  }
};

// `place` is the row's among the item's [tokens, heads, kBands].
DEVICE void merge(Element* out, const float* parts, const Item& item, int place, int heads, int window,
                  const Endings& endings) {
  const Index rows = heads * kBands;
  merge_row(out + (item.first_token * rows + place) * kValues, parts + (item.first_part * rows + place) * kPartWidth,
            item.tokens * rows * kPartWidth, item.part_keys, item.position + place / (heads * kBands), window,
            endings.of(place / kBands % heads));
}

// Of the units that share these rows, the last to end merges them. Which one that is changes no bit.
DEVICE void merge_if_last(Element* out, const float* parts, unsigned* arrivals, const Unit& unit, int heads, int window,
                          const Endings& endings) {
  const Item& item = unit.item;
  const unsigned others = unit.last_key() / item.part_keys - unit.first_key(window) / item.part_keys;
  unsigned* const arrived = arrivals + item.first_token * heads * kBands + unit.place(unit.first_row, heads);
  __threadfence();
  __syncwarp();
  if (reduce_lanes(lane() == 0 ? atomicInc(arrived, others) : 0u, Max()) != others) return;
  __threadfence();
  for (int row = unit.first_row + lane() / RowPart::kLanes; row < unit.end_row; row += 32 / RowPart::kLanes) {
    merge(out, parts, item, unit.place(row, heads), heads, window, endings);
  }
}

// Where a block's first thread tells the others. Two places take turns, so one barrier is enough.
DEVICE unsigned* next_unit(int turn) { return shared_at<unsigned>(shared_start() + kNextUnitsStart) + turn; }

}  // namespace

// The number of items is read here, and each block takes the next unit when it is free. So one launch in a graph serves
// any step. `counters` has the number of units taken, and then one for each row. They all wrap around to 0 by the end.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attend(Element* out, float* parts, float* carried, int* counters, const Element* qkv, Cached* keys, Cached* values,
           SlotTable table, const int* work, const int* head_starts, const float* rotary_table, const float* q_norm,
           const float* k_norm, const float* query_scales, const float* cache_scales, const float* sinks,
           const float* rotary_axes, const int* image_rows, int rotates, int rotary_size, int pair_distance,
           int norms_values, int stores, float eps, int row_width, int heads, int kv_heads, int largest_group,
           int window, float scale, int block_stride, int blocks_offset) {
  const Work& items = *reinterpret_cast<const Work*>(work);
  const int passes = (items.most_tokens * largest_group + kRows - 1) / kRows;
  const int units = items.count * kv_heads * kBands * passes;
  unsigned* const taken = reinterpret_cast<unsigned*>(counters);
  const ImageRow* const offsets = reinterpret_cast<const ImageRow*>(image_rows);
  const Rotary rotary = {rotary_table, rotary_size,       pair_distance, KEY_SIZE,
                         eps,          norms_values != 0, rotary_axes,   offsets};
  const Endings endings = {sinks, {cache_scales, kv_heads}, head_starts};

  for (int index = static_cast<int>(blockIdx.x), turn = 0; index < units; turn ^= 1) {
    const auto take_next = [&] {
      if (thread() == 0) *next_unit(turn) = gridDim.x + atomicInc(taken, units - 1);
    };
    const Unit unit(items, head_starts, kv_heads, passes, index);
    const int part_keys = unit.item.part_keys, begin = max(unit.first_key(window), unit.item.part * part_keys);
    const int ahead = WHOLE_IMAGES ? offsets[unit.item.first_token].ahead : 0;
    const int last_key = ahead ? unit.item.position + ahead : unit.last_key();
    const int end = part_keys ? min(last_key + 1, (unit.item.part + 1) * part_keys) : last_key + 1;
    if (unit.first_row < unit.end_row && begin < end) {
      const Pages pages = {keys + unit.kv_head * kBlockSize * KEY_SIZE,
                           values + unit.kv_head * kBlockSize * VALUE_STRIDE,
                           table.blocks(unit.item.slot) + blocks_offset, block_stride};
      if (kCanRotate && rotates && stores) {
        store_new_keys(unit, qkv + (heads + unit.kv_head) * KEY_SIZE, row_width, kv_heads * KEY_SIZE, pages, rotary,
                       k_norm, endings.scales, begin, end);
      }
      SlabStream stream(pages, unit.band, begin, end);
      UNROLL for (int i = 0; i < STAGES - 1; i++) stream.fetch(i % (kKeySlabs + 1), shared_start() + i * kStageBytes);
      take_next();  // While the first keys are on their way.
      stage_queries(unit, qkv, row_width, rotates, rotary, q_norm, query_scales);
      const Queries queries(unit, ahead ? last_key : 0);
      Softmax total;
      walk(total, queries, stream, carried, begin, end, window, scale * kLog2E * endings.scales.key(unit.kv_head));

      const Unit done(items, head_starts, kv_heads, passes, index);  // Read again: the walk needs the registers.
      const Item& item = done.item;
      UNROLL for (int r = 0; r < 2; r++) {
        const int row = done.first_row + 16 * warp() + lane() / 4 + 8 * r;
        if (row >= done.end_row) continue;
        const int first = item.part_keys ? item.first_part + item.part * item.tokens : item.first_token;
        const Index at = Index(first) * heads * kBands + done.place(row, heads);
        item.part_keys ? total.store(r, parts + at * kPartWidth)
                       : total.write_result(r, out + at * kValues, endings.of(done.first_head + row % done.group));
      }
      if (kMerges && item.part_keys) merge_if_last(out, parts, taken + 1, done, heads, window, endings);
    } else {
      take_next();
    }
    __syncthreads();  // Also before the next unit's copies.
    index = static_cast<int>(*next_unit(turn));
  }
}

// `work` has one item for each run of tokens that was split. Its rows are spread over the whole grid.
extern "C" __global__ void __launch_bounds__(32, 1)
    merge_parts(Element* out, const float* parts, const int* work, const int* head_starts, const float* cache_scales,
                const float* sinks, int heads, int kv_heads, int window) {
  const Endings endings = {sinks, {cache_scales, kv_heads}, head_starts};
  const Work& items = *reinterpret_cast<const Work*>(work);
  const int most = items.most_tokens * heads * kBands, at_once = 32 / RowPart::kLanes;
  for (int row = static_cast<int>(blockIdx.x) * at_once + lane() / RowPart::kLanes; row < items.count * most;
       row += static_cast<int>(gridDim.x) * at_once) {
    const Item& item = items.item(row / most);
    if (row % most < item.tokens * heads * kBands) merge(out, parts, item, row % most, heads, window, endings);
  }
}
