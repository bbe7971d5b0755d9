// Norms and rotates one head, for store.cu and for the attention that does it on the way.
#pragma once

#include "common.cuh"

namespace tokenyard {

constexpr int kHeadLanes = 8;  // They take one head. It sets the order of the norm's sum.

struct Rotary {
  const float* table;  // [positions, size]: cosines, then sines.
  int size, pair_distance, head_size;
  float eps;
  bool norms_values;
  const float* axes;  // With MROPE: which of a row's offsets moves each pair's position.
  const ImageRow* image_rows;

  // Calls store(column, rotated, value) for each of a head's columns, once it has been read. A key comes with its
  // values. The whole warp calls this, and lanes that are not `wanted` store nothing.
  template <class Store>
  DEVICE void apply(bool wanted, const Element* from, const float* norm, int row, int position, const Element* values,
                    Store store) const {
    constexpr int kAhead = 8;  // Pairs that a lane loads before it stores any.
    const int half = size / 2;
    const float scale = inverse_root(norm ? from : nullptr), value_scale = norms_values ? inverse_root(values) : 1.f;
    const auto place = [&](int pair, int i) { return pair < pair_distance ? pair + i * pair_distance : 2 * pair + i; };

    for (int first = lane() % kHeadLanes; wanted && first < head_size / 2; first += kAhead * kHeadLanes) {
      float y[kAhead][2], value[kAhead][2];
      UNROLL for (int ahead = 0; ahead < kAhead; ahead++) {
        const int pair = min(first + ahead * kHeadLanes, head_size / 2 - 1);
        const int offset = MROPE && pair < half ? image_rows[row].rotary_offsets[static_cast<int>(axes[pair])] : 0;
        const float* const angles = table + Index(position + offset) * size;
        const float cosine = pair < half ? angles[pair] : 1.f, sine = pair < half ? angles[half + pair] : 0.f;
        float x[2];
        UNROLL for (int i = 0; i < 2; i++) {
          x[i] = norm ? widen(from[place(pair, i)]) * scale * norm[place(pair, i)] : widen(from[place(pair, i)]);
          value[ahead][i] = values ? widen(values[place(pair, i)]) * value_scale : 0.f;
        }
        y[ahead][0] = x[0] * cosine - x[1] * sine, y[ahead][1] = x[1] * cosine + x[0] * sine;
      }
      UNROLL for (int i = 0; i < 2 * kAhead; i++) {
        const int pair = first + i / 2 * kHeadLanes;
        if (pair < head_size / 2) store(place(pair, i % 2), y[i / 2][i % 2], value[i / 2][i % 2]);
      }
    }
  }

  // Of the mean square of a head, which may be null.
  DEVICE float inverse_root(const Element* head) const {
    float squares = 0;
    UNROLL_8 for (int i = lane() % kHeadLanes; head && i < head_size; i += kHeadLanes) {
      squares = fmaf(widen(head[i]), widen(head[i]), squares);
    }
    return rsqrtf(reduce_lanes<kHeadLanes>(squares, Sum()) / static_cast<float>(head_size) + eps);
  }
};

}  // namespace tokenyard
