// The library's C interface. Python records each op of a step once, and then replays them all with one call.
//
// Structs are copied when recorded. What they point to, and the batch, are read at each replay, and must outlive the
// program.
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

void record_embed(Program* program, const Rows* out, const Matrix* table, const Batch* batch, int first_token) {
  program->push_back(
      [=, out = *out, table = *table](ThreadPool& pool) { embed(pool, out, table, *batch, first_token); });
}

void record_add_norm(Program* program, const Rows* out, const Rows* residual, const Rows* x, const float* weight,
                     float eps) {
  program->push_back([=, out = *out, residual = *residual, x = x ? *x : Rows{}](ThreadPool& pool) {
    add_norm(pool, out, residual, x, weight, eps);
  });
}

void record_pick_sampled(Program* program, const Rows* out, const Rows* x, const Batch* batch) {
  program->push_back([=, out = *out, x = *x](ThreadPool&) { pick_sampled(out, x, *batch); });
}

void record_linear(Program* program, const Rows* out, const Rows* x, const Matrix* matrix, const float* bias) {
  program->push_back(
      [=, out = *out, x = *x, matrix = *matrix](ThreadPool& pool) { linear(pool, out, x, matrix, bias); });
}

void record_rotate_and_store(Program* program, const Rows* qkv, const Attention* attention, const Batch* batch) {
  program->push_back(
      [=, qkv = *qkv, attention = *attention](ThreadPool& pool) { rotate_and_store(pool, qkv, attention, *batch); });
}

void record_attend(Program* program, const Rows* out, const Rows* qkv, const Attention* attention, const Batch* batch) {
  program->push_back([=, out = *out, qkv = *qkv, attention = *attention](ThreadPool& pool) {
    attend(pool, out, qkv, attention, *batch);
  });
}

void record_sample(Program* program, SampleResult* results, const Rows* logits, const Batch* batch) {
  program->push_back([=, logits = *logits](ThreadPool& pool) { sample(pool, results, logits, *batch); });
}

}  // extern "C"
#pragma GCC visibility pop
