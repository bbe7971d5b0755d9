// Ops that take each token's row alone: norms, activations, sums, and rotary + KV write.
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

// The error function is Abramowitz and Stegun's 7.1.26, which is good to 1.5e-7.
ALWAYS_INLINE Vec gelu(Vec x) {
  const Vec z = max(x, -x) * 0.70710678f, t = 1.f / fma(z, splat(0.3275911f), splat(1.f));
  Vec series = splat(1.061405429f);
  constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  UNROLL for (float term : kTerms) series = fma(series, t, splat(term));
  const Vec tail = 0.5f * series * t * exp(-z * z);
  return x * (x < 0.f ? tail : 1.f - tail);
}

ALWAYS_INLINE Vec activation(Vec x, Activation kind) {
  if (kind == kGelu) return gelu(x);
  // (1 + tanh(u)) / 2 is the sigmoid of 2u.
  return x / (1.f + exp(kind == kSilu ? -x : x * fma(x * x, splat(-0.07135481627f), splat(-1.595769122f))));
}

void add_row(float* sum, const float* added, int width) {
  for (int i = 0; i < width; i++) sum[i] += added[i];
}

void layer_norm(float* out, const float* x, int width, const float* weight, const float* bias, float eps) {
  Vec sums{}, squares{};
  for (int i = 0; i < width; i += kLanes) sums += load_up_to(x + i, width - i);
  const float mean = sum_lanes(sums) / width;
  for (int i = 0; i < width; i += kLanes) {
    const Vec centered = load_up_to(x + i, width - i, mean) - mean;
    squares = fma(centered, centered, squares);
  }
  const float scale = 1 / std::sqrt(sum_lanes(squares) / width + eps);
  for (int i = 0; i < width; i++) out[i] = (x[i] - mean) * scale * weight[i] + bias[i];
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
    if (x.data) add_row(sum, x.row(row), residual.width);
    rms_norm(out.row(row), sum, weight, residual.width, eps);
  });
}

void norm(ThreadPool& pool, const Rows& out, const Rows& x, const float* weight, const float* bias, float eps) {
  pool.for_each(x.size(), rows_per_task(x), [&](int row) {
    if (bias) return layer_norm(out.row(row), x.row(row), x.width, weight, bias, eps);
    rms_norm(out.row(row), x.row(row), weight, x.width, eps);
  });
}

void add(ThreadPool& pool, const Rows& residual, const Rows& x) {
  pool.for_each(x.size(), rows_per_task(x), [&](int row) { add_row(residual.row(row), x.row(row), x.width); });
}

void scale(ThreadPool& pool, const Rows& x, float factor) {
  pool.for_each(x.size(), rows_per_task(x), [&](int row) {
    float* own = x.row(row);
    for (int i = 0, width = x.width; i < width; i++) own[i] *= factor;
  });
}

void activate(ThreadPool& pool, const Rows& x, const Rows& times, Activation kind) {
  pool.for_each(x.size(), rows_per_task(x), [&](int row) {
    float* own = x.row(row);
    const float* factors = times.data ? times.row(row) : nullptr;
    for (int i = 0, width = x.width; i < width; i += kLanes) {
      const Vec value = activation(load(own + i), kind);
      store(own + i, factors ? value * load_up_to(factors + i, width - i) : value);
    }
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
    const int position = batch.positions[row], block = attention.blocks(batch, row)[position / kBlockSize];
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
