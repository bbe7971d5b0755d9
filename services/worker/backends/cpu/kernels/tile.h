// The one multiply that linears and attention share: a few rows times a panel of 32 columns.
//
// Each output is a single chain of fused multiply-adds, from depth 0 upwards. The tile's shape decides only which
// chains run side by side, so a row's result does not depend on the rows around it.
#pragma once

#include <type_traits>

#include "ops.h"

namespace tokenyard {

constexpr int kHalfPanel = kPanel / 2;
constexpr int kStripsPerPanel = kHalfPanel / kLanes;  // A strip is one vector from each half of the panel.
constexpr int kTileRows = kLanes == 16 ? 12 : 6;

// How many strips fit in the registers beside `rows` rows. With AVX2's sixteen, the rows' factors count too.
constexpr int strips_for(int rows) {
  int strips = kStripsPerPanel;
  while (strips > 1 && 2 * strips * rows + (kLanes == 8) * rows > kAccumulators) strips /= 2;
  return strips;
}

// The two bfloat16 weights in each word.
ALWAYS_INLINE Vec low_weights(Bits pairs) { return bit_cast<Vec>(pairs << 16); }
ALWAYS_INLINE Vec high_weights(Bits pairs) { return bit_cast<Vec>(pairs & 0xffff0000u); }

// A panel's two halves, each [depth][kHalfPanel] with `Stride` elements from one depth to the next.
template <class T, int Stride>
struct Panel {
  const T *low, *high;

  ALWAYS_INLINE void read(int depth, int column, Vec& lows, Vec& highs) const {
    if constexpr (std::is_same_v<T, BFloat>) {
      Bits pairs;
      std::memcpy(&pairs, low + depth * Stride + 2 * column, sizeof pairs);
      lows = low_weights(pairs), highs = high_weights(pairs);
    } else {
      lows = load(low + depth * Stride + column);
      highs = load(high + depth * Stride + column);
    }
  }
};

// Memory to draw into the cache while a tile computes: one address for each step of depth.
struct Lookahead {
  uintptr_t address;  // It may point anywhere.
  int step;

  ALWAYS_INLINE void fetch() { prefetch(address), address += step; }
};

// A place in each of R rows. Left alone, the compiler keeps a pointer for each row, and with more than eight x86 runs
// out of registers. So four rows share one, and the empty assembly hides how those pointers are related.
template <int R>
class RowCursor {
 public:
  ALWAYS_INLINE RowCursor(const float* x, int64_t stride) : stride_(stride) {
    UNROLL for (int g = 0; g < kGroups; g++) groups_[g] = x + g * kSharing * stride;
  }

  ALWAYS_INLINE float at(int row, int k = 0) const { return groups_[row / kSharing][row % kSharing * stride_ + k]; }

  ALWAYS_INLINE void advance(int depth) {
    UNROLL for (int g = 0; g < kGroups; g++) {
      groups_[g] += depth;
      if constexpr (kGroups > 1) asm("" : "+r"(groups_[g]));
    }
  }

 private:
  static constexpr int kSharing = R > 8 ? 4 : R, kGroups = ceil_div(R, kSharing);
  const float* groups_[kGroups];
  int64_t stride_;
};

template <int R>
struct Tile {
  static constexpr int kStrips = strips_for(R);
  int column;  // The first strip's, within each half of the panel.
  Vec lows[R][kStrips] = {}, highs[R][kStrips] = {};

  template <class P>
  ALWAYS_INLINE void add(const float* x, int64_t stride, P panel, int depth, Lookahead& kept) {
    RowCursor<R> factors(x, stride);
    const auto factor = [&](int row) INLINED { return factors.at(row); };
    Lookahead ahead = kept;
    for (int k = 0; k < depth; k++) {
      ahead.fetch();
      UNROLL for (int s = 0; s < kStrips; s++) {
        Vec low, high;
        panel.read(k, column + s * kLanes, low, high);
        add_strip(factor, s, low, high);
      }
      factors.advance(1);
    }
    kept = ahead;
  }

  ALWAYS_INLINE void add_strip(const float* x, int64_t stride, int strip, Vec low, Vec high) {
    add_strip([&](int row) INLINED { return x[row * stride]; }, strip, low, high);
  }

  template <class Factor>
  ALWAYS_INLINE void add_strip(const Factor& factor_of, int strip, Vec low, Vec high) {
    UNROLL for (int r = 0; r < R; r++) {
      const Vec factor = splat(factor_of(r));
      lows[r][strip] = fma(factor, low, lows[r][strip]);
      highs[r][strip] = fma(factor, high, highs[r][strip]);
    }
  }

  // Calls write(row, column, low, high) for each strip of each row.
  template <class Write>
  ALWAYS_INLINE void emit(const Write& write) const {
    UNROLL for (int r = 0; r < R; r++) {
      UNROLL for (int s = 0; s < kStrips; s++) write(r, column + s * kLanes, lows[r][s], highs[r][s]);
    }
  }

  ALWAYS_INLINE void load_from(const float* in, int64_t stride) {
    UNROLL for (int r = 0; r < R; r++) {
      UNROLL for (int s = 0; s < kStrips; s++) {
        lows[r][s] = load(in + r * stride + column + s * kLanes);
        highs[r][s] = load(in + r * stride + column + s * kLanes + kHalfPanel);
      }
    }
  }

  ALWAYS_INLINE void store_to(float* out, int64_t stride) const {
    emit([&](int row, int at, Vec low, Vec high) INLINED {
      store(out + row * stride + at, low);
      store(out + row * stride + at + kHalfPanel, high);
    });
  }
};

// Calls body(tile) with a zeroed tile of `rows` rows, as often as it takes to cover a panel's width.
template <int R = kTileRows, class Body>
ALWAYS_INLINE void across_panel(int rows, const Body& body) {
  if (rows == R) {
    for (int column = 0; column < kHalfPanel; column += Tile<R>::kStrips * kLanes) {
      Tile<R> tile{column};
      body(tile);
    }
  } else if constexpr (R > 1) {
    across_panel<R - 1>(rows, body);
  }
}

// Calls body(a constant that equals `count`), for a count from 1 to `kMost`.
template <int kMost, class Body>
void with_constant(int count, const Body& body) {
  if (count == kMost) return body(std::integral_constant<int, kMost>{});
  if constexpr (kMost > 1) with_constant<kMost - 1>(count, body);
}

// Calls body(first, count) for the fewest tiles that cover `rows`, as even in size as they can be.
template <int kMostRows = kTileRows, class Body>
ALWAYS_INLINE void for_row_tiles(int rows, const Body& body) {
  const int tiles = ceil_div(rows, kMostRows);
  for (int tile = 0, first = 0; tile < tiles; tile++) {
    const int count = (rows - first) / (tiles - tile);
    body(first, count);
    first += count;
  }
}

// How often the tiles of `rows` rows go down a panel.
constexpr int passes_for(int rows) {
  const int tiles = ceil_div(rows, kTileRows);
  return tiles * kStripsPerPanel / strips_for(ceil_div(rows, tiles));
}

}  // namespace tokenyard
