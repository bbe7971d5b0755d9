// The ops and their operands. native.py mirrors the structs.
#pragma once

#include <cstdint>
#include <utility>

#include "../../slot_table.h"
#include "simd.h"
#include "thread_pool.h"

namespace tokenyard {

enum Type : int32_t { kFloat32, kFloat16, kBFloat16, kInt4, kInt8, kFloat8, kFloat4, kShortInt4 };
enum Activation : int32_t { kSilu, kGelu, kGeluTanh, kTanh, kRelu };
enum AdaptedRows : int32_t { kEveryRow, kPickedRows, kSampledRows };
enum Gates : int32_t { kNoGates, kAppliedGates, kSeparateGates };  // The last leaves them to another op.

constexpr int kPanel = 32;  // Output columns that are stored, and computed, together.

// Float32 activations. `stride` covers `width` rounded up to a panel, and ops may write that far.
struct Rows {
  float* data;
  const int32_t* count;  // Read when the op runs, so that one recording serves every step.
  int32_t width, stride;
  int32_t times = 1;  // Rows for each one counted: a token may have one for each of its experts.

  int size() const { return *count * times; }
  float* row(int index) const { return data + int64_t{index} * stride; }
};

// Panels of [inputs][kPanel] weights, the last one padded with zeros. A gated matrix gives the lower half of each
// panel to gates, and the upper half to the outputs that they gate. In bfloat16, columns j and j + 16 share a 32-bit
// word, so that one shift and one mask widen it.
//
// A quantized panel is made of 32-bit words, [kPanel] at a time. Each group has its scales, as composite.py describes
// them, and then its codes: a word holds a column's next 8 or 4. With 4-bit floats, the panel starts with the columns'
// factors, and four groups share a word of scales. The codes of 8-bit floats are bytes, as [group][kPanel].
// kShortInt4's scales take 16 bits each: from the top, six of exponent, six of mantissa, and the zero.
struct Matrix {
  void* data;
  int32_t outputs, inputs;
  Type type;
  int32_t gated;
  int32_t group = 0;
  // A stack of matrices has `places` for this many experts, and one every `place_bytes`.
  int32_t experts = 0;
  int64_t place_bytes = 0;
  const int32_t* places = nullptr;
  const int32_t* orders = nullptr;  // For each place, the column of x that goes with each input, or -1.
  uint8_t* compact = nullptr;       // Null, or for each bfloat16 panel: whether it now has the form of compact.h.
  int32_t rounds_inputs = false;    // See bfloat_dot.h.

  template <class T>
  T* panel(int index) const {
    return static_cast<T*>(data) + int64_t{index} * inputs * kPanel;
  }
  bool is_compact(int panel) const { return compact && compact[panel]; }
  bool is_packed() const { return type >= kInt4; }
  int codes_in_word() const { return type == kInt8 || type == kFloat8 ? 4 : 8; }
  int scale_words() const { return type == kFloat4 ? 1 + ceil_div(inputs / group, 4) : inputs / group; }
  int panel_words() const {
    return inputs / codes_in_word() * kPanel + scale_words() * kPanel / (type == kShortInt4 ? 2 : 1);
  }
  uint32_t* panel_of_words(int index) const { return static_cast<uint32_t*>(data) + int64_t{index} * panel_words(); }
  int place_of(int expert) const { return expert < experts ? places[expert] : -1; }
  Matrix at(int place) const {
    Matrix one = *this;
    one.data = static_cast<char*>(data) + place * place_bytes;
    return one;
  }
  // A row's panel, and its column there.
  std::pair<int, int> locate(int row) const {
    if (!gated) return {row / kPanel, row % kPanel};
    const int half = kPanel / 2, gates = outputs / 2, pair = row % gates;
    return {pair / half, pair % half + row / gates * half};
  }
};

constexpr int kDigestWords = 64;

// As in file_reader.py. They become the matrix's rows from `first_row` on.
struct FileRows {
  int64_t offset, row_bytes;
  uint32_t* sums;  // For hash_rows.
  int32_t descriptor, first_row, count, first_column;
  Type type;
};

constexpr uint32_t kLeastShortScale = (127u - 48) << 23;  // As a float32's bits.

// As in quantizing.py, but `group` is never 0.
struct Recipe {
  Type code;
  int32_t group, scale_bits;
  float least_scale, factors[8];
};

// As in gating.py. By default, SiLU.
struct Gating {
  float slope = 1, cubic = 0, limit = kInfinity, shift = 0;

  ALWAYS_INLINE Vec operator()(Vec gate, Vec up) const {
    gate = min(gate, splat(limit)), up = min(max(up, splat(-limit)), splat(limit));
    return gate / (1.f + exp(-gate * fma(gate * cubic, gate, splat(slope)))) * (up + shift);
  }
};

// Where tokens go. A pair is a token with one of its experts, and buffers hold the pairs' rows expert by expert.
struct Routes {
  int32_t experts, chosen, sigmoid, renormalizes, first_held, end_held;
  int32_t* rows;                          // [tokens][chosen]: the pair's row, or -1 if another rank has the expert.
  float* weights;                         // [tokens][chosen]
  int32_t* tokens;                        // For each row.
  int32_t* starts;                        // Each expert's first row, and then their number.
  int32_t groups = 1, chosen_groups = 1;  // As in composite.py, like the scale.
  float scale = 1;
};

// As in composite.py.
struct WideNorm {
  const float* weight;
  int32_t queries, keys, first_counted, all_queries, all_keys;
  float eps;
};

struct Batch {
  int32_t tokens, sequences, sampled;
  const int32_t *slots, *positions;  // For each token.
  const int32_t* sequence_starts;    // Each sequence's first row, and then `tokens`.
  const int32_t* sampled_rows;
  SlotTable table;
  // Null, or for each token: null, or the row of an image's features that stands in for its embedding.
  const float* const* features = nullptr;
  const ImageRow* image_rows = nullptr;  // For each token.
};

// One layer's attention, and its part of the KV cache. In a block, each KV head has its keys as
// [head_size][kBlockSize], then its values as panels of [kBlockSize][kPanel]. A latent cache has only the keys.
struct Attention {
  const int32_t* head_starts;  // KV head h serves the query heads from head_starts[h] up to head_starts[h + 1].
  const float *rotary_table, *q_norm, *k_norm;
  void* cache;
  int64_t block_stride;  // In elements.
  Type cache_type;
  int32_t kv_heads, head_size, rotary_size, window;
  float norm_eps, scale;
  int32_t blocks_offset = 0;  // From a slot's first block table to that of this layer's group.
  // As in ops.py's AttentionParams.
  int32_t pair_distance = rotary_size / 2, norms_values = false, stores = true, latent_size = 0, is_interleaved = false;
  const float *sinks = nullptr, *query_scales = nullptr, *cache_scales = nullptr;
  const float* rotary_axes = nullptr;
  int32_t sees_whole_images = false;

  const int* blocks(const Batch& batch, int token) const {
    return batch.table.blocks(batch.slots[token]) + blocks_offset;
  }
  int heads() const { return head_starts[kv_heads]; }
  int value_size() const { return latent_size ? latent_size : head_size; }
  int padded_value_size() const { return round_up(value_size(), kPanel); }
  int head_elements() const { return kBlockSize * (head_size + (latent_size ? 0 : padded_value_size())); }
  float key_scale(int head) const { return cache_scales ? cache_scales[head] : 1; }
  float value_scale(int head) const { return cache_scales ? cache_scales[kv_heads + head] : 1; }

  template <class T>
  T* keys(int block, int head) const {
    return static_cast<T*>(cache) + block * block_stride + head * head_elements();
  }
  template <class T>
  T* values(int block, int head) const {
    return keys<T>(block, head) + kBlockSize * head_size;
  }
};

// Calls body with a value of the C++ type for unquantized weights of `type`.
template <class Body>
void with_type(Type type, const Body& body) {
  type == kBFloat16 ? body(BFloat{}) : type == kFloat16 ? body(Half{}) : body(float{});
}

// Calls body with a value of the C++ type that the cache holds.
template <class Body>
void with_cache_type(const Attention& attention, const Body& body) {
  attention.cache_type == kFloat16 ? body(Half{}) : attention.cache_type == kFloat8 ? body(Float8{}) : body(float{});
}

// These three are as in recurrence.py.
struct Convolution {
  const float *weight, *bias;
  int32_t channels, taps, is_gated;
};

struct Recurrence {
  int32_t key_heads, heads, key_size, value_size;
  const float *log_rate, *step_bias, *skip;
};

struct GatedNorm {
  const float* weight;
  int32_t weights, size, gates_first;
  float eps;
};

// As in encoders.py.
struct EncoderAttention {
  int32_t heads, head_size, reach;
  const float *biases, *buckets;
};

// As in adapters.py.
struct AdapterStack {
  const float* parts;
  const AdapterContents* contents;
  const float *factors, *shifts;
  const void *down, *up, *whole;
  Type type;
  int32_t part_count, modules, rank, inputs, outputs;

  int start(int part) const { return static_cast<int>(parts[2 * part]); }
  const AdapterContents& of(int slot, int part) const {
    return contents[slot * modules + static_cast<int>(parts[2 * part + 1])];
  }
};

// The tensor-parallel ranks on this machine.
struct Peers {
  int32_t rank, ranks, capacity;
  struct Region* const* regions;
  void (*wait)();  // Returns once they have arrived, or never will.

  int next_buffer() const;    // Which of its two this rank fills before it next meets the others.
  void meet() const;          // Tell them that it is filled, and wait for theirs.
  bool have_arrived() const;  // At this rank's latest meeting.
};

void write_rows(ThreadPool& pool, const Matrix& matrix, int first_row, int count, const void* rows, Type type);
// The sources have one type and one shape of row.
// Returns -1, or the source that could not be read. Then errno says why, or is 0 if its file ended early.
int read_panels(const Matrix& matrix, int first_panel, int end_panel, const FileRows* sources, int count);
// Adds to kDigestWords sums. Rows may come in any order, and every instruction set gives the same.
void hash_rows(uint32_t* sums, const char* rows, int first_row, int count, int64_t size, int64_t stride);
void embed(ThreadPool& pool, const Rows& out, const Matrix& table, const Batch& batch, int first_token, float scale = 1,
           int stand_in = -1);
void feature_columns(ThreadPool& pool, const Rows& out, const Batch& batch, int first_column);
void add_norm(ThreadPool& pool, const Rows& out, const Rows& residual, const Rows& x, const float* weight, float eps);
// A layer norm, or with no bias an RMS norm.
void norm(ThreadPool& pool, const Rows& out, const Rows& x, const float* weight, const float* bias, float eps);
// An RMS norm of each run of `size` columns.
void norm_runs(ThreadPool& pool, const Rows& out, const Rows& x, const float* weight, int size, float eps);
void add(ThreadPool& pool, const Rows& total, const Rows& x, const float* factor);
void soft_cap(ThreadPool& pool, const Rows& x, float cap);
void scale(ThreadPool& pool, const Rows& x, float factor);
// In place, so `x` is padded. `times` may have no data.
void activate(ThreadPool& pool, const Rows& x, const Rows& times, Activation kind);
void square_relu(ThreadPool& pool, const Rows& x);
void multiply_by_sigmoid(ThreadPool& pool, const Rows& x, const Rows& gates);
// The ring has `length` rows for each slot.
void previous_rows(const Rows& out, const Rows& x, const float* ring, int length, const Batch& batch);
void keep_rows(const Rows& x, float* ring, int length, const Batch& batch);
void pick_sampled(const Rows& out, const Rows& x, const Batch& batch);
// Each expert's bias starts `bias_stride` after the one before.
void linear(ThreadPool& pool, const Rows& out, const Rows& x, const Matrix& matrix, const float* bias,
            const Routes* routes = nullptr, const Gating& gating = {}, int bias_stride = 0);
void per_head_linear(ThreadPool& pool, const Rows& out, const Rows& x, const Matrix& stack);
void write_packed_rows(ThreadPool& pool, const Matrix& matrix, int first_row, int count, const uint32_t* codes,
                       const uint32_t* scales);
void quantize_rows(ThreadPool& pool, const Recipe& recipe, const void* rows, Type type, int count, int inputs,
                   uint8_t* codes, float* scales, uint8_t* zeros);
// x as a matrix's product needs it: with its columns in the matrix's order, and with a row for each pair.
void arrange(ThreadPool& pool, const Rows& out, const Rows& x, const Matrix& matrix, const Routes* routes,
             bool by_token);
void gate(ThreadPool& pool, const Rows& out, const Rows& gates, const Rows& gated, const Gating& gating);
void route(const Routes& routes, const Rows& logits, const float* bias, const float* scales = nullptr);
void combine(ThreadPool& pool, const Rows& out, const Rows& x, const Routes& routes, const Rows& shared = {});
void sum_squares(ThreadPool& pool, const Rows& out, const Rows& qkv, const WideNorm& norm);
void normalize(ThreadPool& pool, const Rows& qkv, const Rows& squares, const WideNorm& norm);
void rotate_and_store(ThreadPool& pool, const Rows& qkv, const Attention& attention, const Batch& batch);
void store_latents(ThreadPool& pool, const Rows& queries, const Rows& unfolded, const Rows& latents,
                   const Attention& attention, const Batch& batch);
void attend(ThreadPool& pool, const Rows& out, const Rows& qkv, const Attention& attention, const Batch& batch);
void attend_all(ThreadPool& pool, const Rows& out, const Rows& q, const Rows& k, const Rows& v, int heads);
void attend_within(ThreadPool& pool, const Rows& out, const Rows& qkv, const EncoderAttention& own, const Batch& batch);
void add_positions(ThreadPool& pool, const Rows& residual, const float* positions, const float* segments,
                   int segment_count, const Batch& batch);
// `out` may be `residual`, `x` may have no data, and `bias` may be null.
void add_layer_norm(ThreadPool& pool, const Rows& out, const Rows& residual, const Rows& x, const float* weight,
                    const float* bias, float eps);
void rotate(ThreadPool& pool, const Rows& qkv, const EncoderAttention& own, const float* table, const Batch& batch);
void pool_rows(ThreadPool& pool, const Rows& out, const Rows& x, PoolingType kind, const Batch& batch);
void adapt(ThreadPool& pool, const Rows& y, const Rows& x, const AdapterStack& stack, AdaptedRows rows,
           const Batch& batch);
void adapt_embedding(ThreadPool& pool, const Rows& y, const AdapterStack& stack, const Batch& batch, int first_token,
                     float scale);
void convolve(ThreadPool& pool, const Rows& out, const Rows& x, const Convolution& own, const States& states,
              const Batch& batch);
void recur(ThreadPool& pool, const Rows& out, const Rows& qkv, const Rows& gates, const Recurrence& own,
           const States& states, const Batch& batch);
void gated_norm(ThreadPool& pool, const Rows& x, const Rows& gates, const GatedNorm& norm);
void sum_over_peers(ThreadPool& pool, const Rows& x, const Peers& peers);
void sample(ThreadPool& pool, int* results, const Rows& logits, const Batch& batch);

// out = x / rms(x) * weight. `out` may be `x`, and `weight` null.
void rms_norm(float* out, const float* x, const float* weight, int width, float eps);

}  // namespace tokenyard
