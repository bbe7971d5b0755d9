// Reading a quantized panel's integer codes, 4-bit floats and scales. Their layout is in ops.h.
#pragma once

#include "bytes.h"
#include "ops.h"

namespace tokenyard {

ALWAYS_INLINE Bits load_words(const uint32_t* from) {
  Bits words;
  std::memcpy(&words, from, sizeof words);
  return words;
}

ALWAYS_INLINE Vec to_floats(Bits whole) { return __builtin_convertvector(bit_cast<Mask>(whole), Vec); }

// A word's codes `i` and `i` + half their number, as two 16-bit integers. 4-bit floats are doubled, and moved up by 12.
template <Type kType>
ALWAYS_INLINE Bits code_pair(Bits words, int i) {
  constexpr int kBits = kType == kInt8 ? 8 : 4;
  const Bits pair = words >> kBits * i & ((1u << kBits) - 1) * 0x10001u;
  if constexpr (kType != kFloat4) return pair;
  constexpr uint32_t kValues[] = {0x0f0e0d0cu, 0x18141210u, 0x090a0b0cu, 0x00040608u};
  Bits table;
  UNROLL for (int lane = 0; lane < kLanes; lane++) table[lane] = kValues[lane % 4];
  return bit_cast<Bits>(look_up(bit_cast<Bytes>(table), bit_cast<Bytes>(pair))) & 0x00ff00ffu;
}

struct GroupScales {
  Vec scales;
  Bits zeros;
};

// Of a vector of a panel's columns, from `column`. Of the four groups of 4-bit floats that share words, `place` is one.
template <Type kType>
ALWAYS_INLINE GroupScales read_scales(const uint32_t* panel, const uint32_t* shared, int column, int place) {
  if constexpr (kType == kShortInt4) {
    const Bits upper = bit_cast<Bits>(load(reinterpret_cast<const BFloat*>(shared) + column));
    return {bit_cast<Vec>((upper >> 20 << 17) + kLeastShortScale), upper >> 16 & 15};
  } else if constexpr (kType == kFloat4) {  // float4.py's scale is halved, since the codes are doubled.
    const Bits own = ((load_words(shared + column) >> 8 * place & 255) << 20) + ((127u - 29 - 1) << 23);
    return {bit_cast<Vec>(own) * bit_cast<Vec>(load_words(panel + column)), Bits{} + 12};
  } else {
    return {bit_cast<Vec>(load_words(shared + column) & ~255u), load_words(shared + column) & 255};
  }
}

}  // namespace tokenyard
