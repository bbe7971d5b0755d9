// A quantized panel's weights, as float32. An integer's is exact: (code - zero) * scale has at most 24 bits.
#pragma once

#include "ops.h"

namespace tokenyard {

constexpr int kVectorsPerPanel = kPanel / kLanes;

template <Type kType>
class PackedPanel {
 public:
  PackedPanel(const Matrix& matrix, int index)
      : next_(static_cast<const uint32_t*>(matrix.data) + int64_t{index} * matrix.panel_words()),
        group_(matrix.group) {}

  // Calls visit(k, vector of the panel, weights) for the next `depth` inputs, in order. It is a multiple of 32.
  template <class Visit>
  ALWAYS_INLINE void unpack(int depth, const Visit& visit) {
    for (int k = 0; k < depth; k += kPerWord, left_ -= kPerWord) {
      if (left_ == 0) start_group();
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(next_) + kStreamingDistance;
      UNROLL for (int line = 0; line < 2; line++) __builtin_prefetch(reinterpret_cast<void*>(ahead + 64 * line), 0, 2);
      UNROLL for (int i = 0; i < kPerWord; i++) {
        UNROLL for (int at = 0; at < kVectorsPerPanel; at++) visit(k + i, at, weights(words(at), i, at));
      }
      next_ += kPanel;
    }
  }

 private:
  static constexpr int kBits = kType == kInt4 ? 4 : 8, kPerWord = 32 / kBits, kStreamingDistance = 2048;

  static ALWAYS_INLINE Vec to_floats(Bits small) { return __builtin_convertvector(bit_cast<Mask>(small), Vec); }

  ALWAYS_INLINE Bits words(int at) const {
    Bits loaded;
    std::memcpy(&loaded, next_ + at * kLanes, sizeof loaded);
    return loaded;
  }

  ALWAYS_INLINE void start_group() {
    UNROLL for (int at = 0; at < kVectorsPerPanel; at++) {
      scales_[at] = bit_cast<Vec>(words(at) & 0xffffff00u);
      offsets_[at] = to_floats(words(at) & 0xffu) * -scales_[at];
    }
    next_ += kPanel, left_ = group_;
  }

  ALWAYS_INLINE Vec weights(Bits codes, int i, int at) const {
    if constexpr (kType == kFloat8) {
      // Read as if it were normal, a subnormal code is below 2^-6, and twice that less 2^-6 is its value.
      const Bits code = codes >> 8 * i;
      const Vec normal = bit_cast<Vec>(((code & 0x7fu) << 20) + (120u << 23));
      const Vec size = min(normal, fma(normal, splat(2.f), splat(-0x1p-6f)));
      return bit_cast<Vec>(bit_cast<Bits>(size) | (code & 0x80u) << 24) * scales_[at];
    } else {
      return fma(to_floats(codes >> kBits * i & ((1u << kBits) - 1)), scales_[at], offsets_[at]);
    }
  }

  const uint32_t* next_;
  int group_, left_ = 0;
  Vec scales_[kVectorsPerPanel] = {}, offsets_[kVectorsPerPanel] = {};
};

}  // namespace tokenyard
