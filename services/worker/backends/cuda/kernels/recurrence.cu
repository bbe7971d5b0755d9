// The recurrent layers' ops, as recurrence.py describes them. KEY_SIZE is a multiple of 32.
//
// `bounds` has each sequence's first row, and then the number of rows as often as it takes to fill a graph's grid.
#include "common.cuh"

using namespace tokenyard;

namespace {

constexpr int kColumnLanes = 8;  // They hold one column of a head's state. It sets the order of its sums.
constexpr int kKeyUnits = KEY_SIZE / kStateUnit;

DEVICE float sigmoid(float x) { return __fdividef(1.f, 1.f + fast_exp2(-x * kLog2E)); }
DEVICE int own_column() { return static_cast<int>(blockIdx.y) * threads() + thread(); }

// One channel of a convolution's input, over a sequence's rows and the history before them.
struct Channel {
  const Element* x;  // At the sequence's first row.
  int width, channels, is_gated, channel;

  DEVICE float* history(const States& states, const int* blocks, int age) const {
    return states.unit(blocks, channel / kStateUnit * kHistory + age) + channel % kStateUnit;
  }
  DEVICE float column(int token, int part) const { return widen(x[Index(token) * width + part * channels + channel]); }
  DEVICE float input(const States& states, const int* source, int token) const {
    if (token < 0) return source ? *history(states, source, kHistory + token) : 0.f;
    return is_gated ? column(token, 0) * column(token, 1) : column(token, 0);
  }
};

// What one token brings to a thread of `recur`.
struct Token {
  Wide<unsigned, 2> query[kKeyUnits], key[kKeyUnits];
  Floats4 factors;
  Element value;

  static DEVICE float of(const Wide<unsigned, 2>& four, int i) {
    return widen(static_cast<Element>(four.at[i / 2] >> i % 2 * 16));
  }
};

}  // namespace

// out[rows, channels], from x[rows, width]. The grid is rows by stretches of channels. It changes no state.
extern "C" __global__ void convolve(Element* out, const Element* x, const float* weight, const float* bias,
                                    float* memory, SlotTable table, const int* slots, const int* positions, int width,
                                    int channels, int taps, int is_gated, int block_stride, int blocks, int block_units,
                                    int states_column) {
  const int row = static_cast<int>(blockIdx.x), slot = slots[row], channel = own_column();
  if (channel >= channels) return;
  if (slot < 0) return void(out[Index(row) * channels + channel] = 0);
  int token = 0;  // Counted from the sequence's first row, or from any row that is as far back as it looks.
  while (token < kHistory && token < row && slots[row - token - 1] == slot) token++;
  const States states = {memory, block_stride, blocks, block_units, states_column};
  const int* const source =
      token < kHistory ? StateRun(states, table.row(slot), positions[row] - token, 1).source : nullptr;
  const Channel own = {x + Index(row - token) * width, width, channels, is_gated, channel};
  float sum = bias ? bias[channel] : 0.f;
  for (int tap = 0; tap < taps; tap++) {
    sum = fmaf(weight[channel * taps + tap], own.input(states, source, token + 1 - taps + tap), sum);
  }
  out[Index(row) * channels + channel] = narrow(sum * (is_gated ? own.column(token, 2) : sigmoid(sum)));
}

// Then this stores the last inputs. The grid is sequences by stretches of channels.
extern "C" __global__ void keep_history(const Element* x, float* memory, SlotTable table, const int* slots,
                                        const int* positions, const int* bounds, int width, int channels, int is_gated,
                                        int block_stride, int blocks, int block_units, int states_column) {
  const int first = bounds[blockIdx.x], tokens = bounds[blockIdx.x + 1] - first;
  if (tokens <= 0 || own_column() >= channels) return;
  const States states = {memory, block_stride, blocks, block_units, states_column};
  const StateRun run(states, table.row(slots[first]), positions[first], tokens);
  const Channel own = {x + Index(first) * width, width, channels, is_gated, own_column()};
  const auto keep = [&](const int* to, int end) {  // The oldest goes first, since the state may shift within itself.
    for (int age = 0; age < kHistory; age++) {
      *own.history(states, to, age) = own.input(states, run.source, end - kHistory + age);
    }
  };
  if (run.before_snapshot >= 0) keep(run.snapshot, run.before_snapshot);
  keep(run.own, run.before_commit);
}

// factors[rows, heads, 4]: the decay, and what multiplies the update, what is recalled, and the output. 8 lanes take a
// head, and the grid is rows by stretches of heads.
extern "C" __global__ void find_factors(float* factors, const Element* qkv, const float* gates, const float* log_rate,
                                        const float* step_bias, int is_delta, int width, int heads, int key_heads) {
  const int head = min(own_column() / kColumnLanes, heads - 1);
  const Element* const query = qkv + Index(blockIdx.x) * width + head / (heads / key_heads) * KEY_SIZE;
  float scales[2] = {1.f, 1.f};
  for (int part = 0; part < 2 * is_delta; part++) {
    float squares = 0;
    UNROLL for (int unit = 0; unit < kKeyUnits; unit++) {
      const Floats4 x = load4(query + part * key_heads * KEY_SIZE + unit * kStateUnit + lane() % kColumnLanes * 4);
      UNROLL for (int i = 0; i < 4; i++) squares = fmaf(x.at[i], x.at[i], squares);
    }
    (part ? scales[1] : scales[0]) = rsqrtf(reduce_lanes<kColumnLanes>(squares, Sum()) + kUnitLengthEps);
  }
  if (own_column() != head * kColumnLanes) return;
  const float* const own = gates + Index(blockIdx.x) * heads * (1 + is_delta) + head;
  const float gate = *own + step_bias[head], step = gate > 20.f ? gate : log1pf(expf(gate));
  const float decay = expf(-expf(log_rate[head]) * step);
  const float rate = is_delta ? scales[1] * sigmoid(own[heads]) : step;
  const float out_scale = is_delta ? scales[0] * rsqrtf(static_cast<float>(KEY_SIZE)) : 1.f;
  store4(factors + 4 * (Index(blockIdx.x) * heads + head), {{decay, rate, decay * scales[1], out_scale}});
}

// out[rows, heads * value_size]. The grid is sequences by strips of 32 columns of each head. A block keeps its strip in
// registers for all of the sequence's tokens, and loads each token while it works on the one before.
extern "C" __global__ void __launch_bounds__(kStateUnit* kColumnLanes)
    recur(Element* out, const Element* qkv, const float* factors, const float* skip, float* memory, SlotTable table,
          const int* slots, const int* positions, const int* bounds, int width, int heads, int key_heads,
          int value_size, int block_stride, int blocks, int block_units, int states_column) {
  const int first = bounds[blockIdx.x], tokens = bounds[blockIdx.x + 1] - first;
  if (tokens <= 0) return;
  const States states = {memory, block_stride, blocks, block_units, states_column};
  const StateRun run(states, table.row(slots[first]), positions[first], tokens);
  const int strips = (value_size + kStateUnit - 1) / kStateUnit, head = static_cast<int>(blockIdx.y) / strips;
  const int held = own_column() / kColumnLanes, within = held - head * strips * kStateUnit;
  const int column = head * value_size + min(within, value_size - 1), part = lane() % kColumnLanes * 4;
  const int all_keys = key_heads * KEY_SIZE, query = head / (heads / key_heads) * KEY_SIZE + part;
  const auto fetch = [&](int row) {
    const Element* const x = qkv + Index(row) * width;
    Token token;
    UNROLL for (int unit = 0; unit < kKeyUnits; unit++) {
      token.query[unit] = *reinterpret_cast<const Wide<unsigned, 2>*>(x + query + unit * kStateUnit);
      token.key[unit] = *reinterpret_cast<const Wide<unsigned, 2>*>(x + all_keys + query + unit * kStateUnit);
    }
    token.factors = load4(factors + 4 * (Index(row) * heads + head)), token.value = x[2 * all_keys + column];
    return token;
  };
  Floats4 state[kKeyUnits];
  const auto place = [&](const int* own, int unit) { return states.unit(own, held * kKeyUnits + unit) + part; };
  const auto keep = [&](const int* to) {
    UNROLL for (int unit = 0; unit < kKeyUnits; unit++) store4(place(to, unit), state[unit]);
  };
  UNROLL for (int unit = 0; unit < kKeyUnits; unit++) {
    state[unit] = run.source ? load4(place(run.source, unit)) : Floats4{};
  }
  const float skipped = skip ? skip[head] : 0.f;
  Token next = fetch(first);
  NO_UNROLL for (int done = 0; done < tokens; done++) {
    const Token token = next;
    next = fetch(first + min(done + 1, tokens - 1));
    if (done == run.before_snapshot) keep(run.snapshot);
    const float value = within < value_size ? widen(token.value) : 0.f;
    float update = value;
    if (!skip) {
      float sums[4] = {};
      UNROLL for (int i = 0; i < 4 * kKeyUnits; i++) {
        sums[i % 4] = fmaf(Token::of(token.key[i / 4], i % 4), state[i / 4].at[i % 4], sums[i % 4]);
      }
      update -= token.factors.at[2] * reduce_lanes<kColumnLanes>(sums[0] + sums[1] + (sums[2] + sums[3]), Sum());
    }
    update *= token.factors.at[1];
    float sums[4] = {};
    UNROLL for (int i = 0; i < 4 * kKeyUnits; i++) {
      float& own = state[i / 4].at[i % 4];
      own = fmaf(Token::of(token.key[i / 4], i % 4), update, own * token.factors.at[0]);
      sums[i % 4] = fmaf(Token::of(token.query[i / 4], i % 4), own, sums[i % 4]);
    }
    const float sum = reduce_lanes<kColumnLanes>(sums[0] + sums[1] + (sums[2] + sums[3]), Sum());
    if (part == 0 && within < value_size) {
      out[Index(first + done) * heads * value_size + column] = narrow(fmaf(value, skipped, sum * token.factors.at[3]));
    }
    if (done + 1 == run.before_commit) keep(run.own);
  }
}

// x[rows, width] in place, with the last columns of gates[rows, gates_width]. A warp takes a run of `size` columns, and
// the grid is rows by stretches of runs.
extern "C" __global__ void gated_norm(Element* x, const Element* gates, const float* weight, int width, int gates_width,
                                      int size, int weights, float eps, int gates_first) {
  const int first = own_column() / 32 * size;
  if (first >= width) return;
  Element* const own = x + Index(blockIdx.x) * width + first;
  const auto factor = [&](int i) {
    const float gate = widen(gates[(Index(blockIdx.x) + 1) * gates_width - width + first + i]);
    return gate * sigmoid(gate);
  };
  float squares = 0;
  for (int i = lane(); i < size; i += 32) {
    const float y = gates_first ? widen(own[i]) * factor(i) : widen(own[i]);
    squares = fmaf(y, y, squares);
  }
  const float scale = rsqrtf(reduce_lanes(squares, Sum()) / static_cast<float>(size) + eps);
  for (int i = lane(); i < size; i += 32)
    own[i] = narrow(widen(own[i]) * factor(i) * scale * weight[first % weights + i]);
}
