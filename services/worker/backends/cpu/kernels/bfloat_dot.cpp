// The products of bfloat_dot.h. The instructions are written in assembly, so that one library serves processors
// without them.
#include "bfloat_dot.h"

#if defined(HAS_BFLOAT_DOT)
#include "one_row.h"

namespace tokenyard {
namespace {

// A step of a plain panel, as CompactPanel gives one.
struct PlainSteps {
  const char* at;

  PlainSteps() = default;
  explicit PlainSteps(const void* panel) : at(static_cast<const char*>(panel)) {}
  const char* next() const { return at; }

  template <class Visit>
  ALWAYS_INLINE void expand_step(const Visit& visit) {
    UNROLL for (int k = 0; k < kStepDepth; k++, at += sizeof(Bits)) visit(k, 0, Bits(_mm512_loadu_si512(at)));
  }
};

// R rows times P panels. Zipping two inputs' weights pairs them, and shuffles the columns, which the end undoes.
template <class Steps, int R, int P>
NEVER_INLINE void add_pairs(float (*sums)[kPanel], const int16_t* x, const Matrix& matrix, int first, Lookahead& kept) {
  Lookahead ahead = kept;
  Vec totals[P][R][2] = {};
  Steps panels[P];
  UNROLL for (int own = 0; own < P; own++) panels[own] = Steps(matrix.panel<BFloat>(first + own));
  for (const int16_t* end = x + R * matrix.inputs; x < end; x += R * kStepDepth) {
    UNROLL for (int own = 0; own < P; own++) {
      UNROLL for (int line = 0; line < (std::is_same_v<Steps, PlainSteps> ? 4 : 3); line++) {
        R > 1 ? ahead.fetch()
              : prefetch_near(reinterpret_cast<uintptr_t>(panels[own].next()) + kNearDistance + line * kLine);
      }
      __m512i even{};
      panels[own].expand_step([&](int k, int, Bits words) INLINED {
        if (k % 2 == 0) return void(even = __m512i(words));
        const __m512i zipped[] = {_mm512_unpacklo_epi16(even, __m512i(words)),
                                  _mm512_unpackhi_epi16(even, __m512i(words))};
        UNROLL for (int r = 0; r < R; r++) {
          uint32_t pair;
          std::memcpy(&pair, x + r * kStepDepth + k - 1, sizeof pair);
          const Bits shared = Bits{} + pair;
          UNROLL for (int half = 0; half < 2; half++) {
            Vec total = totals[own][r][half];
            asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(zipped[half]), "v"(shared));
            totals[own][r][half] = total;
          }
        }
      });
    }
  }
  UNROLL for (int own = 0; own < P; own++) {
    UNROLL for (int r = 0; r < R; r++) {
      const Vec low = totals[own][r][0], high = totals[own][r][1];
      store(sums[own * R + r], _mm512_maskz_shuffle_ps(0xffff, low, high, 0x88));
      store(sums[own * R + r] + kHalfPanel, _mm512_maskz_shuffle_ps(0xffff, low, high, 0xdd));
    }
  }
  kept = ahead;
}

template <class Steps>
void add_panels(float (*sums)[kPanel], const int16_t* x, int rows, const Matrix& matrix, int first, int count) {
  Lookahead ahead{reinterpret_cast<uintptr_t>(matrix.panel<BFloat>(first + 1)),
                  ceil_div(kLine, ceil_div(rows, kBFloatTileRows))};
  if (rows == 1) {
    return with_constant<kMostSideBySide>(
        count, [&](auto panels) { add_pairs<Steps, 1, panels>(sums, x, matrix, first, ahead); });
  }
  for_row_tiles<kBFloatTileRows>(rows, [&](int row, int height) {
    with_constant<kBFloatTileRows>(height, [&](auto own) {
      add_pairs<Steps, own, 1>(sums + row, x + int64_t{row} * matrix.inputs, matrix, first, ahead);
    });
  });
}

}  // namespace

void round_to_bfloats(int16_t* tile, const float* x, int64_t stride, int rows, int inputs) {
  for (int k = 0; k < inputs; k += kLanes) {
    for (int row = 0; row < rows; row++) {
      __m256i rounded;
      asm("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(load(x + row * stride + k)));
      UNROLL for (int step = 0; step < kLanes / kStepDepth; step++) {
        const int64_t four = rounded[step];
        std::memcpy(tile + (k + step * kStepDepth) * rows + row * kStepDepth, &four, sizeof four);
      }
    }
  }
}

void multiply_bfloats(float (*sums)[kPanel], const int16_t* x, int rows, const Matrix& matrix, int first, int count) {
  for (int start = first, end = first; start < first + count; start = end) {
    while (end < first + count && matrix.is_compact(end) == matrix.is_compact(start)) end++;
    const auto add = matrix.is_compact(start) ? add_panels<CompactPanel> : add_panels<PlainSteps>;
    add(sums + (start - first), x, rows, matrix, start, end - start);
  }
}

}  // namespace tokenyard
#endif
