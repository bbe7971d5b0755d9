// Each token's row, from a table or from an image's features.
#include "compact.h"
#include "matrix.h"

namespace tokenyard {
namespace {

void read_compact_row(float* out, const Matrix& matrix, int row) {
  const int column = matrix.locate(row).second, word = column % kHalfPanel;
  const auto pick = [&](int k, int strip, Bits pairs) {
    if (strip == word / kLanes)
      out[k] = (column < kHalfPanel ? low_weights(pairs) : high_weights(pairs))[word % kLanes];
  };
  CompactPanel(matrix.panel<BFloat>(matrix.locate(row).first)).expand(matrix.inputs, pick, [](const char*) {});
}

void read_int8_row(float* out, const Matrix& matrix, int row) {
  const uint32_t* next = matrix.panel_of_words(row / kPanel) + row % kPanel;
  for (int k = 0; k < matrix.inputs;) {
    const float scale = bit_cast<float>(*next & 0xffffff00u), zero = *next & 0xffu;
    next += kPanel;
    for (const int end = k + matrix.group; k < end; k += 4, next += kPanel) {
      UNROLL for (int i = 0; i < 4; i++) out[k + i] = ((*next >> 8 * i & 0xffu) - zero) * scale;
    }
  }
}

}  // namespace

void embed(ThreadPool& pool, const Rows& out, const Matrix& table, const Batch& batch, int first_token, float scale,
           int stand_in) {
  with_type(table.type, [&](auto stored) {
    pool.for_each(batch.tokens, 2, [&](int row) {
      const float* features = batch.features ? batch.features[row] : nullptr;
      if (features && stand_in < 0) return static_cast<void>(std::copy_n(features, table.inputs, out.row(row)));
      const int token =
          (features ? stand_in : batch.table.tokens(batch.slots[row])[batch.positions[row]]) - first_token;
      if (token < 0 || token >= table.outputs) return static_cast<void>(std::fill_n(out.row(row), table.inputs, 0.f));
      if (table.type == kInt8) {
        read_int8_row(out.row(row), table, token);
      } else if (table.is_compact(table.locate(token).first)) {
        read_compact_row(out.row(row), table, token);
      } else {
        const auto* source = find_row<decltype(stored)>(table, token);
        for (int k = 0; k < table.inputs; k++) out.row(row)[k] = widen(source[k * kPanel]);
      }
      for (int k = 0; scale != 1 && k < table.inputs; k++) out.row(row)[k] *= scale;
    });
  });
}

void feature_columns(ThreadPool& pool, const Rows& out, const Batch& batch, int first_column) {
  pool.for_each(batch.tokens, 2, [&](int row) {
    const float* features = batch.features ? batch.features[row] : nullptr;
    features ? std::copy_n(features + first_column, out.width, out.row(row))
             : std::fill_n(out.row(row), out.width, 0.f);
  });
}

}  // namespace tokenyard
