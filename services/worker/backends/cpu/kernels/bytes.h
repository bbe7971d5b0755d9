// A vector of bytes. Each shuffle works within groups of sixteen, whatever the vector's width.
#pragma once

#include "simd.h"

namespace tokenyard {

using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

// look_up takes indices below 16. weave_low and weave_high give the bytes of both lower halves, or both upper ones, in
// turn. evens(weave_low(a, b), weave_high(a, b)) is `a` again.
#if defined(__AVX512F__)
ALWAYS_INLINE Bytes look_up(Bytes table, Bytes at) { return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(at))); }
ALWAYS_INLINE Bytes weave_low(Bytes a, Bytes b) { return Bytes(_mm512_unpacklo_epi8(__m512i(a), __m512i(b))); }
ALWAYS_INLINE Bytes weave_high(Bytes a, Bytes b) { return Bytes(_mm512_unpackhi_epi8(__m512i(a), __m512i(b))); }
ALWAYS_INLINE Bytes evens(Bits a, Bits b) {
  return Bytes(_mm512_packus_epi16(__m512i(a & 0x00ff00ffu), __m512i(b & 0x00ff00ffu)));
}
ALWAYS_INLINE bool any_bit(Bytes v) { return _mm512_test_epi32_mask(__m512i(v), __m512i(v)); }
ALWAYS_INLINE Bytes max(Bytes a, Bytes b) { return Bytes(_mm512_max_epu8(__m512i(a), __m512i(b))); }
#elif defined(__AVX2__)
ALWAYS_INLINE Bytes look_up(Bytes table, Bytes at) { return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(at))); }
ALWAYS_INLINE Bytes weave_low(Bytes a, Bytes b) { return Bytes(_mm256_unpacklo_epi8(__m256i(a), __m256i(b))); }
ALWAYS_INLINE Bytes weave_high(Bytes a, Bytes b) { return Bytes(_mm256_unpackhi_epi8(__m256i(a), __m256i(b))); }
ALWAYS_INLINE Bytes evens(Bits a, Bits b) {
  return Bytes(_mm256_packus_epi16(__m256i(a & 0x00ff00ffu), __m256i(b & 0x00ff00ffu)));
}
ALWAYS_INLINE bool any_bit(Bytes v) { return !_mm256_testz_si256(__m256i(v), __m256i(v)); }
ALWAYS_INLINE Bytes max(Bytes a, Bytes b) { return Bytes(_mm256_max_epu8(__m256i(a), __m256i(b))); }
#else
ALWAYS_INLINE Bytes look_up(Bytes table, Bytes at) { return vqtbl1q_u8(table, at); }
ALWAYS_INLINE Bytes weave_low(Bytes a, Bytes b) { return vzip1q_u8(a, b); }
ALWAYS_INLINE Bytes weave_high(Bytes a, Bytes b) { return vzip2q_u8(a, b); }
ALWAYS_INLINE Bytes evens(Bits a, Bits b) { return vuzp1q_u8(bit_cast<Bytes>(a), bit_cast<Bytes>(b)); }
ALWAYS_INLINE bool any_bit(Bytes v) { return vmaxvq_u8(v); }
ALWAYS_INLINE Bytes max(Bytes a, Bytes b) { return vmaxq_u8(a, b); }
#endif

ALWAYS_INLINE Bytes odds(Bits a, Bits b) { return evens(a >> 8, b >> 8); }

}  // namespace tokenyard
