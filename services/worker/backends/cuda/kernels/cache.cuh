// What the KV cache holds: elements, or with FLOAT8_CACHE, e4m3 codes of the keys and values over their scales.
#pragma once

#include "common.cuh"

namespace tokenyard {

#if FLOAT8_CACHE
using Cached = unsigned char;
#else
using Cached = Element;
#endif

// For each KV head's keys, and then for its values. Null stands for ones.
struct CacheScales {
  const float* all;
  int kv_heads;

  DEVICE float key(int head) const { return FLOAT8_CACHE && all ? all[head] : 1.f; }
  DEVICE float value(int head) const { return FLOAT8_CACHE && all ? all[kv_heads + head] : 1.f; }
};

// It saturates, at NaN too. A code is rounded to nearest, and ties to even.
DEVICE Cached finite_cached(float x, float scale) {
  if (!FLOAT8_CACHE) return static_cast<Cached>(narrow(fminf(fmaxf(x, -kLargestElement), kLargestElement)));
  const float size = fminf(__fdividef(fabsf(x), scale), 448.f);
  const unsigned exact = __float_as_uint(size), normal = ((exact + 0x7ffffu + (exact >> 20 & 1)) >> 20) - (120u << 3);
  const unsigned subnormal = __float_as_uint(size + 0x1p14f) & 15;  // The sum's last bit is worth one step, 2^-9.
  return static_cast<Cached>((size < 0x1p-6f ? subnormal : normal) | (__float_as_uint(x) >> 24 & 0x80u));
}

// Cached values are always finite, because attention multiplies those that a row may not see by 0. A value that was NaN
// makes its key NaN instead, which spoils exactly the rows that do see it. Codes are never read as NaN.
DEVICE Cached cached_key(float key, float value, float scale) {
  if (!FLOAT8_CACHE && (key != key || value != value)) return static_cast<Cached>(narrow(key + value));
  return finite_cached(key, scale);
}

// Two of a word's four codes as elements, exactly. A code's exponent and mantissa become the element's lowest.
DEVICE unsigned widen_codes(unsigned word, int pair) {
  constexpr int kShift = BFLOAT16 ? 4 : 1;
  const unsigned codes = __byte_perm(word, 0, pair ? 0x3424 : 0x1404);
  const unsigned small = masked_xor(codes >> kShift, (0x7f00u >> kShift) * kBoth, codes & kSigns);
  return fma_pairs(small, (BFLOAT16 ? 0x7b80u : 0x5c00u) * kBoth, kSigns);  // Times 2^120, or 2^8.
}

}  // namespace tokenyard
