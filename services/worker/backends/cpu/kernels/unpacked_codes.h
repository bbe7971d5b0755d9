// The integer product of quantized.h for many rows, which share a stretch of unpacked codes in the L1 cache.
//
// A block's sum is exact, so it is the same as that of a tile that unpacks its own codes.
#pragma once

#include "codes.h"
#include "dot.h"
#include "quantized.h"
#include "tile.h"

namespace tokenyard {

constexpr int kPanelVectors = kPanel / kLanes;

// Some of a panel's inputs, as pairs of 16-bit codes less their zero points.
struct UnpackedCodes {
  static constexpr int kMostInputs = 256, kLeastBlock = 16;
  Bits pairs[kMostInputs / 2][kPanelVectors];
  Vec scales[kMostInputs / kLeastBlock][kPanelVectors];
  int blocks;
};

template <Type kType>
class CodeUnpacker {
 public:
  CodeUnpacker(const uint32_t* panel, int group, int block)
      : panel_(panel),
        next_(panel + (kType == kFloat4 ? kPanel : 0)),
        block_(block),
        blocks_in_word_(kType == kFloat4 ? 4 : group / block) {}

  // The panel's next blocks.
  NEVER_INLINE void unpack_into(UnpackedCodes& stretch, int blocks) {
    using Shorts = int16_t __attribute__((vector_size(sizeof(Bits))));
    constexpr int kPairs = kType == kInt8 ? 2 : 4;
    const uint32_t* next = next_;
    auto* pairs = stretch.pairs;
    for (int own = 0; own < blocks; own++) {
      if (place_ == 0) shared_ = next, next += kType == kShortInt4 ? kPanel / 2 : kPanel;
      Shorts zeros[kPanelVectors];
      UNROLL for (int v = 0; v < kPanelVectors; v++) {
        const GroupScales group = read_scales<kType>(panel_, shared_, v * kLanes, place_);
        stretch.scales[own][v] = group.scales, zeros[v] = bit_cast<Shorts>(group.zeros | group.zeros << 16);
      }
      for (const auto* end = pairs + block_ / 2; pairs < end; pairs += kPairs, next += kPanel) {
        UNROLL for (int v = 0; v < kPanelVectors; v++) {
          const Bits words = load_words(next + v * kLanes);
          UNROLL for (int i = 0; i < kPairs; i++) {
            pairs[i][v] = bit_cast<Bits>(bit_cast<Shorts>(code_pair<kType>(words, i)) - zeros[v]);
          }
        }
      }
      place_ = place_ + 1 == blocks_in_word_ ? 0 : place_ + 1;
    }
    next_ = next, stretch.blocks = blocks;
  }

 private:
  const uint32_t *panel_, *next_, *shared_ = nullptr;
  int block_, blocks_in_word_, place_ = 0;
};

// Adds to the totals of a tile's R rows. The stretch begins at input `start`.
template <int R, bool kVnni>
NEVER_INLINE void add_stretch(float (*totals)[kPanel], const RoundedRows& x, int start, const UnpackedCodes& stretch,
                              Lookahead& kept) {
  Lookahead ahead = kept;
  for (int v = 0; v < kPanelVectors; v += 2) {
    const char* values = reinterpret_cast<const char*>(x.values + start * R);
    const BlockScale* own = x.scales + start / x.block * R;
    const auto* pairs = stretch.pairs;
    for (int block = 0; block < stretch.blocks; block++, own += R) {
      Bits sums[R][2] = {};
      const char* const end = values + 2 * R * x.block;
      do {
        UNROLL for (int i = 0; i < 4; i++, pairs++) {
          if (i % 2 == 0) ahead.fetch();
          const Bits low = (*pairs)[v], high = (*pairs)[v + 1];
          UNROLL for (int r = 0; r < R; r++) {
            uint32_t pair;
            std::memcpy(&pair, values + 16 * r + 4 * i, sizeof pair);
            add_two_dots<kVnni>(sums[r], low, high, pair);
          }
        }
      } while ((values += 16 * R) < end);
      asm volatile("" ::: "memory");  // Or the compiler keeps copies of the totals, for which there are no registers.
      UNROLL for (int r = 0; r < R; r++) {
        UNROLL for (int half = 0; half < 2; half++) {
          float* total = totals[r] + (v + half) * kLanes;
          store(total, fma(to_floats(sums[r][half]) * own[r].scale, stretch.scales[block][v + half], load(total)));
        }
      }
    }
  }
  kept = ahead;
}

template <Type kType, bool kVnni>
void multiply_unpacked(float (*sums)[kPanel], const RoundedRows& x, int rows, const Matrix& matrix, int index) {
  const int fetches = ceil_div(rows, kUnpackedTileRows) * kStripsPerPanel * x.inputs / 4;
  Lookahead ahead{reinterpret_cast<uintptr_t>(matrix.panel_of_words(index + 1)),
                  ceil_div(4 * matrix.panel_words(), fetches)};
  CodeUnpacker<kType> codes(matrix.panel_of_words(index), matrix.group, x.block);
  UnpackedCodes stretch;
  std::memset(sums, 0, rows * sizeof sums[0]);
  for (int start = 0; start < x.inputs; start += UnpackedCodes::kMostInputs) {
    codes.unpack_into(stretch, std::min(UnpackedCodes::kMostInputs, x.inputs - start) / x.block);
    for_row_tiles<kUnpackedTileRows>(rows, [&](int row, int height) {
      with_constant<kUnpackedTileRows>(
          height, [&](auto own) { add_stretch<own, kVnni>(sums + row, x.from(row), start, stretch, ahead); });
    });
  }
}

}  // namespace tokenyard
