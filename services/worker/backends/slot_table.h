// The slot table's fixed columns and the sampler's results, as slot_table.py and step_arrays.py lay them out, and the
// sampling noise. It includes nothing, so that any kernel compiler can take it.
#pragma once

#ifndef TOKENYARD_FUNCTION
#define TOKENYARD_FUNCTION inline
#endif

namespace tokenyard {

constexpr int kBlockSize = 16;
constexpr int kMaxBiases = 1024;
constexpr int kFailedToken = -1;
constexpr float kLogitLimit = 1e30f;  // Penalties stop here, so that differences of logits stay finite.

struct Slot {
  unsigned long long seed;
  int prompt_length, vocab_size, top_k, logprobs, biases, masked;
  float temperature, top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty;
  int prompt_logprobs, second_segment, adapter_slot, unused;
  int bias_ids[kMaxBiases];
  float bias_values[kMaxBiases];
};

// As image_rows.py describes it.
struct ImageRow {
  int rotary_offsets[3], ahead;
};

struct TopLogprob {
  int id;
  float value;
};

// Where the prompt goes on, `token` is its own, whatever the logits, and `rank` is 0 only if they are not finite. The
// rank of a chosen token is always 0. The likeliest tokens follow it, and fill the rest of `result_width` words.
struct SampleResult {
  int token;
  float logprob;
  int rank;

  TOKENYARD_FUNCTION TopLogprob* likeliest() { return reinterpret_cast<TopLogprob*>(this + 1); }
};

struct SlotTable {
  int* words;
  int width, blocks_column, tokens_column, result_width;

  TOKENYARD_FUNCTION int* row(int slot) const { return words + static_cast<long long>(slot) * width; }
  TOKENYARD_FUNCTION const Slot& settings(int slot) const { return *reinterpret_cast<const Slot*>(row(slot)); }
  TOKENYARD_FUNCTION const int* blocks(int slot) const { return row(slot) + blocks_column; }
  TOKENYARD_FUNCTION int* tokens(int slot) const { return row(slot) + tokens_column; }
  // For the step's nth sampled row, which is this slot's. Null if any token may be chosen.
  TOKENYARD_FUNCTION const int* mask(int slot, int nth) const {
    constexpr int kFirst = sizeof(Slot) / sizeof(int), kBySlot = 1;
    const int masked = settings(slot).masked;
    return !masked ? nullptr : masked == kBySlot ? row(slot) + kFirst : row(nth) + (kFirst + blocks_column) / 2;
  }
  TOKENYARD_FUNCTION SampleResult& result(int* results, int row) const {
    return *reinterpret_cast<SampleResult*>(results + static_cast<long long>(row) * result_width);
  }
};

// As in recurrence.py.
constexpr int kStateUnit = 32, kHistory = 3;
constexpr float kUnitLengthEps = 1e-6f;

// One layer's part of every recurrent state. A state has `blocks` blocks, with `block_units` of this part in each.
struct States {
  float* memory;  // In block 0.
  long long block_stride;
  int blocks, block_units, column;  // The column is that of a slot's state table.

  TOKENYARD_FUNCTION float* unit(const int* own, int index) const {
    return memory + own[index / block_units] * block_stride + index % block_units * kStateUnit;
  }
};

// What a step does with a sequence's state, as its slot's state table says. cache/states.py writes that.
struct StateRun {
  const int *source, *own, *snapshot;  // Lists of blocks. With no source, the state starts from zeros.
  int before_snapshot;                 // How many of the step's tokens a snapshot has, or -1 for none.
  int before_commit;                   // How many its own state keeps. The others are a draft.

  TOKENYARD_FUNCTION StateRun(const States& states, const int* row, int start, int tokens) {
    const int *table = row + states.column, resumed_at = table[0], commit_at = table[1], snapshot_at = table[2];
    own = table + 3 + states.blocks, snapshot = own + states.blocks;
    source = start == 0 ? nullptr : start == resumed_at ? table + 3 : own;
    before_snapshot =
        snapshot_at > 0 && snapshot_at >= start && snapshot_at < start + tokens ? snapshot_at - start : -1;
    before_commit = commit_at > start && commit_at < start + tokens ? commit_at - start : tokens;
  }
};

// These three are as in encoders.py and adapters.py.
enum PoolingType { kFirstToken, kLastToken, kMean, kMaximum };
constexpr int kFarthestBucket = 128;

struct AdapterContents {
  float rank, is_affine, is_whole, unused;
};

// SplitMix64's output for the index-th state after `seed`.
TOKENYARD_FUNCTION unsigned long long split_mix(unsigned long long seed, int index) {
  unsigned long long z = seed + (index + 1ull) * 0x9E3779B97F4A7C15ull;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
  return z ^ (z >> 31);
}

// Sampling is a race: each token waits -log(1 - noise) / probability, and the first to finish wins. The noise, in
// (0, 1), is a hash of the seed, the new token's position and the token's id. It is finest near 0, where an unlikely
// token wins.
TOKENYARD_FUNCTION unsigned long long noise_key(unsigned long long seed, int position) {
  return split_mix(split_mix(seed, 0), position);
}

TOKENYARD_FUNCTION float noise(unsigned long long key, int token) {
  const float value = (static_cast<float>(static_cast<unsigned>(split_mix(key, token) >> 32)) + 0.5f) / 4294967296.f;
  return value < 1.f ? value : 0.99999994f;
}

// A logit of a token that the prompt or the answer already holds, `count` times in the answer.
TOKENYARD_FUNCTION float penalize(float logit, int count, const Slot& slot) {
  logit = logit > 0 ? logit / slot.repetition_penalty : logit * slot.repetition_penalty;
  if (count > 0) logit -= slot.frequency_penalty * count + slot.presence_penalty;
  return logit > kLogitLimit ? kLogitLimit : logit < -kLogitLimit ? -kLogitLimit : logit;
}

TOKENYARD_FUNCTION bool has_penalties(const Slot& slot) {
  return slot.repetition_penalty != 1 || slot.frequency_penalty != 0 || slot.presence_penalty != 0;
}

}  // namespace tokenyard
