// The recurrent layers' ops, as recurrence.py describes them. A task copies its part of a state, takes all of a
// sequence's tokens in turn, and copies it back. A head's state is in strips of 32 values, with a unit for each key.
#include <cmath>

#include "ops.h"

namespace tokenyard {
namespace {

constexpr int kVectors = kStateUnit / kLanes;
constexpr int kUnitsPerTask = 8;  // Of a convolution's channels.

ALWAYS_INLINE Vec silu(Vec x) { return x / (1.f + exp(-x)); }

// Calls step(row) for a sequence's rows, with `count` units of its state in `held`, from the unit `first` on.
template <class Step>
ALWAYS_INLINE void run_sequence(const States& states, const Batch& batch, int sequence, int first, int count,
                                float* held, const Step& step) {
  const int first_row = batch.sequence_starts[sequence], tokens = batch.sequence_starts[sequence + 1] - first_row;
  const StateRun run(states, batch.table.row(batch.slots[first_row]), batch.positions[first_row], tokens);
  const auto copy = [&](const int* blocks, bool loads) {
    for (int done = 0, length; done < count; done += length) {
      length = std::min(count - done, states.block_units - (first + done) % states.block_units);
      float *stored = states.unit(blocks, first + done), *own = held + done * kStateUnit;
      std::copy_n(loads ? stored : own, length * kStateUnit, loads ? own : stored);
    }
  };
  run.source ? copy(run.source, true) : void(std::fill_n(held, count * kStateUnit, 0.f));
  for (int token = 0; token < tokens; token++) {
    if (token == run.before_snapshot) copy(run.snapshot, false);
    step(first_row + token);
    if (token + 1 == run.before_commit) copy(run.own, false);
  }
}

float inverse_length(const float* x, int size) {
  Vec squares{};
  for (int i = 0; i < size; i += kLanes) {
    const Vec v = load_up_to(x + i, size - i);
    squares = fma(v, v, squares);
  }
  return 1 / std::sqrt(sum_lanes(squares) + kUnitLengthEps);
}

// What each of a strip's columns recalls for a key. Even and odd keys have chains of their own, which hides latency.
ALWAYS_INLINE void recall(Vec (&sums)[kVectors], const float* strip, const float* key, int size) {
  Vec odd[kVectors] = {};
  for (int i = 0; i < size; i += 2, strip += 2 * kStateUnit) {
    const Vec first = splat(key[i]), second = splat(i + 1 < size ? key[i + 1] : 0.f);
    UNROLL for (int j = 0; j < kVectors; j++) {
      sums[j] = fma(first, load(strip + j * kLanes), sums[j]);
      odd[j] = fma(second, load(strip + kStateUnit + j * kLanes), odd[j]);
    }
  }
  UNROLL for (int j = 0; j < kVectors; j++) sums[j] += odd[j];
}

void recur_token(float* out, float* strip, const float* query, const float* key, const float* value, int columns,
                 const float* gates, int head, const Recurrence& own) {
  const float gate = gates[head] + own.step_bias[head], step = gate > 20 ? gate : std::log1p(std::exp(gate));
  const float decay = std::exp(-std::exp(own.log_rate[head]) * step);
  float rate = step, forgotten = 0, out_scale = 1;
  Vec values[kVectors], updates[kVectors] = {}, sums[kVectors] = {};
  if (!own.skip) {
    const float key_scale = inverse_length(key, own.key_size);
    rate = key_scale / (1 + std::exp(-gates[own.heads + head])), forgotten = decay * key_scale;
    out_scale = inverse_length(query, own.key_size) / std::sqrt(static_cast<float>(own.key_size));
    recall(updates, strip, key, own.key_size);
  }
  UNROLL for (int j = 0; j < kVectors; j++) {
    values[j] = load_up_to(value + j * kLanes, columns - j * kLanes);
    updates[j] = (values[j] - updates[j] * forgotten) * rate;
  }
  for (int i = 0; i < own.key_size; i++, strip += kStateUnit) {
    const Vec own_key = splat(key[i]), own_query = splat(query[i]);
    UNROLL for (int j = 0; j < kVectors; j++) {
      const Vec state = fma(own_key, updates[j], load(strip + j * kLanes) * decay);
      store(strip + j * kLanes, state);
      sums[j] = fma(own_query, state, sums[j]);
    }
  }
  float results[kStateUnit];
  UNROLL for (int j = 0; j < kVectors; j++) {
    store(results + j * kLanes, own.skip ? fma(values[j], splat(own.skip[head]), sums[j]) : sums[j] * out_scale);
  }
  std::copy_n(results, std::min(columns, kStateUnit), out);
}

}  // namespace

void convolve(ThreadPool& pool, const Rows& out, const Rows& x, const Convolution& own, const States& states,
              const Batch& batch) {
  const int channels = own.channels, units = ceil_div(channels, kStateUnit), tasks = ceil_div(units, kUnitsPerTask);
  pool.for_each(batch.sequences * tasks, [&](int task) {
    const int first_unit = task % tasks * kUnitsPerTask, count = std::min(kUnitsPerTask, units - first_unit);
    const int first = first_unit * kStateUnit, width = std::min(count * kStateUnit, channels - first);
    float held[kUnitsPerTask * kHistory * kStateUnit], taps[kHistory + 2][kUnitsPerTask * kStateUnit] = {};
    for (int i = 0; i < width; i++) {
      for (int tap = 0; tap < own.taps; tap++) {
        taps[kHistory + 1 - own.taps + tap][i] = own.weight[(first + i) * own.taps + tap];
      }
      if (own.bias) taps[kHistory + 1][i] = own.bias[first + i];
    }
    run_sequence(states, batch, task / tasks, first_unit * kHistory, count * kHistory, held, [&](int row) {
      for (int i = 0; i < width; i += kLanes) {
        const auto column = [&](int part) { return load_up_to(x.row(row) + part * channels + first + i, width - i); };
        float* history = held + i / kStateUnit * kHistory * kStateUnit + i % kStateUnit;
        const Vec input = own.is_gated ? column(0) * column(1) : column(0);
        Vec sum = load(taps[kHistory + 1] + i);
        UNROLL for (int age = 0; age < kHistory; age++, history += kStateUnit) {
          sum = fma(load(taps[age] + i), load(history), sum);
          store(history, age + 1 < kHistory ? load(history + kStateUnit) : input);
        }
        sum = fma(load(taps[kHistory] + i), input, sum);
        store(out.row(row) + first + i, own.is_gated ? sum * column(2) : silu(sum));
      }
    });
  });
}

void recur(ThreadPool& pool, const Rows& out, const Rows& qkv, const Rows& gates, const Recurrence& own,
           const States& states, const Batch& batch) {
  const int strips = ceil_div(own.value_size, kStateUnit), tasks = own.heads * strips;
  const int units = round_up(own.key_size, kStateUnit), all_keys = own.key_heads * own.key_size;
  pool.for_each(batch.sequences * tasks, [&](int task) {
    thread_local std::vector<float> buffer;
    float* const strip = at_least(buffer, units * kStateUnit);
    const int head = task % tasks / strips, first = task % strips * kStateUnit, column = head * own.value_size + first;
    const int query = head / (own.heads / own.key_heads) * own.key_size;
    run_sequence(states, batch, task / tasks, task % tasks * units, units, strip, [&](int row) {
      const float* x = qkv.row(row);
      recur_token(out.row(row) + column, strip, x + query, x + all_keys + query, x + 2 * all_keys + column,
                  own.value_size - first, gates.row(row), head, own);
    });
  });
}

void gated_norm(ThreadPool& pool, const Rows& x, const Rows& gates, const GatedNorm& norm) {
  pool.for_each(x.size(), ceil_div(4096, x.width), [&](int row) {
    float* const own = x.row(row);
    const auto gate = [&] {
      const float* factors = gates.row(row) + gates.width - x.width;
      for (int i = 0; i < x.width; i += kLanes)
        store(own + i, load(own + i) * silu(load_up_to(factors + i, x.width - i)));
    };
    if (norm.gates_first) gate();
    for (int at = 0; at < x.width; at += norm.size) {
      rms_norm(own + at, own + at, norm.weight + at % norm.weights, norm.size, norm.eps);
    }
    if (!norm.gates_first) gate();
  });
}

}  // namespace tokenyard
