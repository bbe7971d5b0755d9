// Integer dot products: each 32-bit lane gains the products of its two pairs of signed 16-bit numbers.
//
// The sums are exact, so they are the same with the processor's VNNI instruction as without it.
#pragma once

#include "simd.h"

#if defined(__AVX2__)
#include <cpuid.h>
#endif

namespace tokenyard {

#if defined(__AVX512F__)
inline bool has_vnni() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && c >> 11 & 1;
}
#define VNNI_DOT "vpdpwssd %2, %1, %0"
#elif defined(__AVX2__) && __has_include(<avxvnniintrin.h>)  // Older compilers come with assemblers that lack it.
inline bool has_vnni() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}
#define VNNI_DOT "%{vex%} vpdpwssd %2, %1, %0"
#else
inline bool has_vnni() { return false; }
#endif

#if defined(VNNI_DOT)
constexpr bool kMayHaveVnni = true;
#else
constexpr bool kMayHaveVnni = false;
#endif

inline bool uses_vnni = has_vnni();

// Every lane has the same second pair. VNNI is written in assembly, so that one library serves processors without it.
template <bool kVnni>
ALWAYS_INLINE Bits add_dot(Bits sums, Bits pairs, uint32_t shared) {
  const Bits others = Bits{} + shared;
#if defined(VNNI_DOT)
  if constexpr (kVnni) {
    asm(VNNI_DOT : "+v"(sums) : "v"(pairs), "v"(others));
    return sums;
  }
#endif
#if defined(__AVX512F__)
  sums += Bits(_mm512_madd_epi16(__m512i(pairs), __m512i(others)));
#elif defined(__AVX2__)
  sums += Bits(_mm256_madd_epi16(__m256i(pairs), __m256i(others)));
#else
  const int16x4_t both = vreinterpret_s16_u32(vget_low_u32(others));
  const int32x4_t first = vmlal_lane_s16(int32x4_t(sums), vmovn_s32(int32x4_t(pairs)), both, 0);
  sums = Bits(vmlal_lane_s16(first, vshrn_n_s32(int32x4_t(pairs), 16), both, 1));
#endif
#if defined(__AVX2__)
  asm("" : "+v"(sums));  // Or the compiler reorders the additions, and runs out of registers.
#endif
  return sums;
}

// add_dot for two vectors. Without VNNI, a tile of twelve sums needs all of AVX2's registers, so the instructions and
// their order are fixed here. Left to itself, the compiler spills.
template <bool kVnni>
ALWAYS_INLINE void add_two_dots(Bits (&sums)[2], Bits low, Bits high, uint32_t shared) {
#if defined(__AVX2__)
  if constexpr (!kVnni) {
    Bits product, others = Bits{} + shared;
    asm volatile("vpmaddwd %3, %4, %2; vpaddd %2, %0, %0; vpmaddwd %3, %5, %3; vpaddd %3, %1, %1"
                 : "+&v"(sums[0]), "+&v"(sums[1]), "=&v"(product), "+&v"(others)
                 : "v"(low), "v"(high));
    return;
  }
#endif
  sums[0] = add_dot<kVnni>(sums[0], low, shared), sums[1] = add_dot<kVnni>(sums[1], high, shared);
}

}  // namespace tokenyard
