// Ops that take each token's row alone: norms, activations and sums.
//
// A norm sums its squares in one chain for each lane, then folds the lanes.
#include <cmath>

#include "ops.h"

namespace tokenyard {
namespace {

constexpr int kFloatsPerTask = 8192;

int rows_per_task(const Rows& rows) { return ceil_div(kFloatsPerTask, rows.width); }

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
  for (int i = 0; i < width; i++) out[i] = weight ? x[i] * scale * weight[i] : x[i] * scale;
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
  if (kind == kTanh) return 1.f - 2.f / (exp(x + x) + 1.f);
  if (kind == kRelu) return max(x, Vec{});
  // (1 + tanh(u)) / 2 is the sigmoid of 2u.
  return x / (1.f + exp(kind == kSilu ? -x : x * fma(x * x, splat(-0.07135481627f), splat(-1.595769122f))));
}

void add_row(float* sum, const float* added, int width) {
  for (int i = 0; i < width; i++) sum[i] += added[i];
}

void scale_row(float* row, float factor, int width) {
  for (int i = 0; i < width; i++) row[i] *= factor;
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
  if (bias) {
    for (int i = 0; i < width; i++) out[i] = (x[i] - mean) * scale * weight[i] + bias[i];
  } else {
    for (int i = 0; i < width; i++) out[i] = (x[i] - mean) * scale * weight[i];
  }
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

void gate(ThreadPool& pool, const Rows& out, const Rows& gates, const Rows& gated, const Gating& gating) {
  pool.for_each(out.size(), rows_per_task(out), [&](int row) {
    for (int at = 0; at < out.width; at += kLanes) {
      store(out.row(row) + at, gating(load(gates.row(row) + at), load_up_to(gated.row(row) + at, out.width - at)));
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

void add_layer_norm(ThreadPool& pool, const Rows& out, const Rows& residual, const Rows& x, const float* weight,
                    const float* bias, float eps) {
  pool.for_each(residual.size(), rows_per_task(residual), [&](int row) {
    if (x.data) add_row(residual.row(row), x.row(row), residual.width);
    layer_norm(out.row(row), residual.row(row), residual.width, weight, bias, eps);
  });
}

void add_positions(ThreadPool& pool, const Rows& residual, const float* positions, const float* segments,
                   int segment_count, const Batch& batch) {
  pool.for_each(residual.size(), rows_per_task(residual), [&](int row) {
    const int position = batch.positions[row], second = batch.table.settings(batch.slots[row]).second_segment;
    const bool is_second = segment_count > 1 && second && position >= second;
    if (segments) add_row(residual.row(row), segments + is_second * residual.width, residual.width);
    add_row(residual.row(row), positions + int64_t{position} * residual.width, residual.width);
  });
}

void rotate(ThreadPool& pool, const Rows& qkv, const EncoderAttention& own, const float* table, const Batch& batch) {
  const int half = own.head_size / 2;
  pool.for_each(qkv.size(), rows_per_task(qkv), [&](int row) {
    const float *cosines = table + int64_t{batch.positions[row]} * own.head_size, *sines = cosines + half;
    for (int head = 0; head < 2 * own.heads; head++) {
      float* __restrict low = qkv.row(row) + head * own.head_size, * __restrict high = low + half;
      for (int i = 0; i < half; i++) {
        const float first = low[i], second = high[i];
        low[i] = first * cosines[i] - second * sines[i], high[i] = second * cosines[i] + first * sines[i];
      }
    }
  });
}

// A mean adds its rows from first to last.
void pool_rows(ThreadPool& pool, const Rows& out, const Rows& x, PoolingType kind, const Batch& batch) {
  pool.for_each(batch.sampled, [&](int nth) {
    const int last = batch.sampled_rows[nth], first = kind == kLastToken ? last : last - batch.positions[last];
    const int count = kind == kFirstToken ? 1 : last + 1 - first;
    float* own = out.row(nth);
    std::copy_n(x.row(first), x.width, own);
    for (int row = first + 1; row < first + count; row++) {
      for (int i = 0; i < x.width; i += kLanes) {
        const Vec total = load(own + i), next = load(x.row(row) + i);
        store(own + i, kind == kMean ? total + next : next != next ? next : max(total, next));
      }
    }
    if (kind == kMean) scale_row(own, 1.f / count, x.width);
  });
}

void norm_runs(ThreadPool& pool, const Rows& out, const Rows& x, const float* weight, int size, float eps) {
  pool.for_each(x.size(), rows_per_task(x), [&](int row) {
    for (int at = 0; at < x.width; at += size) rms_norm(out.row(row) + at, x.row(row) + at, weight, size, eps);
  });
}

void add(ThreadPool& pool, const Rows& total, const Rows& x, const float* factor) {
  pool.for_each(x.size(), rows_per_task(x), [&](int row) {
    add_row(total.row(row), x.row(row), x.width);
    if (factor) scale_row(total.row(row), *factor, x.width);
  });
}

// A row of logits is long, so it makes several tasks.
void soft_cap(ThreadPool& pool, const Rows& x, float cap) {
  const int stretches = ceil_div(x.width, kFloatsPerTask);
  pool.for_each(x.size() * stretches, [&](int task) {
    float* own = x.row(task / stretches);
    for (int at = task % stretches * kFloatsPerTask, end = std::min(x.width, at + kFloatsPerTask); at < end;
         at += kLanes) {
      store(own + at, cap - 2 * cap / (exp(load(own + at) * (2 / cap)) + 1.f));
    }
  });
}

void scale(ThreadPool& pool, const Rows& x, float factor) {
  pool.for_each(x.size(), rows_per_task(x), [&](int row) { scale_row(x.row(row), factor, x.width); });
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

void square_relu(ThreadPool& pool, const Rows& x) {
  pool.for_each(x.size(), rows_per_task(x), [&](int row) {
    for (float *own = x.row(row), *end = own + x.width; own < end; own += kLanes) {
      const Vec positive = max(load(own), Vec{});
      store(own, positive * positive);
    }
  });
}

void multiply_by_sigmoid(ThreadPool& pool, const Rows& x, const Rows& gates) {
  pool.for_each(x.size(), rows_per_task(x), [&](int row) {
    for (int i = 0; i < x.width; i += kLanes) {
      const Vec gate = gates.width == 1 ? splat(*gates.row(row)) : load(gates.row(row) + i);
      store(x.row(row) + i, load(x.row(row) + i) / (1.f + exp(-gate)));
    }
  });
}

void previous_rows(const Rows& out, const Rows& x, const float* ring, int length, const Batch& batch) {
  for (int row = 0; row < batch.tokens; row++) {
    const int64_t kept = int64_t{batch.slots[row]} * length + (batch.positions[row] + length - 1) % length;
    const bool follows = row && batch.slots[row - 1] == batch.slots[row];
    std::copy_n(follows ? x.row(row - 1) : ring + kept * x.width, x.width, out.row(row));
  }
}

void keep_rows(const Rows& x, float* ring, int length, const Batch& batch) {
  for (int row = 0; row < batch.tokens; row++) {
    if (row + length < batch.tokens && batch.slots[row + length] == batch.slots[row]) continue;
    float* kept = ring + (int64_t{batch.slots[row]} * length + batch.positions[row] % length) * x.width;
    std::transform(x.row(row), x.row(row) + x.width, kept, [](float own) { return std::isfinite(own) ? own : 0.f; });
  }
}

void pick_sampled(const Rows& out, const Rows& x, const Batch& batch) {
  for (int row = 0; row < batch.sampled; row++) std::copy_n(x.row(batch.sampled_rows[row]), x.width, out.row(row));
}

}  // namespace tokenyard
