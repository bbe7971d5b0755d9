// The ops and their operands. native.py mirrors the structs.
#pragma once

#include <cstdint>

#include "../../slot_table.h"
#include "simd.h"
#include "thread_pool.h"

namespace tokenyard {

enum Type : int32_t { kFloat32, kFloat16, kBFloat16 };

constexpr int kPanel = 32;  // Output columns that are stored, and computed, together.

// Float32 activations. `stride` covers `width` rounded up to a panel, and ops may write that far.
struct Rows {
  float* data;
  const int32_t* count;  // Read when the op runs, so that one recording serves every step.
  int32_t width, stride;

  float* row(int index) const { return data + int64_t{index} * stride; }
};

// Panels of [inputs][kPanel] weights, the last one padded with zeros. A gated matrix gives the lower half of each
// panel to gates, and the upper half to the outputs that they gate. In bfloat16, columns j and j + 16 share a 32-bit
// word, so that one shift and one mask widen it.
struct Matrix {
  void* data;
  int32_t outputs, inputs;
  Type type;
  int32_t gated;
};

struct Batch {
  int32_t tokens, sequences, sampled;
  const int32_t *slots, *positions;  // For each token.
  const int32_t* sequence_starts;    // Each sequence's first row, and then `tokens`.
  const int32_t* sampled_rows;
  SlotTable table;
};

// One layer's attention, and its part of the KV cache. In a block, each KV head has its keys as
// [head_size][kBlockSize], then its values as panels of [kBlockSize][kPanel].
struct Attention {
  const int32_t* head_starts;  // KV head h serves the query heads from head_starts[h] up to head_starts[h + 1].
  const float *rotary_table, *q_norm, *k_norm;
  void* cache;
  int64_t block_stride;  // In elements.
  Type cache_type;
  int32_t kv_heads, head_size, rotary_size, window;
  float norm_eps;

  int heads() const { return head_starts[kv_heads]; }
  int value_size() const { return round_up(head_size, kPanel); }
  int head_elements() const { return kBlockSize * (head_size + value_size()); }

  template <class T>
  T* keys(int block, int head) const {
    return static_cast<T*>(cache) + block * block_stride + head * head_elements();
  }
  template <class T>
  T* values(int block, int head) const {
    return keys<T>(block, head) + kBlockSize * head_size;
  }
};

void write_rows(ThreadPool& pool, const Matrix& matrix, int first_row, int count, const void* rows, Type type);
void embed(ThreadPool& pool, const Rows& out, const Matrix& table, const Batch& batch, int first_token);
void add_norm(ThreadPool& pool, const Rows& out, const Rows& residual, const Rows& x, const float* weight, float eps);
void pick_sampled(const Rows& out, const Rows& x, const Batch& batch);
void linear(ThreadPool& pool, const Rows& out, const Rows& x, const Matrix& matrix, const float* bias);
void rotate_and_store(ThreadPool& pool, const Rows& qkv, const Attention& attention, const Batch& batch);
void attend(ThreadPool& pool, const Rows& out, const Rows& qkv, const Attention& attention, const Batch& batch);
void sample(ThreadPool& pool, SampleResult* results, const Rows& logits, const Batch& batch);

// out = x / rms(x) * weight. `out` may be `x`.
void rms_norm(float* out, const float* x, const float* weight, int width, float eps);

}  // namespace tokenyard
