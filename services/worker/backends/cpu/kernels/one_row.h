// One row times several panels at once, a step of each in turn. The sums are those of tile.h.
//
// Memory alone sets the pace here, and a core reads several runs of addresses faster than one: on Zen 3, by half.
#pragma once

#include "compact.h"

namespace tokenyard {

constexpr int kMostSideBySide = 5;

// Each reader's step() calls visit(input within the step, strip, low, high), and draws a later step closer.
constexpr int kNearDistance = 1024;

template <class T>
struct PlainReader {
  static constexpr int kDepth = 1;
  const T* next;

  void open(const Matrix& matrix, int index) { next = matrix.panel<T>(index); }

  template <class Visit>
  ALWAYS_INLINE void step(const Visit& visit) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(next) + kNearDistance;
    UNROLL for (size_t at = 0; at < kPanel * sizeof(T); at += kLine) prefetch_near(ahead + at);
    UNROLL for (int strip = 0; strip < kStripsPerPanel; strip++) {
      Vec low, high;
      Panel<T, kPanel>{next, next + kHalfPanel}.read(0, strip * kLanes, low, high);
      visit(0, strip, low, high);
    }
    next += kPanel;
  }
};

struct CompactReader {
  static constexpr int kDepth = kStepDepth;
  CompactPanel panel;

  void open(const Matrix& matrix, int index) { panel = CompactPanel(matrix.panel<BFloat>(index)); }

  template <class Visit>
  ALWAYS_INLINE void step(const Visit& visit) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(panel.next()) + kNearDistance;
    UNROLL for (size_t at = 0; at < 3 * sizeof(Bytes); at += kLine) prefetch_near(ahead + at);
    panel.expand_step([&](int64_t k, int strip, Bits pairs)
                          INLINED { visit(k, strip, low_weights(pairs), high_weights(pairs)); });
  }
};

template <class Reader>
NEVER_INLINE void read_side_by_side(float (*sums)[kPanel], const float* x, const Matrix& matrix, int first, int count) {
  Vec totals[kMostSideBySide][2][kStripsPerPanel] = {};
  Reader readers[kMostSideBySide] = {};
  for (int own = 0; own < count; own++) readers[own].open(matrix, first + own);
  for (int64_t start = 0; start < matrix.inputs; start += Reader::kDepth) {
    Vec factors[Reader::kDepth];
    UNROLL for (int k = 0; k < Reader::kDepth; k++) factors[k] = splat(x[start + k]);
    UNROLL for (int own = 0; own < kMostSideBySide; own++) {
      if (own == count) break;
      readers[own].step([&](int64_t k, int strip, Vec low, Vec high) INLINED {
        totals[own][0][strip] = fma(factors[k], low, totals[own][0][strip]);
        totals[own][1][strip] = fma(factors[k], high, totals[own][1][strip]);
      });
    }
  }
  std::memcpy(sums, totals, count * sizeof totals[0]);
}

// Gives each panel of an unquantized matrix a row of sums. False, with nothing done, if only some are compact.
inline bool multiply_side_by_side(float (*sums)[kPanel], const float* x, const Matrix& matrix, int first, int count) {
  for (int own = 1; own < count; own++) {
    if (matrix.is_compact(first + own) != matrix.is_compact(first)) return false;
  }
  const auto read = matrix.is_compact(first)   ? read_side_by_side<CompactReader>
                    : matrix.type == kBFloat16 ? read_side_by_side<PlainReader<BFloat>>
                    : matrix.type == kFloat16  ? read_side_by_side<PlainReader<Half>>
                                               : read_side_by_side<PlainReader<float>>;
  read(sums, x, matrix, first, count);
  return true;
}

}  // namespace tokenyard
