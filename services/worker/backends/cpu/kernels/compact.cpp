// Between a plain bfloat16 panel and the compact one of compact.h.
#include "compact.h"

namespace tokenyard {
namespace {

constexpr int kWindow = 8;
constexpr int kStretch = 256;       // Inputs of a plain panel that fit well in the L1 cache.
constexpr int kSampledSteps = 128;  // For the largest weight. One that so many steps lack is an outlier.

struct Step {
  Bits vectors[4];

  Step(const BFloat* panel, int index) {
    UNROLL for (int i = 0; i < 4; i++)
        std::memcpy(&vectors[i], panel + index * kStepDepth * kPanel + 2 * i * kLanes, sizeof(Bits));
  }
  Bytes lows(int half) const { return evens(vectors[vector_of(half, 0)], vectors[vector_of(half, 1)]); }
  Bytes highs(int half) const { return odds(vectors[vector_of(half, 0)], vectors[vector_of(half, 1)]); }
  Bytes places(int half, uint8_t lowest) const { return (highs(half) & 127) - lowest; }
  // Each weight's high byte without its sign, beside a zero.
  Bytes sizes(int vector) const { return bit_cast<Bytes>(vectors[vector] & 0x7f007f00u); }
  bool fits(uint8_t lowest) const {
    const Bytes all = (sizes(0) - lowest) | (sizes(1) - lowest) | (sizes(2) - lowest) | (sizes(3) - lowest);
    return !any_bit(bit_cast<Bytes>(bit_cast<Bits>(all) & uint8_t(-kWindow) * 0x01000100u));
  }
  Bits codes(int half, uint8_t lowest) const {
    return bit_cast<Bits>(places(half, lowest)) | bit_cast<Bits>(highs(half) & 128) >> 4;
  }
};

struct Window {
  int lowest, misfits;
};

// From the largest weight downwards, for as long as that helps: a few outliers are cheaper left outside.
Window choose_window(const BFloat* panel, int steps) {
  Bytes largest{};
  for (int at = 0; at < steps; at += ceil_div(steps, kSampledSteps)) {
    const Step step(panel, at);
    largest = max(largest, max(max(step.sizes(0), step.sizes(1)), max(step.sizes(2), step.sizes(3))));
  }
  int top = kWindow - 1;
  for (size_t at = 0; at < sizeof largest; at++) top = std::max<int>(top, largest[at]);
  Window best{0, steps};
  for (int lowest = top - kWindow + 1; lowest >= 0 && lowest > top - 2 * kWindow; lowest--) {
    int misfits = 0;
    for (int at = 0; at < steps; at++) misfits += !Step(panel, at).fits(lowest);
    if (misfits > best.misfits) break;
    best = {lowest, misfits};
    if (misfits <= steps / 32) break;
  }
  return best;
}

char* scratch(int inputs) {
  thread_local std::vector<char> buffer;
  return at_least(buffer, inputs * kPanel * sizeof(BFloat));
}

template <class T>
void append(char*& next, const T& value) {
  std::memcpy(next, &value, sizeof value);
  next += sizeof value;
}

// Writes a compact panel from its first step to its last. It has room for `window.misfits` plain steps.
class Writer {
 public:
  Writer(void* target, Window window)
      : start_(static_cast<char*>(target)),
        window_(window),
        first_step_(round_up(sizeof(CompactHeader) + sizeof(int32_t) * (window.misfits + 1), sizeof(Bytes))),
        runs_(start_ + sizeof(CompactHeader)),
        next_(start_ + first_step_) {}

  bool saves_enough(int steps) const {
    return first_step_ + (3 * steps + window_.misfits) * sizeof(Bytes) <= steps * sizeof(Step) / 8 * 7;
  }

  // False if it runs out of that room.
  ALWAYS_INLINE bool add(const BFloat* plain, int steps) {
    for (int at = 0; at < steps; at++) {
      if (const Step step(plain, at); step.fits(window_.lowest)) {
        append(next_, step.lows(0)), append(next_, step.lows(1));
        append(next_, step.codes(0, window_.lowest) | step.codes(1, window_.lowest) << 4);
        run_++;
      } else {
        if (window_.misfits-- == 0) return false;
        append(next_, step), append(runs_, std::exchange(run_, 0));
      }
    }
    return true;
  }

  // Returns the panel's size.
  ALWAYS_INLINE int finish() {
    const CompactHeader header{first_step_, static_cast<int32_t>(next_ - start_), window_.lowest};
    append(runs_, run_);
    std::memcpy(start_, &header, sizeof header);
    return header.size;
  }

 private:
  char* start_;
  Window window_;
  int32_t first_step_, run_ = 0;
  char *runs_, *next_;
};

}  // namespace

bool make_compact(BFloat* target, const BFloat* panel, int inputs) {
  if (inputs % kStepDepth) return false;
  const int steps = inputs / kStepDepth;
  void* const start = target == panel ? static_cast<void*>(scratch(inputs)) : target;
  Writer writer(start, choose_window(panel, steps));
  if (!writer.saves_enough(steps) || !writer.add(panel, steps)) return false;
  const int size = writer.finish();
  if (target == panel) std::memcpy(target, start, size);
  return true;
}

bool make_compact_in_stretches(BFloat* target, int inputs, const FillStretch& fill) {
  if (inputs % kStepDepth) return false;
  alignas(64) BFloat plain[kStretch * kPanel];
  const int steps = inputs / kStepDepth, first_depth = std::min(kStretch, inputs);
  fill(plain, 0, first_depth);
  Writer writer(target, {choose_window(plain, first_depth / kStepDepth).lowest, steps / 16});
  if (!writer.saves_enough(steps)) return false;
  for (int start = 0; start < inputs; start += kStretch) {
    const int depth = std::min(kStretch, inputs - start);
    if (start) fill(plain, start, depth);
    if (!writer.add(plain, depth / kStepDepth)) return false;
  }
  writer.finish();
  return true;
}

void make_plain(BFloat* panel, int inputs) {
  BFloat* plain = reinterpret_cast<BFloat*>(scratch(inputs));
  CompactPanel(panel).expand_into(plain, inputs);
  std::copy_n(plain, inputs * kPanel, panel);
}

}  // namespace tokenyard
