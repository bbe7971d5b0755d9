// A bfloat16 panel in three quarters of its bytes, with no bit lost. Decoding reads memory as fast as it can be read,
// so fewer bytes are the only way to go faster.
//
// A weight's high byte is its sign and most of its exponent, and nearly all of a panel's exponents lie in a window of
// eight such values. So four bits stand for that byte. A step is four vectors of the plain panel. It is stored as two
// vectors of low bytes and one of codes, or as it was if any of its weights is outside the window.
//
// The panel keeps its room, and fills the front of it: a header, the lengths of the runs of coded steps, and then
// the steps. One plain step follows each run but the last.
#pragma once

#include <functional>

#include "bytes.h"
#include "tile.h"

namespace tokenyard {

constexpr int kStepDepth = 4 / kStripsPerPanel;  // Inputs in a step.

// The step's two vectors that share a vector of low bytes. A tile of half a panel's width needs only one such pair.
constexpr int vector_of(int half, int which) { return kStripsPerPanel == 2 ? half + 2 * which : 2 * half + which; }

struct CompactHeader {
  int32_t first_step, size;  // In bytes, from the panel's start.
  int32_t lowest;            // The window's first value.
};

// Reads a panel once, from its first input to its last.
class CompactPanel {
 public:
  CompactPanel() = default;
  ALWAYS_INLINE explicit CompactPanel(const void* panel) {
    const auto& header = *static_cast<const CompactHeader*>(panel);
    runs_ = reinterpret_cast<const int32_t*>(&header + 1), left_ = *runs_++;
    next_ = static_cast<const char*>(panel) + header.first_step;
    Bits window;  // In every sixteen bytes: its eight values, and then those with the sign set.
    UNROLL for (int i = 0; i < kLanes; i++) window[i] = 0x03020100u + i % 2 * 0x04040404u + i / 2 % 2 * 0x80808080u;
    table_ = bit_cast<Bytes>(window) + static_cast<uint8_t>(header.lowest);
  }

  // Calls visit(k, strip, pairs) for the next `depth` inputs, a multiple of kStepDepth, in order for each strip.
  // Before each step it calls fetch(the step's address).
  template <int kFirstHalf = 0, int kEndHalf = 2, class Visit, class Fetch>
  ALWAYS_INLINE void expand(int depth, const Visit& visit, const Fetch& fetch) {
    const char* next = next_;
    const Bytes* table = &table_;
    for (int64_t k = 0; k < depth;) {
      const int steps = std::min<int>(left_, (depth - k) / kStepDepth);
      left_ -= steps;
      for (const int64_t end = k + steps * kStepDepth; k < end; k += kStepDepth) {
        if (kEndHalf - kFirstHalf == 1) asm volatile("" : "+r"(table));  // Read afresh, to leave a register free.
        fetch(next);
        coded_step<kFirstHalf, kEndHalf>(next, *table, k, visit);
      }
      if (k == depth) break;
      fetch(next);
      plain_step<kFirstHalf, kEndHalf>(next, k, visit);
      k += kStepDepth, left_ = *runs_++;
    }
    next_ = next;
  }

  // The same for one step, with k counted from its start.
  template <class Visit>
  ALWAYS_INLINE void expand_step(const Visit& visit) {
    if (__builtin_expect(left_-- > 0, 1)) return coded_step<0, 2>(next_, table_, 0, visit);
    plain_step<0, 2>(next_, 0, visit);
    left_ = *runs_++;
  }

  const char* next() const { return next_; }

  // Writes the next `depth` inputs as a plain panel has them.
  ALWAYS_INLINE void expand_into(BFloat* plain, int depth) {
    const auto write = [=](int64_t k, int strip, Bits pairs)
                           INLINED { std::memcpy(plain + k * kPanel + 2 * strip * kLanes, &pairs, sizeof pairs); };
    expand(depth, write, [](const char*) {});
  }

 private:
  static ALWAYS_INLINE Bytes vector_at(const char* step, int index) {
    Bytes loaded;
    std::memcpy(&loaded, step + index * sizeof loaded, sizeof loaded);
    return loaded;
  }

  template <class Visit>
  static ALWAYS_INLINE void give(const Visit& visit, int64_t k, int vector, Bytes pairs) {
    visit(k + vector / kStripsPerPanel, vector % kStripsPerPanel, bit_cast<Bits>(pairs));
  }

  template <int kFirstHalf, int kEndHalf, class Visit>
  static ALWAYS_INLINE void coded_step(const char*& step, Bytes table, int64_t k, const Visit& visit) {
    const Bits codes = bit_cast<Bits>(vector_at(step, 2));
    UNROLL for (int half = kFirstHalf; half < kEndHalf; half++) {
      const Bytes lows = vector_at(step, half), highs = look_up(table, bit_cast<Bytes>(codes >> 4 * half) & 15);
      give(visit, k, vector_of(half, 0), weave_low(lows, highs));
      give(visit, k, vector_of(half, 1), weave_high(lows, highs));
    }
    step += 3 * sizeof(Bytes);
  }

  template <int kFirstHalf, int kEndHalf, class Visit>
  static ALWAYS_INLINE void plain_step(const char*& step, int64_t k, const Visit& visit) {
    UNROLL for (int i = 2 * kFirstHalf; i < 2 * kEndHalf; i++) {
      give(visit, k, vector_of(i / 2, i % 2), vector_at(step, vector_of(i / 2, i % 2)));
    }
    step += 4 * sizeof(Bytes);
  }

  Bytes table_;
  const char* next_;
  const int32_t* runs_;
  int left_;  // Of this run.
};

// `target` may be the plain panel itself. False, with nothing changed, if too little would be saved.
bool make_compact(BFloat* target, const BFloat* panel, int inputs);

// The same in one pass, for a panel that fill(plain, first input, inputs) gives a stretch at a time, in the L1 cache.
// The first stretch sets the window. False, with `target` spoilt, if that suits the rest badly.
using FillStretch = std::function<void(BFloat*, int, int)>;
bool make_compact_in_stretches(BFloat* target, int inputs, const FillStretch& fill);

void make_plain(BFloat* panel, int inputs);

}  // namespace tokenyard
