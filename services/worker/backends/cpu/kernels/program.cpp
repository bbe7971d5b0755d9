// The library's C interface. Python records each op of a step once, and then replays them all with one call.
//
// Structs are copied when recorded. What they point to, the batch and the routes are read at each replay, and must
// outlive the program.
#include <cerrno>
#include <functional>

#include "ops.h"

using namespace tokenyard;

using Program = std::vector<std::function<void(ThreadPool&)>>;

#pragma GCC visibility push(default)
extern "C" {

ThreadPool* new_pool(int threads) { return new ThreadPool(threads); }
void delete_pool(ThreadPool* pool) { delete pool; }
uint64_t pool_progress(const ThreadPool* pool) { return pool->progress(); }

Program* new_program() { return new Program; }
void delete_program(Program* program) { delete program; }

void run_program(ThreadPool* pool, const Program* program) {
  for (const auto& op : *program) op(*pool);
}

void write_matrix_rows(ThreadPool* pool, const Matrix* matrix, int first_row, int count, const void* rows, Type type) {
  write_rows(*pool, *matrix, first_row, count, rows, type);
}

void write_packed_matrix_rows(ThreadPool* pool, const Matrix* matrix, int first_row, int count, const uint32_t* codes,
                              const uint32_t* scales) {
  write_packed_rows(*pool, *matrix, first_row, count, codes, scales);
}

int read_matrix_panels(const Matrix* matrix, int place, int first, int end, const FileRows* sources, int count,
                       int* error) {
  const int failed = read_panels(matrix->at(place), first, end, sources, count);
  *error = errno;
  return failed;
}

void hash_matrix_rows(uint32_t* sums, const char* rows, int first_row, int count, int64_t size) {
  hash_rows(sums, rows, first_row, count, size, size);
}

void quantize_matrix_rows(ThreadPool* pool, const Recipe* recipe, const void* rows, Type type, int count, int inputs,
                          uint8_t* codes, float* scales, uint8_t* zeros) {
  quantize_rows(*pool, *recipe, rows, type, count, inputs, codes, scales, zeros);
}

void record_embed(Program* program, const Rows* out, const Matrix* table, const Batch* batch, int first_token,
                  float scale, int stand_in) {
  program->push_back([=, out = *out, table = *table](ThreadPool& pool) {
    embed(pool, out, table, *batch, first_token, scale, stand_in);
  });
}

void record_feature_columns(Program* program, const Rows* out, const Batch* batch, int first_column) {
  program->push_back([=, out = *out](ThreadPool& pool) { feature_columns(pool, out, *batch, first_column); });
}

void record_add_norm(Program* program, const Rows* out, const Rows* residual, const Rows* x, const float* weight,
                     float eps) {
  program->push_back([=, out = *out, residual = *residual, x = x ? *x : Rows{}](ThreadPool& pool) {
    add_norm(pool, out, residual, x, weight, eps);
  });
}

void record_norm(Program* program, const Rows* out, const Rows* x, const float* weight, const float* bias, float eps) {
  program->push_back([=, out = *out, x = *x](ThreadPool& pool) { norm(pool, out, x, weight, bias, eps); });
}

void record_norm_runs(Program* program, const Rows* out, const Rows* x, const float* weight, int size, float eps) {
  program->push_back([=, out = *out, x = *x](ThreadPool& pool) { norm_runs(pool, out, x, weight, size, eps); });
}

void record_add(Program* program, const Rows* total, const Rows* x, const float* factor) {
  program->push_back([=, total = *total, x = *x](ThreadPool& pool) { add(pool, total, x, factor); });
}

void record_soft_cap(Program* program, const Rows* x, float cap) {
  program->push_back([=, x = *x](ThreadPool& pool) { soft_cap(pool, x, cap); });
}

void record_scale(Program* program, const Rows* x, float factor) {
  program->push_back([=, x = *x](ThreadPool& pool) { scale(pool, x, factor); });
}

void record_activate(Program* program, const Rows* x, const Rows* times, Activation kind) {
  program->push_back(
      [=, x = *x, times = times ? *times : Rows{}](ThreadPool& pool) { activate(pool, x, times, kind); });
}

void record_square_relu(Program* program, const Rows* x) {
  program->push_back([x = *x](ThreadPool& pool) { square_relu(pool, x); });
}

void record_multiply_by_sigmoid(Program* program, const Rows* x, const Rows* gates) {
  program->push_back([x = *x, gates = *gates](ThreadPool& pool) { multiply_by_sigmoid(pool, x, gates); });
}

void record_convolve(Program* program, const Rows* out, const Rows* x, const Convolution* own, const States* states,
                     const Batch* batch) {
  program->push_back([=, out = *out, x = *x, own = *own, states = *states](ThreadPool& pool) {
    convolve(pool, out, x, own, states, *batch);
  });
}

void record_recur(Program* program, const Rows* out, const Rows* qkv, const Rows* gates, const Recurrence* own,
                  const States* states, const Batch* batch) {
  program->push_back([=, out = *out, qkv = *qkv, gates = *gates, own = *own, states = *states](ThreadPool& pool) {
    recur(pool, out, qkv, gates, own, states, *batch);
  });
}

void record_gated_norm(Program* program, const Rows* x, const Rows* gates, const GatedNorm* norm) {
  program->push_back([x = *x, gates = *gates, norm = *norm](ThreadPool& pool) { gated_norm(pool, x, gates, norm); });
}

void record_previous_rows(Program* program, const Rows* out, const Rows* x, const float* ring, int length,
                          const Batch* batch) {
  program->push_back([=, out = *out, x = *x](ThreadPool&) { previous_rows(out, x, ring, length, *batch); });
}

void record_keep_rows(Program* program, const Rows* x, float* ring, int length, const Batch* batch) {
  program->push_back([=, x = *x](ThreadPool&) { keep_rows(x, ring, length, *batch); });
}

void record_pick_sampled(Program* program, const Rows* out, const Rows* x, const Batch* batch) {
  program->push_back([=, out = *out, x = *x](ThreadPool&) { pick_sampled(out, x, *batch); });
}

void record_linear(Program* program, const Rows* out, const Rows* x, const Matrix* matrix, const float* bias,
                   const Routes* routes, const Gating* gating, int bias_stride) {
  program->push_back([=, out = *out, x = *x, matrix = *matrix, gating = *gating](ThreadPool& pool) {
    linear(pool, out, x, matrix, bias, routes, gating, bias_stride);
  });
}

void record_per_head_linear(Program* program, const Rows* out, const Rows* x, const Matrix* stack) {
  program->push_back([out = *out, x = *x, stack = *stack](ThreadPool& pool) { per_head_linear(pool, out, x, stack); });
}

void record_arrange(Program* program, const Rows* out, const Rows* x, const Matrix* matrix, const Routes* routes,
                    int by_token) {
  program->push_back(
      [=, out = *out, x = *x, matrix = *matrix](ThreadPool& pool) { arrange(pool, out, x, matrix, routes, by_token); });
}

void record_gate(Program* program, const Rows* out, const Rows* gates, const Rows* gated, const Gating* gating) {
  program->push_back([out = *out, gates = *gates, gated = *gated, gating = *gating](ThreadPool& pool) {
    gate(pool, out, gates, gated, gating);
  });
}

void record_route(Program* program, const Routes* routes, const Rows* logits, const float* bias, const float* scales) {
  program->push_back([=, logits = *logits](ThreadPool&) { route(*routes, logits, bias, scales); });
}

void record_combine(Program* program, const Rows* out, const Rows* x, const Routes* routes, const Rows* shared) {
  program->push_back([=, out = *out, x = *x, shared = shared ? *shared : Rows{}](ThreadPool& pool) {
    combine(pool, out, x, *routes, shared);
  });
}

void record_sum_squares(Program* program, const Rows* out, const Rows* qkv, const WideNorm* norm) {
  program->push_back([out = *out, qkv = *qkv, norm = *norm](ThreadPool& pool) { sum_squares(pool, out, qkv, norm); });
}

void record_normalize(Program* program, const Rows* qkv, const Rows* squares, const WideNorm* norm) {
  program->push_back(
      [qkv = *qkv, squares = *squares, norm = *norm](ThreadPool& pool) { normalize(pool, qkv, squares, norm); });
}

void record_rotate_and_store(Program* program, const Rows* qkv, const Attention* attention, const Batch* batch) {
  program->push_back(
      [=, qkv = *qkv, attention = *attention](ThreadPool& pool) { rotate_and_store(pool, qkv, attention, *batch); });
}

void record_store_latents(Program* program, const Rows* queries, const Rows* unfolded, const Rows* latents,
                          const Attention* attention, const Batch* batch) {
  program->push_back([=, queries = *queries, unfolded = *unfolded, latents = *latents, attention = *attention](
                         ThreadPool& pool) { store_latents(pool, queries, unfolded, latents, attention, *batch); });
}

void record_attend(Program* program, const Rows* out, const Rows* qkv, const Attention* attention, const Batch* batch) {
  program->push_back([=, out = *out, qkv = *qkv, attention = *attention](ThreadPool& pool) {
    attend(pool, out, qkv, attention, *batch);
  });
}

void record_attend_all(Program* program, const Rows* out, const Rows* q, const Rows* k, const Rows* v, int heads) {
  program->push_back(
      [=, out = *out, q = *q, k = *k, v = *v](ThreadPool& pool) { attend_all(pool, out, q, k, v, heads); });
}

void record_attend_within(Program* program, const Rows* out, const Rows* qkv, const EncoderAttention* own,
                          const Batch* batch) {
  program->push_back(
      [=, out = *out, qkv = *qkv, own = *own](ThreadPool& pool) { attend_within(pool, out, qkv, own, *batch); });
}

void record_add_positions(Program* program, const Rows* residual, const float* positions, const float* segments,
                          int segment_count, const Batch* batch) {
  program->push_back([=, residual = *residual](ThreadPool& pool) {
    add_positions(pool, residual, positions, segments, segment_count, *batch);
  });
}

void record_add_layer_norm(Program* program, const Rows* out, const Rows* residual, const Rows* x, const float* weight,
                           const float* bias, float eps) {
  program->push_back([=, out = *out, residual = *residual, x = x ? *x : Rows{}](ThreadPool& pool) {
    add_layer_norm(pool, out, residual, x, weight, bias, eps);
  });
}

void record_rotate(Program* program, const Rows* qkv, const EncoderAttention* own, const float* table,
                   const Batch* batch) {
  program->push_back([=, qkv = *qkv, own = *own](ThreadPool& pool) { rotate(pool, qkv, own, table, *batch); });
}

void record_pool(Program* program, const Rows* out, const Rows* x, PoolingType kind, const Batch* batch) {
  program->push_back([=, out = *out, x = *x](ThreadPool& pool) { pool_rows(pool, out, x, kind, *batch); });
}

void record_adapt(Program* program, const Rows* y, const Rows* x, const AdapterStack* stack, AdaptedRows rows,
                  const Batch* batch) {
  program->push_back(
      [=, y = *y, x = x ? *x : Rows{}, stack = *stack](ThreadPool& pool) { adapt(pool, y, x, stack, rows, *batch); });
}

void record_adapt_embedding(Program* program, const Rows* y, const AdapterStack* stack, const Batch* batch,
                            int first_token, float scale) {
  program->push_back(
      [=, y = *y, stack = *stack](ThreadPool& pool) { adapt_embedding(pool, y, stack, *batch, first_token, scale); });
}

int next_peer_buffer(const Peers* peers) { return peers->next_buffer(); }
void meet_peers(const Peers* peers) { peers->meet(); }
bool peers_have_arrived(const Peers* peers) { return peers->have_arrived(); }

void record_sum_over_peers(Program* program, const Rows* x, const Peers* peers) {
  program->push_back([x = *x, peers = *peers](ThreadPool& pool) { sum_over_peers(pool, x, peers); });
}

void record_sample(Program* program, int* results, const Rows* logits, const Batch* batch) {
  program->push_back([=, logits = *logits](ThreadPool& pool) { sample(pool, results, logits, *batch); });
}

}  // extern "C"
#pragma GCC visibility pop
