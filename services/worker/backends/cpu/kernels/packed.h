// A quantized panel's weights, as float32. An integer's is exact: (code - zero) * scale has at most 24 bits.
#pragma once

#include "bytes.h"
#include "ops.h"

namespace tokenyard {

constexpr int kVectorsPerPanel = kPanel / kLanes;

template <Type kType>
class PackedPanel {
 public:
  // `room` has twice kVectorsPerPanel.
  PackedPanel(const Matrix& matrix, int index, Vec* room)
      : next_(static_cast<const uint32_t*>(matrix.data) + int64_t{index} * matrix.panel_words()),
        group_(matrix.group),
        scales_(room),
        offsets_(room + kVectorsPerPanel) {
    if (kType == kFloat4) std::memcpy(offsets_, next_, kPanel * sizeof(float)), next_ += kPanel;
  }

  // Calls visit(k, vector of the panel, weights) for the next `depth` inputs, in order. It is a multiple of 32.
  template <class Visit>
  ALWAYS_INLINE void unpack(int depth, const Visit& visit) {
    for (int k = 0; k < depth; k += kPerWord, left_ -= kPerWord) {
      if (left_ == 0) kType == kFloat4 ? start_float4_group() : start_group();
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(next_) + kStreamingDistance;
      UNROLL for (int line = 0; line < 2; line++) prefetch(ahead + kLine * line);
      // Two vectors at a time. The barrier has their scales read afresh: kept in AVX2's sixteen registers, they
      // would push out the sums.
      UNROLL for (int pair = 0; pair < kVectorsPerPanel; pair += 2) {
        asm volatile("" : : "r"(scales_), "r"(offsets_) : "memory");
        const Bits codes[2] = {words(next_, pair), words(next_, pair + 1)};
        const Vec scales[2] = {scales_[pair], scales_[pair + 1]}, offsets[2] = {offsets_[pair], offsets_[pair + 1]};
        UNROLL for (int i = 0; i < 2 * kPerWord; i++) {
          visit(k + i / 2, pair + i % 2, weights(codes[i % 2], i / 2, scales[i % 2], offsets[i % 2]));
        }
      }
      next_ += kPanel;
    }
  }

 private:
  static constexpr int kBits = kType == kInt4 || kType == kFloat4 ? 4 : 8, kPerWord = 32 / kBits,
                       kStreamingDistance = 2048;

  static ALWAYS_INLINE Vec to_floats(Bits small) { return __builtin_convertvector(bit_cast<Mask>(small), Vec); }

  static ALWAYS_INLINE Bits words(const uint32_t* from, int at) {
    Bits loaded;
    std::memcpy(&loaded, from + at * kLanes, sizeof loaded);
    return loaded;
  }

  ALWAYS_INLINE void start_group() {
    UNROLL for (int at = 0; at < kVectorsPerPanel; at++) {
      scales_[at] = bit_cast<Vec>(words(next_, at) & 0xffffff00u);
      offsets_[at] = to_floats(words(next_, at) & 0xffu) * -scales_[at];
    }
    next_ += kPanel, left_ = group_;
  }

  // The scale is float4.py's, over the 2^25 by which `weights` reads a code too large.
  ALWAYS_INLINE void start_float4_group() {
    if (shift_ == 0) scale_bytes_ = next_, next_ += kPanel;
    UNROLL for (int at = 0; at < kVectorsPerPanel; at++) {
      scales_[at] =
          bit_cast<Vec>(((words(scale_bytes_, at) >> shift_ & 0xffu) << 20) + ((127u - 29 - 25) << 23)) * offsets_[at];
    }
    shift_ = (shift_ + 8) % 32, left_ = group_;
  }

  // Twice the value of the 4-bit float in each byte's lower half, as a signed byte.
  static ALWAYS_INLINE Bits doubled(Bits codes) {
    constexpr uint32_t kTable[] = {0x03020100u, 0x0c080604u, 0xfdfeff00u, 0xf4f8fafcu};
    Bits table;
    UNROLL for (int i = 0; i < kLanes; i++) table[i] = kTable[i % 4];
    return bit_cast<Bits>(look_up(bit_cast<Bytes>(table), bit_cast<Bytes>(codes & 0x0f0f0f0fu)));
  }

  static ALWAYS_INLINE Vec weights(Bits codes, int i, Vec scale, Vec offset) {
    if constexpr (kType == kFloat8) {
      // Read as if it were normal, a subnormal code is below 2^-6, and twice that less 2^-6 is its value.
      const Bits code = codes >> 8 * i;
      const Vec normal = bit_cast<Vec>(((code & 0x7fu) << 20) + (120u << 23));
      const Vec size = min(normal, fma(normal, splat(2.f), splat(-0x1p-6f)));
      return bit_cast<Vec>(bit_cast<Bits>(size) | (code & 0x80u) << 24) * scale;
    } else if constexpr (kType == kFloat4) {
      return to_floats(doubled(codes >> i % 2 * 4) << (24 - i / 2 * 8) & 0xff000000u) * scale;
    } else {
      return fma(to_floats(codes >> kBits * i & ((1u << kBits) - 1)), scale, offset);
    }
  }

  const uint32_t *next_, *scale_bytes_ = nullptr;
  int group_, left_ = 0, shift_ = 0;
  Vec *scales_, *offsets_;  // For 4-bit floats, the second has the columns' factors.
};

}  // namespace tokenyard
