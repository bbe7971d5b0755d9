// Whole rows into and out of a matrix's panels: loading weights, and looking up embeddings.
#include <type_traits>

#include "ops.h"

namespace tokenyard {
namespace {

float widen(float x) { return x; }
float widen(BFloat x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
float widen(Half x) {
  const Half lanes[kLanes] = {x};
  return load(lanes)[0];
}

// Rounds to nearest, ties to even.
template <class To, class From>
To convert(From from) {
  if constexpr (std::is_same_v<To, From>) {
    return from;
  } else if constexpr (std::is_same_v<To, float>) {
    return widen(from);
  } else if constexpr (std::is_same_v<To, Half>) {
    Half lanes[kLanes];
    store(lanes, splat(widen(from)));
    return lanes[0];
  } else {
    const float x = widen(from);
    const uint32_t bits = bit_cast<uint32_t>(x);
    return {static_cast<uint16_t>(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  }
}

// Calls body with a value of the C++ type for `type`.
template <class Body>
void with_type(Type type, const Body& body) {
  type == kBFloat16 ? body(BFloat{}) : type == kFloat16 ? body(Half{}) : body(float{});
}

// A row's first weight. Its others follow kPanel apart.
template <class T>
T* find_row(const Matrix& matrix, int row) {
  constexpr int kHalf = kPanel / 2;
  auto [panel, column] = matrix.locate(row);
  if (std::is_same_v<T, BFloat>) column = column % kHalf * 2 + column / kHalf;
  return static_cast<T*>(matrix.data) + int64_t{panel} * matrix.inputs * kPanel + column;
}

template <class To, class From>
void write_group(const Matrix& matrix, int first_row, int count, const From* rows) {
  constexpr int kDepth = 256;  // This much of a panel stays in the L1 cache while its columns are filled in.
  for (int start = 0; start < matrix.inputs; start += kDepth) {
    const int end = std::min(start + kDepth, matrix.inputs);
    for (int row = 0; row < count; row++) {
      To* target = find_row<To>(matrix, first_row + row);
      const From* source = rows + int64_t{row} * matrix.inputs;
      for (int k = start; k < end; k++) target[k * kPanel] = convert<To>(source[k]);
    }
  }
}

}  // namespace

void write_rows(ThreadPool& pool, const Matrix& matrix, int first_row, int count, const void* rows, Type type) {
  with_type(matrix.type, [&](auto to) {
    with_type(type, [&](auto from) {
      pool.for_each(ceil_div(count, kPanel), [&](int group) {
        const int first = group * kPanel;
        const auto* source = static_cast<const decltype(from)*>(rows) + int64_t{first} * matrix.inputs;
        write_group<decltype(to)>(matrix, first_row + first, std::min(kPanel, count - first), source);
      });
    });
  });
}

void write_packed_rows(ThreadPool& pool, const Matrix& matrix, int first_row, int count, const uint32_t* codes,
                       const uint32_t* scales) {
  const int groups = matrix.inputs / matrix.group, words = matrix.group / (matrix.type == kInt4 ? 8 : 4);
  pool.for_each(count, kPanel, [&](int row) {
    const auto [panel, column] = matrix.locate(first_row + row);
    uint32_t* target = static_cast<uint32_t*>(matrix.data) + int64_t{panel} * matrix.panel_words() + column;
    for (int64_t group = int64_t{row} * groups, end = group + groups; group < end; group++) {
      *target = scales[group], target += kPanel;
      for (int word = 0; word < words; word++) *target = codes[group * words + word], target += kPanel;
    }
  });
}

void embed(ThreadPool& pool, const Rows& out, const Matrix& table, const Batch& batch, int first_token) {
  with_type(table.type, [&](auto stored) {
    pool.for_each(batch.tokens, 2, [&](int row) {
      const int token = batch.table.tokens(batch.slots[row])[batch.positions[row]] - first_token;
      if (token < 0 || token >= table.outputs) return static_cast<void>(std::fill_n(out.row(row), table.inputs, 0.f));
      const auto* source = find_row<decltype(stored)>(table, token);
      for (int k = 0; k < table.inputs; k++) out.row(row)[k] = widen(source[k * kPanel]);
    });
  });
}

}  // namespace tokenyard
