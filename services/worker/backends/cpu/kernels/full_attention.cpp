// Attention with no mask and no cache, as in a vision tower: out[queries, heads * size], from q, k and v of that width.
//
// Keys are taken kKeysAtOnce at a time, in order, with a running softmax. Each sum has one order, set by the operands'
// shapes, so any number of threads gives the same bits. Inputs need no padding.
#include <cmath>

#include "tile.h"

namespace tokenyard {
namespace {

constexpr int kKeysAtOnce = 128;
constexpr int kKeyScoreStride = kKeysAtOnce + kLanes;
constexpr int kQueriesPerTask = 96;

// One head's keys, as panels of [size][kPanel], and its values, as panels of [keys][kPanel]. Zeros pad both.
struct PackedHead {
  int size, keys;
  float* data;

  int64_t floats() const { return int64_t{round_up(keys, kPanel)} * (size + round_up(size, kPanel)); }
  PackedHead at(int head) const { return {size, keys, data + head * floats()}; }
  float* key_panel(int first_key) const { return data + int64_t{first_key} * size; }
  float* value_panel(int first_column) const { return data + int64_t{round_up(keys, kPanel)} * (size + first_column); }

  // The kPanel keys and values from `first` on.
  void write(const Rows& k, const Rows& v, int column, int first) const {
    for (int at = 0; at < kPanel; at++) {
      const bool is_key = first + at < keys;
      for (int d = 0; d < size; d++) key_panel(first)[d * kPanel + at] = is_key ? k.row(first + at)[column + d] : 0;
      for (int d = 0; is_key && d < size; d += kPanel) {
        float* own = value_panel(d) + int64_t{first + at} * kPanel;
        std::fill(std::copy_n(v.row(first + at) + column + d, std::min(kPanel, size - d), own), own + kPanel, 0.f);
      }
    }
  }
};

// A total is a row of weighted values, then the largest score so far, then the sum of the weights. This turns `count`
// more scores into weights, and rescales the total to their largest.
void weigh_keys(float* scores, int count, float* total, int width) {
  const int padded = round_up(count, kPanel);
  std::fill(scores + count, scores + padded, -kInfinity);
  Vec largest = splat(total[width]), sum{};
  for (int i = 0; i < padded; i += kLanes) largest = max(largest, load(scores + i));
  const float top = max_lanes(largest);
  for (int i = 0; i < padded; i += kLanes) {
    const Vec weights = exp(load(scores + i) - top);
    store(scores + i, weights);
    sum += weights;
  }
  if (top != total[width]) {
    const Vec scale = exp(splat(total[width] - top));
    for (int d = 0; d < width; d += kLanes) store(total + d, load(total + d) * scale);
    total[width] = top, total[width + 1] *= scale[0];
  }
  total[width + 1] += sum_lanes(sum);
}

void attend_queries(const Rows& out, const Rows& q, const PackedHead& head, int column, int first_row, int rows) {
  thread_local std::vector<float> buffer;
  const int size = head.size, width = round_up(size, kPanel), stride = width + kLanes;
  float* scores = at_least(buffer, kQueriesPerTask * (kKeyScoreStride + 2 * stride));
  float *queries = scores + kQueriesPerTask * kKeyScoreStride, *totals = queries + kQueriesPerTask * stride;
  const float scale = 1 / std::sqrt(static_cast<float>(size));
  std::fill_n(totals, rows * stride, 0.f);
  for (int row = 0; row < rows; row++) {
    for (int d = 0; d < size; d++) queries[row * stride + d] = q.row(first_row + row)[column + d] * scale;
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
  for (int start = 0; start < head.keys; start += kKeysAtOnce) {
    const int count = std::min(kKeysAtOnce, head.keys - start);
    for (int at = 0; at < count; at += kPanel) {
      multiply(scores + at, kKeyScoreStride, false, queries, stride, head.key_panel(start + at), size);
    }
    for (int row = 0; row < rows; row++)
      weigh_keys(scores + row * kKeyScoreStride, count, totals + row * stride, width);
    for (int d = 0; d < width; d += kPanel) {
      multiply(totals + d, stride, true, scores, kKeyScoreStride, head.value_panel(d) + start * kPanel, count);
    }
  }
  for (int row = 0; row < rows; row++) {
    const float *total = totals + row * stride, share = 1 / total[width + 1];
    for (int d = 0; d < size; d++) out.row(first_row + row)[column + d] = total[d] * share;
  }
}

}  // namespace

void attend_all(ThreadPool& pool, const Rows& out, const Rows& q, const Rows& k, const Rows& v, int heads) {
  std::vector<float> room;
  PackedHead packed{q.width / heads, k.size(), nullptr};
  packed.data = at_least(room, heads * packed.floats());
  const int panels = ceil_div(packed.keys, kPanel), groups = ceil_div(q.size(), kQueriesPerTask);
  pool.for_each(panels, [&](int panel) {
    for (int head = 0; head < heads; head++) packed.at(head).write(k, v, head * packed.size, panel * kPanel);
  });
  pool.for_each(heads * groups, [&](int task) {
    const int head = task / groups, first = task % groups * kQueriesPerTask;
    attend_queries(out, q, packed.at(head), head * packed.size, first, std::min(kQueriesPerTask, q.size() - first));
  });
}

}  // namespace tokenyard
