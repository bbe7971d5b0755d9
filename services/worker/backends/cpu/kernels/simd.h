// One vector of floats, on whichever instruction set this library is being compiled for.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "the CPU kernels need AVX2, AVX-512 or NEON"
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define NEVER_INLINE __attribute__((noinline))  // For loops that need every register.
#define INLINED __attribute__((always_inline))  // For lambdas that take a tile, which must stay in registers.
#define UNROLL _Pragma("GCC unroll 32")

namespace tokenyard {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kAccumulators = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kAccumulators = 12;
#else
constexpr int kLanes = 4, kAccumulators = 24;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Mask = int32_t __attribute__((vector_size(4 * kLanes)));

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};
struct Float8 {  // e4m3
  uint8_t bits;
};

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class To, class From>
ALWAYS_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

ALWAYS_INLINE Vec load(const float* p) {
  Vec v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

ALWAYS_INLINE void store(float* p, Vec v) { std::memcpy(p, &v, sizeof v); }

#if defined(__AVX512F__)
ALWAYS_INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
ALWAYS_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
ALWAYS_INLINE Vec load(const Half* p) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(p)));
}
ALWAYS_INLINE void store(Half* p, Vec v) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
}
ALWAYS_INLINE bool any(Mask m) { return _mm512_movepi32_mask(bit_cast<__m512i>(m)); }
#elif defined(__AVX2__)
ALWAYS_INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
ALWAYS_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
ALWAYS_INLINE Vec load(const Half* p) { return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p))); }
ALWAYS_INLINE void store(Half* p, Vec v) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
ALWAYS_INLINE bool any(Mask m) { return _mm256_movemask_ps(bit_cast<__m256>(m)); }
#else
ALWAYS_INLINE Vec splat(float x) { return vdupq_n_f32(x); }
ALWAYS_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
ALWAYS_INLINE Vec load(const Half* p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&p->bits))); }
ALWAYS_INLINE void store(Half* p, Vec v) { vst1_u16(&p->bits, vreinterpret_u16_f16(vcvt_f16_f32(v))); }
ALWAYS_INLINE bool any(Mask m) { return vmaxvq_u32(bit_cast<uint32x4_t>(m)); }
#endif

ALWAYS_INLINE Vec load(const BFloat* p) {
#if defined(__AVX512F__)
  const Bits wide = Bits(_mm512_maskz_cvtepu16_epi32(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(p))));
#elif defined(__AVX2__)
  const Bits wide = Bits(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p))));
#else
  const Bits wide = vmovl_u16(vld1_u16(&p->bits));
#endif
  return bit_cast<Vec>(wide << 16);
}

// Eight 16-bit weights, for moving them about.
using Eight = uint16_t __attribute__((vector_size(16)));

// The elements of both lower halves, or of both upper ones, in turn.
#if defined(__AVX2__)
ALWAYS_INLINE Eight zip_low(Eight a, Eight b) { return Eight(_mm_unpacklo_epi16(__m128i(a), __m128i(b))); }
ALWAYS_INLINE Eight zip_high(Eight a, Eight b) { return Eight(_mm_unpackhi_epi16(__m128i(a), __m128i(b))); }
#else
ALWAYS_INLINE Eight zip_low(Eight a, Eight b) { return vzip1q_u16(a, b); }
ALWAYS_INLINE Eight zip_high(Eight a, Eight b) { return vzip2q_u16(a, b); }
#endif

#if defined(__AVX512F__)
ALWAYS_INLINE Vec zip_low(Vec a, Vec b) {
  return _mm512_permutex2var_ps(a, __m512i(Mask{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}), b);
}
ALWAYS_INLINE Vec zip_high(Vec a, Vec b) {
  return _mm512_permutex2var_ps(a, __m512i(Mask{8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31}), b);
}
#elif defined(__AVX2__)
ALWAYS_INLINE Vec zip_low(Vec a, Vec b) {
  return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x20);
}
ALWAYS_INLINE Vec zip_high(Vec a, Vec b) {
  return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x31);
}
#else
ALWAYS_INLINE Vec zip_low(Vec a, Vec b) { return vzip1q_f32(a, b); }
ALWAYS_INLINE Vec zip_high(Vec a, Vec b) { return vzip2q_f32(a, b); }
#endif

// Turns a square's rows into its columns.
template <class V, int kSide>
ALWAYS_INLINE void transpose(V (&square)[kSide]) {
  UNROLL for (int round = 0; round < __builtin_ctz(kSide); round++) {
    V zipped[kSide];
    UNROLL for (int i = 0; i < kSide / 2; i++) {
      zipped[2 * i] = zip_low(square[i], square[i + kSide / 2]);
      zipped[2 * i + 1] = zip_high(square[i], square[i + kSide / 2]);
    }
    UNROLL for (int i = 0; i < kSide; i++) square[i] = zipped[i];
  }
}

// Reads no more than `count` floats. The other lanes hold `fill`.
ALWAYS_INLINE Vec load_up_to(const float* p, int count, float fill = 0) {
  if (count >= kLanes) return load(p);
  Vec v = splat(fill);
  for (int lane = 0; lane < count; lane++) v[lane] = p[lane];
  return v;
}

// These pass a NaN in `a` on, so that it reaches the logits and fails its request.
ALWAYS_INLINE Vec max(Vec a, Vec b) { return b > a ? b : a; }
ALWAYS_INLINE Vec min(Vec a, Vec b) { return b < a ? b : a; }

// Each lane's lower half.
ALWAYS_INLINE void store_shorts(void* p, Bits v) {
  using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));
  const Narrow narrow = __builtin_convertvector(v, Narrow);
  std::memcpy(p, &narrow, sizeof narrow);
}

// Each lane's lowest byte.
ALWAYS_INLINE void store_bytes(void* p, Bits v) {
  using Narrow = uint8_t __attribute__((vector_size(kLanes)));
  const Narrow narrow = __builtin_convertvector(v, Narrow);
  std::memcpy(p, &narrow, sizeof narrow);
}

// To nearest, and ties to even. It saturates, and so does NaN, since no kernel would read its code as NaN.
ALWAYS_INLINE void store(Float8* p, Vec v) {
  const Bits bits = bit_cast<Bits>(v);
  const Vec size = min(splat(448.f), bit_cast<Vec>(bits & 0x7fffffffu));
  const Bits exact = bit_cast<Bits>(size), normal = ((exact + 0x7ffffu + (exact >> 20 & 1)) >> 20) - (120u << 3);
  const Bits subnormal = bit_cast<Bits>(size + 0x1p14f) & 15;  // The sum's last bit is worth one step, 2^-9.
  store_bytes(p, (size < 0x1p-6f ? subnormal : normal) | (bits >> 24 & 0x80u));
}

constexpr float kRounder = 12582912.f;  // 1.5 * 2^23: adding it leaves a whole number in the low bits.

template <class T, int kBytes>
struct Halves {
  typedef T Part __attribute__((vector_size(kBytes)));
  Part low, high;
};

// Folds the upper half of the lanes onto the lower, until one is left.
template <class V, class Combine>
ALWAYS_INLINE auto fold_lanes(V v, Combine combine) {
  if constexpr (sizeof(V) == 4 * sizeof(float)) {
    return combine(combine(v[0], v[2]), combine(v[1], v[3]));
  } else {
    const auto [low, high] = bit_cast<Halves<std::decay_t<decltype(v[0])>, sizeof(V) / 2>>(v);
    return fold_lanes(combine(low, high), combine);
  }
}

ALWAYS_INLINE float sum_lanes(Vec v) {
  return fold_lanes(v, [](auto a, auto b) { return a + b; });
}

ALWAYS_INLINE float max_lanes(Vec v) {
  return fold_lanes(v, [](auto a, auto b) { return b > a ? b : a; });
}

// e^x to about 2 ulp, as 2^n * e^r with |r| <= ln(2) / 2. It is exactly 1 at 0, exactly 0 below -80, which keeps
// denormals out of later sums, and stops growing at 88.
ALWAYS_INLINE Vec exp(Vec x) {
  const Vec bounded = min(max(x, splat(-81.f)), splat(88.f));
  const Vec rounder = splat(kRounder);
  const Vec shifted = fma(bounded, splat(1.44269504f), rounder), n = shifted - rounder;
  const Vec r = fma(n, splat(-1.42860677e-6f), fma(n, splat(-0.693145752f), bounded));  // ln(2), in two parts.
  Vec series = splat(1.f / 5040);
  constexpr float kTerms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  UNROLL for (float term : kTerms) series = fma(series, r, splat(term));
  const Vec power = bit_cast<Vec>((bit_cast<Bits>(shifted) + 127) << 23);
  return x < -80.f ? Vec{} : series * power;
}

constexpr int kLine = 64;  // Of the processor's caches, in bytes.

// Into the L2 cache. The address may point anywhere.
ALWAYS_INLINE void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }

// Into the L1 cache, for what is about to be read.
ALWAYS_INLINE void prefetch_near(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address)); }

ALWAYS_INLINE void spin_pause() {
#if defined(__aarch64__)
  asm volatile("yield");
#else
  _mm_pause();
#endif
}

constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }
constexpr int round_up(int count, int multiple) { return ceil_div(count, multiple) * multiple; }

}  // namespace tokenyard
