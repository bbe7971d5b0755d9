// Plain rows into codes, to the bit as reference/quantizing.py does it.
//
// A vector's lanes hold the same weight of neighbouring groups, so that no sum or comparison crosses lanes.
#include <cmath>

#include "ops.h"

namespace tokenyard {
namespace {

constexpr int kLargestGroup = 64;

Vec held_scales(Vec scales, const Recipe& recipe) {
  const uint32_t last_bit = 1u << (23 - recipe.scale_bits);
  return bit_cast<Vec>((bit_cast<Bits>(max(scales, splat(recipe.least_scale))) + last_bit / 2) & -last_bit);
}

ALWAYS_INLINE Vec nearest_between(Vec x, Vec least, Vec most) { return min(most, max(least, x + kRounder - kRounder)); }

template <class Term>
ALWAYS_INLINE Vec sum_by_halves(int count, const Term& term) {
  Vec sums[kLargestGroup / 4];
  const int quarter = count / 4;
  for (int i = 0; i < quarter; i++)
    sums[i] = term(i) + term(i + 2 * quarter) + (term(i + quarter) + term(i + 3 * quarter));
  for (int half = quarter / 2; half; half /= 2) {
    for (int i = 0; i < half; i++) sums[i] += sums[i + half];
  }
  return sums[0];
}

struct Choice {
  Vec scales, zeros;
};

// The weights become their codes.
Choice choose_codes(Vec* weights, const Recipe& recipe) {
  const int size = recipe.group;
  const float top = recipe.code == kInt4 ? 15 : 255;
  Vec low{}, high{}, poison{}, importance[kLargestGroup], least_error{};
  for (int i = 0; i < size; i++) low = min(low, weights[i]), high = max(high, weights[i]), poison += weights[i] * 0.f;
  const Vec mean = sum_by_halves(size, [&](int i) INLINED { return weights[i] * weights[i]; }) * (1.f / size);
  for (int i = 0; i < size; i++) importance[i] = weights[i] * weights[i] + mean;
  Choice best{};
  for (const float& factor : recipe.factors) {
    const Vec scales = held_scales((high - low) * (1 / top) * factor, recipe), inverses = 1.f / scales;
    const Vec zeros = nearest_between(top / 2 - (high + low) * 0.5f * inverses, Vec{}, splat(top));
    const Vec error = sum_by_halves(size, [&](int i) INLINED {
      const Vec off = nearest_between(weights[i] * inverses, -zeros, top - zeros) * scales - weights[i];
      return off * off * importance[i];
    });
    const Mask wins = &factor == recipe.factors ? Mask{} - 1 : error < least_error;
    least_error = wins ? error : least_error, best = {wins ? scales : best.scales, wins ? zeros : best.zeros};
  }
  const Vec inverses = 1.f / best.scales;
  for (int i = 0; i < size; i++)
    weights[i] = nearest_between(weights[i] * inverses, -best.zeros, top - best.zeros) + best.zeros;
  return {best.scales + poison, best.zeros};
}

// Up to kLanes groups.
template <class T>
void to_integers(const Recipe& recipe, const T* weights, int groups, uint8_t* codes, float* scales, uint8_t* zeros) {
  const int size = recipe.group, bits = recipe.code == kInt4 ? 4 : 8, in_word = 32 / bits;
  Vec columns[kLargestGroup];
  for (int first = 0; first < size; first += kLanes) {
    Vec square[kLanes];
    UNROLL for (int group = 0; group < kLanes; group++) square[group] =
        load(weights + std::min(group, groups - 1) * size + first);
    transpose(square);
    std::copy_n(square, kLanes, columns + first);
  }
  const Choice choice = choose_codes(columns, recipe);
  for (int first = 0; first < size; first += in_word) {
    Bits words{};
    for (int i = 0; i < in_word; i++) words |= (bit_cast<Bits>(columns[first + i] + kRounder) & 255) << bits * i;
    for (int group = 0; group < groups; group++) {
      const uint32_t word = words[group];
      std::memcpy(codes + (group * size + first) * bits / 8, &word, sizeof word);
    }
  }
  for (int group = 0; group < groups; group++) scales[group] = choice.scales[group], zeros[group] = choice.zeros[group];
}

template <class T>
float to_float8(const Recipe& recipe, const T* weights, uint8_t* codes) {
  Vec largest{}, poison{};
  for (int i = 0; i < recipe.group; i += kLanes) {
    const Vec own = load(weights + i);
    largest = max(largest, max(own, -own)), poison += own * 0.f;
  }
  const Vec scale = held_scales(splat(max_lanes(largest) * (1.f / 448)), recipe);
  for (int i = 0; i < recipe.group; i += kLanes) store(reinterpret_cast<Float8*>(codes + i), load(weights + i) / scale);
  return scale[0] + sum_lanes(poison);
}

}  // namespace

void quantize_rows(ThreadPool& pool, const Recipe& recipe, const void* rows, Type type, int count, int inputs,
                   uint8_t* codes, float* scales, uint8_t* zeros) {
  const int groups = count * (inputs / recipe.group), in_byte = recipe.code == kInt4 ? 2 : 1;
  const int together = recipe.code == kFloat8 ? 1 : kLanes;
  with_type(type, [&](auto stored) {
    pool.for_each(ceil_div(groups, together), 8, [&](int task) {
      const int first = task * together;
      const int64_t at = int64_t{first} * recipe.group;
      const auto* weights = static_cast<const decltype(stored)*>(rows) + at;
      if (recipe.code == kFloat8) {
        scales[first] = to_float8(recipe, weights, codes + at), zeros[first] = 0;
      } else {
        to_integers(recipe, weights, std::min(kLanes, groups - first), codes + at / in_byte, scales + first,
                    zeros + first);
      }
    });
  });
}

}  // namespace tokenyard
