// Chooses a token from each row of logits[sampled, vocabulary], and appends it to its slot. Where the prompt goes on,
// its own next token is scored instead.
//
// One thread takes a whole row, and sums in one chain for each lane. Top-k and top-p sort nothing: each searches for
// the highest cut that keeps enough. reference/sampling.py is the definition.
#include <cmath>

#include "ops.h"

namespace tokenyard {
namespace {

// Unsigned numbers in the same order as the floats that they stand for.
uint32_t ordered(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

float from_ordered(uint32_t key) { return bit_cast<float>(key >> 31 ? key ^ 1u << 31 : ~key); }

// The largest of `count` floats, or NaN if any is not finite.
float finite_max(const float* x, int count) {
  Vec largest = splat(-kInfinity), poison{};
  for (int i = 0; i < count; i += kLanes) {
    const Vec v = load_up_to(x + i, count - i, x[0]);
    largest = max(largest, v);
    poison += v * 0.f;
  }
  return max_lanes(largest) + sum_lanes(poison);
}

class RowSampler {
 public:
  RowSampler(const SlotTable& table, int slot, int row, int position, const float* logits)
      : table_(table), mask_(table.mask(slot, row)), slot_(slot), position_(position), settings_(table.settings(slot)) {
    thread_local std::vector<float> buffer;
    scores_ = at_least(buffer, 2 * padded_);
    weights_ = scores_ + padded_;
    std::copy_n(logits, size_, scores_);
    std::fill(scores_ + size_, scores_ + padded_, -kInfinity);
  }

  int choose() {
    adjust();
    Vec largest = splat(-kInfinity);
    for (int i = 0; i < padded_; i += kLanes) largest = max(largest, load(scores_ + i));
    const float top = max_lanes(largest);
    if (settings_.temperature == 0) return first_with(top);

    for (int i = 0; i < padded_; i += kLanes) {
      const Vec weights = exp((load(scores_ + i) - top) / settings_.temperature);
      store(weights_ + i, weights < settings_.min_p ? Vec{} : weights);
    }
    if (settings_.top_k) cut(top, settings_.top_k, [](int) { return splat(1); });
    if (settings_.top_p < 1) {
      const auto weight = [&](int i) { return load(weights_ + i); };
      cut(top, std::max(1.f, settings_.top_p * sum_from(-kInfinity, weight)), weight);  // The likeliest weighs 1.
    }
    return race();
  }

 private:
  void adjust() {
    for (int i = 0; i < settings_.biases; i++) scores_[settings_.bias_ids[i]] += settings_.bias_values[i];
    if (has_penalties(settings_)) {
      thread_local std::vector<int> marks;  // 0 between rows; here, one more than a token's count in the answer.
      if (static_cast<int>(marks.size()) < size_) marks.resize(size_);
      const int* history = table_.tokens(slot_);
      for (int i = 0; i < position_; i++) {
        if (history[i] < size_) marks[history[i]] = std::max(marks[history[i]], 1) + (i >= settings_.prompt_length);
      }
      for (int i = 0; i < position_; i++) {
        if (const int token = history[i]; token < size_ && marks[token]) {
          scores_[token] = penalize(scores_[token], marks[token] - 1, settings_);
          marks[token] = 0;
        }
      }
    }
    if (mask_) mask();
  }

  // A grammar mostly allows nearly all tokens, or nearly none.
  void mask() {
    for (int first = 0; first < size_; first += 32) {
      const uint32_t allowed = mask_[first / 32];
      const int count = std::min(32, size_ - first);
      if (allowed == 0) {
        std::fill_n(scores_ + first, count, -kInfinity);
        continue;
      }
      for (uint32_t banned = ~allowed & ~0u >> (32 - count); banned; banned &= banned - 1) {
        scores_[first + __builtin_ctz(banned)] = -kInfinity;
      }
    }
  }

  int first_with(float score) const {
    int token = 0;
    while (!any(load(scores_ + token) == score)) token += kLanes;
    while (scores_[token] != score) token++;
    return token;
  }

  template <class Measure>
  float sum_from(float lowest, const Measure& measure) const {
    Vec sums[4] = {};
    for (int i = 0; i < padded_; i += 4 * kLanes) {
      UNROLL for (int j = 0; j < 4; j++) {
        sums[j] += load(scores_ + i + j * kLanes) >= lowest ? measure(i + j * kLanes) : Vec{};
      }
    }
    return sum_lanes(sums[0] + sums[1] + (sums[2] + sums[3]));
  }

  // Zeroes the weight of each token below the highest score from which `measure` still sums to `needed`.
  template <class Measure>
  void cut(float top, float needed, const Measure& measure) {
    uint32_t enough = ordered(-kInfinity), too_high = ordered(top) + 1;
    while (too_high - enough > 1) {
      const uint32_t middle = enough + (too_high - enough) / 2;
      (sum_from(from_ordered(middle), measure) >= needed ? enough : too_high) = middle;
    }
    const float lowest = from_ordered(enough);
    for (int i = 0; i < padded_; i += kLanes)
      store(weights_ + i, load(scores_ + i) < lowest ? Vec{} : load(weights_ + i));
  }

  int race() const {
    const unsigned long long key = noise_key(settings_.seed, position_);
    int winner = 0;
    float best = 0;
    for (int token = 0; token < size_; token++) {
      if (weights_[token] == 0) continue;
      const float u = noise(key, token);
      if (weights_[token] <= best * u) continue;  // -log(1 - u) is above u, so it cannot win.
      const float speed = weights_[token] / -std::log1p(-u);
      if (speed > best) best = speed, winner = token;
    }
    return winner;
  }

  const SlotTable& table_;
  const int* const mask_;
  const int slot_, position_;
  const Slot& settings_;
  const int size_ = settings_.vocab_size, padded_ = round_up(size_, 4 * kLanes);
  float *scores_, *weights_;
};

void write_logprobs(SampleResult& result, const float* logits, int width, float top, int count, int wanted) {
  Vec sum{};
  for (int i = 0; i < width; i += kLanes) sum += exp(load_up_to(logits + i, width - i, -kInfinity) - top);
  const float log_sum = std::log(sum_lanes(sum));
  result.logprob = logits[result.token] - top - log_sum;

  TopLogprob* best = result.likeliest();
  for (int token = 0; token < count && wanted > 0; token++) {
    if (token >= wanted && logits[token] <= best[wanted - 1].value) continue;
    int place = std::min(token, wanted - 1);
    for (; place > 0 && best[place - 1].value < logits[token]; place--) best[place] = best[place - 1];
    best[place] = {token, logits[token]};
  }
  for (int i = 0; i < wanted; i++) best[i].value = best[i].value - top - log_sum;
}

}  // namespace

void sample(ThreadPool& pool, int* results, const Rows& logits, const Batch& batch) {
  pool.for_each(batch.sampled, [&](int row) {
    const int fed = batch.sampled_rows[row], slot = batch.slots[fed], position = batch.positions[fed] + 1;
    const Slot& settings = batch.table.settings(slot);
    const bool in_prompt = position < settings.prompt_length;
    const float *own = logits.row(row), top = finite_max(own, logits.width);
    SampleResult& result = batch.table.result(results, row);
    result.token = in_prompt ? batch.table.tokens(slot)[position] : kFailedToken;
    result.rank = 0;
    if (std::isnan(top)) return;
    if (in_prompt) {
      const auto is_higher = [chosen = own[result.token]](float logit) { return logit > chosen; };
      result.rank = 1 + static_cast<int>(std::count_if(own, own + settings.vocab_size, is_higher));
    } else {
      result.token = RowSampler(batch.table, slot, row, position, own).choose();
    }
    const int wanted = in_prompt ? settings.prompt_logprobs : settings.logprobs;
    if (wanted >= 0) write_logprobs(result, own, logits.width, top, settings.vocab_size, wanted);
  });
  // Only now: until here, a sequence's later rows were reading its draft from these places.
  for (int row = 0; row < batch.sampled; row++) {
    const int fed = batch.sampled_rows[row];
    batch.table.tokens(batch.slots[fed])[batch.positions[fed] + 1] =
        std::max(batch.table.result(results, row).token, 0);
  }
}

}  // namespace tokenyard
