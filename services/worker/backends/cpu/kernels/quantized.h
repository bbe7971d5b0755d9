// Products with quantized panels, whose layout is in ops.h.
//
// Integer codes and 4-bit floats are multiplied as integers. For that, each block of a row of activations is rounded to
// 16-bit integers, with a scale of its own. A block's sum is exact, and an output adds its blocks in order, in float32.
// 8-bit floats are widened instead, and an output adds its groups in order. Either way, no row affects another.
#pragma once

#include <numeric>

#include "ops.h"
#include "tile.h"

namespace tokenyard {

constexpr int kQuantizedTileRows = kLanes == 16 ? 12 : kLanes == 8 ? 4 : 8;
// Panels that a single row takes at once. A Zen 5 reads one run of addresses fastest, and a Zen 3 several.
constexpr int kQuantizedSideBySide = kLanes == 16 ? 1 : 2;

// An AVX2 tile has only 4 rows, so unpacking the codes is a fifth of its work. Above 8 rows they are unpacked once for
// all tiles, which also frees registers for more rows in each.
constexpr bool kMayUnpackOnce = kLanes == 8;
constexpr int kUnpackedTileRows = 6;
constexpr bool unpacks_once(int rows) { return kMayUnpackOnce && rows > 2 * kQuantizedTileRows; }

// Calls body(first, count) for the tiles in which `rows` rows are rounded.
template <class Body>
void for_rounded_tiles(int rows, const Body& body) {
  unpacks_once(rows) ? for_row_tiles<kUnpackedTileRows>(rows, body) : for_row_tiles<kQuantizedTileRows>(rows, body);
}

struct BlockScale {
  float scale;
  uint32_t negated_sum;  // Of the block's integers. Times a zero point, it takes that out of every code.
};

// Activations in 16-bit integers. A tile's rows lie together, as [inputs / 8][rows][8] and [blocks][rows]. Each eight
// are paired as the codes come out of their words.
struct RoundedRows {
  int16_t* values;
  BlockScale* scales;
  int inputs, block;

  // With 128 inputs, a block's sum stays under 2^31.
  static int block_of(const Matrix& matrix) { return std::gcd(matrix.group, 128); }
  RoundedRows from(int64_t row) const {
    return {values + row * inputs, scales + row * (inputs / block), inputs, block};
  }
};

void round_tile(const RoundedRows& tile, const float* x, int64_t stride, int rows, Type type);

// Both fill a row of sums for each row, panel after panel. Only a single row may have several panels. The rows must
// have been rounded in the tiles that for_rounded_tiles makes of them.
void multiply_integers(float (*sums)[kPanel], const RoundedRows& x, int rows, const Matrix& matrix, int first,
                       int count);
void multiply_float8(float (*sums)[kPanel], const float* x, int stride, int rows, const Matrix& matrix, int first,
                     int count);

}  // namespace tokenyard
