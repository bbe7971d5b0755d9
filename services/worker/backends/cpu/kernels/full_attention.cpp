// Attention with no cache, in which every query sees every key, or those within its reach: over an image's patches in
// a vision tower, or over each sequence of a step in an encoder. out[queries, heads * size], from q, k and v.
//
// Keys are taken kKeysAtOnce at a time, in order, with a running softmax. Each sum has one order, set by its own
// sequence's length, so any batch and any number of threads give the same bits. Inputs need no padding.
#include <cmath>

#include "tile.h"

namespace tokenyard {
namespace {

constexpr int kKeysAtOnce = 128;
constexpr int kKeyScoreStride = kKeysAtOnce + kLanes;
constexpr int kQueriesAtOnce = 96;
constexpr int kQueriesPerPacking = 4 * kQueriesAtOnce;  // In an encoder, each task packs the keys for itself.

// One head's keys, as panels of [size][kPanel], and its values, as panels of [keys][kPanel]. Zeros pad both.
struct PackedHead {
  int size, keys;
  float* data;

  int64_t floats() const { return int64_t{round_up(keys, kPanel)} * (size + round_up(size, kPanel)); }
  PackedHead at(int head) const { return {size, keys, data + head * floats()}; }
  float* key_panel(int first_key) const { return data + int64_t{first_key} * size; }
  float* value_panel(int first_column) const { return data + int64_t{round_up(keys, kPanel)} * (size + first_column); }

  // The kPanel keys and values from `first` on. Both have a row every `stride` floats.
  void write(const float* k, int64_t k_stride, const float* v, int64_t v_stride, int first) const {
    const int count = std::min(kPanel, keys - first);
    float* const panel = key_panel(first);
    if (count < kPanel) std::fill_n(panel, size * kPanel, 0.f);
    for (int at = 0; at < count; at++) {
      const float *key = k + (first + at) * k_stride, *value = v + (first + at) * v_stride;
      for (int d = 0; d < size; d++) panel[d * kPanel + at] = key[d];
      for (int d = 0; d < round_up(size, kPanel); d += kLanes) {
        float* own = value_panel(d / kPanel * kPanel) + int64_t{first + at} * kPanel + d % kPanel;
        store(own, d < size ? load_up_to(value + d, size - d) : Vec{});
      }
    }
  }
};

// What a run of queries sees of a packed head.
struct View {
  int first_key, end_key;
  const float* added = nullptr;  // Null, or what the first query's score of each key gets. Row r's is r before it.
};

// A total is a row of weighted values, then the largest score so far, then the sum of the weights. This turns `count`
// more scores into weights, and rescales the total to their largest.
void weigh_keys(float* scores, int count, float* total, int width) {
  const int padded = round_up(count, kLanes);
  store(scores + count, splat(-kInfinity));
  Vec largest = splat(total[width]), sum{};
  for (int i = 0; i < padded; i += kLanes) largest = max(largest, load(scores + i));
  const float top = max_lanes(largest);
  for (int i = 0; i < padded; i += kLanes) {
    const Vec weights = exp(load(scores + i) - top);
    store(scores + i, weights);
    sum += weights;
  }
  if (top != total[width] && total[width + 1] != 0) {
    const Vec scale = exp(splat(total[width] - top));
    for (int d = 0; d < width; d += kLanes) store(total + d, load(total + d) * scale);
    total[width + 1] *= scale[0];
  }
  total[width] = top, total[width + 1] += sum_lanes(sum);
}

void attend_queries(const Rows& out, const Rows& q, const PackedHead& head, int column, int first_row, int rows,
                    const View& view) {
  thread_local std::vector<float> buffer;
  const int size = head.size, width = round_up(size, kPanel), stride = width + kLanes;
  float* scores = at_least(buffer, kQueriesAtOnce * (kKeyScoreStride + 2 * stride));
  float *queries = scores + kQueriesAtOnce * kKeyScoreStride, *totals = queries + kQueriesAtOnce * stride;
  const float scale = 1 / std::sqrt(static_cast<float>(size));
  std::fill_n(totals, rows * stride, 0.f);
  for (int row = 0; row < rows; row++) {
    for (int d = 0; d < size; d += kLanes) {
      store(queries + row * stride + d, load_up_to(q.row(first_row + row) + column + d, size - d) * scale);
    }
    totals[row * stride + width] = std::numeric_limits<float>::lowest();
  }
  // Goes on with `sums`, or starts them, for every row. The panel stays in the L1 cache meanwhile.
  const auto multiply = [rows](float* sums, int sums_stride, bool adds, const float* x, int x_stride,
                               const float* panel, int depth) {
    Lookahead none{reinterpret_cast<uintptr_t>(panel), 0};
    for_row_tiles(rows, [&](int first, int count) {
      across_panel(count, [&](auto& tile) INLINED {
        if (adds) tile.load_from(sums + first * sums_stride, sums_stride);
        tile.add(x + first * x_stride, x_stride, Panel<float, kPanel>{panel, panel + kHalfPanel}, depth, none);
        tile.store_to(sums + first * sums_stride, sums_stride);
      });
    });
  };
  for (int start = view.first_key; start < view.end_key; start += kKeysAtOnce) {
    const int count = std::min(kKeysAtOnce, view.end_key - start);
    for (int at = 0; at < count; at += kPanel) {
      multiply(scores + at, kKeyScoreStride, false, queries, stride, head.key_panel(start + at), size);
    }
    for (int row = 0; row < rows; row++) {
      float* own = scores + row * kKeyScoreStride;
      for (int i = 0; view.added && i < count; i += kLanes) {
        store(own + i, load(own + i) + load(view.added + start + i - row));
      }
      weigh_keys(own, count, totals + row * stride, width);
    }
    for (int d = 0; d < width; d += kPanel) {
      multiply(totals + d, stride, true, scores, kKeyScoreStride, head.value_panel(d) + start * kPanel, count);
    }
  }
  for (int row = 0; row < rows; row++) {
    const float* __restrict total = totals + row * stride, share = 1 / total[width + 1];
    float* __restrict own = out.row(first_row + row) + column;
    for (int d = 0; d < size; d++) own[d] = total[d] * share;
  }
}

// Some queries of one sequence.
struct Stretch {
  int first_row, length;  // The sequence's.
  int first_query, end_query;
};

View keys_in_reach(int first_query, int end_query, int length, int reach) {
  if (!reach) return {0, length};
  return {std::max(first_query - reach, 0) / kPanel * kPanel, std::min(end_query + reach, length)};
}

// By the distance from a query to a key, from `least` to `most`. It returns the place of distance 0.
const float* added_by_distance(const EncoderAttention& own, int head, int least, int most) {
  thread_local std::vector<float> buffer;
  float* const added = at_least(buffer, most - least + 1 + kLanes) - least;
  for (int distance = least; distance <= most; distance++) {
    const int place = std::clamp(distance, -kFarthestBucket, kFarthestBucket) + kFarthestBucket;
    const float bias = own.biases ? own.biases[static_cast<int>(own.buckets[place]) * own.heads + head] : 0;
    added[distance] = own.reach && std::abs(distance) > own.reach ? -kInfinity : bias;
  }
  return added;
}

void attend_stretch(const Rows& out, const Rows& qkv, const EncoderAttention& own, const Stretch& stretch, int head) {
  thread_local std::vector<float> buffer;
  const auto [first_row, length, first_query, end_query] = stretch;
  const int column = head * own.head_size, width = own.heads * own.head_size;
  const View all = keys_in_reach(first_query, end_query, length, own.reach);
  PackedHead packed{own.head_size, all.end_key - all.first_key, nullptr};
  packed.data = at_least(buffer, packed.floats());
  const float* keys = qkv.row(first_row + all.first_key) + width + column;
  for (int first = 0; first < packed.keys; first += kPanel) {
    packed.write(keys, qkv.stride, keys + width, qkv.stride, first);
  }
  const bool adds = own.reach || own.biases;
  const float* added =
      adds ? added_by_distance(own, head, all.first_key - end_query, all.end_key - first_query) : nullptr;
  for (int query = first_query; query < end_query; query += kQueriesAtOnce) {
    const int rows = std::min(kQueriesAtOnce, end_query - query);
    const View seen = keys_in_reach(query, query + rows, length, own.reach);
    const View view = {seen.first_key - all.first_key, seen.end_key - all.first_key,
                       adds ? added + all.first_key - query : nullptr};
    attend_queries(out, qkv, packed, column, first_row + query, rows, view);
  }
}

}  // namespace

void attend_all(ThreadPool& pool, const Rows& out, const Rows& q, const Rows& k, const Rows& v, int heads) {
  std::vector<float> room;
  PackedHead packed{q.width / heads, k.size(), nullptr};
  packed.data = at_least(room, heads * packed.floats());
  const int panels = ceil_div(packed.keys, kPanel), groups = ceil_div(q.size(), kQueriesAtOnce);
  pool.for_each(panels, [&](int panel) {
    for (int head = 0, column = 0; head < heads; head++, column += packed.size) {
      packed.at(head).write(k.data + column, k.stride, v.data + column, v.stride, panel * kPanel);
    }
  });
  pool.for_each(heads * groups, [&](int task) {
    const int head = task / groups, first = task % groups * kQueriesAtOnce;
    const int rows = std::min(kQueriesAtOnce, q.size() - first);
    attend_queries(out, q, packed.at(head), head * packed.size, first, rows, {0, packed.keys});
  });
}

void attend_within(ThreadPool& pool, const Rows& out, const Rows& qkv, const EncoderAttention& own,
                   const Batch& batch) {
  std::vector<Stretch> stretches;
  for (int sequence = 0; sequence < batch.sequences; sequence++) {
    const int first_row = batch.sequence_starts[sequence], length = batch.sequence_starts[sequence + 1] - first_row;
    for (int query = 0; query < length; query += kQueriesPerPacking) {
      stretches.push_back({first_row, length, query, std::min(length, query + kQueriesPerPacking)});
    }
  }
  pool.for_each(static_cast<int>(stretches.size()) * own.heads,
                [&](int task) { attend_stretch(out, qkv, own, stretches[task / own.heads], task % own.heads); });
}

}  // namespace tokenyard
