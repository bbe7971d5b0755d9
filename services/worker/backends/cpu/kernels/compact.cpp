// Between a plain bfloat16 panel and the compact one of compact.h.
#include "compact.h"

namespace tokenyard {
namespace {

constexpr int kWindow = 8;

struct Step {
  Bits vectors[4];

  Step(const BFloat* panel, int index) { std::memcpy(vectors, panel + index * kStepDepth * kPanel, sizeof vectors); }
  Bytes lows(int half) const { return evens(vectors[vector_of(half, 0)], vectors[vector_of(half, 1)]); }
  Bytes highs(int half) const { return odds(vectors[vector_of(half, 0)], vectors[vector_of(half, 1)]); }
  Bytes places(int half, uint8_t lowest) const { return (highs(half) & 127) - lowest; }
  bool fits(uint8_t lowest) const { return !any_bit((places(0, lowest) | places(1, lowest)) & uint8_t(-kWindow)); }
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
  for (int at = 0; at < 2 * steps; at++) {
    const Bytes sizes = Step(panel, at / 2).highs(at % 2) & 127;
    largest = sizes > largest ? sizes : largest;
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

bool make_compact(BFloat* panel, int inputs) {
  if (inputs % kStepDepth) return false;
  const int steps = inputs / kStepDepth;
  const auto [lowest, misfits] = choose_window(panel, steps);
  const int first_step = round_up(sizeof(CompactHeader) + sizeof(int32_t) * (misfits + 1), sizeof(Bytes));
  const int size = first_step + (3 * steps + misfits) * sizeof(Bytes);
  if (size > steps * int{sizeof(Step)} / 8 * 7) return false;

  char *const start = scratch(inputs), *runs = start, *next = start + first_step;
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
  std::memcpy(panel, start, size);
  return true;
}

void make_plain(BFloat* panel, int inputs) {
  BFloat* plain = reinterpret_cast<BFloat*>(scratch(inputs));
  CompactPanel(panel).expand_into(plain, inputs);
  std::copy_n(plain, inputs * kPanel, panel);
}

}  // namespace tokenyard
