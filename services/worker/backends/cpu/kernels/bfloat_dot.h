// Products of bfloat16 weights with activations that are rounded to bfloat16 too, as on a GPU. One instruction of
// AVX-512 multiplies and adds two pairs in each lane. An output sums its pairs in order, in float32.
#pragma once

#include "ops.h"

namespace tokenyard {

#if defined(__AVX512F__) && __has_include(<avx512bf16intrin.h>)
#define HAS_BFLOAT_DOT
constexpr bool kHasBFloatDot = true;
#else
constexpr bool kHasBFloatDot = false;
#endif

constexpr int kBFloatTileRows = 12;

inline bool takes_bfloats(const Matrix& matrix) {
  return kHasBFloatDot && matrix.rounds_inputs && matrix.type == kBFloat16 && matrix.inputs % kLanes == 0;
}

// A tile's rows lie together, as [inputs / 4][rows][4].
void round_to_bfloats(int16_t* tile, const float* x, int64_t stride, int rows, int inputs);

// As quantized.h's products.
void multiply_bfloats(float (*sums)[kPanel], const int16_t* x, int rows, const Matrix& matrix, int first, int count);

}  // namespace tokenyard
