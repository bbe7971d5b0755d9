// Single weights of a plain matrix, for the code that writes and looks up whole rows.
#pragma once

#include <type_traits>

#include "ops.h"

namespace tokenyard {

inline float widen(float x) { return x; }
inline float widen(BFloat x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
inline float widen(Half x) {
  const Half lanes[kLanes] = {x};
  return load(lanes)[0];
}

// A row's first weight. Its others follow kPanel apart.
template <class T>
T* find_row(const Matrix& matrix, int row) {
  constexpr int kHalf = kPanel / 2;
  auto [panel, column] = matrix.locate(row);
  if (std::is_same_v<T, BFloat>) column = column % kHalf * 2 + column / kHalf;
  return matrix.panel<T>(panel) + column;
}

// Rows of `type` that start `stride` bytes apart, into one or two panels that are plain. Those are the calling
// thread's.
void write_plain_rows(const Matrix& matrix, int first_row, int count, const void* rows, int64_t stride, Type type);

}  // namespace tokenyard
