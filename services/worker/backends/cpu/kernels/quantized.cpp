// The products of quantized.h. A tile is a few rows times a few strips, and a strip is two neighbouring vectors.
#include "quantized.h"

#include "codes.h"
#include "dot.h"
#include "tile.h"
#include "unpacked_codes.h"

namespace tokenyard {
namespace {

// How many bytes ahead of itself a single pass fetches, if it reads that many panels side by side.
constexpr int fetch_distance(int panels) { return panels == 1 ? 8192 : 1024; }

// What the tiles of both kinds share: where their strips are, what they fetch, and their totals.
template <int R, int S>
struct Strips {
  static constexpr int kVectors = 2 * S, kPanels = ceil_div(S, kStripsPerPanel);
  const uint32_t* panel;  // The first strip's.
  int64_t panel_words;
  int column;             // The first strip's.
  float (*sums)[kPanel];  // For each panel, R rows.

  static constexpr int panel_of(int vector) { return vector * kLanes / kPanel; }
  ALWAYS_INLINE int column_of(int vector) const {
    return (S < kStripsPerPanel ? column : 0) + vector * kLanes % kPanel;
  }
  // The same place as `first`, in that vector's panel.
  ALWAYS_INLINE const uint32_t* in_panel(const uint32_t* first, int vector) const {
    return first + panel_of(vector) * panel_words;
  }
  ALWAYS_INLINE Bits words(const uint32_t* first, int vector) const {
    return load_words(in_panel(first, vector) + column_of(vector));
  }
  ALWAYS_INLINE float* total(int row, int vector) const { return sums[panel_of(vector) * R + row] + column_of(vector); }

  // Once for each `kPanel` words.
  ALWAYS_INLINE void fetch(const uint32_t* next, Lookahead& ahead) const {
    if constexpr (R == 1) {
      UNROLL for (int own = 0; own < kPanels; own++) {
        const uintptr_t near = reinterpret_cast<uintptr_t>(next) + 4 * own * panel_words + fetch_distance(kPanels);
        prefetch_near(near), prefetch_near(near + kLine);
      }
    } else {
      ahead.fetch(), ahead.fetch();
    }
  }
};

template <Type kType, bool kVnni>
struct IntegerProduct {
  RoundedRows x;
  int group;

  IntegerProduct from(int row) const { return {x.from(row), group}; }

  template <int R, int S>
  NEVER_INLINE void run(const Strips<R, S> strips, Lookahead& kept) const {
    constexpr int kVectors = 2 * S, kPairs = kType == kInt8 ? 2 : 4;
    Lookahead ahead = kept;
    const uint32_t *next = strips.panel + (kType == kFloat4 ? kPanel : 0), *shared = nullptr;
    const char* values = reinterpret_cast<const char*>(x.values);
    const BlockScale* own = x.scales;
    const int blocks_in_word = kType == kFloat4 ? 4 : group / x.block, block_bytes = 2 * R * x.block;
    for (int left = x.inputs / x.block, place = 0; left; left--, own += R) {
      if (place == 0) strips.fetch(next, ahead), shared = next, next += kType == kShortInt4 ? kPanel / 2 : kPanel;
      const auto scales_of = [&](int v) INLINED {
        return read_scales<kType>(strips.in_panel(strips.panel, v), strips.in_panel(shared, v), strips.column_of(v),
                                  place);
      };
      Bits sums[R][kVectors];
      UNROLL for (int v = 0; v < kVectors; v++) {
        const Bits zeros = scales_of(v).zeros;
        UNROLL for (int r = 0; r < R; r++) sums[r][v] = zeros * own[r].negated_sum;
      }
      for (const char* end = values + block_bytes; values < end; values += 16 * R) {
        UNROLL for (int first = 0; first < 4; first += kPairs, next += kPanel) {
          strips.fetch(next, ahead);
          UNROLL for (int v = 0; v < kVectors; v += 2) {
            const Bits words[] = {strips.words(next, v), strips.words(next, v + 1)};
            UNROLL for (int i = 0; i < kPairs; i++) {
              const Bits low = code_pair<kType>(words[0], i), high = code_pair<kType>(words[1], i);
              UNROLL for (int r = 0; r < R; r++) {
                uint32_t pair;
                std::memcpy(&pair, values + 16 * r + 4 * (first + i), sizeof pair);
                sums[r][v] = add_dot<kVnni>(sums[r][v], low, pair);
                sums[r][v + 1] = add_dot<kVnni>(sums[r][v + 1], high, pair);
              }
            }
          }
        }
      }
      UNROLL for (int v = 0; v < kVectors; v++) {
        const Vec scales = scales_of(v).scales;
        UNROLL for (int r = 0; r < R; r++) {
          float* total = strips.total(r, v);
          store(total, fma(to_floats(sums[r][v]) * own[r].scale, scales, load(total)));
        }
      }
      place = place + 1 == blocks_in_word ? 0 : place + 1;
    }
    kept = ahead;
  }
};

// Two vectors of 8-bit floats, 256 times too small. A code's exponent and mantissa become a float16's lowest.
ALWAYS_INLINE void widen_float8(const char* codes, Vec& low, Vec& high) {
#if defined(__AVX512F__)
  const __m512i wide = _mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes)));
  const Bits halves = Bits(_mm512_slli_epi16(wide, 7)) & 0xbfffbfffu;
  low = _mm512_maskz_cvtph_ps(0xffff, _mm512_maskz_extracti64x4_epi64(0xff, __m512i(halves), 0));
  high = _mm512_maskz_cvtph_ps(0xffff, _mm512_maskz_extracti64x4_epi64(0xff, __m512i(halves), 1));
#elif defined(__AVX2__)
  const __m256i wide = _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes)));
  const Bits halves = Bits(_mm256_slli_epi16(wide, 7)) & 0xbfffbfffu;
  low = _mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(halves)));
  high = _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(halves), 1));
#else
  const Bits halves = Bits(vshll_n_s8(vld1_s8(reinterpret_cast<const int8_t*>(codes)), 7)) & 0xbfffbfffu;
  low = vcvt_f32_f16(vget_low_f16(vreinterpretq_f16_u32(halves)));
  high = vcvt_high_f32_f16(vreinterpretq_f16_u32(halves));
#endif
}

struct Float8Product {
  const float* x;
  int64_t stride;
  int inputs, group;

  Float8Product from(int row) const { return {x + row * stride, stride, inputs, group}; }

  template <int R, int S>
  NEVER_INLINE void run(const Strips<R, S> strips, Lookahead& kept) const {
    constexpr int kVectors = 2 * S;
    Lookahead ahead = kept;
    const uint32_t* next = strips.panel;
    RowCursor<R> factors(x, stride);
    for (int start = 0; start < inputs; start += group) {
      const uint32_t* shared = next;
      strips.fetch(next, ahead), next += kPanel;
      Vec sums[R][kVectors] = {};
      for (const uint32_t* end = next + group / 4 * kPanel; next < end; next += kPanel) {
        strips.fetch(next, ahead);
        UNROLL for (int k = 0; k < 4; k++) {
          UNROLL for (int v = 0; v < kVectors; v += 2) {
            const char* codes = reinterpret_cast<const char*>(strips.in_panel(next, v));
            Vec low, high;
            widen_float8(codes + k * kPanel + strips.column_of(v), low, high);
            UNROLL for (int r = 0; r < R; r++) {
              const Vec factor = splat(factors.at(r, k));
              sums[r][v] = fma(factor, low, sums[r][v]), sums[r][v + 1] = fma(factor, high, sums[r][v + 1]);
            }
          }
        }
        factors.advance(4);
      }
      UNROLL for (int v = 0; v < kVectors; v++) {
        const Vec scales = bit_cast<Vec>(strips.words(shared, v)) * 256.f;
        UNROLL for (int r = 0; r < R; r++) store(strips.total(r, v), fma(sums[r][v], scales, load(strips.total(r, v))));
      }
    }
    kept = ahead;
  }
};

template <class Product>
void multiply_in_tiles(float (*sums)[kPanel], const Product& product, int rows, const Matrix& matrix, int first,
                       int count) {
  const int64_t words = matrix.panel_words();
  const uint32_t* panel = matrix.panel_of_words(first);
  std::memset(sums, 0, rows * count * sizeof sums[0]);
  if (Lookahead unused{}; rows == 1) {
    return with_constant<kQuantizedSideBySide>(
        count, [&](auto panels) { product.run(Strips<1, panels * kStripsPerPanel>{panel, words, 0, sums}, unused); });
  }
  // The passes share the fetching of the next panel.
  const int passes = ceil_div(rows, kQuantizedTileRows) * kStripsPerPanel;
  Lookahead ahead{reinterpret_cast<uintptr_t>(panel) + (passes == 1 ? fetch_distance(1) : 4 * words),
                  ceil_div(kLine, passes)};
  for_row_tiles<kQuantizedTileRows>(rows, [&](int row, int height) {
    with_constant<kQuantizedTileRows>(height, [&](auto own) {
      for (int column = 0; column < kPanel; column += 2 * kLanes) {
        product.from(row).run(Strips<own, 1>{panel, words, column, sums + row}, ahead);
      }
    });
  });
}

template <Type kType, bool kVnni>
void multiply_with(float (*sums)[kPanel], const RoundedRows& x, int rows, const Matrix& matrix, int first, int count) {
  if constexpr (kMayUnpackOnce) {
    if (unpacks_once(rows)) return multiply_unpacked<kType, kVnni>(sums, x, rows, matrix, first);
  }
  multiply_in_tiles(sums, IntegerProduct<kType, kVnni>{x, matrix.group}, rows, matrix, first, count);
}

template <Type kType>
void multiply_codes(float (*sums)[kPanel], const RoundedRows& x, int rows, const Matrix& matrix, int first, int count) {
  (uses_vnni ? multiply_with<kType, kMayHaveVnni> : multiply_with<kType, false>)(sums, x, rows, matrix, first, count);
}

// A NaN or an infinity makes the scale NaN, so that it reaches the logits whatever the block's sum.
BlockScale round_block(int16_t* out, const float* x, int size) {
  constexpr float kLargest = 32767;
  Mask top = bit_cast<Mask>(splat(1e-30f));
  for (int i = 0; i < size; i += kLanes) {
    const Mask own = bit_cast<Mask>(load(x + i)) & 0x7fffffff;
    top = own > top ? own : top;
  }
  const float largest = bit_cast<float>(fold_lanes(top, [](auto a, auto b) { return b > a ? b : a; }));
  Bits sum{};
  for (int i = 0; i < size; i += kLanes) {
    const Bits shifted = bit_cast<Bits>(fma(load(x + i), splat(kLargest / largest), splat(kRounder)));
    store_shorts(out + i, shifted);
    sum += bit_cast<uint32_t>(kRounder) - shifted;
  }
  const float scale = largest < kInfinity ? largest * (1 / kLargest) : std::numeric_limits<float>::quiet_NaN();
  return {scale, fold_lanes(sum, [](auto a, auto b) { return a + b; })};
}

}  // namespace

void round_tile(const RoundedRows& tile, const float* x, int64_t stride, int rows, Type type) {
  constexpr uint32_t kPairings[2][4] = {{0x09080100u, 0x0b0a0302u, 0x0d0c0504u, 0x0f0e0706u},
                                        {0x05040100u, 0x07060302u, 0x0d0c0908u, 0x0f0e0b0au}};
  Bits pairing;
  UNROLL for (int lane = 0; lane < kLanes; lane++) pairing[lane] = kPairings[type == kInt8][lane % 4];
  thread_local std::vector<int16_t> buffer;
  int16_t* const whole = at_least(buffer, tile.inputs);
  for (int row = 0; row < rows; row++, x += stride) {
    BlockScale* scale = tile.scales + row;
    for (int k = 0; k < tile.inputs; k += tile.block, scale += rows) *scale = round_block(whole + k, x + k, tile.block);
    for (int k = 0; k < tile.inputs; k += 2 * kLanes) {
      Bytes own;
      std::memcpy(&own, whole + k, sizeof own);
      own = look_up(own, bit_cast<Bytes>(pairing));
      UNROLL for (int at = 0; at < 2 * kLanes; at += 8) {
        std::memcpy(tile.values + (k + at) * rows + 8 * row, reinterpret_cast<char*>(&own) + 2 * at, 16);
      }
    }
  }
}

void multiply_integers(float (*sums)[kPanel], const RoundedRows& x, int rows, const Matrix& matrix, int first,
                       int count) {
  const auto multiply = matrix.type == kInt4        ? multiply_codes<kInt4>
                        : matrix.type == kShortInt4 ? multiply_codes<kShortInt4>
                        : matrix.type == kInt8      ? multiply_codes<kInt8>
                                                    : multiply_codes<kFloat4>;
  multiply(sums, x, rows, matrix, first, count);
}

void multiply_float8(float (*sums)[kPanel], const float* x, int stride, int rows, const Matrix& matrix, int first,
                     int count) {
  multiply_in_tiles(sums, Float8Product{x, stride, matrix.inputs, matrix.group}, rows, matrix, first, count);
}

}  // namespace tokenyard
