// One KV head's keys and values over a segment of positions, in the form that attention's tiles read.
//
// A plain cache is read where it lies. An FP8 one is first widened to float16, and a latent one has its values copied
// out of its keys, so that all the queries of a task share that work.
#pragma once

#include <type_traits>

#include "ops.h"

namespace tokenyard {

constexpr int kSegment = 256;

template <class Cached>
class Segment {
  static constexpr bool kIsFloat8 = std::is_same_v<Cached, Float8>;
  static constexpr int kBlocks = kSegment / kBlockSize;

 public:
  using Element = std::conditional_t<kIsFloat8, Half, Cached>;
  static constexpr float kScale = kIsFloat8 ? 256 : 1;  // Its elements are this much too small.

  // For the sequence's blocks from `first` up to `end`. It holds until this thread makes another.
  Segment(const Attention& attention, const int* blocks, int kv_head, int first, int end) {
    thread_local std::vector<Element> buffer;
    const int key_elements = kBlockSize * attention.head_size;
    const int stride = key_elements + kBlockSize * attention.padded_value_size();
    Element* room = kIsFloat8 || attention.latent_size ? at_least(buffer, kBlocks * stride) : nullptr;
    for (int block = first; block < end; block++) {
      const int own = block % kBlocks;
      const Cached* stored = attention.keys<Cached>(blocks[block], kv_head);
      if constexpr (kIsFloat8) {
        widen(room + own * stride, stored, attention.head_elements());
        keys[own] = room + own * stride;
      } else {
        keys[own] = stored;
      }
      values[own] = keys[own] + key_elements;
      if (attention.latent_size) {
        copy_values(room + own * stride + key_elements, keys[own], attention.latent_size);
        values[own] = room + own * stride + key_elements;
      }
    }
  }

  const Element *keys[kBlocks], *values[kBlocks];  // By block, counted from the segment's first.

 private:
  // A code's exponent and mantissa become a float16's lowest, subnormal codes included. The compiler vectorizes it.
  static void widen(Half* __restrict to, const Float8* __restrict from, int count) {
    for (int i = 0; i < count; i++) to[i].bits = static_cast<int8_t>(from[i].bits) * 128 & 0xbfff;
  }

  // From [size][kBlockSize] to panels of [kBlockSize][kPanel].
  static void copy_values(Element* to, const Element* keys, int size) {
    const auto place = [&](int token, int d) { return to + (d / kPanel * kBlockSize + token) * kPanel + d % kPanel; };
    const int in_squares = sizeof(Element) == 2 ? size / 8 * 8 : 0;
    for (int d = 0; d < in_squares; d += 8) {
      for (int token = 0; token < kBlockSize; token += 8) {
        Eight square[8];
        UNROLL for (int i = 0; i < 8; i++) std::memcpy(&square[i], keys + (d + i) * kBlockSize + token, sizeof(Eight));
        transpose(square);
        UNROLL for (int i = 0; i < 8; i++) std::memcpy(place(token + i, d), &square[i], sizeof(Eight));
      }
    }
    for (int d = in_squares; d < size; d++) {
      for (int token = 0; token < kBlockSize; token++) *place(token, d) = keys[d * kBlockSize + token];
    }
  }
};

}  // namespace tokenyard
