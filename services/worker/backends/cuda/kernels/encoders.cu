// What encoders and pooled heads do to rows, as ops.py describes it. The grid is rows by stretches of columns, and a
// thread takes one column, unless a kernel says otherwise.
#include "common.cuh"

using namespace tokenyard;

namespace {

DEVICE int column() { return static_cast<int>(blockIdx.y) * threads() + thread(); }
DEVICE float sigmoid(float x) { return __fdividef(1.f, 1.f + fast_exp2(-kLog2E * x)); }

// The kinds are those of ops.py's Activation. The error function is Abramowitz and Stegun's 7.1.26.
DEVICE float activation(float x, int kind) {
  if (kind == 0) return x * sigmoid(x);
  if (kind == 2) return x * sigmoid(x * fmaf(x * x, 0.07135481627f, 1.595769122f));
  if (kind == 3) return 2.f * sigmoid(2.f * x) - 1.f;
  if (kind == 4) return x < 0.f ? 0.f : x;
  const float z = fmaxf(x, -x) * 0.70710678f, t = __fdividef(1.f, fmaf(z, 0.3275911f, 1.f));
  const float series =
      fmaf(fmaf(fmaf(fmaf(1.061405429f, t, -1.453152027f), t, 1.421413741f), t, -0.284496736f), t, 0.254829592f);
  const float tail = 0.5f * series * t * fast_exp2(-z * z * kLog2E);
  return x * (x < 0.f ? tail : 1.f - tail);
}

}  // namespace

// Of elements, of which a thread takes 4, or of floats. The other pair is null, and `times` may be.
extern "C" __global__ void activate(Element* out, const Element* x, float* float_out, const float* float_x,
                                    const Element* times, int width, int kind) {
  const int first = x ? 4 * column() : column();
  const Index at = Index(blockIdx.x) * width + first;
  if (first >= width) return;
  if (!x) {
    float_out[at] = activation(float_x[at], kind);
    return;
  }
  Floats4 y = load4(x + at);
  const Floats4 factors = times ? load4(times + at) : Floats4{{1.f, 1.f, 1.f, 1.f}};
  UNROLL for (int i = 0; i < 4; i++) y.at[i] = activation(y.at[i], kind) * factors.at[i];
  store4(out + at, y);
}

extern "C" __global__ void add_positions(float* residual, const float* by_position, const float* segments,
                                         SlotTable table, const int* slots, const int* positions, int segment_count,
                                         int width) {
  const int slot = slots[blockIdx.x], position = positions[blockIdx.x];
  if (column() >= width || slot < 0) return;
  const int second = table.settings(slot).second_segment;
  float& own = residual[Index(blockIdx.x) * width + column()];
  const float segment = segments ? segments[(segment_count > 1 && second && position >= second) * width + column()] : 0;
  own = own + segment + by_position[Index(position) * width + column()];
}

// A block takes a row, and only the width sets the order of its sums. `width` is a multiple of 4.
extern "C" __global__ void add_layer_norm(Element* out, float* residual, const Element* x, const float* weight,
                                          const float* bias, int width, float eps, int replaces) {
  float* const row = residual + Index(blockIdx.x) * width;
  float total = 0, squares = 0;
  for (int i = 4 * thread(); i < width; i += 4 * threads()) {
    Floats4 sum = load4(row + i);
    const Floats4 added = x ? load4(x + Index(blockIdx.x) * width + i) : Floats4{};
    UNROLL for (int j = 0; j < 4; j++) total += sum.at[j] += added.at[j];
    store4(row + i, sum);
  }
  const float mean = reduce_block(total, Sum()) / static_cast<float>(width);
  for (int i = 4 * thread(); i < width; i += 4 * threads()) {
    const Floats4 sum = load4(row + i);
    UNROLL for (int j = 0; j < 4; j++) squares = fmaf(sum.at[j] - mean, sum.at[j] - mean, squares);
  }
  const float scale = rsqrtf(reduce_block(squares, Sum()) / static_cast<float>(width) + eps);
  for (int i = 4 * thread(); i < width; i += 4 * threads()) {
    Floats4 y = load4(row + i);
    const Floats4 weights = load4(weight + i), biases = bias ? load4(bias + i) : Floats4{};
    UNROLL for (int j = 0; j < 4; j++) y.at[j] = fmaf((y.at[j] - mean) * scale, weights.at[j], biases.at[j]);
    store4(out + Index(blockIdx.x) * width + i, y);
    if (replaces) store4(row + i, y);
  }
}

// A thread takes one pair, and queries and keys together have `width` of those.
extern "C" __global__ void rotate(Element* qkv, const float* angles, const int* positions, int width, int head_size) {
  if (column() >= width) return;
  const int half = head_size / 2, pair = column() % half;
  Element* const own = qkv + Index(blockIdx.x) * 3 * width + column() / half * head_size + pair;
  const float* const at = angles + Index(positions[blockIdx.x]) * head_size + pair;
  const float first = widen(own[0]), second = widen(own[half]), cosine = at[0], sine = at[half];
  own[0] = narrow(first * cosine - second * sine), own[half] = narrow(second * cosine + first * sine);
}

// A mean adds its rows from first to last.
extern "C" __global__ void pool(float* out, const Element* x, const int* sampled_rows, const int* positions, int width,
                                int kind) {
  if (column() >= width) return;
  const int last = sampled_rows[blockIdx.x], first = kind == kLastToken ? last : last - positions[last];
  const int count = kind == kFirstToken ? 1 : last + 1 - first;
  const Element* const own = x + Index(first) * width + column();
  float total = widen(*own);
  UNROLL_8 for (int row = 1; row < count; row++) {
    const float next = widen(own[Index(row) * width]);
    total = kind == kMean ? total + next : next > total || next != next ? next : total;
  }
  out[Index(blockIdx.x) * width + column()] = kind == kMean ? total / static_cast<float>(count) : total;
}
