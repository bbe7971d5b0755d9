// Turns quantized weights into elements, two at a time. BITS is 4 or 8, and FLOATS is 1 for e2m1 or e4m3. Each weight
// is its exact value times the scale, rounded once. reference/submatrices.py prepares the codes and the scales at load.
//
// Codes are interleaved within each chunk of 16 bytes. Word t of a chunk holds its columns 8i + 2t and 8i + 2t + 1 as
// pair i, one in each half. Those are the columns that lane t gives to an mma.
#pragma once

#include "common.cuh"

namespace tokenyard {

constexpr int kPairsInWord = 16 / BITS, kCodesInChunk = 128 / BITS;
// With 4-bit floats, a row's words of scales follow its factor, and each serves four groups.
constexpr int kFactorWords = FLOATS && BITS == 4, kGroupsInWord = kFactorWords ? 4 : 1;

// After a row's factor.
DEVICE int scale_words(int groups) { return (groups + kGroupsInWord - 1) / kGroupsInWord; }

#if FLOATS && BITS == 4

// What a group of codes shares: the lowest byte of `word`, as float4.py has it. The products are exact.
class Scale {
 public:
  Scale() = default;

  // A code reads as 2^126 or 2^14 too small, and the scale as that much too large.
  DEVICE explicit Scale(unsigned word)
      : both_((word & 255) * (kBoth << (BFLOAT16 ? 4 : 7)) + (BFLOAT16 ? 224u << 7 : 0) * kBoth) {}

  // A code's exponent and mantissa become the element's lowest, subnormal codes included.
  DEVICE unsigned pair(unsigned codes, int i) const {
    constexpr int kShift = BFLOAT16 ? 6 : 3;
    codes <<= 12 - 4 * i;
    return fma_pairs(masked_xor(codes >> kShift, (0x7000u >> kShift) * kBoth, codes & kSigns), both_, kSigns);
  }

 private:
  unsigned both_;
};

#elif FLOATS

// What a group of codes shares. Its float32 scale is kept as the sum of two elements.
class Scale {
 public:
  Scale() = default;

  DEVICE explicit Scale(unsigned word) {
    const float scale = __uint_as_float(word) * (BFLOAT16 ? 0x1p120f : 0x1p8f);  // A code reads as that much smaller.
    high_ = pack(scale, scale);
    const float rest = scale - widen(static_cast<Element>(high_));
    low_ = pack(rest, rest);
  }

  // A code's exponent and mantissa become the element's lowest, subnormal codes included.
  DEVICE unsigned pair(unsigned codes, int i) const {
    constexpr int kShift = BFLOAT16 ? 4 : 1;
    codes <<= 8 - 8 * i;
    const unsigned exact = masked_xor(codes >> kShift, (0x7f00u >> kShift) * kBoth, codes & kSigns);
    return fma_pairs(exact, high_, fma_pairs(exact, low_, kSigns));
  }

 private:
  unsigned high_, low_;
};

#else

// What a group of codes shares. Its word has two elements: the zero, with the offset of `offset_codes`, and the scale.
class Scale {
 public:
  Scale() = default;

  DEVICE explicit Scale(unsigned word) : word_(word) {}

  DEVICE unsigned pair(unsigned codes, int i) const {
    const unsigned exact = fma_pairs(twice(word_, 0), kMinusOnes, offset_codes(codes >> (BITS * i)));
    return fma_pairs(exact, twice(word_, 1), kSigns);
  }

 private:
  static constexpr unsigned kMinusOnes = (BFLOAT16 ? 0xbf80u : 0xbc00u) * kBoth;
  static constexpr unsigned kBase = (BFLOAT16 ? 0x4300u : 0x6400u) * kBoth;  // 128 or 1024, whose last bit is worth 1.

  // The lowest code of each half, plus that base. Setting a mantissa is far quicker than converting. Eight bits do not
  // fit in bfloat16's, and come out as the code minus 128.
  static DEVICE unsigned offset_codes(unsigned codes) {
    if (BITS == 4 || !BFLOAT16) return masked_xor(codes, ((1u << BITS) - 1) * kBoth, kBase);
    const unsigned taken = masked_xor(codes, 0x80u * kBoth, 0x4380u * kBoth);  // 128 with the top bit, or else 256.
    return fma_pairs(taken, kMinusOnes, masked_xor(codes, 0x7fu * kBoth, kBase));
  }

  unsigned word_;
};

#endif

}  // namespace tokenyard
