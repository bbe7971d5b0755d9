// Between a plain bfloat16 panel and the compact one of compact.h.
#include "compact.h"

namespace tokenyard {
namespace {

constexpr int kWindow = 8;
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

}  // namespace

bool make_compact(BFloat* target, const BFloat* panel, int inputs) {
  if (inputs % kStepDepth) return false;
  const int steps = inputs / kStepDepth;
  const auto [lowest, misfits] = choose_window(panel, steps);
  const int first_step = round_up(sizeof(CompactHeader) + sizeof(int32_t) * (misfits + 1), sizeof(Bytes));
  const int size = first_step + (3 * steps + misfits) * sizeof(Bytes);
  if (size > steps * int{sizeof(Step)} / 8 * 7) return false;

  char* const start = target == panel ? scratch(inputs) : reinterpret_cast<char*>(target);
  char *runs = start, *next = start + first_step;
  std::fill(start, next, 0);
  append(runs, CompactHeader{first_step, size, lowest});
  int32_t run = 0;
  for (int at = 0; at < steps; at++) {
    if (const Step step(panel, at); step.fits(lowest)) {
      append(next, step.lows(0)), append(next, step.lows(1));
      append(next, step.codes(0, lowest) | step.codes(1, lowest) << 4);
      run++;
    } else {
      append(next, step), append(runs, std::exchange(run, 0));
    }
  }
  append(runs, run);
  if (target == panel) std::memcpy(target, start, size);
  return true;
}

void make_plain(BFloat* panel, int inputs) {
  BFloat* plain = reinterpret_cast<BFloat*>(scratch(inputs));
  CompactPanel(panel).expand_into(plain, inputs);
  std::copy_n(plain, inputs * kPanel, panel);
}

}  // namespace tokenyard
