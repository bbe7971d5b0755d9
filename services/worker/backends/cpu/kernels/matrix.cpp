// Whole rows into a matrix's panels.
#include "matrix.h"

#include "compact.h"

namespace tokenyard {
namespace {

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

// kLanes rows that are neighbours in half a panel, from `start` to `end` in steps of 2 * kLanes. They are turned two
// weights at a time. Most of loading is this.
template <class T>
void transpose_rows(T* target, const T* rows, int64_t stride, int start, int end, bool upper_half) {
  // Each page is written before it is read. A read of new memory would map shared zeros, and lose the huge page.
  for (int k = start; k < end; k += 32) target[k * kPanel] = rows[k];
  if (start < end) target[(end - 1) * kPanel] = rows[end - 1];
  for (int k = start; k < end; k += 2 * kLanes) {
    Vec square[kLanes];
    UNROLL for (int i = 0; i < kLanes; i++) std::memcpy(&square[i], rows + i * stride + k, sizeof(Vec));
    transpose(square);
    UNROLL for (int i = 0; i < 2 * kLanes; i++) {
      const Bits weights = i % 2 ? bit_cast<Bits>(square[i / 2]) >> 16 : bit_cast<Bits>(square[i / 2]) & 0xffffu;
      T* own = target + (k + i) * kPanel;
      if constexpr (std::is_same_v<T, BFloat>) {  // They alternate with the other half's, which must stay.
        Bits words;
        std::memcpy(&words, own - upper_half, sizeof words);
        words = upper_half ? (words & 0xffffu) | weights << 16 : (words & 0xffff0000u) | weights;
        std::memcpy(own - upper_half, &words, sizeof words);
      } else {
        store_shorts(own, weights);
      }
    }
  }
}

template <class To, class From>
void write_group(const Matrix& matrix, int first_row, int count, const From* rows, int64_t stride) {
  constexpr int kDepth = 256;  // This much of a panel stays in the L1 cache while its columns are filled in.
  for (int start = 0; start < matrix.inputs; start += kDepth) {
    const int end = std::min(start + kDepth, matrix.inputs);
    for (int row = 0; row < count;) {
      const From* source = rows + row * stride;
      int together = 1, turned_end = start;
      if constexpr (std::is_same_v<To, From> && sizeof(To) == 2) {
        if (const int column = matrix.locate(first_row + row).second; column % kLanes == 0 && row + kLanes <= count) {
          together = kLanes, turned_end = end - end % (2 * kLanes);
          transpose_rows(find_row<To>(matrix, first_row + row), source, stride, start, turned_end,
                         column >= kHalfPanel);
        }
      }
      for (int own = 0; own < together && turned_end < end; own++, source += stride) {
        To* target = find_row<To>(matrix, first_row + row + own);
        for (int k = turned_end; k < end; k++) target[k * kPanel] = convert<To>(source[k]);
      }
      row += together;
    }
  }
}

// A panel is plain while its rows are written, and is made compact once its last column is in.
template <class To, class From>
void write_and_compact(const Matrix& matrix, int first_row, int count, const From* rows) {
  const int first_panel = matrix.locate(first_row).first;
  const auto [last_panel, last_column] = matrix.locate(first_row + count - 1);
  for (int index = first_panel; index <= last_panel; index++) {
    if (matrix.is_compact(index)) make_plain(matrix.panel<BFloat>(index), matrix.inputs), matrix.compact[index] = 0;
  }
  write_group<To>(matrix, first_row, count, rows, matrix.inputs);
  if (!std::is_same_v<To, BFloat> || !matrix.compact || (matrix.gated && first_row < matrix.outputs / 2)) return;
  for (int index = first_panel; index < last_panel + (last_column == kPanel - 1); index++) {
    matrix.compact[index] = make_compact(matrix.panel<BFloat>(index), matrix.panel<BFloat>(index), matrix.inputs);
  }
}

}  // namespace

void write_plain_rows(const Matrix& matrix, int first_row, int count, const void* rows, int64_t stride, Type type) {
  with_type(matrix.type, [&](auto to) {
    with_type(type, [&](auto from) {
      write_group<decltype(to)>(matrix, first_row, count, static_cast<const decltype(from)*>(rows),
                                stride / sizeof from);
    });
  });
}

// Tasks that run together never share a panel, since writing half of one rewrites the other half's bits too.
void write_rows(ThreadPool& pool, const Matrix& matrix, int first_row, int count, const void* rows, Type type) {
  const int span = matrix.gated ? matrix.outputs / 2 : matrix.outputs;
  with_type(matrix.type, [&](auto to) {
    with_type(type, [&](auto from) {
      for (int base = 0; base < matrix.outputs; base += span) {
        const int first = std::max(first_row, base), end = std::min(first_row + count, base + span);
        const int aligned = first - (first - base) % kPanel;
        pool.for_each(first < end ? ceil_div(end - aligned, kPanel) : 0, [&](int group) {
          const int own = std::max(first, aligned + group * kPanel),
                    own_end = std::min(end, aligned + (group + 1) * kPanel);
          const auto* source = static_cast<const decltype(from)*>(rows) + int64_t{own - first_row} * matrix.inputs;
          write_and_compact<decltype(to)>(matrix, own, own_end - own, source);
        });
      }
    });
  });
}

void write_packed_rows(ThreadPool& pool, const Matrix& matrix, int first_row, int count, const uint32_t* codes,
                       const uint32_t* scales) {
  const Type type = matrix.type;
  const bool is_float4 = type == kFloat4;
  const int words = matrix.inputs / matrix.codes_in_word(),
            run = matrix.group * (is_float4 ? 4 : 1) / matrix.codes_in_word();
  pool.for_each(count, kPanel, [&](int row) {
    const auto [panel, column] = matrix.locate(first_row + row);
    uint32_t* target = matrix.panel_of_words(panel) + column;
    const uint32_t *code = codes + int64_t{row} * words, *end = code + words,
                   *scale = scales + int64_t{row} * matrix.scale_words();
    if (is_float4) *target = *scale++, target += kPanel;
    while (code < end) {
      if (type == kShortInt4) {
        const uint16_t half = (*scale - kLeastShortScale) >> 17 << 4 | (*scale & 15);
        std::memcpy(reinterpret_cast<char*>(target - column) + sizeof half * column, &half, sizeof half);
        scale++, target += kPanel / 2;
      } else {
        *target = *scale++, target += kPanel;
      }
      for (int left = std::min<int64_t>(run, end - code); left; left--, code++, target += kPanel) {
        if (type != kFloat8) {
          *target = *code;
        } else {
          UNROLL for (int k = 0; k < 4; k++) reinterpret_cast<uint8_t*>(target - column)[k * kPanel + column] =
              *code >> 8 * k;
        }
      }
    }
  });
}

}  // namespace tokenyard
