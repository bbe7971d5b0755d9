// Norms and rotates one head, for rowwise.cu and for the attention that does it on the way.
#pragma once

#include "common.cuh"

namespace tokenyard {

constexpr int kHeadLanes = 8;  // They take one head. It sets the order of the norm's sum.

struct Rotary {
  const float* table;  // [positions, size]: cosines, then sines.
  int size, head_size;
  float eps;

  // The whole warp calls this. Lanes whose `to` is null store nothing. `to` may be `from`. A key comes with its values.
  //
  // Cached values are always finite, because attention multiplies those that a row may not see by 0. A value that was
  // NaN makes its key NaN instead, which spoils exactly the rows that do see it.
  DEVICE void apply(Element* to, const Element* from, const float* norm, int position, Element* values_to = nullptr,
                    const Element* values = nullptr) const {
    constexpr int kAhead = 8;  // Pairs that a lane loads before it stores any.
    const int own = lane() % kHeadLanes, half = size / 2;
    float squares = 0;
    UNROLL_8 for (int i = own; norm && i < head_size; i += kHeadLanes) {
      squares = fmaf(widen(from[i]), widen(from[i]), squares);
    }
    const float scale = rsqrtf(reduce_lanes<kHeadLanes>(squares, Sum()) / static_cast<float>(head_size) + eps);
    const float* const angles = table + Index(position) * size;
    const auto place = [&](int pair, int i) { return pair < half ? pair + i * half : 2 * pair + i; };

    for (int first = own; to && first < head_size / 2; first += kAhead * kHeadLanes) {
      float y[kAhead][2], value[kAhead][2];
      UNROLL for (int ahead = 0; ahead < kAhead; ahead++) {
        const int pair = min(first + ahead * kHeadLanes, head_size / 2 - 1);
        const float cosine = pair < half ? angles[pair] : 1.f, sine = pair < half ? angles[half + pair] : 0.f;
        float x[2];
        UNROLL for (int i = 0; i < 2; i++) {
          x[i] = norm ? widen(from[place(pair, i)]) * scale * norm[place(pair, i)] : widen(from[place(pair, i)]);
          value[ahead][i] = values ? widen(values[place(pair, i)]) : 0.f;
        }
        y[ahead][0] = x[0] * cosine - x[1] * sine, y[ahead][1] = x[1] * cosine + x[0] * sine;
      }
      UNROLL for (int i = 0; i < 2 * kAhead; i++) {
        const int pair = first + i / 2 * kHeadLanes, at = place(pair, i % 2);
        const float rotated = y[i / 2][i % 2], beside = value[i / 2][i % 2];
        if (pair >= head_size / 2) continue;
        to[at] = narrow(!values || rotated != rotated ? rotated : beside != beside ? beside : saturate(rotated));
        if (values) values_to[at] = narrow(saturate(beside));
      }
    }
  }

  static DEVICE float saturate(float x) { return fminf(fmaxf(x, -kLargestElement), kLargestElement); }  // Of NaN too.
};

}  // namespace tokenyard
