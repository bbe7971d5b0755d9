// Ops that take each token's row alone: norms, a gate, and rotary + KV write.
//
// A norm sums its squares in one chain for each lane, then folds the lanes.
#include <cmath>
#include <type_traits>

#include "ops.h"

namespace tokenyard {
namespace {

constexpr int kFloatsPerTask = 8192;

int rows_per_task(const Rows& rows) { return ceil_div(kFloatsPerTask, rows.width); }

void rotate_head(float* head, const float* norm, const float* angles, const Attention& attention) {
  if (norm) rms_norm(head, head, norm, attention.head_size, attention.norm_eps);
  const int pairs = attention.rotary_size / 2;
  float* __restrict first = head, * __restrict second = head + pairs;
  for (int i = 0; i < pairs; i++) {
    const float a = first[i], b = second[i], cos = angles[i], sin = angles[pairs + i];
    first[i] = a * cos - b * sin;
    second[i] = b * cos + a * sin;
  }
}

// Float16 saturates: one infinity in the cache would turn every later token's attention into NaN.
template <class T>
ALWAYS_INLINE void store_rounded(T* target, Vec v) {
  store(target, std::is_same_v<T, Half> ? min(max(v, splat(-65504.f)), splat(65504.f)) : v);
}

template <class T>
void store_head(const Attention& attention, int block, int offset, int head, const float* key, const float* value) {
  const int size = attention.head_size;
  T *keys = attention.keys<T>(block, head) + offset, *values = attention.values<T>(block, head) + offset * kPanel;
  for (int d = 0; d < size; d += kLanes) {
    T rounded[kLanes];
    store_rounded(rounded, load_up_to(key + d, size - d));
    for (int lane = 0; lane < std::min(kLanes, size - d); lane++) keys[(d + lane) * kBlockSize] = rounded[lane];
    store_rounded(values + d / kPanel * kBlockSize * kPanel + d % kPanel, load_up_to(value + d, size - d));
  }
}

float squares_of(const float* x, int width) {
  Vec squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Vec v = load_up_to(x + i, width - i);
    squares = fma(v, v, squares);
  }
  return sum_lanes(squares);
}

void rescale(float* out, const float* x, const float* weight, int width, float variance) {
  const float scale = 1 / std::sqrt(variance);
  for (int i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
}

}  // namespace

void rms_norm(float* out, const float* x, const float* weight, int width, float eps) {
  rescale(out, x, weight, width, squares_of(x, width) / width + eps);
}

void sum_squares(ThreadPool& pool, const Rows& out, const Rows& qkv, const WideNorm& norm) {
  pool.for_each(qkv.size(), rows_per_task(qkv), [&](int row) {
    out.row(row)[0] = squares_of(qkv.row(row), norm.queries);
    out.row(row)[1] = squares_of(qkv.row(row) + norm.first_counted, norm.queries + norm.keys - norm.first_counted);
  });
}

void normalize(ThreadPool& pool, const Rows& qkv, const Rows& squares, const WideNorm& norm) {
  pool.for_each(qkv.size(), rows_per_task(qkv), [&](int row) {
    float *queries = qkv.row(row), *keys = queries + norm.queries;
    rescale(queries, queries, norm.weight, norm.queries, squares.row(row)[0] / norm.all_queries + norm.eps);
    rescale(keys, keys, norm.weight + norm.queries, norm.keys, squares.row(row)[1] / norm.all_keys + norm.eps);
  });
}

void gate(ThreadPool& pool, const Rows& out, const Rows& x) {
  pool.for_each(x.size(), rows_per_task(x), [&](int row) {
    for (int at = 0; at < out.width; at += kLanes) {
      store(out.row(row) + at,
            silu_times(load(x.row(row) + at), load_up_to(x.row(row) + out.width + at, out.width - at)));
    }
  });
}

void add_norm(ThreadPool& pool, const Rows& out, const Rows& residual, const Rows& x, const float* weight, float eps) {
  pool.for_each(*residual.count, rows_per_task(residual), [&](int row) {
    float* sum = residual.row(row);
    if (x.data) {
      const float* added = x.row(row);
      for (int i = 0; i < residual.width; i++) sum[i] += added[i];
    }
    rms_norm(out.row(row), sum, weight, residual.width, eps);
  });
}

void pick_sampled(const Rows& out, const Rows& x, const Batch& batch) {
  for (int row = 0; row < batch.sampled; row++) std::copy_n(x.row(batch.sampled_rows[row]), x.width, out.row(row));
}

void rotate_and_store(ThreadPool& pool, const Rows& qkv, const Attention& attention, const Batch& batch) {
  const int size = attention.head_size, heads = attention.heads();
  const auto store_kv = attention.cache_type == kFloat16 ? store_head<Half> : store_head<float>;
  // Neighbouring tokens write to the same cache lines of keys, so a task takes a block's worth when there are many.
  pool.for_each(batch.tokens, batch.tokens > batch.sequences ? kBlockSize : 4, [&](int row) {
    const int position = batch.positions[row], block = batch.table.blocks(batch.slots[row])[position / kBlockSize];
    const float* angles = attention.rotary_table + int64_t{position} * attention.rotary_size;
    float* queries = qkv.row(row);
    for (int head = 0; head < heads; head++) rotate_head(queries + head * size, attention.q_norm, angles, attention);
    for (int head = 0; head < attention.kv_heads; head++) {
      float* key = queries + (heads + head) * size;
      rotate_head(key, attention.k_norm, angles, attention);
      store_kv(attention, block, position % kBlockSize, head, key, key + attention.kv_heads * size);
    }
  });
}

}  // namespace tokenyard
